"""Settings for processes that are wholly ours: the command, and the workers that it starts."""

import ctypes
import gc
import logging
import os
import sys
import threading
import warnings
from contextlib import suppress

from tensorferry.limits import MIB

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8

is_ours = threading.Event()  # unset in a user's program, which we must neither tune nor fork


def tune_process() -> None:
    is_ours.set()
    if os.environ.get("TENSORFERRY_DEBUG"):
        logging.basicConfig()
        logging.getLogger("tensorferry").setLevel(logging.DEBUG)
    else:  # the libraries log tracebacks, and whole URLs, of faults that the report explains
        logging.disable()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy starts one for each core, unused
    # A model's thousands of small objects are freed without the collector. At Python's defaults,
    # it spends a fifth of a run looking at them.
    gc.set_threshold(200_000, 20, 100)
    # After each system call, a thread that writes small files waits this long for the GIL.
    sys.setswitchinterval(0.0005)
    # Left alone, glibc hands each chunk's buffers back to the kernel, and faults them in again.
    with suppress(AttributeError):  # other C libraries have no such call
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
        mallopt(_M_TOP_PAD, 64 * MIB)
        # With an arena for each thread, every one of them would keep its own freed buffers.
        mallopt(_M_ARENA_MAX, 1)
