"""Keep credentials out of messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_USER_INFO = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")
_SECRET_OPTION = re.compile(r"key|secret|token|passw|credential|connection_string|auth", re.I)


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Remove URLs' passwords and signed queries, and the values of secret storage options."""
    for secret in _secrets(options or {}):
        text = text.replace(secret, "***")
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(name):
            yield value
