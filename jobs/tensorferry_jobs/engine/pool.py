"""Workers that need no scheduler: threads of the driver, or processes that are forked from it.

Importing, starting and stopping Dask takes over a second, which would be half of a short run.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

_FEW_CORES = 4

Worker = Callable[[Callable[[], Any]], Any]  # runs a call, and returns what that gives


class Submitted(Future[Any]):
    release = Future.cancel  # Dask's word

    def __init__(self, call: Callable[[], Any], priority: int, worker: str | None) -> None:
        super().__init__()
        self.call: Callable[[], Any] | None = call  # until it starts
        self.priority = priority
        self.worker = worker  # the one that should run it, and later the one that did


class Pool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.size = len(workers)
        self._changed = threading.Condition()
        self._waiting: list[Submitted] = []
        self._running: dict[str, Submitted] = {}  # by worker
        self._is_closed = False
        for number, worker in enumerate(workers):
            threading.Thread(target=self._feed, args=(str(number), worker), daemon=True).start()

    def submit(self, call: Callable[[], Any], priority: int, worker: str | None) -> Submitted:
        """The call waits for `worker`, unless that one is busy and another has nothing to do."""
        with self._changed:
            self._waiting.append(future := Submitted(call, priority, worker))
            self._changed.notify_all()
        return future

    def close(self, seconds: float) -> None:
        """Start no more calls, and wait this long for those that are under way."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            running = list(self._running.values())
        wait(running, seconds)

    def _feed(self, name: str, worker: Worker) -> None:
        while future := self._take(name):
            call, future.call = future.call, None
            if call and future.set_running_or_notify_cancel():
                try:
                    future.set_result(worker(call))
                except BaseException as error:
                    future.set_exception(error)

    def _take(self, name: str) -> Submitted | None:
        """Wait for a worker's next call. There is none once the pool is closed."""
        with self._changed:
            self._running.pop(name, None)
            while not self._is_closed:
                own = [each for each in self._waiting if each.worker in (None, name)]
                held_up = [each for each in self._waiting if each.worker in self._running]
                if choice := own or held_up:
                    future = self._running[name] = max(choice, key=lambda each: each.priority)
                    future.worker = name
                    self._waiting.remove(future)
                    if self._waiting:  # another may now take what was waiting for this worker
                        self._changed.notify_all()
                    return future
                self._changed.wait()
        return None


def usable_cores() -> int:
    # A container may be allowed fewer cores than it sees. Dask can find that out, but is slow to
    # import, and a few workers too many do no harm.
    if (cores := os.cpu_count() or 1) <= _FEW_CORES:
        return cores
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)
