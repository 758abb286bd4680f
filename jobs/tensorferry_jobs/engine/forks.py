"""Worker processes that are forked from the command, and so start in milliseconds.

Unlike threads, such workers run Python side by side, and the run survives when one crashes.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import get_context, parent_process
from typing import TYPE_CHECKING, Any

from tensorferry_jobs.engine.tasks import logger, pickled
from tensorferry_jobs.engine.tuning import is_ours, tune_process

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


class KilledWorker(Exception):
    """A worker died while it had a call. Dask's own error has the same name."""


def may_fork() -> bool:
    """A lock that another thread holds at a fork stays locked in the child for ever.

    So a run that has reached a bucket cannot fork, since the bucket's client has a thread.
    """
    return is_ours.is_set() and sys.platform == "linux" and threading.active_count() == 1


@contextmanager
def forked(count: int) -> Iterator[list[Fork]]:
    import numcodecs.blosc  # noqa: F401  # once here, and not in each worker

    gc.freeze()  # or each worker's collector would touch, and so copy, all the driver's objects
    with ExitStack() as workers:
        yield [workers.enter_context(closing(Fork())) for _ in range(count)]


@contextmanager
def shielded_from(*signals: int) -> Iterator[None]:
    """Processes that start meanwhile never get these signals, since they inherit the mask.

    A terminal or a batch system signals all of a run's processes, and the driver alone should act.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def prepare_to_spawn() -> None:
    """Call this before `multiprocessing` starts a new Python, as opposed to a fork."""
    from multiprocessing import resource_tracker

    # Otherwise a file named struct.py in the current folder, which may be an archive, would be run.
    os.environ["PYTHONSAFEPATH"] = "1"
    # The tracker frees the locks of stopped workers, and would warn of each.
    sys.warnoptions.append("ignore:resource_tracker")
    # Starting it unblocks signals, so that must not happen inside `shielded_from`.
    resource_tracker.ensure_running()


class Fork:
    """One worker process. Calling this runs a call there; a dead worker is replaced first."""

    def __init__(self) -> None:
        self._start(get_context("fork"))

    def _start(self, context: Any) -> None:
        self._pipe, its_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(its_end,))
        with its_end, shielded_from(signal.SIGINT, signal.SIGTERM):
            self._process.start()

    def __call__(self, call: Callable[[], Any]) -> Any:
        # Look before each call, or a worker that was killed while idle would count against a model.
        if not self._process.is_alive():
            prepare_to_spawn()
            self._start(get_context("spawn"))  # the driver has threads by now, so it cannot fork
        try:
            self._pipe.send(call)
            return self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise KilledWorker from None

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection) -> None:
    tune_process()
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    try:
        while True:
            pipe.send_bytes(pickled(pipe.recv()()))
    except BaseException:  # the driver finds the model that is to blame, and reports it
        logger.debug("a worker failed", exc_info=True)
        os._exit(1)


def _exit_with_driver() -> None:
    """Otherwise a worker would go on writing after its run was killed."""
    if driver := parent_process():
        driver.join()
        os._exit(1)
