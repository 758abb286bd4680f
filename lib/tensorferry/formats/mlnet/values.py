"""The learned values in a component, and what stands in for them after a scrub."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorferry import dtypes, limits
from tensorferry.blob import PIECE_BYTES, Blob, Blocks, Memory, block_sizes
from tensorferry.formats.mlnet.cursor import MAX_TERMS, Cursor
from tensorferry.formats.mlnet.loading import ITEM_BYTES, charge
from tensorferry.formats.scrub import Tally, fill
from tensorferry.options import ScrubOptions

MAX_DENSE_BYTES = 512 * limits.MIB  # of a model's sparse weights, once they are made dense

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Values:
    element_type: str
    shape: Shape
    data: Blob | list[str] | None  # None after a scrub with the fill `empty`
    encoded: Blob | None = None  # how the file spells them, where there is more than one way

    @classmethod
    def of(cls, element_type: str, values: ArrayLike) -> Values:
        array = np.asarray(values, element_type)
        return cls(element_type, array.shape, Memory(array.tobytes()))

    @classmethod
    def of_strings(cls, strings: list[str]) -> Values:
        return cls(dtypes.STRING, (len(strings),), strings)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def payload(self) -> Blob | None:
        if not isinstance(self.data, list):
            return self.data
        encoded = [each.encode(errors="surrogatepass") for each in self.data]
        return Memory(dtypes.string_offsets([len(each) for each in encoded]) + b"".join(encoded))

    def array(self) -> NDArray[Any]:
        assert self.data is not None
        if isinstance(self.data, list):
            return np.array(self.data, object).reshape(self.shape)
        return Cursor(self.data).array(self.element_type, self.count).reshape(self.shape)


class Bundle(ABC):
    """Learned values that are one field in the file, and several tensors."""

    @abstractmethod
    def parts(self) -> dict[str, Values]: ...


@dataclass(frozen=True, eq=False)
class Sparse:
    """Float32 weights in CSR form. A vector is one row."""

    shape: Shape
    row_starts: NDArray[np.int32]
    indices: NDArray[np.int32]
    values: Values

    @property
    def dense_bytes(self) -> int:
        return 4 * math.prod(self.shape)

    def dense(self) -> Values:
        if not isinstance(self.values.data, Blob):
            return Values("float32", self.shape, None)
        sizes = block_sizes(self.dense_bytes, PIECE_BYTES)
        rows = np.repeat(np.arange(self.row_starts.size - 1), np.diff(self.row_starts))
        positions = rows.astype(np.int64) * self.shape[-1] + self.indices  # in the flat array
        load = partial(_dense_block, positions, self.values.data, sizes)
        return Values("float32", self.shape, Blocks(sizes, load))


def _dense_block(positions: NDArray[np.int64], values: Blob, sizes: list[int], index: int) -> bytes:
    first = index * PIECE_BYTES // 4
    block = np.zeros(sizes[index] // 4, "<u4")
    start, stop = np.searchsorted(positions, [first, first + block.size]).tolist()
    stored = values.slice(4 * start, 4 * (stop - start)).whole()
    block[positions[start:stop] - first] = np.frombuffer(stored, "<u4")
    return block.tobytes()


@dataclass(frozen=True)
class Filler:
    """Makes the stand-ins for one field. None of them depends on the values that it replaces."""

    options: ScrubOptions
    tally: Tally
    label: str = ""

    def at(self, label: str) -> Filler:
        return replace(self, label=f"{self.label}/{label}".lstrip("/"))

    @property
    def no_values(self) -> bool:
        return self.options.fill == "empty"

    def never_empty(self) -> Filler:
        """For a field whose encoding cannot leave its values out: with `empty`, they are zeros."""
        return (
            replace(self, options=replace(self.options, fill="zeros")) if self.no_values else self
        )

    def numbers(self, element_type: str, shape: Shape) -> Values:
        """Zeros or noise. Integers are indices, so they are always zeros."""
        if self.no_values:
            return Values(element_type, shape, None)
        options = self.options if "float" in element_type else replace(self.options, fill="zeros")
        return Values(element_type, shape, fill.filler(element_type, shape, self.label, options))

    def constant(self, element_type: str, shape: Shape, value: int) -> Values:
        data = None if self.no_values else fill.constant(element_type, shape, value)
        return Values(element_type, shape, data)

    def terms(self, element_type: str, count: int) -> Values:
        if self.no_values:
            return Values(element_type, (count,), None)
        return numbered_terms(element_type, count)


def numbered_terms(element_type: str, count: int) -> Values:
    """Terms that say only how many there were. ML.NET wants them distinct, and a key above 0."""
    limits.enforce(count, MAX_TERMS, "terms")
    charge(count * ITEM_BYTES)  # a few bytes of the file can ask for any count
    if element_type == dtypes.STRING:
        return Values.of_strings([f"#{number + 1}" for number in range(count)])
    first = 0 if element_type == "bool" else 1
    return Values.of(element_type, np.arange(first, first + count).astype(element_type))
