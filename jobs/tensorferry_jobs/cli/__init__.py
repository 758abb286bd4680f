"""The command line. Nothing heavy is imported until a command runs."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

import click

from tensorferry.errors import RunError, StorageError, TensorferryError, UsageError
from tensorferry_jobs.cli.commands import GROUPS, tensorferry
from tensorferry_jobs.engine.tuning import tune_process
from tensorferry_jobs.report.terminal import printable

BAD_MODELS, WRONG_USAGE, UNFINISHED = 1, 2, 3
_SIGNALLED = 128
_QUESTIONS = GROUPS["Look inside"]  # these write nothing, so nothing of theirs is left half done


class _Stopped(BaseException):
    pass


def execute(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    words = sys.argv[1:] if arguments is None else arguments
    try:
        return int(tensorferry.main(arguments, "tensorferry", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        if words and words[0] == "verify" and "unexpected extra argument" in error.message:
            _say("To compare with the originals: tensorferry verify STORE --source SOURCE")
        # A command line that cannot be parsed must not leave an old `--deletable` list in force.
        if words and words[0] in ("verify", "run"):
            from tensorferry_jobs.cli.running import withdraw_lists

            withdraw_lists(words)
        return WRONG_USAGE
    except (OSError, TensorferryError) as error:  # an OSError may be a full temporary folder
        _say(f"error: {error}")
        if isinstance(error, RunError) and not (words and words[0] in _QUESTIONS):
            _say("What was finished is kept. Once that is put right, run the same command again.")
        if isinstance(error, UsageError):
            return WRONG_USAGE
        return UNFINISHED if isinstance(error, OSError | RunError | StorageError) else BAD_MODELS


def main() -> NoReturn:
    # Python has no `sys.stderr` if it was started with that closed, as some schedulers do.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    tune_process()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    sys.unraisablehook = _stop_again
    try:
        code = execute()
    except _Stopped as stopped:
        _say("Stopped. What was finished is kept. Run the same command again to go on.")
        code = _SIGNALLED + stopped.args[0]
    if code >= UNFINISHED:  # exit at once: threads may be deep in tasks that nobody awaits
        sys.stdout.flush()
        os._exit(code)
    gc.freeze()  # without this, Python's collector looks at every object once more as it exits
    sys.exit(code)


def _stop(number: int, _: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise _Stopped(number)


def _stop_again(dropped: "sys.UnraisableHookArgs") -> None:
    """A signal can arrive inside a finalizer, where Python drops whatever is raised."""
    if isinstance(dropped.exc_value, _Stopped):
        number = dropped.exc_value.args[0]
        signal.signal(number, _stop)
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
    else:
        sys.__unraisablehook__(dropped)


def _say(message: str) -> None:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)
