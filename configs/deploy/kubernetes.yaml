# The nightly audit on Kubernetes. It needs the Dask operator, an image with tensorferry[s3], and:
#
#     kubectl create configmap tensorferry-jobs --from-file=configs/nightly-audit.toml
#     kubectl create secret generic tensorferry-storage --from-env-file=aws.env
#
# The driver, the scheduler and the workers run one image, so their versions agree.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: tensorferry
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: registry.example.com/tensorferry:0.1.0
          command: [dask, scheduler]
          ports:
            - { name: tcp-comm, containerPort: 8786 }
            - { name: http-dashboard, containerPort: 8787 }
          readinessProbe:
            tcpSocket: { port: tcp-comm }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: tensorferry
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard }
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: registry.example.com/tensorferry:0.1.0
          # The operator sets DASK_WORKER_NAME and DASK_SCHEDULER_ADDRESS.
          command: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2"]
          envFrom:
            - secretRef: { name: tensorferry-storage }
          resources:
            requests: { cpu: "1", memory: 2Gi }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tensorferry-audit
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      # Exit code 3 is worth another try. A corrupt model (1) or a wrong job file (2) is not.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: { operator: In, values: [1, 2] }
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: driver
              image: registry.example.com/tensorferry:0.1.0
              command:
                - /bin/sh
                - -c
                - >-
                  WEEKDAY=`date +%u` exec tensorferry run /etc/tensorferry/nightly-audit.toml
                  --scheduler "$SCHEDULER"
              env:
                - { name: SCHEDULER, value: "tcp://tensorferry-scheduler:8786" }
                - { name: STORE, value: "s3://archive/models.zarr" }
                - { name: REPORTS, value: "s3://archive/reports" }
              envFrom:
                - secretRef: { name: tensorferry-storage }
              volumeMounts:
                - { name: jobs, mountPath: /etc/tensorferry, readOnly: true }
          volumes:
            - name: jobs
              configMap: { name: tensorferry-jobs }
