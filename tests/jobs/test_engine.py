"""The engine alone, with tasks that are scripted."""

import os
import pickle
import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from onnx import helper, numpy_helper

import tensorferry_jobs as jobs
from tensorferry.errors import DamagedError, RunError, StorageError
from tensorferry_jobs.engine import loop
from tensorferry_jobs.engine.cluster import Cluster
from tensorferry_jobs.engine.tasks import Batch, Finished, Part, Split, Task
from tensorferry_jobs.report.progress import Progress
from tensorferry_jobs.report.results import Result
from tests.archives import model_of, put, weights


def run(plan, cluster=None, roots=()):
    with closing(cluster or Cluster(workers=2)) as opened:
        return list(loop.Engine("test", opened, roots, Progress("test")).run(plan))


def succeed(result):
    return [result]


def throw(error, *_):
    raise error


def tasks(count, call=succeed):
    return (Task(call, [Result(str(number))]) for number in range(count))


@pytest.fixture
def batches(monkeypatch):
    made = []
    monkeypatch.setattr(loop, "Batch", lambda *a: made.append(Batch(*a)) or made[-1])
    return made


def test_small_tasks_are_batched_and_the_plan_is_read_as_work_is_done(batches, monkeypatch):
    monkeypatch.setattr(loop, "_LOOKAHEAD", 500)
    planned = []
    plan = (planned.append(task) or task for task in tasks(6000))
    with closing(Cluster(workers=2)) as cluster:
        engine = loop.Engine("test", cluster, (), Progress("test"))
        ahead = [len(planned) - done for done, _ in enumerate(engine.run(plan))]
    assert len(ahead) == 6000
    assert max(ahead) < 4000
    assert len(batches) < 600


def test_work_starts_before_a_slow_listing_ends(monkeypatch, batches):
    monkeypatch.setattr(loop, "_FIRST_LOOK_SECONDS", 0)
    monkeypatch.setattr(loop, "_PLAN_SECONDS", -1)  # so that any step counts as slow
    submitted = []
    run(submitted.append(len(batches)) or task for task in tasks(10))
    assert submitted[-1] > 0


@pytest.mark.parametrize(
    ("count", "mebibytes", "expected"),
    [
        (499, 1, False),
        (500, 0, True),
        (3, 2000, False),
        (6, 90, False),
        (16, 200, True),
        (1, 70_000, True),
    ],
)
def test_processes_are_for_many_models_or_very_many_bytes(count, mebibytes, expected):
    class Asked(Cluster):
        def connect(self, *, tasks, long_run, waits):
            raise RunError(str(long_run))

    plan = [Task(succeed, [Result("m")], mebibytes << 20)] * count
    with pytest.raises(RunError, match=str(expected)):
        run(plan, Asked())


def test_a_plan_without_tasks_starts_no_cluster():
    assert len(run([Result("a"), Result("b")], Cluster(scheduler="tcp://127.0.0.1:9"))) == 2


def test_an_error_ends_its_own_model_only():
    errors = [DamagedError("cut"), StorageError("gone"), KeyError("bug")]
    plan = [Task(partial(throw, error), [Result("x")]) for error in errors] + list(tasks(5))
    assert sorted((each.status, each.error) for each in run(plan) if each.error) == [
        ("damaged", "cut"),
        ("failed", "gone"),
        ("failed", "unexpected KeyError: 'bug'"),
    ]


def test_a_run_error_stops_the_run():
    with pytest.raises(RunError, match="expired"):
        run(tasks(50, partial(throw, RunError("expired"))))


def split_into(calls, result):
    return Split(result, [Part(call, 1) for call in calls], lambda _, values: [values])


def test_a_split_finishes_with_its_parts_in_order():
    calls = [partial(abs, number) for number in range(40)]
    assert run([Task(partial(split_into, calls), [Result("big")])]) == [list(range(40))]


def test_a_split_with_failed_parts_gives_one_result_and_never_finishes():
    calls = [int, *[partial(throw, StorageError("gone"))] * 9, int]
    (result,) = run([Task(partial(split_into, calls), [Result("big")])])
    assert (result.model, result.status, result.error) == ("big", "failed", "gone")


def test_a_task_that_kills_its_worker_fails_alone():
    plan = list(tasks(40))
    plan[7] = Task(lambda _: os._exit(1), [Result("killer")])
    results = run(plan, Cluster(workers=2, processes=True))
    assert len(results) == 40
    assert [each.model for each in results if each.status != "done"] == ["killer"]


def test_a_short_run_does_not_import_dask(source, store):
    script = (
        "import sys, tensorferry_jobs; "
        "print(tensorferry_jobs.migrate(*sys.argv[1:], workers=2), *sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", script, source, store], text=True)
    assert "done" in words
    assert not {"dask", "distributed"} & set(words.split())


def test_an_embedded_cluster_listens_on_loopback_only():
    with closing(Cluster(workers=1, processes=True)) as cluster:
        before = set(psutil.Process().net_connections())
        cluster.connect(tasks=1, long_run=False, waits=False)
        new = set(psutil.Process().net_connections()) - before
    assert {each.laddr.ip for each in new if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_big_model_is_split_and_its_bytes_stay_on_the_workers(
    tmp_path, store, batches, monkeypatch
):
    block = weights(1, (1000,))
    typed = helper.make_tensor("typed", 7, [500], block.view(np.int64))
    big = numpy_helper.from_array(np.tile(block, 30_000), "big")
    put(tmp_path / "in/m.onnx", model_of(big, typed, numpy_helper.from_array(block[:99])))
    returned, call = [], Batch.__call__
    monkeypatch.setattr(Batch, "__call__", lambda self: returned.append(call(self)) or returned[-1])
    assert jobs.migrate(tmp_path / "in", store, fsync=False).ok
    assert len(batches) >= 5  # locate, three parts, commit
    assert all(isinstance(each, Finished) for each in returned)
    assert block[:8].tobytes() not in pickle.dumps([batches, returned])
    assert jobs.verify(store, source=tmp_path / "in").ok
