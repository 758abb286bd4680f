"""After each fault the promises hold, and the same command finishes the job."""

import errno
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import tensorferry_jobs as jobs
from tensorferry.storage.local import LocalStorage
from tensorferry_jobs.cli import execute
from tensorferry_jobs.engine.tasks import Batch
from tests.archives import by_model, linear_model, put, tree
from tests.processes import finish, start, wait_until, workers_of

MANY = 1000
FORKS = "--inline-below=0"  # any flag that leaves the kind of workers to the command


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for number in range(MANY):
        put(folder / f"{number % 7}/{number}.onnx", linear_model(number))
    return folder


def assert_finishes(source, store):
    assert jobs.verify(store).ok  # what the broken run left is no fault
    assert jobs.migrate(source, store, fsync=False).ok
    assert jobs.verify(store, source=source).ok


def committed(store):
    return len(list(store.glob("commits/*/*.json")))


@pytest.mark.parametrize(
    ("number", "code", "workers"),
    [
        (signal.SIGINT, 130, "--threads"),
        (signal.SIGTERM, 143, "--processes"),
        (signal.SIGKILL, -9, "--processes"),
        (signal.SIGKILL, -9, FORKS),
    ],
)
def test_a_stopped_driver_leaves_whole_revisions_and_no_process(many, store, number, code, workers):
    driver = start("migrate", many, store, "--workers", 2, workers)
    wait_until(lambda: committed(store), driver)
    children = workers_of(driver)
    assert bool(children) == (workers != "--threads")
    driver.send_signal(number)
    found, _, err = finish(driver)
    assert found == code
    assert "Traceback" not in err
    _, alive = psutil.wait_procs(children, timeout=30)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert 0 < committed(store) < MANY
    assert_finishes(many, store)


@pytest.mark.parametrize("workers", ["--processes", FORKS])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_its_processes_gives_one_line(many, store, number, workers):
    driver = start("migrate", many, store, "--workers", 2, workers, start_new_session=True)
    wait_until(lambda: committed(store), driver)
    os.killpg(driver.pid, number)  # as a terminal does, and systemd
    code, _, err = finish(driver)
    assert code == 128 + number
    assert err == "Stopped. What was finished is kept. Run the same command again to go on.\n"


def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run():
    program = """
import signal, time
from tensorferry_jobs import cli

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def execute():
    Finalized()
    time.sleep(60)
    return 0

cli.execute = execute
cli.main()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 143


@pytest.mark.parametrize("workers", ["--processes", FORKS])
def test_a_killed_worker_costs_nothing(many, store, workers):
    driver = start("migrate", many, store, "--workers", 2, workers, "--no-fsync")
    wait_until(lambda: committed(store), driver)
    workers_of(driver)[0].kill()
    code, out, err = finish(driver)
    assert (code, "Traceback" in err) == (0, False)
    assert f"{MANY:,} done" in out
    assert jobs.verify(store, source=many).ok


def test_three_overlapping_runs_and_a_prune(many, store, target):
    drivers = [start("migrate", many, store, "--no-fsync", "--include", "[01]") for _ in range(3)]
    wait_until(lambda: committed(store), drivers[0])
    while any(driver.poll() is None for driver in drivers):
        assert jobs.prune(store, keep=1).ok
    assert [finish(driver)[0] for driver in drivers] == [0, 0, 0]
    assert jobs.restore(store, target, fsync=False).ok
    assert tree(target) == {name: data for name, data in tree(many).items() if name[0] in "01"}


@pytest.mark.parametrize("job", ["migrate", "restore"])
def test_a_full_disk_stops_the_run(source, store, target, monkeypatch, capsys, job):
    if job == "restore":
        jobs.migrate(source, store)
    command = [job, *map(str, (source, store) if job == "migrate" else (store, target))]
    write = os.write

    def short_of_room(descriptor, data):
        if len(data) > 3000 and str(store.parent) in os.readlink(f"/proc/self/fd/{descriptor}"):
            write(descriptor, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", short_of_room)
        assert execute(command) == 3
    assert "No space left" in capsys.readouterr().err
    assert not list(store.parent.rglob(".tensorferry-tmp-*"))
    assert not target.exists() or tree(target).items() <= tree(source).items()
    assert execute(command) == 0
    assert_finishes(source, store)


def test_a_closed_standard_error_does_not_end_a_run(source, store):
    code, out, _ = finish(start("migrate", source, store, preexec_fn=lambda: os.close(2)))
    assert (code, "5 done" in out) == (0, True)


def test_a_full_temporary_folder_is_no_traceback(source, store):
    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    code, _, err = finish(start("migrate", source, store, preexec_fn=cap))
    assert (code in (1, 3), "Traceback" in err) == (True, False), err
    assert_finishes(source, store)


@pytest.mark.parametrize("fate", ["replaced", "deleted"])
@pytest.mark.parametrize("after_reads", [1, 3, 5])
def test_a_revision_never_mixes_versions(
    source, store, tiny_chunks, monkeypatch, fate, after_reads
):
    path, reads, read = source / "a.onnx", [], LocalStorage.read

    def meddling(self, info, ranges):
        data = read(self, info, ranges)
        reads.append(info.name)
        if len(reads) == after_reads:
            put(path, linear_model(9)) if fate == "replaced" else path.unlink()
        return data

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "read", meddling)
        result = by_model(jobs.migrate(path, store, workers=1, fsync=False))["a.onnx"]
    assert len(reads) >= after_reads
    if result.status == "done":
        assert jobs.verify(store, source=path).ok
    else:
        assert (result.status, list(store.glob("commits/*"))) == ("failed", [])
    assert_finishes(source, store)


@pytest.mark.parametrize("split", [False, True])
def test_tasks_that_run_twice_do_no_harm(request, source, store, target, monkeypatch, split):
    if split:
        request.getfixturevalue("tiny_chunks")
    call = Batch.__call__
    monkeypatch.setattr(Batch, "__call__", lambda self: call(self) and call(self))
    written, commit = [], LocalStorage.commit
    monkeypatch.setattr(LocalStorage, "commit", lambda *a: written.append(a[1]) or commit(*a))
    assert jobs.migrate(source, store).counts == {"done": 5}
    assert len(written) == len(set(written))
    assert jobs.restore(store, target).ok
    assert tree(target) == tree(source)
    assert jobs.scrub(store, target.with_name("scrubbed")).ok


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(source, store, monkeypatch):
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("source/deep"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    for options in ({}, {"include": "*.onnx"}):
        assert "cannot be listed" in by_model(jobs.migrate(source, store, **options))["deep"].error
    assert jobs.migrate(source, store, include="ext/*").ok
