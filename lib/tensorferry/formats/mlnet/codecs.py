"""Column types, and the blocks of values that ML.NET writes for them."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import dtypes, limits
from tensorferry.blob import Blob, Memory, join
from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet.cursor import (
    MAX_TERMS,
    Cursor,
    UnknownLayoutError,
    cut_utf16,
    i32,
    sized,
    str7,
    utf16,
)
from tensorferry.formats.mlnet.loading import charge
from tensorferry.formats.mlnet.values import Values

# The codecs that ML.NET writes for element types, in the order of their `kind` numbers from 1.
CODECS = {
    "int8": "SByte",
    "uint8": "Byte",
    "int16": "Int16",
    "uint16": "UInt16",
    "int32": "Int32",
    "uint32": "UInt32",
    "int64": "Int64",
    "uint64": "UInt64",
    "float32": "Single",
    "float64": "Double",
    "string": "TextSpan",
    "bool": "Boolean",
}
_KINDS = dict(enumerate([*CODECS.values(), "TimeSpan", "DateTime", "DateTimeOffset", "UInt128"], 1))
_ZONED = ("DateTimeOffset", "DvDateTimeZone")
_TICKS = ("TimeSpan", "DateTime", "DvTimeSpan", "DvDateTime", *_ZONED)  # counted in 100 ns
_ELEMENT_TYPES = {
    **{codec: element_type for element_type, codec in CODECS.items()},
    **dict.fromkeys(_TICKS, "int64"),
    "DvBool": "bool",
}
_MISSING_TEXT = 1 << 31  # old files set this bit in the end position of a missing text


@dataclass(frozen=True)
class ColumnType:
    item: str  # the codec of one item, such as `Single`
    dims: tuple[int, ...] | None = None  # None for a scalar; empty, or with a 0, if the size varies
    key_count: int | None = None
    encoded: bytes | None = field(default=None, compare=False)  # as the file spells it

    @classmethod
    def of_kind(cls, kind: int, dims: tuple[int, ...] | None = None) -> ColumnType:
        if kind not in _KINDS:
            raise DamagedError(f"{kind} is no kind of data")
        return cls(_KINDS[kind], dims)

    @property
    def element_type(self) -> str | None:
        """The element type of an item, or None for an unknown codec. A time is an int64."""
        return _ELEMENT_TYPES.get(self.item)

    @property
    def is_time(self) -> bool:
        return self.item in _TICKS

    @property
    def width(self) -> int:
        """The items in one value; 0 if that varies."""
        return 1 if self.dims is None else math.prod(self.dims or (0,))

    def keyed(self, count: int) -> ColumnType:
        """This unsigned type as a key. A count of 0 means as many as the type can number."""
        if not (self.element_type or "").startswith("uint"):
            raise DamagedError(f"a key cannot be of type {self.item}")
        return replace(self, key_count=count or int(np.iinfo(str(self.element_type)).max))

    def scrubbed(self) -> ColumnType:
        """The parameters of an unknown codec could be anything, so only its name stays."""
        return self if self.element_type else replace(self, encoded=None)

    def __str__(self) -> str:
        item = "String" if self.item == "TextSpan" else self.item
        if self.key_count is not None:
            item = f"Key<{item}, {self.key_count}>"
        if self.dims is None:
            return item
        return f"{item}[{', '.join(str(extent or '*') for extent in self.dims or (0,))}]"


def read_type(cursor: Cursor, allowed: tuple[str, ...] = ("VBuffer", "Key", "Key2")) -> ColumnType:
    name = cursor.text()
    parameters = cursor.read(cursor.leb())
    inner = Cursor(Memory(parameters))
    if name not in allowed:
        found = ColumnType(name)
    elif name == "VBuffer":
        item = read_type(inner, allowed[1:])
        dims = tuple(inner.array("<i4", inner.count(4, limits.MAX_RANK)).tolist())
        dtypes.element_count(dims)
        found = replace(item, dims=dims)
    elif name == "Key2":
        found = read_type(inner, ()).keyed(inner.number("Q"))
    else:
        item = read_type(inner, ())
        inner.read(9)  # skip the old key's `contiguous` flag and its minimum
        found = item.keyed(inner.count(0))
    if found.element_type:
        inner.finish()
    return replace(found, encoded=str7(name) + sized(parameters))


def write_type(column: ColumnType) -> bytes:
    if column.encoded:
        return column.encoded
    codec = str7(column.item) + sized(b"")
    if column.key_count is not None:
        codec = str7("Key2") + sized(codec + struct.pack("<Q", column.key_count))
    if column.dims is not None:
        codec = str7("VBuffer") + sized(codec + i32(len(column.dims), *column.dims))
    return codec


def known_element_type(column: ColumnType) -> str:
    if column.element_type is None:
        raise UnknownLayoutError(f"it has values of the unknown type {column.item}")
    return column.element_type


def read_block(cursor: Cursor, column: ColumnType, count: int) -> Values:
    """Read `count` scalars, or the one vector that a vector's block holds in a model."""
    start = cursor.at
    if column.dims is None:
        values = _items(cursor, column, count)
    elif count == 1:
        values = _vector(cursor, column)
    else:
        raise UnknownLayoutError("it has a list of vectors")
    return replace(values, encoded=cursor.since(start))


def _items(cursor: Cursor, column: ColumnType, count: int) -> Values:
    element_type = known_element_type(column)
    limits.enforce(count, MAX_TERMS, "values in one block")
    if element_type == dtypes.STRING:
        _expect(cursor, count, "texts")
        ends = cursor.array("<u4", count) % _MISSING_TEXT
        return Values.of_strings(cut_utf16(utf16(cursor.text()), 2 * ends.astype(np.int64)))
    if element_type == "bool":
        bits, size = (2, -(-count // 16) * 4) if column.item == "DvBool" else (1, -(-count // 8))
        return Values.of("bool", dtypes.unpack_bits(cursor.array("u1", size), bits, count) == 1)
    if column.item in _ZONED:
        cursor.take(2 * count)  # each one's offset from UTC, in minutes
    return Values(element_type, (count,), cursor.take(dtypes.byte_size(element_type, (count,))))


def _expect(cursor: Cursor, count: int, what: str) -> None:
    if (found := cursor.number("i")) != count:
        raise DamagedError(f"a block has {found:,} {what} in place of {count:,}")


def read_vector(cursor: Cursor, column: ColumnType) -> tuple[int, NDArray[Any] | None, Values]:
    """One vector's length, its indices if it is sparse, and the items that it stores."""
    _expect(cursor, 1, "vectors")
    length = cursor.count(0) or cursor.count(0)
    stored = cursor.number("i")  # -1 if the vector is dense
    indices = cursor.array("<i4", cursor.count(4))
    if column.width not in (0, length) or stored < -1 or indices.size != max(stored, 0):
        raise DamagedError(f"a vector of {length:,} items does not fit its counts or its type")
    if stored < 0:
        return length, None, _items(cursor, column, length)
    if ((indices < 0) | (indices >= length)).any():
        raise DamagedError(f"an index is out of range for a vector of {length:,} items")
    return length, indices, _items(cursor, column, stored)


def _vector(cursor: Cursor, column: ColumnType) -> Values:
    length, indices, items = read_vector(cursor, column)
    if indices is None:
        return items
    limits.enforce(length, MAX_TERMS, "items in one list")
    charge(length * 8)  # a few bytes of a sparse vector can make a huge dense one
    text = items.element_type == dtypes.STRING
    dense = np.full(length, "", object) if text else np.zeros(length, items.element_type)
    dense[indices] = items.array()
    return Values.of_strings(dense.tolist()) if text else Values.of(items.element_type, dense)


def vector_head(length: int, *, dense: bool) -> bytes:
    """What comes before the items of one vector that stores all of them, or none."""
    lengths = [length] if length else [0, 0]  # a first 0 says that each vector has its own length
    return i32(1, *lengths, -1 if dense else 0, 0)


def write_block(column: ColumnType, values: Values) -> Blob:
    if values.encoded is not None:
        return values.encoded
    count = values.count
    parts: list[Blob | bytes] = []
    if column.dims is not None:
        parts.append(vector_head(count, dense=True))
    if isinstance(values.data, list):
        ends = np.cumsum([len(utf16(each)) // 2 for each in values.data], dtype="<i4")
        parts.append(i32(count) + ends.tobytes() + str7("".join(values.data)))
    elif values.element_type == "bool":
        bits, word_bytes = (2, 4) if column.item == "DvBool" else (1, 1)
        packed = dtypes.pack_bits(values.array().view(np.uint8), bits)
        parts.append(packed + bytes(-len(packed) % word_bytes))
    else:
        assert values.data is not None
        parts += [bytes(2 * count if column.item in _ZONED else 0), values.data]
    return join(parts)
