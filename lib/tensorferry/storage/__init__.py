"""Listing, ranged reads and all-or-nothing writes. No other package touches files or fsspec."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tensorferry.errors import UsageError
from tensorferry.storage.base import Checksums, Receipt, Storage, Unlisted, check_name
from tensorferry.storage.local import LocalStorage
from tensorferry.storage.redact import redact

__all__ = [
    "Checksums",
    "Location",
    "Options",
    "Receipt",
    "Storage",
    "Unlisted",
    "check_name",
    "connect",
    "redact",
]

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][\w+.:-]+)://")
_MISTYPED = re.compile(r"(s3a?|gs|gcs|az|abfss?|https?|hf)(?::(?!//)/?|//)", re.IGNORECASE)


def connect(
    location: Location, options: Options = None, *, follow_links: bool = False, fsync: bool = True
) -> Storage:
    """Return the storage rooted at a path or an fsspec URL, without touching it."""
    text = os.fspath(location)
    if not text:
        raise UsageError("a location is empty; give a path or a URL")
    # "s3:/x" and "s3//x" would be taken for local folders.
    if (typo := _MISTYPED.match(text)) and (":" in typo[0] or not os.path.isdir(typo[1])):
        raise UsageError(f"a location starts with {typo[0]!r}; did you mean {typo[1]}://...?")
    match = _URL.match(text)
    protocol = match[1].lower() if match else "file"
    path = text[match.end() :] if match else text
    if protocol in ("file", "local"):
        return LocalStorage(path, follow_links=follow_links, fsync=fsync)
    return _connect_remote(protocol, path, options or {})


def _connect_remote(protocol: str, path: str, options: Mapping[str, Any]) -> Storage:
    # fsspec is imported only by runs that need it, and a client only by its first request.
    from tensorferry.storage import azure, gcs, generic, hub, s3, web

    match protocol:
        case "s3" | "s3a":
            return s3.S3Storage(path, options)
        case "gs" | "gcs":
            return gcs.GcsStorage(path, options)
        case "az" | "abfs" | "abfss":
            return azure.AzureStorage(path, options)
        case "http" | "https":
            return web.WebStorage(f"{protocol}://{path}", options)
        case "hf" if not path.startswith("buckets/"):
            return hub.HubStorage(path, options)
    return generic.GenericStorage(f"{protocol}://{path}", options)
