"""The one loop over futures: a bounded window of batches, fed from a plan as it unfolds."""

from __future__ import annotations

import queue
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorferry.errors import RunError, StorageError
from tensorferry.limits import GIB, MIB
from tensorferry.storage import Storage, redact
from tensorferry_jobs.engine.admission import Admission
from tensorferry_jobs.engine.cluster import Cluster
from tensorferry_jobs.engine.gate import Gate
from tensorferry_jobs.engine.pool import Submitted
from tensorferry_jobs.engine.tasks import (
    Batch,
    Failure,
    Finished,
    N,
    Outcome,
    Part,
    Question,
    Sealed,
    Split,
    Task,
    resume,
)
from tensorferry_jobs.report.progress import Progress
from tensorferry_jobs.report.results import Result

if TYPE_CHECKING:
    from distributed import Future

    _Future = Future[Finished] | Submitted

_LOOKAHEAD = 50_000  # tasks planned and not yet submitted
_PLAN_STEP, _PLAN_SECONDS = 256, 0.1
_BATCHES_PER_THREAD = 4  # with three or more, Dask queues them and keeps the workers even
# A Dask task costs some 8 ms, so a batch should be up to about a second of work.
_BATCH_BYTES = 32 * MIB
_BATCH_TASKS = 256
# From these sizes on, a run is long enough to gain from processes that are slow to start. A few big
# models do as well in threads, so each task counts only up to a cap.
_LONG_RUN_TASKS = 500
_LONG_RUN_BYTES = 2 * GIB
_TASK_BYTES_CAP = 128 * MIB
_HUGE_RUN_BYTES = 64 * GIB
_FIRST_LOOK_SECONDS = 2.0  # how long to plan before choosing the kind of workers
_RECOUNT_SECONDS = 2.0
_FETCH_SECONDS = 60
_WIND_DOWN_SECONDS = 60
_FAILURES_BEFORE_DOUBT = 32
_NARROWING = 8  # how many times smaller the batches are after a worker has died
_DEATHS_ALONE = 2  # more than one, so that a kill from outside blames no model


@dataclass(eq=False)
class _Gathering:
    """A split whose parts are under way."""

    split: Split[object]
    unsettled: int  # the parts that are waiting or running
    values: dict[int, Any] = field(default_factory=dict)
    failed: bool = False
    ticket: _Item | None = None


@dataclass(eq=False)
class _Item:
    task: Task[object]
    part_of: tuple[_Gathering, int] | None = None
    batch_limit: int = _BATCH_TASKS  # the most tasks that may share its batch
    isolated: bool = False  # nothing else may run anywhere while it does
    deaths_alone: int = 0
    finishes: _Gathering | None = None
    ticket: _Item | None = None  # the item that asked the gate, if this one goes on with its work
    worker: str | None = None  # of a pool: where its task asked, and kept what it had found
    token: str = ""  # under which it has kept that

    @property
    def abandoned(self) -> bool:
        return self.part_of is not None and self.part_of[0].failed


class Engine:
    def __init__(
        self,
        job: str,
        cluster: Cluster,
        roots: Sequence[Storage],
        progress: Progress,
        *,
        written: Storage | None = None,
        flushes: bool = False,
        commits: bool = False,
    ) -> None:
        """`written` is the root that the tasks write to, if they do.

        `flushes` says that tasks wait for a disk, so that more of them run at once.
        With `commits`, a task's fatal error ends the run only once the others have tidied up.
        """
        self.gate: Gate[Any, Any] | None = None
        self._commits = commits
        self._open: set[_Gathering] = set()
        self._fatal: str | None = None
        self._job, self._cluster, self._roots, self._progress = job, cluster, roots, progress
        self._waits = flushes or any(root.remote for root in roots)
        self._written = written
        self._admission: Admission | None = None  # an embedded cluster needs none
        self._threads = 0  # until it connects
        self._threads_counted_at = 0.0
        self._waiting: deque[_Item] = deque()
        self._suspects: deque[_Item] = deque()  # isolated items, which wait for their turn
        self._running: dict[_Future, list[_Item]] = {}
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._failures_in_a_row = 0

    def close(self) -> None:
        if self._admission:
            self._admission.close()

    def uncount(self, size: int) -> None:
        """Take the bytes of a task that has ended out of the progress."""
        self._progress.expect(-size)
        self._progress.advance(-size)

    def run(self, plan: Iterable[Task[N] | Result]) -> Iterator[N | Result]:
        """Run a plan's tasks and yield what they give. A result in the plan is passed through."""
        steps = iter(plan)
        planning = True
        began = time.monotonic()
        try:
            while planning or self._waiting or self._suspects or self._running:
                if planning and len(self._waiting) < _LOOKAHEAD:
                    planning = yield from self._plan(steps)
                self._progress.tick()
                wants_more = planning and len(self._waiting) < _LOOKAHEAD
                if not self._threads:
                    early = time.monotonic() - began < _FIRST_LOOK_SECONDS
                    if not self._waiting or (wants_more and early and not self._is_long()):
                        continue
                    self._connect()
                self._submit()
                yield from self._collect(block=not wants_more)
                if self._fatal:
                    yield from self._wind_down() if self._commits else ()
                    raise RunError(self._fatal)
        finally:
            for future in self._running:
                with suppress(Exception):
                    future.release()

    def _wind_down(self) -> Iterator[Any]:
        """Wait for the running tasks, and then give up the splits that they leave unfinished."""
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        with suppress(queue.Empty, RunError):
            while self._running:
                future = self._ended.get(timeout=max(0, deadline - time.monotonic()))
                if future in self._running:
                    yield from self._absorb(future, self._running.pop(future))
        finishing = {item.finishes for items in self._running.values() for item in items}
        for gathering in self._open - finishing:
            self._give_up(gathering)

    def _give_up(self, gathering: _Gathering) -> None:
        self._open.discard(gathering)
        # On an outside cluster, a worker that was taken for dead may still be running `finish`.
        may_finish = (
            len(gathering.values) == len(gathering.split.parts) and not self._cluster.embedded
        )
        if gathering.split.give_up and not may_finish:
            gathering.split.give_up()

    def _plan(self, steps: Iterator[Any]) -> Generator[Any, None, bool]:
        """Take some steps, fewer if they come slowly. Return whether there may be more."""
        until = time.monotonic() + _PLAN_SECONDS
        for count, step in enumerate(steps, start=1):
            if isinstance(step, Task):
                self._waiting.append(_Item(step))
                self._progress.expect(step.size)
            else:
                yield step
            if count == _PLAN_STEP or time.monotonic() > until:
                return True
        return False

    def _is_long(self) -> bool:
        sizes = [item.task.size for item in self._waiting]
        return (
            len(sizes) >= _LONG_RUN_TASKS
            or sum(min(size, _TASK_BYTES_CAP) for size in sizes) >= _LONG_RUN_BYTES
            or sum(sizes) >= _HUGE_RUN_BYTES
        )

    def _connect(self) -> None:
        client = self._cluster.connect(
            tasks=len(self._waiting), long_run=self._is_long(), waits=self._waits
        )
        self._progress.announce(self._cluster.dashboard())
        self._count_threads()
        if client and not self._cluster.embedded:
            self._admission = Admission(client, self._roots, self._written)
            if unfit := self._admission.find_unfit():
                raise RunError(unfit)
        # The biggest go first, so that none of them is left to run alone at the end.
        self._waiting = deque(sorted(self._waiting, key=lambda i: -max(i.task.size, _BATCH_BYTES)))

    def _count_threads(self) -> None:
        if time.monotonic() - self._threads_counted_at > _RECOUNT_SECONDS or not self._threads:
            self._threads = self._cluster.threads()
            self._threads_counted_at = time.monotonic()

    def _submit(self) -> None:
        window = self._threads * _BATCHES_PER_THREAD
        while len(self._running) < window and (items := self._next_batch(window)):
            batch = Batch([item.task for item in items], self._waits)
            call = self._admission.guard(batch) if self._admission else Sealed(batch)
            key = f"{self._job}-{uuid.uuid4().hex}"
            # Work that has begun goes first, so that few revisions are half written at a time.
            urgent = 1 if items[0].part_of or items[0].finishes or items[0].ticket else 0
            future = self._cluster.submit(call, key, urgent, items[0].worker)
            self._running[future] = items
            future.add_done_callback(self._ended.put)

    def _next_batch(self, window: int) -> list[_Item]:
        if any(items[0].isolated for items in self._running.values()):
            return []
        items: list[_Item] = []
        room = _BATCH_BYTES
        count = min(_BATCH_TASKS, -(-len(self._waiting) // window))
        while self._waiting and len(items) < count:
            item = self._waiting[0]
            count = min(count, item.batch_limit)
            if items and (item.task.size > room or len(items) >= count):
                break
            self._waiting.popleft()
            if item.abandoned:
                self._progress.advance(item.task.size)
                self._count_part(item)
            else:
                items.append(item)
                room -= item.task.size
        if not items and self._suspects and not self._running:
            return [self._suspects.popleft()]
        return items

    def _collect(self, *, block: bool) -> Iterator[Any]:
        block = block and bool(self._running)
        with suppress(queue.Empty):
            while True:
                future = self._ended.get(block, _RECOUNT_SECONDS)
                block = False
                if future in self._running:
                    yield from self._absorb(future, self._running.pop(future))
        if self._running or self._waiting:
            self._count_threads()

    def _absorb(self, future: _Future, items: list[_Item]) -> Iterator[Any]:
        try:
            finished = self._fetch(future)
        except RunError:
            raise
        except Exception as error:
            # By name: the error is Dask's or a fork's, and a run with forks never imports Dask.
            if type(error).__name__ == "KilledWorker":
                for item in items:
                    yield from self._suspect(item, len(items))
                return
            # A batch itself never raises, so this error is about the worker.
            if self._admission and getattr(future, "status", "") == "error":
                self._fatal = self._fatal or self._admission.explain(error)
                return
            raise RunError(redact(f"the cluster lost a task: {error!r}")) from None
        finally:
            future.release()
        for item, outcome in zip(items, finished.outcomes, strict=True):
            if isinstance(outcome, Question):
                item.token = outcome.token
                if item.token and isinstance(future, Submitted):
                    item.worker = future.worker
            if outcome is not None:
                yield from self._settle(item, outcome)
        self._fatal = self._fatal or finished.fatal

    def _fetch(self, future: _Future) -> Finished:
        """Get a batch's outcomes. If its worker has died since, Dask must run it again first."""
        while True:
            with suppress(TimeoutError):
                return future.result(_FETCH_SECONDS)
            self._count_threads()  # which raises once the cluster has long had no workers

    def _suspect(self, item: _Item, batch_size: int) -> Iterator[Any]:
        """Dask blames every task of a dead worker. So retry in ever smaller batches, then alone."""
        if item.isolated:
            item.deaths_alone += 1
        # A task is isolated once it has died in a batch that was already limited to one.
        item.isolated = batch_size == 1 and item.batch_limit == 1
        item.batch_limit = -(-batch_size // _NARROWING)
        if not item.isolated:
            self._waiting.appendleft(item)
        elif item.deaths_alone < _DEATHS_ALONE:
            self._suspects.append(item)
        elif fallback := item.task.fallback:
            self._waiting.appendleft(
                _Item(replace(item.task, call=fallback, fallback=None), ticket=item.ticket)
            )
        else:
            cause = "it kills its worker every time, as when memory runs out"
            results = [result.end("failed", cause) for result in item.task.results]
            yield from self._settle(item, Failure(results))

    def _settle(self, item: _Item, outcome: Any) -> Iterator[Any]:
        self._progress.advance(item.task.size)
        if item.abandoned:
            self._count_part(item)
            return
        if isinstance(outcome, Failure):
            if item.part_of:
                item.part_of[0].failed = True
                self._count_part(item)
            elif item.finishes:
                self._give_up(item.finishes)
            outcome = outcome.results
        elif item.part_of:
            self._count_part(item)
            self._gather(*item.part_of, outcome[0])
            return
        elif item.finishes:
            self._open.discard(item.finishes)
        if isinstance(outcome, Split):
            # The parts will count these bytes again.
            self._progress.advance(-sum(part.size for part in outcome.parts))
            gathering = _Gathering(outcome, len(outcome.parts), ticket=item.ticket)
            self._open.add(gathering)
            for index, part in reversed(list(enumerate(outcome.parts))):
                task = Task(partial(_run_part, part), [copy(outcome.result)], part.size)
                self._waiting.appendleft(_Item(task, (gathering, index), ticket=item.ticket))
            return
        if isinstance(outcome, Question):
            assert self.gate
            self._progress.advance(-item.task.size)  # it runs again
            self._resume(self.gate.arrive(item, outcome.subject))
            return
        if item.ticket and self.gate:
            self._resume(self.gate.leave(item.ticket, outcome))
        for each in outcome:
            yield each
            if isinstance(each, Result):
                self._watch(each)

    def _resume(self, answered: Iterable[tuple[Any, object]]) -> None:
        for item, answer in answered:
            task = replace(item.task, call=partial(resume, item.task.call, answer, item.token))
            self._waiting.appendleft(_Item(task, ticket=item, worker=item.worker))

    def _count_part(self, item: _Item) -> None:
        """A split that failed is given up only when none of its parts can still write."""
        assert item.part_of
        gathering = item.part_of[0]
        gathering.unsettled -= 1
        if gathering.failed and not gathering.unsettled:
            self._give_up(gathering)

    def _gather(self, gathering: _Gathering, index: int, value: Any) -> None:
        split, values = gathering.split, gathering.values
        values[index] = value
        if len(values) == len(split.parts):
            ordered = [values[position] for position in range(len(values))]
            task = Task(partial(_finish, replace(split, parts=()), ordered), [split.result])
            self._waiting.appendleft(_Item(task, finishes=gathering, ticket=gathering.ticket))

    def _watch(self, result: Result) -> None:
        """When model after model fails, see whether the storage itself is still there."""
        self._failures_in_a_row = self._failures_in_a_row + 1 if result.status == "failed" else 0
        if self._failures_in_a_row and self._failures_in_a_row % _FAILURES_BEFORE_DOUBT == 0:
            try:
                for root in self._roots:
                    root.kind()
            except StorageError as error:
                raise RunError(
                    f"stopped after {self._failures_in_a_row} failures in a row: {error}"
                ) from None


def _run_part(part: Part[N], _: Result) -> list[N]:
    return [part.call()]


def _finish(split: Split[N], values: list[object], result: Result) -> Outcome[N]:
    return split.finish(result, values)
