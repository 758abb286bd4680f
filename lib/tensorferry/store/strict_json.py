"""JSON that any parser accepts: UTF-8, with no NaN and no half of a surrogate pair."""

import json
import math
from typing import Any

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def dumps(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value).encode()
    except ValueError:
        return _ENCODER.encode(spelled_out(value)).encode()


def spelled_out(value: Any) -> Any:
    """Replace what strict JSON cannot hold by text that describes it."""
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return str(value)
        case dict():
            return {spelled_out(key): spelled_out(item) for key, item in value.items()}
        case list() | tuple():
            return [spelled_out(item) for item in value]
    return value
