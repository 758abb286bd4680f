"""Files that can be read by range.

A source gives them, and so does a stored revision. Readers work on either without knowing which.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from blake3 import blake3

from tensorferry.blob import Blob, Memory, Range, Span
from tensorferry.peeked import Peeked


class Inode(NamedTuple):
    """What tells that a local file was rewritten, even if its size and time were put back."""

    number: int
    hard_links: int
    ctime_ns: int

    def is_rewritten(self, now: "Inode") -> bool:
        # Deleting another hard link to the file moves its ctime too.
        has_lost_a_link = now.number == self.number and now.hard_links < self.hard_links
        return now.ctime_ns != self.ctime_ns and not has_lost_a_link


class Headers(NamedTuple):
    """What a bucket keeps beside an object's bytes, as sorted pairs of a name and a value."""

    standard: tuple[tuple[str, str], ...] = ()  # such as Content-Type
    metadata: tuple[tuple[str, str], ...] = ()  # the user's own

    def differences(self, other: "Headers") -> list[str]:
        """The names whose values differ. A type that only says "bytes" is as good as none."""
        differing = {*self.standard, *self.metadata} ^ {*other.standard, *other.metadata}
        untyped = {("Content-Type", f"{each}/octet-stream") for each in ("application", "binary")}
        return sorted({name for name, _ in differing - untyped})


NO_HEADERS = Headers()


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str  # relative to the root, with forward slashes
    size: int
    version: str = ""  # the ETag or generation; else the size and the time in nanoseconds
    mtime_ns: int | None = None
    mode: int | None = None
    link: str | None = None  # if it is a link inside its root: the way to its file, from its folder
    inode: Inode | None = field(default=None, compare=False)  # from a local `stat`; never stored
    headers: Headers = field(default=NO_HEADERS, compare=False)  # S3's listings leave them out

    def renamed(self, name: str) -> "FileInfo":
        facts = self.size, self.version, self.mtime_ns, self.mode, self.link
        return FileInfo(name, *facts, headers=self.headers)


class File(Blob):
    """One version of one file. A tensor is "carved" if its payload is only slices of files."""

    def __init__(self, info: FileInfo, content: Blob) -> None:
        self.info = info
        self.name = info.name
        self.size = info.size
        self.digest: str | None = None  # known once the file has been fetched
        self._origin = self.content = content

    def keep_peeks(self) -> None:
        """For a file that will be located and then read: request no byte of it twice."""
        if self.content.remote:
            self.content = Peeked(self._origin)

    @property
    def peeked_bytes(self) -> int:
        return self.content.kept_bytes if isinstance(self.content, Peeked) else 0

    def fetch(self) -> None:
        """Read the file once, and serve every later read from memory."""
        if self.digest is None:
            data = self.content.whole()
            self.content = Memory(data)
            self.digest = blake3(data).hexdigest()

    def read(self, offset: int, length: int) -> bytes:
        return self.content.read(offset, length)

    def read_many(self, ranges: Sequence[Range]) -> list[bytes]:
        return self.content.read_many(ranges)

    def peek(self, offset: int) -> bytes:
        return self.content.peek(offset)

    def cuts(self, offset: int, length: int) -> Iterator[Span]:
        return self.content.cuts(offset, length)

    def stream(self) -> Iterator[bytes]:
        return self.content.stream()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle only the file's address, or its fetched bytes would be sent between workers.
        return File, (self.info, self._origin)


class Files(Protocol):
    def open(self, name: str) -> File:
        """Return the named file, or raise `MissingError` or `OutsideError`."""
