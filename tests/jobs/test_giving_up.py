"""A model that cannot be stored leaves nothing, and one that cannot be read is still stored."""

import errno
import os
import sys
from functools import partial

import numpy as np
import pytest
from onnx import numpy_helper

import tensorferry
import tensorferry_jobs as jobs
from tensorferry import formats
from tensorferry.errors import DamagedError, DeniedError, FullError, RunError
from tensorferry.storage.local import LocalStorage
from tensorferry.store import writer
from tests import proxy as faults
from tests.archives import by_model, model_of, put, tree, weights
from tests.processes import finish, start


def revisions(store, folder):
    paths = (store / folder).rglob("*@0*")
    return sorted(path.name.partition("@")[2][:19] for path in paths if "@0" in path.name)


@pytest.fixture
def source(source):
    tensors = [numpy_helper.from_array(weights(seed), f"w{seed}") for seed in range(8)]
    put(source / "big.onnx", model_of(*tensors))
    (source / "README.md").unlink()  # so that every revision has a group
    return source


@pytest.mark.parametrize("job", ["migrate", "split migrate", "export"])
@pytest.mark.parametrize("room", [4_000, 20_000, 35_000])
def test_a_full_disk_keeps_no_remains(request, source, store, monkeypatch, job, room):
    if job == "split migrate":
        request.getfixturevalue("tiny_chunks")
    write, left = os.write, [room]

    def filling(descriptor, data):
        if f"{store}/models" in os.readlink(f"/proc/self/fd/{descriptor}"):
            left[0] -= len(data)
            if left[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data)

    run = partial(jobs.export, to="npz") if job == "export" else jobs.migrate
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", filling)
        with pytest.raises(RunError, match="No space left"):
            run(source, store)
    assert revisions(store, "models") == revisions(store, "commits")
    assert jobs.verify(store).ok


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("refused", ["/w5/c.", "/@record/", "commits/big"])
def test_a_model_that_fails_leaves_no_remains(request, source, store, monkeypatch, split, refused):
    if split:
        request.getfixturevalue("tiny_chunks")
    replace = LocalStorage._replace

    def refusing(self, path, data, sync):
        if "big.onnx@" in path and refused in path:
            raise DeniedError("refused")
        replace(self, path, data, sync=sync)

    monkeypatch.setattr(LocalStorage, "_replace", refusing)
    assert jobs.migrate(source, store, fsync=False).counts == {"done": 4, "failed": 1}
    assert revisions(store, "models") == revisions(store, "commits")


def test_arrays_stay_if_their_record_may_yet_arrive(source, make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("moto"))
    late = []
    proxy.on(lambda forward: late.append(forward), "PUT", "commits/big")
    store, options = f"{bucket.url}/s.zarr", bucket.options | {"retry_seconds": 0}
    assert (
        by_model(jobs.migrate(source, store, store_options=options))["big.onnx"].status == "failed"
    )
    late[0]()
    assert jobs.verify(store, source=source, store_options=options).counts == {"done": 5}


def test_a_run_that_may_not_delete_goes_on(source, make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("moto"))
    proxy.on(faults.refuse(403), "PUT", "/w5/c.")
    proxy.on(faults.refuse(403), "DELETE")
    report = jobs.migrate(source, f"{bucket.url}/s.zarr", store_options=bucket.options)
    assert report.counts == {"done": 4, "failed": 1}


@pytest.mark.parametrize("keep", [None, 1])
def test_prune_frees_a_disk_that_is_full(source, store, monkeypatch, keep):
    for _ in range(3):
        jobs.migrate(source, store, force=True)
    if not keep:
        os.utime(put(store / "models/x@000001-aa/w/c.0", b"remains"), (1, 1))
    replace, room = LocalStorage._replace, sum(map(len, tree(store).values()))

    def limited(self, path, data, sync):
        if sum(map(len, tree(store).values())) + len(data) > room:
            raise FullError("No space left")
        replace(self, path, data, sync=sync)

    monkeypatch.setattr(LocalStorage, "_replace", limited)
    assert jobs.prune(store, keep=keep, workers=1).ok
    assert (
        len(revisions(store, "models")) == len(revisions(store, "commits")) == (5 if keep else 15)
    )
    assert jobs.verify(store).ok


@pytest.mark.parametrize(
    "error", [MemoryError(), SystemExit(3), KeyError("x"), DamagedError("bad")]
)
@pytest.mark.parametrize("stage", [(formats, "locate"), (formats, "checked"), (writer, "Plan")])
def test_whatever_a_reader_raises_the_bytes_are_stored(
    source, store, target, monkeypatch, stage, error
):
    real = getattr(*stage)

    def failing(subject, *arguments):
        if subject.name == "big.onnx" and not getattr(subject, "damage", None):
            raise error
        return real(subject, *arguments)

    monkeypatch.setattr(*stage, failing)
    report = jobs.migrate(source, store, fsync=False)
    assert (report.counts, by_model(report)["big.onnx"].format) == (
        {"done": 4, "damaged": 1},
        "onnx",
    )
    assert jobs.restore(store, target, fsync=False).ok
    assert tree(target) == tree(source)


@pytest.mark.parametrize("flags", [["--processes"], []], ids=["dask", "forks"])
def test_a_file_whose_reader_kills_its_worker_is_stored(source, store, target, tmp_path, flags):
    site = tmp_path / "site"
    put(site / "crash-1.dist-info/METADATA", b"Name: crash\nVersion: 1\n")
    put(
        site / "crash-1.dist-info/entry_points.txt", b"[tensorferry.formats]\ncrash = crash:CRASH\n"
    )
    module = """
import os
from tensorferry.formats.base import Format
CRASH = Format("crash", lambda probe: probe.head.startswith(b"CRASH") and os._exit(1), print)
"""
    put(site / "crash.py", module.encode())
    put(source / "fatal.bin", b"CRASH" + np.random.default_rng(0).bytes(9000))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    code, out, _ = finish(start("migrate", source, store, *flags, "--workers", 2, env=environment))
    assert (code, "5 done, 1 damaged" in out) == (1, True), out
    assert "kills its worker" in tensorferry.open_store(store)["fatal.bin"].damage
    assert jobs.restore(store, target).ok
    assert tree(target) == tree(source)
