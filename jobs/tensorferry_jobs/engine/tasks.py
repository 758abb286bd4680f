"""Tasks, and how a worker runs a batch of them."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import cloudpickle

from tensorferry.errors import DamagedError, RunError, SkippedError, TensorferryError, UsageError
from tensorferry.limits import MIB
from tensorferry.storage import redact
from tensorferry.threads import batched, overlap_tasks
from tensorferry_jobs.engine import kept
from tensorferry_jobs.report.results import Result

logger = logging.getLogger("tensorferry")

_SMALLEST_PART, _LARGEST_PART, _PARTS_WANTED = 48 * MIB, 256 * MIB, 8


T = TypeVar("T")
V = TypeVar("V")
N = TypeVar("N", covariant=True)  # what a task gives the driver: results, and its job's own notes


@dataclass(eq=False)
class Part(Generic[V]):
    call: Callable[[], V]
    size: int


@dataclass(eq=False)
class Split(Generic[N]):
    """A big model's work, for many workers. `finish` gets the result and what the parts gave."""

    result: Result
    parts: Sequence[Part[Any]]
    finish: Callable[[Result, list[Any]], Outcome[N]]
    give_up: Callable[[], None] | None = None  # the driver calls it once `finish` cannot succeed


class Question:
    """What a task gives if it needs an answer from the engine's gate."""

    def __init__(self, subject: object, found: object = None, found_bytes: int = 0) -> None:
        """`found` stays on the worker. The task may get it back, and so spare finding it again."""
        self.subject = subject
        self.token = "" if found is None else kept.keep(found, found_bytes)


def resume(call: Callable[..., T], answer: object, token: str, *results: Result) -> T:
    """Run a task again, now that its question has an answer."""
    if (found := kept.take(token)) is None:
        return call(*results, answer=answer)
    return call(*results, answer=answer, found=found)


Outcome = Sequence[N] | Split[N] | Question


@dataclass(eq=False)
class Task(Generic[N]):
    """Work on one model, or on a few that depend on each other. It must be safe to run twice.

    `call` gets the results to fill in. If it raises, every result ends with that error.
    """

    call: Callable[..., Outcome[N]]
    results: Sequence[Result]
    size: int = 0  # roughly, the bytes that it reads
    fallback: Callable[..., Outcome[N]] | None = None  # replaces a call that kills every worker


class Sealed:
    """A function, pickled once. The driver and the scheduler pass it on without opening it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._pickled = pickled(function)

    def __call__(self, *arguments: Any) -> Any:
        return pickle.loads(self._pickled)(*arguments)

    def __repr__(self) -> str:
        return "<tensorferry>"  # Dask shows this text, and the function may hold credentials


def pickled(value: object) -> bytes:
    """cloudpickle is slower. Only a lambda, or a class of the user's own script, needs it."""
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        if b"__main__" not in (data := pickle.dumps(value, pickle.HIGHEST_PROTOCOL)):
            return data
    return bytes(cloudpickle.dumps(value))


@dataclass(eq=False)
class Failure:
    """What a task gives in place of its outcome, if it raised."""

    results: Sequence[Result]


def parts_of(
    call: Callable[[list[T]], V], items: Iterable[T], size: Callable[[T], int], total: int
) -> list[Part[V]]:
    """Share the items of a model of `total` bytes out among parts.

    A part is small enough that a modest model keeps every worker busy, and at most a second's work.
    """
    budget = min(max(total // _PARTS_WANTED, _SMALLEST_PART), _LARGEST_PART)
    return [
        Part(partial(call, each), sum(map(size, each))) for each in batched(items, size, budget)
    ]


def now_or_split(
    result: Result,
    parts: Sequence[Part[V]],
    finish: Callable[[Result, list[V]], Outcome[N]],
    give_up: Callable[[], None] | None = None,
) -> Outcome[N]:
    """Run a single part here. Hand several back to the driver, to be spread over the workers."""
    if len(parts) > 1:
        sealed = [Part(Sealed(each.call), each.size) for each in parts]
        return Split(result, sealed, Sealed(finish), give_up and Sealed(give_up))
    return finish(result, [part.call() for part in parts])


@contextmanager
def guarded(*results: Result) -> Iterator[None]:
    """Record any error in the results. A RunError or a UsageError stops the run instead."""
    try:
        yield
    except (RunError, UsageError):
        raise
    except Exception as error:
        cause = str(error)
        if not isinstance(error, TensorferryError):
            logger.debug("a task failed", exc_info=True)
            cause = redact(f"unexpected {type(error).__name__}: {error}")
        for result in results:
            if isinstance(error, SkippedError):
                result.end("skipped", cause)
            else:
                result.end("damaged" if isinstance(error, DamagedError) else "failed", cause)


@dataclass(eq=False)
class Finished:
    """What a batch gives: an outcome for each task, or None for one that did not end."""

    outcomes: list[Outcome[object] | Failure | None] = field(default_factory=list)
    fatal: str | None = None  # why the whole run must stop


class Batch:
    """The tasks that one Dask task runs."""

    def __init__(self, tasks: Sequence[Task[object]], overlapped: bool) -> None:
        self._tasks = tasks
        self._overlapped = overlapped

    def __call__(self) -> Finished:
        finished = Finished()

        def attempt(task: Task[object]) -> Outcome[object] | Failure | None:
            if finished.fatal:
                return None
            try:
                with guarded(*task.results):
                    return task.call(*task.results)
            except (RunError, UsageError) as error:
                finished.fatal = str(error)
                return None
            return Failure(task.results)

        run = overlap_tasks if self._overlapped else map
        finished.outcomes = list(run(attempt, self._tasks))
        return finished
