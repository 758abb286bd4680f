"""The command, as a process of its own."""

import contextlib
import subprocess
import sys
import time

import psutil

COMMAND = [sys.executable, "-m", "tensorferry_jobs"]


def start(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def finish(process):
    """Return the exit code, standard output and standard error."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, out, err


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert process is None or process.poll() is None, finish(process)
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers_of(process):
    """The worker processes that a process of ours has started."""
    found, driver = [], psutil.Process(process.pid)
    for child in driver.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            # Dask's workers are children of its fork server. The others are forks of the driver.
            if child.ppid() != driver.pid or child.cmdline() == driver.cmdline():
                found.append(child)
    return found
