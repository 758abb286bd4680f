"""The transforms that replace, mark or drop some slots of a column."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet.body import Body, Kind, Sink, Source
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair, trained_type
from tensorferry.formats.mlnet.cursor import LARGEST_I32, i32
from tensorferry.formats.mlnet.graph import lists, texts
from tensorferry.formats.mlnet.graph.builder import TEXT_OPSET, Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.scope import Scope
from tensorferry.formats.mlnet.graph.tables import check_size
from tensorferry.formats.mlnet.graph.values import BOOLEAN, VARYING, Form, Keys, Value
from tensorferry.formats.mlnet.layout import Layout
from tensorferry.formats.mlnet.learned import Block
from tensorferry.formats.mlnet.settings import TYPE
from tensorferry.formats.mlnet.values import Bundle, Filler, Values


def _replace_missing(body: Body) -> None:
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.field("replacement", Block(body.field("type", TYPE)))


def _replaced_input(scope: Scope, component: Component, at: int) -> ColumnType | None:
    """One replacement may serve a whole vector, so the training schema must give the shape."""
    stored: ColumnType = component["columns"][at]["type"]
    if stored.dims is not None:
        return stored
    seen = trained_type(scope, component, at)
    return seen if seen and seen.item == stored.item else None


def _replaced(graph: Graph, component: Component, at: int, value: Value) -> Value:
    replacement: Values = component["columns"][at]["replacement"]
    if "float" not in value.element_type or replacement.element_type != value.element_type:
        raise UnconvertibleError(f"it replaces the missing values of a {value.type}")
    if replacement.count not in (1, value.type.width):
        raise UnconvertibleError(f"it has {replacement.count:,} values for a {value.type}")
    constant = graph.constant(replacement, "replacement")
    return replace(value, name=graph.unless_nan(value.name, value.name, constant))


def _indicated(graph: Graph, component: Component, at: int, value: Value) -> Value:
    if value.type.key_count is not None:
        missing = graph.op("Not", graph.cast(value.name, "bool"))
    elif "float" in value.element_type:
        missing = graph.op("IsNaN", value.name)
    else:
        raise UnconvertibleError(f"a {value.type} has no missing values")
    return Value(missing, replace(BOOLEAN, dims=value.type.dims))


def _present(graph: Graph, component: Component, at: int, value: Form) -> Keys:
    """Only keys convert: no later step could use a list of numbers whose length varies."""
    keys = texts.as_keys(graph, value)
    present = graph.op("Greater", keys.items, 0)
    items, rows = (lists.where(graph, present, each) for each in (keys.items, keys.rows))
    return Keys(items, rows, replace(keys.type, dims=VARYING))


@dataclass(frozen=True, eq=False)
class Ranges(Bundle):
    firsts: NDArray[np.int32]
    lasts: NDArray[np.int32]

    def parts(self) -> dict[str, Values]:
        return {"firsts": Values.of("int32", self.firsts), "lasts": Values.of("int32", self.lasts)}


class _Ranges(Kind[Ranges]):
    """The slots to drop. They are learned, since feature selection chooses them."""

    def read(self, source: Source) -> Ranges:
        count = source.count(8)
        firsts, lasts = source.array("<i4", count), source.array("<i4", count)
        if not count or firsts[0] < 0 or (lasts < firsts).any() or (firsts[1:] <= lasts[:-1]).any():
            raise DamagedError("there are no ranges, or they do not rise")
        return Ranges(firsts, lasts)

    def write(self, value: Ranges, sink: Sink) -> None:
        sink.add(i32(value.firsts.size) + value.firsts.tobytes() + value.lasts.tobytes())

    def scrub(self, value: Ranges, filler: Filler) -> Ranges:
        """One range that leaves as many slots, so that the later steps still fit."""
        dropped = int((value.lasts - value.firsts).sum()) + value.firsts.size
        last = int(value.lasts[-1])
        if last < LARGEST_I32 - 1:  # otherwise the range has no end
            last = dropped - 1
        return Ranges(np.array([last + 1 - dropped], np.int32), np.array([last], np.int32))


def _drop_slots(body: Body) -> None:
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.field("dropped", _Ranges())


def _remaining(graph: Graph, component: Component, at: int, value: Value) -> Value:
    ranges: Ranges = component["columns"][at]["dropped"]
    check_size(value.width, "list of slots")
    slots = np.arange(value.width)
    kept = slots[
        np.searchsorted(ranges.firsts, slots, "right") == np.searchsorted(ranges.lasts, slots)
    ]
    if not kept.size:
        raise UnconvertibleError("it drops every slot")
    column = value.type if value.type.dims is None else replace(value.type, dims=(kept.size,))
    return replace(value, name=graph.columns(value.name, kept), type=column)


_layout = partial(Layout, assembly="Transforms")
_PRESENT = each_pair(_present, takes_lists=True)
_REPLACED = each_pair(_replaced, _replaced_input)

LAYOUTS = (
    _layout("NAReplaceTransform", "NAREP TF", _replace_missing, _REPLACED, (1, 2), (1, 2)),
    _layout("NaIndicatorTransform", "NAIND TF", column_pairs, each_pair(_indicated)),
    _layout("NADropTransform", "NADROPXF", column_pairs, _PRESENT, opset=TEXT_OPSET),
    Layout("DropSlotsTransform", "DROPSLOT", _drop_slots, each_pair(_remaining)),
)
