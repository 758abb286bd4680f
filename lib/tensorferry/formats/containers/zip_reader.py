"""A zip whose entries are blobs. A stored entry is a range of the file, so it can be carved."""

from __future__ import annotations

import re
import struct
import threading
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zlib_ng import zlib_ng

from tensorferry import limits
from tensorferry.blob import (
    PEEK_BYTES,
    PIECE_BYTES,
    Blob,
    BlobReader,
    BlockCache,
    Blocks,
    Span,
    View,
    block_sizes,
    join,
    read_all,
)
from tensorferry.errors import DamagedError
from tensorferry.formats.containers.zip_methods import METHODS, Decompressor

# bzip2 and LZMA can pack zeros far tighter than deflate can. All such entries of a zip may hold
# this much more than deflate could have fitted in their place.
MAX_EXCESS_INFLATED_BYTES = limits.GIB

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature; the lengths of the name and the extras
_ENCRYPTED = 1  # a flag
_MAX_DEFLATE_RATIO = 1032
_INPUT_BYTES = 256 * limits.KIB
_SMALL_ENTRY_BYTES = 256 * limits.KIB
# Folder entries, and the files that macOS, Windows and jar add to a zip.
_LITTER = re.compile(r"(?:\A|[/\\])(?:\.DS_Store|Thumbs\.db|desktop\.ini|META-INF/MANIFEST\.MF|)\Z")
# macOS keeps the attributes of `a/b` in `__MACOSX/a/._b`, or in `a/._b` on a foreign disk.
_ATTRIBUTES = re.compile(r"(__MACOSX[/\\])?(.*[/\\]|)\._([^/\\]*)", re.S)


@dataclass(eq=False)
class Entry:
    name: str
    blob: Blob
    crc: int
    deflated_size: int | None = None  # its compressed size, by any method; None if it is stored
    _checked: bool = False

    def check(self) -> None:
        """Read the entry once, and raise DamagedError if its CRC is wrong."""
        if not self._checked:
            self._compare(crc32(self.blob))

    def read(self, limit: int) -> bytes:
        """Return the checked bytes of an entry that may be at most `limit` long."""
        limits.enforce(self.blob.size, limit, f"bytes in zip entry {self.name!r}")
        data = self.blob.whole()
        self._compare(zlib_ng.crc32(data))
        return data

    def _compare(self, crc: int) -> None:
        if crc != self.crc:
            raise DamagedError(f"zip entry {self.name!r} has a wrong CRC")
        self._checked = True


def crc32(blob: Blob) -> int:
    crc = 0
    for piece in blob.stream():
        crc = zlib_ng.crc32(piece, crc)
    return crc


def _is_litter(name: str, names: set[str]) -> bool:
    if match := _ATTRIBUTES.fullmatch(name):
        return bool(match[1]) or match[2] + match[3] in names
    return bool(_LITTER.search(name))


class Archive:
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._cache = BlockCache()
        self._decompressed = BlockCache()  # for the methods that cannot go back
        try:
            infos = zipfile.ZipFile(_DirectoryReader(blob)).infolist()
        except (
            zipfile.BadZipFile,
            OSError,
            ValueError,
            NotImplementedError,
            struct.error,
        ) as error:
            raise DamagedError(f"not a whole zip: {error}") from None
        names = {info.filename for info in infos}
        self._infos = [info for info in infos if not _is_litter(info.filename, names)]
        self.names = [info.filename for info in self._infos]  # of files, in the directory's order
        # More than 0 if other bytes come first, as when several zips lie end to end.
        self.start = min((info.header_offset for info in infos), default=0)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Every file by name, in a zip where no name may occur twice."""
        seen: set[str] = set()
        for name in self.names:
            if name in seen:
                raise DamagedError(f"zip entry {name!r} occurs twice")
            seen.add(name)
        return self.last_entries

    @cached_property
    def last_entries(self) -> dict[str, Entry]:
        """Every file by name. Where a name occurs twice the last wins, as it does in `zipfile`.

        This reads each entry's header, and none of their data.
        """
        blob = self._blob
        infos = list({info.filename: info for info in self._infos}.values())
        excess = sum(
            max(0, info.file_size - min(info.compress_size, blob.size) * _MAX_DEFLATE_RATIO)
            for info in infos
            if info.compress_type in METHODS
        )
        limits.enforce(excess, MAX_EXCESS_INFLATED_BYTES, "bytes of extreme inflation in the zip")
        heads = read_all([blob.slice(i.header_offset, _LOCAL_HEADER.size) for i in infos])
        entries: dict[str, Entry] = {}
        for info, head in zip(infos, heads, strict=True):
            signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(head)
            if signature != b"PK\3\4":
                raise DamagedError(f"zip entry {info.filename!r} has no header")
            start = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
            content = self._content(info, blob.slice(start, info.compress_size))
            deflated = None if info.compress_type == zipfile.ZIP_STORED else info.compress_size
            entries[info.filename] = Entry(info.filename, content, info.CRC, deflated)
        if sum(info.compress_size for info in infos) > blob.size:
            raise DamagedError("the zip's entries overlap")
        return entries

    def _content(self, info: zipfile.ZipInfo, stored: Blob) -> Blob:
        subject = f"zip entry {info.filename!r}"
        method = info.compress_type
        if info.flag_bits & _ENCRYPTED:
            raise DamagedError(f"{subject} is encrypted")
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, *METHODS):
            raise DamagedError(f"{subject} is neither stored nor deflated, nor bzip2 or LZMA")
        if method == zipfile.ZIP_STORED and info.file_size == stored.size:
            return stored
        if method == zipfile.ZIP_STORED or (
            method == zipfile.ZIP_DEFLATED and info.file_size > stored.size * _MAX_DEFLATE_RATIO
        ):
            raise DamagedError(f"{subject} cannot hold the {info.file_size:,} bytes that it claims")

        def inflated(size: int) -> Blob:
            sizes = block_sizes(size, PIECE_BYTES)
            if method == zipfile.ZIP_DEFLATED:
                return Blocks(sizes, _Inflater(subject, stored, sizes), self._cache)
            load = Decompressor(subject, method, stored, sizes, self._decompressed)
            return Blocks(sizes, load, self._cache)

        whole = inflated(info.file_size)
        if whole.size <= _SMALL_ENTRY_BYTES:
            return whole
        # The head is inflated on its own, or reading a header would inflate a block of weights.
        return join([inflated(PEEK_BYTES), whole.slice(PEEK_BYTES, whole.size - PEEK_BYTES)])


class Window:
    """The last bytes that were peeked at, shared so that small neighbours cost one read."""

    def __init__(self) -> None:
        self._last: tuple[Blob | None, int, bytes] = None, 0, b""

    def over(self, blob: Blob) -> Blob:
        """The same bytes, for a walk. Slices of it are slices of the blob, so they stay carved."""
        return _Windowed(blob, self)

    def peek(self, span: Span) -> bytes:
        blob, start, data = self._last
        if blob is not span.blob or not start <= span.offset < start + len(data):
            start, data = span.offset, span.blob.peek(span.offset)
            self._last = span.blob, start, data
        return data[span.offset - start : span.offset - start + min(span.length, PEEK_BYTES)]


class _Windowed(Blob):
    def __init__(self, blob: Blob, window: Window) -> None:
        self._blob, self._window = blob, window
        self.size = blob.size

    def read(self, offset: int, length: int) -> bytes:
        return self._blob.read(offset, length)

    def slice(self, offset: int, length: int) -> View:
        return self._blob.slice(offset, length)

    def peek(self, offset: int) -> bytes:
        spans = self.slice(offset, self.size - offset).spans
        return self._window.peek(spans[0]) if spans else b""


class _DirectoryReader(BlobReader):
    def read(self, size: int | None = -1) -> bytes:
        limits.enforce(size or 0, limits.MAX_ZIP_DIRECTORY_BYTES, "bytes of zip directory")
        data = super().read(size)
        limits.enforce(data.count(b"PK\1\2"), limits.MAX_ZIP_ENTRIES, "zip entries")
        return data


class _Inflater:
    """Inflates any block of a deflate stream, from the nearest state that it has passed."""

    def __init__(self, subject: str, stored: Blob, sizes: list[int]) -> None:
        self._subject, self._stored, self._sizes = subject, stored, sizes
        self._states: list[tuple[Any, int]] = []  # after each block: zlib's, and the input offset
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Inflater, (self._subject, self._stored, self._sizes)

    def __call__(self, index: int) -> bytes:
        with self._lock:
            for earlier in range(len(self._states), index):
                self._inflate(earlier)
            return self._inflate(index)

    def _inflate(self, index: int) -> bytes:
        state, at = self._states[index - 1] if index else (zlib.decompressobj(-zlib.MAX_WBITS), 0)
        state = state.copy()
        pieces, left = [], self._sizes[index]
        while left:
            data = self._stored.read(
                at, min(_INPUT_BYTES, left + PEEK_BYTES, self._stored.size - at)
            )
            try:
                piece = state.decompress(data, left)
            except zlib.error as error:
                raise DamagedError(f"{self._subject} does not inflate: {error}") from None
            if (state.eof and len(piece) < left) or not (data or piece):
                raise DamagedError(f"{self._subject} is shorter than the zip's directory says")
            at += len(data) - len(state.unconsumed_tail)
            pieces.append(piece)
            left -= len(piece)
        if index == len(self._states) < len(self._sizes) - 1:
            self._states.append((state, at))
        return b"".join(pieces)
