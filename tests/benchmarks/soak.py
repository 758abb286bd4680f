"""Break migrations at random, and check after each fault that the promises hold.

python -m tests.benchmarks.soak WORK [--faults 200] [--seed 0]

It needs MinIO (TENSORFERRY_MINIO). The source is a bucket behind the fault proxy; the store is
on the local disk, where a limit on the size of files stands in for a full one.
"""

import argparse
import contextlib
import os
import random
import resource
import shutil
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import psutil
from onnx import numpy_helper

import tensorferry_jobs as jobs
from tensorferry.storage import connect
from tensorferry.store.root import Store
from tests import proxy as faults
from tests import servers
from tests.archives import model_of, tree
from tests.processes import finish, start, workers_of

MODELS = 40
FAULTS_PER_ROUND = 5


class Soak:
    def __init__(self, work, bucket, proxy, seed):
        self.store, self.target = work / "soak.zarr", work / "soak-restored"
        self.bucket, self.proxy, self.random = bucket, proxy, random.Random(seed)
        self.versions = defaultdict(set)  # every content that each name has had
        self.injected, self.exit_codes = Counter(), Counter()
        self.others = []
        shutil.rmtree(self.store, ignore_errors=True)

    def rewrite(self, name):
        noise = np.random.default_rng(self.random.getrandbits(32))
        sizes = [400_000 if name.endswith("0.onnx") else 2000, 50, 900]
        tensors = [numpy_helper.from_array(noise.random(n, np.float32), f"w{n}") for n in sizes]
        content = model_of(*tensors).SerializeToString()
        self.versions[name].add(content)
        self.bucket.put(name, content)

    def any_name(self):
        return self.random.choice(sorted(self.versions))

    def migrate(self, *options):
        endpoint = os.environ | {"AWS_ENDPOINT_URL": self.proxy.endpoint}
        return start("migrate", self.bucket.url, self.store, "--workers", 2, *options, env=endpoint)

    def kinds(self, driver=None):
        def spoil(fault, times):
            return lambda: self.proxy.on(fault, "GET", ".onnx", times=self.random.randint(1, times))

        def fill_disk():
            psutil.Process(driver.pid).rlimit(resource.RLIMIT_FSIZE, (2000, 2000))

        return {
            "SIGKILL of the driver": lambda: driver.kill(),
            "SIGTERM": lambda: driver.terminate(),
            "SIGINT": lambda: driver.send_signal(signal.SIGINT),
            "killed worker": lambda: self.random.choice(workers_of(driver)).kill(),
            "writes refused for size": fill_disk,
            "503": spoil(faults.refuse(503, "SlowDown"), 6),
            "403": spoil(faults.refuse(403, "AccessDenied"), 2),
            "cut body": spoil(faults.cut_body, 6),
            "hang-up": spoil(faults.hang_up, 6),
            "source replaced": lambda: self.rewrite(self.any_name()),
            "source deleted": lambda: self.bucket.delete(self.any_name()),
            "overlapping run": lambda: self.others.append(self.migrate()),
            "prune": lambda: self.others.append(start("prune", self.store, "--keep", 1)),
        }

    def round(self, count):
        """Start a migration of changed files, and do some things to it once it reads them."""
        for number in range(MODELS):
            self.rewrite(f"{number % 3}/{number}.onnx")
        names = self.random.choices(list(self.kinds()), k=count)
        # What ends the run comes last, so that every fault meets a run in progress.
        names.sort(key=lambda name: name.startswith("SIG"))
        self.proxy.requests.clear()
        driver = self.migrate("--processes" if "killed worker" in names else "--threads")
        while not self.proxy.count("GET", ".onnx") and driver.poll() is None:
            time.sleep(0.005)
        for name in names:
            time.sleep(self.random.uniform(0, 0.05))
            with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                if driver.poll() is None:
                    self.kinds(driver)[name]()
                    self.injected[name] += 1
        code, _, err = finish(driver)
        assert code in (0, 1, 3, 130, 143, -9, -2, -15), (names, code, err)
        assert "Traceback" not in err, (names, err)
        self.exit_codes[code] += 1
        while self.others:
            finish(self.others.pop())
        self.proxy.heal()
        self.check(names)

    def check(self, names):
        store = Store.open(connect(self.store))
        for commit in store.commits():
            revision = store.revision(commit)
            assert revision.open(revision.name).whole() in self.versions[revision.name], names
        assert jobs.migrate(self.bucket.url, self.store, fsync=False).ok, names
        shutil.rmtree(self.target, ignore_errors=True)
        assert jobs.restore(self.store, self.target, fsync=False).ok, names
        present = {name: self.bucket.get(name) for name in self.bucket.names()}
        assert present.items() <= tree(self.target).items(), names
        assert jobs.prune(self.store, keep=2).ok, names


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.soak")
    parser.add_argument("work", type=Path)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.work.resolve() / "soak-minio"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    began = time.monotonic()
    with servers.minio(folder) as endpoint, faults.Proxy(endpoint, delay=0.15) as proxy:
        os.environ.update(servers.aws_environment(endpoint))
        bucket = servers.S3Bucket.create("minio", endpoint, "soak")
        soak = Soak(arguments.work.resolve(), bucket, proxy, arguments.seed)
        while (left := arguments.faults - soak.injected.total()) > 0:
            soak.round(min(left, FAULTS_PER_ROUND))
    print(f"{soak.injected.total()} faults in {soak.exit_codes.total()} runs, no promise broken")
    print(f"faults: {dict(soak.injected.most_common())}")
    print(f"exit codes: {dict(soak.exit_codes.most_common())}")
    print(f"{time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
