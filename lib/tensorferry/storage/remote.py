"""Any fsspec file system, used only in ways that are safe on all of them.

Names never reach a call that expands globs, listings are never cached, the length of every read
is checked, and nothing is published unless it was written to the end.
"""

from __future__ import annotations

import copy
import posixpath
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec

from tensorferry.blob import Range
from tensorferry.errors import (
    ChangedError,
    DeniedError,
    ExistsError,
    MissingError,
    RunError,
    StorageError,
    TensorferryError,
    UsageError,
)
from tensorferry.files import File, FileInfo
from tensorferry.limits import KIB, MIB
from tensorferry.storage.base import Storage, Unlisted, check_name
from tensorferry.storage.redact import redact
from tensorferry.threads import overlap

T = TypeVar("T")

# Ranges this close are fetched as one: the gap costs less than another round trip.
_JOINED_GAP = 128 * KIB
_JOINED_BYTES = 16 * MIB
_RETRY_PAUSES = (0.2, 1.0)  # seconds

_TAG_FIELDS = ("ETag", "etag", "generation", "blob_id")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "created")


class TransientError(StorageError):
    """A fault that the client library did not retry, and that may pass."""


class RemoteStorage(Storage):
    remote = True
    extra: str | None = None  # the extra of tensorferry that installs the client

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._full_url = url
        self._options = dict(options)
        self.url = redact(url).rstrip("/")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_connection"}

    @cached_property
    def _connection(self) -> tuple[Any, str]:
        try:
            fs, root = fsspec.core.url_to_fs(self._full_url, **self._fsspec_options())
        except ImportError as error:
            hint = f"install it with: pip install 'tensorferry[{self.extra}]'"
            cause = f"the client is missing; {hint}" if self.extra else error
            raise UsageError(f"{self.url}: {cause}") from None
        except (TypeError, ValueError) as error:
            raise UsageError(redact(f"{self.url}: {error}", self._options)) from None
        return fs, root.rstrip("/")

    def _fsspec_options(self) -> dict[str, Any]:
        return {**self._options, "use_listings_cache": False}

    @property
    def _fs(self) -> Any:
        return self._connection[0]

    def _path(self, name: str) -> str:
        root = self._connection[1]
        return f"{root}/{check_name(name)}" if name else root

    def _call(self, name: str, request: Callable[[], T], *, retry: bool = True) -> T:
        """Make a request about one name, and turn the client's errors into ours."""
        pauses = list(_RETRY_PAUSES if retry else ())
        while True:
            try:
                return request()
            except TensorferryError:
                raise
            except Exception as error:
                # Clients' errors may print signed URLs, and some cannot be pickled.
                kind = self._classify(error)
                if kind is not TransientError or not pauses:
                    subject = f"{self.url}/{name}" if name else self.url
                    cause = _CAUSES.get(kind) or f"{error or type(error).__name__}"
                    raise kind(f"{subject}: {redact(cause, self._options)}") from None
            time.sleep(pauses.pop(0))

    def _classify(self, error: Exception) -> type[TensorferryError]:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return MissingError
        if isinstance(error, FileExistsError):
            return ExistsError
        if isinstance(error, ConnectionRefusedError):
            return RunError
        return DeniedError if isinstance(error, PermissionError) else TransientError

    def kind(self) -> str | None:
        try:
            found = self._call("", lambda: self._fs.info(self._path("")))
        except MissingError:
            return None
        return "folder" if found["type"] == "directory" else "file"

    def parent(self) -> tuple[Storage, str]:
        parent = copy.copy(self)
        parent._full_url, _, name = self._full_url.rstrip("/").rpartition("/")
        parent.url = self.url.rpartition("/")[0]
        return parent, name

    def scan(self, prefix: str = "") -> Iterator[FileInfo | Unlisted]:
        # Folder by folder, since fsspec's `find` and `walk` take a refused folder for an empty one.
        top = prefix.rpartition("/")[0]
        pending = [top]
        while pending:
            folder = pending.pop()
            try:
                found = self._call(folder, partial(self._fs.ls, self._path(folder), detail=True))
            except StorageError as error:
                if folder != top:
                    yield Unlisted(folder, f"the folder cannot be listed: {error}", folder=True)
                elif not isinstance(error, MissingError):
                    raise
                continue
            for entry in sorted(found, key=lambda entry: entry["name"]):
                path = entry["name"].rstrip("/")
                name = posixpath.join(folder, posixpath.basename(path))
                if path.strip("/") == self._path(folder).strip("/") or not name.startswith(prefix):
                    continue  # some file systems list a folder inside itself
                if entry["type"] == "directory":
                    pending.append(name)
                elif entry["type"] == "file":
                    yield file_info(name, entry)
                else:
                    yield Unlisted(name, f"it is not a file but a {entry['type']}")

    def stat(self, name: str) -> FileInfo:
        found = self._call(name, lambda: self._fs.info(self._path(name)))
        if found["type"] != "file":
            raise MissingError(f"{self.url}/{name}: not a file")
        return file_info(name, found)

    def read(self, info: FileInfo, ranges: Sequence[Range]) -> list[bytes]:
        # An empty range is never sent: s3fs would answer it with the whole object.
        requests = _joined([each for each in ranges if each[1]])
        bodies = overlap(partial(self._read_exactly, info), requests)
        self._confirm_version(info)
        starts = [offset for offset, _ in requests]
        pieces = []
        for offset, length in ranges:
            index = bisect_right(starts, offset) - 1
            start = offset - starts[index] if length else 0
            pieces.append(bodies[index][start : start + length] if length else b"")
        return pieces

    def _read_exactly(self, info: FileInfo, request: Range) -> bytes:
        body = self._call(info.name, lambda: self._read_range(info, *request))
        if len(body) != request[1]:
            self._confirm_version(info)
            raise StorageError(
                f"{self.url}/{info.name}: asked for {request[1]:,} bytes and got {len(body):,}"
            )
        return body

    def _read_range(self, info: FileInfo, offset: int, length: int) -> bytes:
        return bytes(self._fs.cat_file(self._path(info.name), start=offset, end=offset + length))

    def _confirm_version(self, info: FileInfo) -> None:
        """Stand in for a conditional read, on storage that has none."""
        if self.stat(info.name).version != info.version:
            raise ChangedError(f"{self.url}/{info.name}: {_CAUSES[ChangedError]}")

    def get(self, name: str) -> bytes:
        return bytes(self._call(name, lambda: self._fs.cat_file(self._path(name))))

    def put(self, objects: Mapping[str, bytes]) -> None:
        overlap(lambda name: self._put(name, objects[name]), list(objects))

    def _put(self, name: str, data: bytes) -> None:
        self.save(name, data)

    def write(self, file: File, *, overwrite: bool) -> None:
        self._call(file.name, lambda: self._upload(file, overwrite))

    def remove(self, names: Sequence[str]) -> None:
        def remove_one(name: str) -> None:
            with suppress(MissingError):
                self._remove(name)

        overlap(remove_one, names)

    def _remove(self, name: str) -> None:
        self._call(name, lambda: self._fs.rm_file(self._path(name)))  # `rm` would expand globs

    def _upload(self, file: File, overwrite: bool) -> None:
        path = self._path(file.name)
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        # Not `with`: leaving that block by an exception would publish the partial file.
        stream = self._fs.open(path, "wb", autocommit=False)
        self._fs.transaction.files.clear()  # or fsspec holds on to the stream for ever
        try:
            for piece in file.stream():
                stream.write(piece)
            if not overwrite and self._fs.exists(path):
                raise FileExistsError
            stream.close()
            stream.commit()
        except BaseException:
            with suppress(Exception):
                stream.discard()
            with suppress(AttributeError):
                stream.closed = True  # or garbage collection closes, and so publishes, it
            raise


_CAUSES: dict[type[TensorferryError], str] = {
    MissingError: "no such file",
    ExistsError: "it already exists",
    ChangedError: "it changed while it was read; run again",
}


def file_info(name: str, entry: Mapping[str, Any]) -> FileInfo:
    """Describe a file from what a listing or `info` says, whichever names it uses."""
    when = next((entry[field] for field in _TIME_FIELDS if entry.get(field)), None)
    seconds = when.timestamp() if isinstance(when, datetime) else when
    mtime_ns = round(seconds * 1e6) * 1000 if isinstance(seconds, int | float) else None
    tag = next((entry[field] for field in _TAG_FIELDS if entry.get(field)), None)
    version = str(tag) if tag else f"{entry['size']}-{mtime_ns or when}"
    return FileInfo(name, entry["size"], version, mtime_ns)


def _joined(ranges: Sequence[Range]) -> list[Range]:
    """Cover the ranges with fewer, sorted ones. Each lies in the last that starts by its start."""
    joined: list[Range] = []
    for offset, length in sorted(ranges):
        if joined:
            start, size = joined[-1]
            gap = offset - (start + size)
            if gap < 0 or (gap <= _JOINED_GAP and offset + length - start <= _JOINED_BYTES):
                joined[-1] = start, max(size, offset + length - start)
                continue
        joined.append((offset, length))
    return joined
