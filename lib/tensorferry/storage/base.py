"""What every kind of storage provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorferry.blob import PEEK_BYTES, Blob, Memory, Range
from tensorferry.errors import ChangedError, MissingError, OutsideError, UsageError
from tensorferry.files import File, FileInfo, Headers
from tensorferry.limits import KIB, MIB


@dataclass(frozen=True, slots=True)
class Unlisted:
    """An entry that a listing found but cannot give as a file, such as a broken link."""

    name: str
    reason: str
    holds_bytes: bool = True  # false for a pipe, say: nothing is lost by leaving it
    folder: bool = False  # if true, there may be files below it that were not listed
    vanished: bool = False  # its name was seen, and it was gone a moment later


# What a service states of an object's bytes, each as `algorithm:value` with the value in hex.
Checksums = tuple[str, ...]


class Receipt(NamedTuple):
    """What a storage says that it holds under a name."""

    size: int
    checksums: Checksums = ()


def check_name(name: str) -> str:
    """Refuse a name that could lead out of a root."""
    parts = name.split("/")
    if not parts[0] or not parts[-1] or ".." in parts or "." in parts or "\0" in name:
        raise OutsideError(f"{name!r} is not a relative path that stays inside its root")
    return name


class Storage(ABC):
    """The files below one root. It holds no connection, so it can be sent to a worker."""

    url: str  # canonical, and free of credentials
    remote: bool
    fsync = False

    def __repr__(self) -> str:
        return f"<{self.url}>"

    def origin(self) -> str:
        """The URL that a revision records as its source. It must differ for different roots."""
        return self.url

    def site(self, name: str) -> str | None:
        """Which disk or endpoint holds a file, if one URL can stand for several of those.

        A proxy or a new mount can change the answer, so never use it to tell if a file changed.
        """
        return None

    def real(self, name: str) -> str:
        """Where a name leads, once links are followed."""
        return f"{self.url}/{name}"

    def has_folder(self, name: str) -> bool:
        """Whether a folder exists, if only an empty one. An object store has no such thing."""
        return False

    def place(self) -> str:
        """The URL of what holds the bytes: for `zip://a::s3://b.zip`, that of the zip file."""
        return self.url

    def remember_folders(self) -> None:  # noqa: B027
        """From now on, a folder that has not changed need not be read again to find names in it."""

    def refuse_links_into(self, outputs: Sequence[Storage]) -> None:  # noqa: B027
        """From now on, follow no link into `outputs`, or a run would read what it writes."""

    def use_class(self, storage_class: str | None, below: str) -> None:
        """From now on, give a storage class to the objects below a prefix, and to no others.

        With None, that is the class that the storage's options name, if any.
        """
        if storage_class:
            raise UsageError(f"{self.url} has no storage classes; leave out --storage-class")

    def overlaps(self, other: Storage) -> bool:
        mine, theirs = (f"{each.place().rstrip('/')}/" for each in (self, other))
        return mine.startswith(theirs) or theirs.startswith(mine)

    def open(self, file: str | FileInfo) -> File:
        """Return a file whose reads fail if it changes. A bare name means its current version."""
        info = self.stat(file) if isinstance(file, str) else file
        return File(info, _Pinned(self, info))

    def has(self, name: str) -> bool:
        try:
            self.stat(name)
        except (MissingError, OutsideError):
            return False
        return True

    def headers(self, info: FileInfo) -> Headers:
        """Those of a file that was listed, even if the listing left them out."""
        return info.headers

    def receipt(self, name: str) -> Receipt:
        """Describe an object as it is now, without reading it. It may be cold."""
        return Receipt(self.stat(name).size)

    def is_cold(self, name: str, *, thaw: bool) -> bool:
        """Whether an object cannot be read yet. With `thaw`, ask the service to change that."""
        return False

    @abstractmethod
    def kind(self) -> str | None:
        """What the root is: "file", "folder", or None if nothing is there."""

    @abstractmethod
    def parent(self) -> tuple[Storage, str]:
        """Return the storage of the folder above, and the root's name in it."""

    @abstractmethod
    def scan(self, prefix: str = "") -> Iterator[FileInfo | Unlisted]:
        """Yield the files whose names start with `prefix`, as they are found."""

    @abstractmethod
    def stat(self, name: str) -> FileInfo:
        """Describe a file as it is now, never from a cache."""

    @abstractmethod
    def read(self, info: FileInfo, ranges: Sequence[Range]) -> list[bytes]:
        """Read ranges of exactly this version of a file, or raise `ChangedError`.

        An object that never changes may be given no version. The error then says that it is short.
        """

    @abstractmethod
    def get(self, name: str) -> bytes:
        """Read a small object that never changes."""

    @abstractmethod
    def put(self, objects: Mapping[str, bytes]) -> Mapping[str, Checksums]:
        """Write small objects, each atomically. They may not outlast a power cut until `flush`.

        Return, by name, the checksums that the service has given.
        """

    def put_joined(self, name: str, pieces: Iterable[bytes | memoryview]) -> Checksums:
        """Like `put`, for one big object in pieces. A disk writes each as it comes."""
        return self.put({name: b"".join(pieces)}).get(name, ())

    def put_if_absent(self, objects: Mapping[str, bytes]) -> None:
        """Write, durably, the small objects that are not there. Others may write the same bytes."""
        absent = {name: data for name, data in objects.items() if not self.has(name)}
        self.put(absent)
        self.flush(absent)

    def flush(self, names: Collection[str]) -> None:  # noqa: B027
        """Make objects durable. An object store has done so before it answers."""

    def commit(self, name: str, data: bytes) -> None:
        """Write one small object that is durable before it is visible."""
        self.put({name: data})

    @abstractmethod
    def write(self, file: File, *, overwrite: bool) -> list[str]:
        """Stream a file to its name, with its time, mode and headers where the storage has them.

        Return a warning for each of those that it refuses. If this fails, whatever was there is
        still there. Without `overwrite`, anything at that name raises `ExistsError`.
        """

    def save(self, name: str, data: bytes) -> None:
        """Write a small file, such as a report, and replace any file of that name."""
        self.write(File(FileInfo(name, len(data)), Memory(data)), overwrite=True)

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None:
        """Delete exactly these files. One that is gone already is no error."""

    def remove_version(self, info: FileInfo) -> None:
        """Delete a file if it still has this version. Raises ChangedError or MissingError."""
        now = self.stat(info.name)
        is_rewritten = info.inode and now.inode and info.inode.is_rewritten(now.inode)
        if is_rewritten or now.version != info.version:
            raise ChangedError(f"{self.url}/{info.name} has changed")
        self._remove_if_unchanged(info)

    def _remove_if_unchanged(self, info: FileInfo) -> None:
        """Storage that can make its deletion conditional does so here."""
        self.remove([info.name])

    def link(self, name: str, to: str, *, overwrite: bool) -> None:
        """Make `name` a relative link to the file `to`."""
        raise UsageError(f"{self.url} cannot hold links")

    def remove_empty_folders(self, folder: str) -> None:  # noqa: B027
        """Remove the empty folders at, below and above `folder`. Its top-level folder stays."""

    def make_root(self) -> None:
        """Refuse a root that is a file. Storage that has folders also creates the root."""
        if self.kind() == "file":
            raise UsageError(f"{self.url} is a file, where a folder is needed")


class _Pinned(Blob):
    # On an object store, a shorter read than this takes about as long, so a peek asks for no less.
    _FIRST_WINDOW = 256 * KIB
    _LARGEST_WINDOW = 4 * MIB

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._storage = storage
        self._info = info
        self._last_peek = 0, 0  # where it ended, and its length
        self.size = info.size
        self.remote = storage.remote

    def read(self, offset: int, length: int) -> bytes:
        return self.read_many([(offset, length)])[0]

    def read_many(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._storage.read(self._info, ranges)

    def peek(self, offset: int) -> bytes:
        window = PEEK_BYTES
        if self.remote:  # double the window while each peek starts soon after the last one ended
            end, last = self._last_peek
            window = 2 * last if 0 <= offset - end < last else self._FIRST_WINDOW
            window = min(window, self._LARGEST_WINDOW)
            self._last_peek = offset + window, window
        return self.read(offset, min(window, self.size - offset))
