"""Overlap calls that wait, or that release the GIL, inside one task."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_IN_FLIGHT = 16


def prefetch(function: Callable[[T], R], items: Iterable[T], depth: int) -> Iterator[R]:
    """Like `map`, with up to `depth` calls running ahead of the consumer."""
    # A pool of its own, since calls nest and a shared pool could wait on itself.
    with ThreadPoolExecutor(depth) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def overlap(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `function` on every item at once, as far as that is polite to a server."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        return list(pool.map(function, items))


def batched(items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Group consecutive items so that each group's sizes fit the budget, or it has one item."""
    group: list[T] = []
    total = 0
    for item in items:
        if group and total + size(item) > budget:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group
