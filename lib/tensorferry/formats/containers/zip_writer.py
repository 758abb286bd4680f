"""Write a zip of stored entries as one stream, in the exact layout of Glow's own writer.

`zipfile` cannot: it neither aligns an entry's data nor always writes the zip64 end records.
Each CRC follows its entry, so a stream reads the entries once.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from zlib_ng import zlib_ng

from tensorferry.blob import Blob, Blocks, Span, join
from tensorferry.errors import RefusedError
from tensorferry.formats.containers.zip_reader import crc32

_ALIGNMENT = 64
_FLAGS = 0x0808  # a data descriptor follows, and the name is UTF-8
_MAX_16, _MAX_32 = 0xFFFF, 0xFFFFFFFF  # in a field, each means "see the zip64 record"

# Versions, method, time, date and attributes are all zero, so they appear as padding.
_LOCAL = struct.Struct("<4s2xH18xHH")
_CENTRAL = struct.Struct("<4s4xH6xIIIHH10xI")
_END_64 = struct.Struct("<4sQHH8xQQQQ")
_LOCATOR = struct.Struct("<4s4xQI")
_END = struct.Struct("<4s4xHHII2x")


@dataclass(eq=False)
class _Entry:
    name: bytes
    data: Blob
    offset: int  # of its header
    crc: int | None = None  # known once its data has been read

    def _zip64(self) -> bytes:
        large = [n for n in (self.data.size, self.data.size, self.offset) if n >= _MAX_32]
        return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""

    def header(self) -> bytes:
        extra = self._zip64() + b"FB"
        gap = -(self.offset + _LOCAL.size + len(self.name) + len(extra) + 2) % _ALIGNMENT
        extra += gap.to_bytes(2, "little") + b"Z" * gap
        return _LOCAL.pack(b"PK\3\4", _FLAGS, len(self.name), len(extra)) + self.name + extra

    def descriptor(self, crc: int) -> bytes:
        layout = "<4sIQQ" if self._zip64() else "<4sIII"
        return struct.pack(layout, b"PK\7\x08", crc, self.data.size, self.data.size)

    def central(self, crc: int) -> bytes:
        size, offset, extra = min(self.data.size, _MAX_32), min(self.offset, _MAX_32), self._zip64()
        fixed = _CENTRAL.pack(
            b"PK\1\2", _FLAGS, crc, size, size, len(self.name), len(extra), offset
        )
        return fixed + self.name + extra

    def known_crc(self) -> int:
        if self.crc is None:
            self.crc = crc32(self.data)
        return self.crc


class Zip(Blob):
    """A zip of these entries, in this order. A read by range first reads what its CRCs need."""

    def __init__(self, entries: Mapping[str, Blob]) -> None:
        self._entries: list[_Entry] = []
        parts: list[Blob | bytes] = []
        offset = 0
        for name, data in entries.items():
            entry = _Entry(_encoded(name), data, offset)
            header, trailer = entry.header(), len(entry.descriptor(0))
            parts += header, data, Blocks([trailer], partial(_descriptor, entry))
            self._entries.append(entry)
            offset += len(header) + data.size + trailer
        size = sum(len(entry.central(0)) for entry in self._entries)
        directory = Blocks([size], partial(_directory, self._entries))
        self._ending = join([directory, _end_records(len(entries), offset, size)])
        self._view = join([*parts, self._ending])
        self.size = self._view.size

    def read(self, offset: int, length: int) -> bytes:
        return self._view.read(offset, length)

    def peek(self, offset: int) -> bytes:
        return self._view.peek(offset)

    def cuts(self, offset: int, length: int) -> Iterator[Span]:
        return self._view.cuts(offset, length)

    def stream(self) -> Iterator[bytes]:
        # One stream over all the entries lets small ones share reads, and reads run ahead.
        pieces = join(entry.data for entry in self._entries).stream()
        piece = memoryview(b"")
        ready: list[bytes | memoryview] = []
        for entry in self._entries:
            ready.append(entry.header())
            crc, left = 0, entry.data.size
            while left:
                if not piece:
                    yield b"".join(ready)
                    ready, piece = [], memoryview(next(pieces))
                part, piece = piece[:left], piece[left:]
                crc = zlib_ng.crc32(part, crc)
                ready.append(part)
                left -= len(part)
            entry.crc = crc
            ready.append(entry.descriptor(crc))
        yield b"".join([*ready, self._ending.whole()])


def _encoded(name: str) -> bytes:
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        raise RefusedError(f"a zip cannot hold the name {name!r}, which is not UTF-8") from None
    if len(encoded) > _MAX_16 or b"\0" in encoded:
        raise RefusedError(f"a zip cannot hold the name {name[:80]!r}: it is too long or has a NUL")
    return encoded


def _descriptor(entry: _Entry, _: int) -> bytes:
    return entry.descriptor(entry.known_crc())


def _directory(entries: list[_Entry], _: int) -> bytes:
    return b"".join([entry.central(entry.known_crc()) for entry in entries])


def _end_records(count: int, offset: int, size: int) -> bytes:
    made_by, needs = 0x031E, 45  # Unix and version 3.0; version 4.5, which has zip64
    few = min(count, _MAX_16)
    return (
        _END_64.pack(b"PK\6\6", _END_64.size - 12, made_by, needs, count, count, size, offset)
        + _LOCATOR.pack(b"PK\6\7", offset + size, 1)
        + _END.pack(b"PK\5\6", few, few, min(size, _MAX_32), min(offset, _MAX_32))
    )
