"""The .idv format: columns and their annotations, which make a schema, and sometimes rows."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorferry import dtypes, limits
from tensorferry.blob import Blob, Memory
from tensorferry.errors import DamagedError
from tensorferry.formats.base import inside
from tensorferry.formats.mlnet import codecs
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.cursor import MAX_ROWS, MAX_TERMS, Cursor, str7
from tensorferry.formats.mlnet.loading import MAX_LOADED_BYTES, charge
from tensorferry.formats.mlnet.values import Values, numbered_terms
from tensorferry.proto.wire import varint

MAX_KEY_VALUES = 4 * MAX_TERMS  # in one schema
KEY_VALUES = "KeyValues"  # the annotation that lists the values behind a key

_SIGNATURE, _TAIL = b"CML\0DVB\0", b"\0BVD\0LMC"
_HEADER = struct.Struct("<8sQQqqqi204x")
_BLOCK = struct.Struct("<qii")  # its offset, its size as stored, and its size once inflated
_VERSION = 0x0001_0001_0001_0006
_STORED, _DEFLATED = 0, 1
_ROWS_PER_BLOCK = 8192


@dataclass(frozen=True, eq=False)
class Annotation:
    type: ColumnType
    block: Blob
    deflated: bool = False

    @classmethod
    def of(cls, column: ColumnType, values: Values) -> Annotation:
        return cls(column, codecs.write_block(column, values))

    def values(self) -> Values:
        return codecs.read_block(_opened(self.block, self.deflated), self.type, 1)


def _opened(block: Blob, deflated: bool) -> Cursor:
    if deflated:
        charge(block.size)  # first, so that a model which is past its limit inflates no more
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            block = Memory(inflater.decompress(block.whole(), MAX_LOADED_BYTES + 1))
        except zlib.error as error:
            raise DamagedError(f"it does not inflate: {error}") from None
        limits.enforce(block.size, MAX_LOADED_BYTES, "bytes in one block")
        charge(block.size)
    return Cursor(block)


class _Storage(NamedTuple):
    """How a column's rows are stored."""

    compression: int
    rows_per_block: int
    blocks_at: int  # the offset of the list of blocks


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    type: ColumnType
    annotations: dict[str, Annotation] = field(default_factory=dict)
    storage: _Storage | None = None  # if it was read from a file

    def annotation(self, name: str) -> Values | None:
        """An annotation's values, if the column has it and its type is known."""
        found = self.annotations.get(name)
        if found is None or found.type.element_type is None:
            return None
        with inside(f"annotation {name!r} of column {self.name!r}"):
            return found.values()


@dataclass(frozen=True, eq=False)
class Schema:
    columns: Sequence[Column]
    encoded: Blob | None = None  # the file that it was read from
    row_count: int = 0

    def find(self, name: str | None) -> Column | None:
        """Of several columns with one name, the last hides the others."""
        return next((each for each in reversed(self.columns) if each.name == name), None)

    def check(self) -> None:
        """Decode the annotations, and raise DamagedError for one that is broken.

        Hashed features can have a vast number of slot names, so what passes a budget is skipped.
        """
        budget = MAX_TERMS
        for column in self.columns:
            for name, annotation in column.annotations.items():
                if annotation.type.width < budget and (values := column.annotation(name)):
                    budget -= values.count

    def scrubbed(self) -> Schema:
        """The same columns with no rows, and numbered terms for key values."""
        return Schema([_scrubbed(each) for each in self.columns])


def _scrubbed(column: Column) -> Column:
    """No score needs another annotation. Even the ranges of categorical slots tell of the training:
    they show how many slots of each column a feature selection kept.
    """
    kept = {}
    if (values := column.annotations.get(KEY_VALUES)) and values.type.element_type:
        terms = numbered_terms(values.type.element_type, values.type.width)
        kept[KEY_VALUES] = Annotation.of(values.type, terms)
    return Column(column.name, column.type.scrubbed(), kept)


def read_schema(blob: Blob) -> Schema:
    magic, _, needed, contents_at, tail_at, rows, count = _HEADER.unpack(
        Cursor(blob).read(_HEADER.size)
    )
    if magic != _SIGNATURE:
        raise DamagedError(f"wrong signature {magic!r}")
    if needed > _VERSION:
        raise DamagedError(f"version {needed:#x} is too new")
    with inside("tail"):
        tail = Cursor(blob, tail_at).read(len(_TAIL))
    if tail != _TAIL:
        raise DamagedError("wrong tail")  # its bytes may be learned values
    if not 0 <= count <= min(blob.size, MAX_ROWS):
        raise DamagedError(f"a count of {count:,} columns is impossible in {blob.size:,} bytes")
    # Annotation tables are small and scattered, so read a small file once, not once for each.
    loaded = Memory(blob.whole()) if blob.size <= 16 * limits.MIB else blob
    cursor = Cursor(loaded, contents_at)
    columns, annotations = [], 0
    for _ in range(count):
        columns.append(_read_column(cursor))
        annotations += len(columns[-1].annotations)
        limits.enforce(annotations, MAX_ROWS, "annotations")
    keyed = (each.annotations.get(KEY_VALUES) for each in columns)
    limits.enforce(sum(each.type.width for each in keyed if each), MAX_KEY_VALUES, "key values")
    return Schema(columns, blob, rows)


def _read_column(cursor: Cursor) -> Column:
    name = cursor.text()
    with inside(f"column {name!r}"):
        held = codecs.read_type(cursor)
        storage = _Storage(cursor.number("B"), cursor.leb(), cursor.number("q"))
        column = Column(name, held, storage=storage)
        if table_at := cursor.number("q"):
            table = Cursor(cursor.blob, table_at)
            count = table.leb()
            limits.enforce(count, MAX_ROWS, "annotations")
            for _ in range(count):
                key, held, compression = table.text(), codecs.read_type(table), table.number("B")
                if compression not in (_STORED, _DEFLATED):
                    raise DamagedError(f"annotation {key!r} has compression {compression}")
                block = Cursor(cursor.blob, table.number("q")).take(table.leb())
                column.annotations[key] = Annotation(held, block, compression == _DEFLATED)
    return column


def read_rows(schema: Schema) -> list[Values]:
    """All the values of each column of a file, whose columns must be scalars."""
    assert schema.encoded
    limits.enforce(schema.row_count, MAX_TERMS, "rows")
    found = []
    for column in schema.columns:
        with inside(f"column {column.name!r}"):
            element_type = codecs.known_element_type(column.type)
            blocks = [each.array() for each in _blocks(schema.encoded, column, schema.row_count)]
        if element_type == dtypes.STRING:
            found.append(Values.of_strings([text for block in blocks for text in block]))
        else:
            found.append(Values.of(element_type, np.concatenate(blocks or [np.zeros(0)])))
    return found


def _blocks(blob: Blob, column: Column, rows: int) -> Iterator[Values]:
    assert column.storage
    compression, step, blocks_at = column.storage
    if rows < 0 or (rows and not step) or compression not in (_STORED, _DEFLATED):
        raise DamagedError(
            f"it has {rows:,} rows in blocks of {step:,}, and compression {compression}"
        )
    listed = Cursor(blob, blocks_at)
    for first in range(0, rows, step or 1):
        at, size, _ = _BLOCK.unpack(listed.read(_BLOCK.size))
        cursor = _opened(Cursor(blob, at).take(size), compression == _DEFLATED)
        yield codecs.read_block(cursor, column.type, min(step, rows - first))


def write_schema(schema: Schema, rows: Sequence[Values] = ()) -> Blob:
    """`rows` has the values of each column, if the file is to have any."""
    if schema.encoded is not None:
        return schema.encoded
    data, contents = bytearray(_HEADER.size), bytearray()
    count = rows[0].count if rows else 0
    for at, column in enumerate(schema.columns):
        storage = _Storage(_DEFLATED, _ROWS_PER_BLOCK, _HEADER.size)
        if count:
            block = codecs.write_block(column.type, rows[at]).whole()
            storage = _Storage(_STORED, count, len(data) + len(block))
            data += block + _BLOCK.pack(len(data), len(block), len(block))
        table = bytearray(varint(len(column.annotations)))
        for name, annotation in column.annotations.items():
            table += str7(name) + codecs.write_type(annotation.type)
            table += struct.pack("<Bq", _DEFLATED if annotation.deflated else _STORED, len(data))
            table += varint(annotation.block.size)
            data += annotation.block.whole()
        table_at = len(data) if column.annotations else 0
        data += table if column.annotations else b""
        contents += str7(column.name) + codecs.write_type(column.type)
        contents += bytes([storage.compression]) + varint(storage.rows_per_block)
        contents += struct.pack("<qq", storage.blocks_at, table_at)
    offsets = len(data), len(data) + len(contents)
    _HEADER.pack_into(data, 0, _SIGNATURE, _VERSION, _VERSION, *offsets, count, len(schema.columns))
    return Memory(bytes(data + contents + _TAIL))
