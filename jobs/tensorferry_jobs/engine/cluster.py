"""Find or start the workers: a Dask cluster, or a pool. Nothing starts until there is a task."""

from __future__ import annotations

import logging
import operator
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from tensorferry.errors import RunError, UsageError
from tensorferry.storage import redact
from tensorferry_jobs.engine import forks
from tensorferry_jobs.engine.pool import Pool, Submitted, Worker, usable_cores

if TYPE_CHECKING:
    from distributed import Client, Future

    from tensorferry_jobs.engine.jobqueue import JobQueue

WORKER_WAIT_SECONDS = 600
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}

_CLOSE_SECONDS = 5
_MOST_FORKS = 16  # of a short run, which has no work for more
_EMBEDDED_SETTINGS: dict[str, Any] = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.http.routes": [],
}


class Cluster:
    def __init__(
        self,
        *,
        workers: int | None = None,
        processes: bool | Literal["auto"] = False,
        scheduler: str | None = None,
        client: Client | None = None,
        launch: Callable[[], JobQueue] | None = None,
        worker_wait: float = WORKER_WAIT_SECONDS,
        dashboard: bool = False,
        preload: Sequence[str] = (),
    ) -> None:
        """With none of `scheduler`, `client` and `launch` (which submits jobs), run embedded.

        With `preload`, Dask's workers are forked from one server that has imported those modules.
        That changes the state of this process, so it is for the command line only.
        """
        outside = [each for each in (scheduler, client, launch) if each is not None]
        if len(outside) > 1:
            raise UsageError("name one cluster: a scheduler, a client or a job queue")
        if workers is not None and workers < 1:
            raise UsageError(f"{workers} workers can do nothing; ask for at least 1")
        self.embedded = not outside
        self.worker_wait = worker_wait
        self._workers, self._processes, self._dashboard = workers, processes, dashboard
        self._scheduler, self._launch = scheduler, launch
        self._client: Client | Pool | None = client
        self._preload = preload
        self._queue: JobQueue | None = None
        self._owned = ExitStack()

    def close(self) -> None:
        with suppress(Exception):  # the work is over, and what was stored is safe
            self._owned.close()

    def connect(self, *, tasks: int, long_run: bool, waits: bool) -> Client | None:
        """Start the workers for the `tasks` planned so far. Return Dask's client, if there is one.

        `waits` says that tasks wait for storage, so that more threads than cores pay off.
        """
        if self._client is None:
            kind, cores = self._choose(tasks, long_run), self._workers or usable_cores()
            if kind == "dask":
                self._client = self._connect_to_dask(waits)
            elif kind == "forks":
                count = cores if long_run else min(cores, _MOST_FORKS)
                self._client = self._pool_of(self._owned.enter_context(forks.forked(count)))
            else:
                self._client = self._pool_of([operator.call] * cores * _threads_per_core(waits))
        return None if isinstance(self._client, Pool) else self._client

    def submit(
        self, call: Callable[[], Any], key: str, priority: int, worker: str | None
    ) -> Future[Any] | Submitted:
        """In a pool, `worker` runs the call unless it is busy.

        Dask is not told of it. If that worker died while there was no other, Dask would never
        give the call to one that joins later, even with `allow_other_workers`.
        """
        assert self._client
        if isinstance(self._client, Pool):
            return self._client.submit(call, priority, worker)
        try:
            future: Future[Any] = self._client.submit(call, key=key, pure=False, priority=priority)
        except Exception as error:
            raise RunError(redact(f"the scheduler takes no more tasks: {error}")) from None
        return future

    def _choose(self, tasks: int, long_run: bool) -> Literal["threads", "forks", "dask"]:
        if not self.embedded or self._processes is True:
            return "dask"
        if not self._processes or self._workers == 1:
            return "threads"
        if long_run:
            return "forks" if forks.may_fork() and not self._has_dashboard else "dask"
        # The work on a lone model is nearly all in codecs, which threads run side by side.
        return "forks" if forks.may_fork() and tasks > 1 else "threads"

    @property
    def _has_dashboard(self) -> bool:
        """Whether a cluster that is started here would show one."""
        return self._dashboard and find_spec("bokeh") is not None

    def _pool_of(self, workers: Sequence[Worker]) -> Pool:
        pool = Pool(workers)
        self._owned.callback(pool.close, _CLOSE_SECONDS)
        return pool

    def _connect_to_dask(self, waits: bool) -> Client:
        if self.embedded and self._preload:
            _start_fork_server(self._preload)  # it then imports in parallel with us
        from distributed import Client

        try:
            client = Client(self._scheduler or self._start(waits), set_as_default=False)
        except (OSError, RuntimeError, ValueError) as error:
            where = self._scheduler or "the cluster"
            raise RunError(redact(f"cannot connect to {where}: {error}")) from None
        self._owned.callback(client.close, _CLOSE_SECONDS)
        return client

    def _start(self, waits: bool) -> Any:
        if self._launch:
            self._queue = self._launch()
            self._owned.callback(self._queue.close)
            return self._queue.cluster

        import dask.config
        from distributed import LocalCluster

        method = (
            {"distributed.worker.multiprocessing-method": "forkserver"} if self._preload else {}
        )
        self._owned.enter_context(dask.config.set(_EMBEDDED_SETTINGS | method))
        try:
            cluster = LocalCluster(
                n_workers=self._workers or usable_cores(),
                threads_per_worker=_threads_per_core(waits),
                memory_limit=0,  # tasks bound their own memory, and there is nothing to spill
                silence_logs=logging.CRITICAL,
                # The engine itself finds out which task killed a worker.
                scheduler_kwargs={"allowed_failures": 0, "dashboard": self._dashboard},
                **LOOPBACK,
            )
        except RuntimeError as error:
            hint = "; a script that uses them needs `if __name__ == '__main__':`"
            raise RunError(f"worker processes did not start ({error}){hint}") from None
        self._owned.callback(cluster.close, _CLOSE_SECONDS)
        return cluster

    def dashboard(self) -> str | None:
        """The address of Dask's dashboard, if the scheduler serves one."""
        if self._client is None or isinstance(self._client, Pool):
            return None
        served = not self.embedded or self._has_dashboard
        return str(self._client.dashboard_link) if served else None

    def threads(self) -> int:
        """How many tasks can run at once. Waits for a first worker, but not for ever."""
        assert self._client
        if isinstance(self._client, Pool):
            return self._client.size
        deadline = time.monotonic() + self.worker_wait
        while True:
            try:
                count = sum(self._client.nthreads().values())
            except Exception as error:
                raise RunError(redact(f"the scheduler is gone: {error}")) from None
            if count:
                return int(count)
            if self._queue:
                self._queue.check_jobs_remain()
            if time.monotonic() > deadline:
                raise RunError(f"the cluster has had no workers for {self.worker_wait:g} seconds")
            time.sleep(0.1)


def _threads_per_core(waits: bool) -> int:
    return 2 if waits else 1


def _start_fork_server(modules: Sequence[str]) -> None:
    from multiprocessing import forkserver

    forks.prepare_to_spawn()
    forkserver.set_forkserver_preload([f"{__package__}.preload", *modules])
    with forks.shielded_from(signal.SIGINT):
        forkserver.ensure_running()
