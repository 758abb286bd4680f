"""The workers that need no scheduler, and what a task keeps on its worker while it asks."""

import operator
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import closing

import pytest

from tensorferry_jobs.engine import kept
from tensorferry_jobs.engine.cluster import Cluster
from tensorferry_jobs.engine.gate import Gate
from tensorferry_jobs.engine.loop import Engine
from tensorferry_jobs.engine.pool import Pool
from tensorferry_jobs.engine.tasks import Question, Task
from tensorferry_jobs.report.progress import Progress
from tensorferry_jobs.report.results import Result

PATIENCE = 60  # seconds, which pass only if a test fails


def occupy(pool, worker):
    """Keep a worker busy until the returned event is set."""
    started, done = threading.Event(), threading.Event()
    pool.submit(lambda: started.set() or done.wait(PATIENCE), 0, worker)
    assert started.wait(PATIENCE)
    return done


def test_urgent_calls_go_first_and_the_others_in_order():
    pool, ran = Pool([operator.call]), []
    done = occupy(pool, "0")
    futures = [
        pool.submit(lambda name=name: ran.append(name), priority, None)
        for name, priority in [("a", 0), ("b", 1), ("dropped", 1), ("c", 0), ("d", 1)]
    ]
    futures[2].release()
    done.set()
    futures[3].result(PATIENCE)
    pool.close(0)
    assert ran == ["b", "d", "a", "c"]


def test_a_call_goes_to_its_worker_unless_that_one_is_busy():
    for wanted in "0123":
        pool = Pool([operator.call] * 4)
        (future := pool.submit(int, 0, wanted)).result(PATIENCE)
        pool.close(0)
        assert future.worker == wanted
    pool = Pool([operator.call] * 2)
    done = occupy(pool, "1")
    (future := pool.submit(int, 0, "1")).result(PATIENCE)
    done.set()
    pool.close(0)
    assert future.worker == "0"


def test_the_oldest_values_make_room_and_each_is_taken_once():
    first, second, third = (kept.keep(name, kept._MOST_BYTES // 2) for name in "abc")
    too_big = kept.keep("d", kept._MOST_BYTES + 1)
    taken = [kept.take(each) for each in (first, second, third, third, too_big)]
    assert taken == [None, "b", "c", None, None]
    assert not too_big  # so its task is not sent back to a worker that has nothing for it


class Echo(Gate):
    def answer(self, ticket, question):
        return question

    def ended(self, ticket, question, outcome):
        pass


@pytest.mark.parametrize("processes", [False, True])
def test_a_task_gets_back_what_it_found_which_never_left_its_worker(processes):
    def ask(result, answer=None, found=None):
        if answer is None:
            return Question("asked", threading.Lock())  # which cannot be pickled
        return [(answer, found is not None)]

    with closing(Cluster(workers=1 if processes else 2, processes=processes)) as cluster:
        engine = Engine("test", cluster, (), Progress("test"))
        engine.gate = Echo()
        assert list(engine.run([Task(ask, [Result("a")])])) == [("asked", True)]


@pytest.mark.parametrize(
    ("before", "forks"),
    [
        ("tune_process()", 2),
        ("tune_process(); threading.Thread(target=threading.Event().wait, daemon=True).start()", 0),
        ("pass", 0),
    ],
    ids=["the command", "with a thread", "a user's program"],
)
def test_only_the_command_forks_and_only_while_it_has_no_threads(source, store, before, forks):
    script = f"""
import os, sys, threading
from tensorferry_jobs.cli import execute, tune_process
{before}
forks = []
os.register_at_fork(before=lambda: forks.append(1))
code = execute(["migrate", *sys.argv[1:], "--workers=2", "--quiet"])
print(code, len(forks), "dask" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, source, store], text=True)
    assert printed.split() == ["0", str(forks), "False"]


def run_with_a_fork(lines):
    """What a program prints that has one forked `worker`. The tests' own process has threads."""
    script = f"""
import os, signal
from functools import partial
from tensorferry_jobs.engine import forks
with forks.forked(1) as (worker,):
{textwrap.indent(textwrap.dedent(lines), "    ")}
"""
    return subprocess.check_output(
        [sys.executable, "-c", script], text=True, stderr=subprocess.STDOUT, timeout=PATIENCE
    )


def test_a_worker_that_is_killed_while_idle_fails_no_call():
    printed = run_with_a_fork("""
        os.kill(first := worker(os.getpid), signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        print(worker(os.getpid) != first)
    """)
    assert printed == "True\n"


def test_a_dead_workers_successor_is_shielded_from_signals_and_ends_silently():
    printed = run_with_a_fork("""
        try:
            worker(partial(os._exit, 1))
        except forks.KilledWorker:
            print(*sorted(worker(partial(signal.pthread_sigmask, signal.SIG_BLOCK, []))))
            worker(partial(exec, "import multiprocessing as m; m.held = m.Lock()"))  # as blosc does
    """)
    assert printed == f"{signal.SIGINT} {signal.SIGTERM}\n"


def test_progress_is_shown_while_a_plan_has_no_task_yet(monkeypatch):
    ticks = []
    engine = Engine("test", Cluster(), (), Progress("test"))
    monkeypatch.setattr(Progress, "tick", lambda _: ticks.append(1))
    for _ in engine.run(Result(str(number)) for number in range(1000)):
        ticks_before_the_last = len(ticks)
    assert ticks_before_the_last


def test_a_successor_runs_no_file_of_the_current_folder(tmp_path):
    (tmp_path / "struct.py").write_text("raise SystemExit('it ran')")
    printed = run_with_a_fork(f"""
        os.chdir({str(tmp_path)!r})
        try:
            worker(partial(os._exit, 1))
        except forks.KilledWorker:
            print(worker(int))
    """)
    assert printed == "0\n"
