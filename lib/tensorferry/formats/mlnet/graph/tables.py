"""Look values up in constant tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError, utf8
from tensorferry.formats.mlnet.values import MAX_DENSE_BYTES


class SortedTables:
    """A binary search of one rising table for each slot, or of one table for all slots."""

    def __init__(self, graph: Graph, tables: list[NDArray[Any]]) -> None:
        self._graph = graph
        self._size = 1 << max(1, *(len(table) for table in tables)).bit_length()
        check_size(self._size * len(tables), "tables")
        self._starts = np.arange(len(tables), dtype=np.int64) * self._size
        dtype = tables[0].dtype
        self.table = self.padded(tables, np.inf if dtype.kind == "f" else np.iinfo(dtype).max)

    def padded(self, tables: list[NDArray[Any]], padding: float = 0) -> str:
        """A constant that the positions from `search` index."""
        rows = np.full((len(tables), self._size), padding, tables[0].dtype)
        for row, table in zip(rows, tables, strict=True):
            row[: len(table)] = table
        return self._graph.constant(rows.ravel(), "table")

    def search(self, values: str) -> str:
        """The position of the first item that is not below each value."""
        op = self._graph.op
        position = self._graph.constant(self._starts)
        for power in reversed(range(self._size.bit_length() - 1)):
            step = np.int64(1 << power)
            probed = op("Gather", self.table, op("Add", position, step - 1))
            below = self._graph.cast(op("Less", probed, values), "int64")
            position = op("Add", position, op("Mul", below, step))
        return position


def find_number(graph: Graph, numbers: NDArray[Any], sought: str) -> str:
    """The place of each sought value in `numbers`, counted from 1, or 0 if it is not there."""
    is_nan = np.isnan(numbers)  # it has no place in an order, but a look-up can have it as a key
    order = np.argsort(numbers, kind="stable")[: numbers.size - is_nan.sum()]
    tables = SortedTables(graph, [numbers[order]])
    position = tables.search(sought)
    absent = graph.op("Less", sought, graph.op("Gather", tables.table, position))
    places = graph.op("Gather", tables.padded([order.astype(np.int64) + 1]), position)
    places = graph.op("Where", absent, 0, places)
    if numbers.dtype.kind != "f":
        return places
    return graph.unless_nan(sought, places, int(is_nan.argmax()) + 1 if is_nan.any() else 0)


def find_string(graph: Graph, places: dict[str, int], sought: str) -> str:
    """The place of each sought string, or 0 if it has none."""
    # Unlike LabelEncoder, CategoryMapper is the same in any opset that an embedded model imports.
    places = places or {"": 0}
    table = {"cats_strings": [*map(utf8, places)], "cats_int64s": [*places.values()]}
    return graph.ml_op("CategoryMapper", sought, default_int64=0, **table)


def check_size(items: int, what: str) -> None:
    """Refuse to spell out a constant whose size a few bytes of the file can set."""
    if 8 * items > MAX_DENSE_BYTES:
        raise UnconvertibleError(f"its {what} would pass {MAX_DENSE_BYTES:,} bytes")
