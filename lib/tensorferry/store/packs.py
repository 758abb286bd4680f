"""A pack: an uncompressed zip that is a Zarr hierarchy of whole arrays.

Its directory is only for stock readers. A record says where each chunk lies, so tensorferry reads
by range. Nothing in a pack is one model's own: an array's path is its number, and it has no
attributes. So any model can borrow it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from blake3 import blake3
from zlib_ng import zlib_ng

from tensorferry.blob import Range
from tensorferry.errors import CorruptError
from tensorferry.limits import MIB
from tensorferry.storage import Storage
from tensorferry.store.frames import Frame
from tensorferry.store.objects import METADATA, Array, Home, Object, digest, group_json

PACK_BYTES = 64 * MIB  # a pack ends once it has this many, and takes no array that is bigger
PACK_SUFFIX = ".zip"

Encoded = tuple[Array, Sequence[Frame]]  # an array, and the frames of its chunks

_MOST_ENTRIES = 60_000  # a zip with more than 65,535 needs the zip64 extension
# Version 2.0, no flags, stored, and the first day that a zip can name; then the CRC and the sizes.
_FIXED = struct.pack("<5H", 20, 0, 0, 0, 0x21)
_SIZES = struct.Struct("<3IHH")
_LOCAL, _CENTRAL, _END = b"PK\3\4", b"PK\1\2\x14\0", b"PK\5\6"
_HEADER_BYTES = len(_LOCAL + _FIXED) + _SIZES.size


def _facts(name: bytes, data: bytes | memoryview) -> bytes:
    """What an entry's own header and its line in the directory have in common."""
    return _FIXED + _SIZES.pack(zlib_ng.crc32(data), len(data), len(data), len(name), 0)


def _names(path: str, array: Array) -> list[bytes]:
    """An array's entries: its metadata, and then its chunks."""
    suffixes = [METADATA, *(chunk.key.rpartition("/")[2] for chunk in array.chunks())]
    return [f"{path}/{suffix}".encode() for suffix in suffixes]


def put(storage: Storage, key: str, arrays: Iterator[Encoded]) -> tuple[Object, dict[str, Home]]:
    """Write a pack, taking arrays until it is full. Return it, and each array's home by its key."""
    builder = _Builder()
    checksums = storage.put_joined(key, builder.pieces(arrays))
    pack = Object(key, builder.size, builder.hasher.hexdigest(), builder.tail, checksums)
    placed = builder.arrays.items()
    return pack, {
        name: Home(path, (pack,), region, spans) for name, (path, region, spans) in placed
    }


class _Builder:
    """Gives a pack's bytes as its arrays come, and notes where each went."""

    tail: tuple[int, str]  # once all the pieces have been taken

    def __init__(self) -> None:
        self.size = 0
        self.hasher = blake3()
        self.arrays: dict[str, tuple[str, Range, tuple[Range, ...]]] = {}
        self._directory: list[bytes] = []
        self._pending: list[Frame] = []

    def pieces(self, arrays: Iterator[Encoded]) -> Iterator[Frame]:
        for array, frames in arrays:
            self._add(array, frames)
            yield from self._pending
            self._pending.clear()
            if self.size >= PACK_BYTES or len(self._directory) >= _MOST_ENTRIES:
                break
        self._finish()
        yield from self._pending

    def _add(self, array: Array, frames: Sequence[Frame]) -> None:
        path, start = str(len(self.arrays)), self.size
        entries = zip(_names(path, array), [array.zarr_json({}), *frames], strict=True)
        _, *spans = [self._add_entry(name, data) for name, data in entries]
        self.arrays[array.key] = path, (start, self.size - start), tuple(spans)

    def _add_entry(self, name: bytes, data: Frame) -> Range:
        facts, offset = _facts(name, data), self.size
        self._directory.append(_CENTRAL + facts + struct.pack("<3H2I", 0, 0, 0, 0, offset) + name)
        self._append(_LOCAL + facts + name)
        self._append(data)
        return self.size - len(data), len(data)

    def _append(self, data: Frame) -> None:
        self._pending.append(data)
        self.hasher.update(data)
        self.size += len(data)

    def _finish(self) -> None:
        tail_at = self.size
        self._add_entry(METADATA.encode(), group_json())
        count, directory = len(self._directory), b"".join(self._directory)
        end = struct.pack("<4H2IH", 0, 0, count, count, len(directory), self.size, 0)
        self._append(directory + _END + end)
        self.tail = tail_at, digest(b"".join(self._pending))


def frames_in(region: bytes, array: Array) -> list[memoryview]:
    """The encoded chunks in an array's part of a pack, once all that lies between them is sound."""
    home = array.home
    assert home
    assert home.region
    view, at, contents = memoryview(region), 0, []
    ends = [offset + length - home.region[0] for offset, length in home.spans]
    names = _names(home.path, array)
    # The metadata ends where the header of the first chunk starts.
    first = home.spans[0][0] - home.region[0] - _HEADER_BYTES - len(names[1]) if ends else len(view)
    for name, end in zip(names, [first, *ends], strict=True):
        data = view[at + _HEADER_BYTES + len(name) : end]
        if view[at : at + _HEADER_BYTES + len(name)] != _LOCAL + _facts(name, data) + name:
            raise CorruptError(f"has a corrupt entry, {name.decode()}")
        contents.append(data)
        at = end
    return contents[1:]
