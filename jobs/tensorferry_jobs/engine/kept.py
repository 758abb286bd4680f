"""What tasks had found when they asked the gate, in case they run again in the same process."""

import threading
import uuid

from tensorferry.limits import MIB

_MOST_BYTES = 192 * MIB  # in all. A task may wait for long, or go on in another worker
_LEAST_BYTES = MIB  # that one value counts for, which bounds their number

_values: dict[str, tuple[object, int]] = {}  # by token, with its size; the oldest comes first
_lock = threading.Lock()


def keep(value: object, size: int) -> str:
    """Return the token for `take`, or "" if the value is too big. The oldest values make room."""
    if size > _MOST_BYTES:
        return ""
    token = uuid.uuid4().hex
    with _lock:
        _values[token] = value, max(size, _LEAST_BYTES)
        while sum(each for _, each in _values.values()) > _MOST_BYTES:
            del _values[next(iter(_values))]
    return token


def take(token: str) -> object:
    """The value, or None if it was dropped or is in another process."""
    with _lock:
        return _values.pop(token, (None, 0))[0]
