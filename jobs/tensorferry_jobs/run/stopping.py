"""Put off a stop by Ctrl-C or SIGTERM until some work that cannot be undone has been reported."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_deferred() -> Iterator[None]:
    """The first signal takes effect on leaving. A second one takes effect at once."""
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    # None stands for a handler that was not set from Python, and so could not be put back.
    handlers = {
        each: handler
        for each in numbers
        if (handler := signal.getsignal(each)) not in (None, signal.SIG_IGN)
    }
    received: list[int] = []

    def put_back() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        put_back()

    for number in handlers:
        signal.signal(number, note)
    try:
        yield
    finally:
        if not received:
            put_back()
    if received:
        signal.raise_signal(received[0])
