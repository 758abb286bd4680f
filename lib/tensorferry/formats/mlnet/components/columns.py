"""The transforms that copy, join, select and cast columns."""

from dataclasses import replace

import numpy as np

from tensorferry import dtypes
from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair, refused_if_needed
from tensorferry.formats.mlnet.embedded import SCHEMA, Prefixed
from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.scope import Lazy, Scope
from tensorferry.formats.mlnet.graph.values import Form, Value
from tensorferry.formats.mlnet.layout import Layout, Step, refused
from tensorferry.formats.mlnet.settings import (
    ALIASES,
    COUNT,
    FLAG,
    FLOAT_SIZE,
    I32,
    NAME,
    NAME_OR_NONE,
    NAMES,
    TYPE,
    U8,
    U64,
    Many,
)

_KEY_KIND = 0x80  # set in a conversion's `kind` when the result is a key


def _concat(body: Body) -> None:
    if body.version < (1, 3):
        body.field("float_size", FLOAT_SIZE)
    for _ in body.rows("columns"):
        body.field("output", NAME)
        if body.version < (1, 3):
            body.field("inputs", NAMES)
            continue
        for _ in body.rows("parts"):
            body.field("input", NAME)
            body.field("alias", NAME_OR_NONE)
    if body.version == (1, 2):
        for _ in body.rows_again("columns"):
            body.field("aliases", ALIASES)


def _joined(scope: Scope, component: Component) -> dict[str, Lazy]:
    def join(*inputs: Form) -> Form:
        parts = [each for each in inputs if isinstance(each, Value)]
        if len(inputs) == 1 and not parts and inputs[0].type.dims:
            return inputs[0]
        if len(parts) < len(inputs):
            raise UnconvertibleError("it joins texts or lists that a text step made")
        if len({replace(part.type, dims=None) for part in parts}) != 1:
            raise UnconvertibleError("its inputs differ in type")
        column = replace(parts[0].type, dims=(sum(part.width for part in parts),))
        name = scope.graph.op("Concat", *(part.name for part in parts), axis=1)
        kinds = {part.sparse for part in parts}
        return Value(name, column, sparse=kinds.pop() if len(kinds) == 1 else "partly")

    columns = {}
    for row in component["columns"]:
        names = row.get("inputs") or [part["input"] for part in row["parts"]]
        sources = [*map(scope.read, names)]
        columns[row["output"]] = scope.derive(component, sources, join, takes_lists=True)
    return columns


def _select(body: Body) -> None:
    for name in ("keep", "keep_hidden", "ignore_missing"):
        body.field(name, FLAG)
    body.field("names", Many(NAME))


def _drop(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.field("keep", FLAG)
    body.field("names", NAMES)


def _selected(scope: Scope, component: Component) -> dict[str, Lazy]:
    scope.select(bool(component["keep"]), set(component["names"]))
    return {}


def _choose(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.field("hidden", U8)
    for _ in body.rows("columns"):
        body.field("output", NAME)
        body.field("input", NAME)
        body.field("hidden", U8)


def _chosen(scope: Scope, component: Component) -> dict[str, Lazy]:
    """It keeps the columns that it lists, perhaps with new names. If it lists none, all stay."""
    rows = component["columns"]
    renamed = [row for row in rows if row["output"] != row["input"]]
    scope.define({row["output"]: scope.read(row["input"]) for row in renamed})
    if rows:
        scope.select(True, {row["output"] for row in rows})
    return {}


def _choose_by_index(body: Body) -> None:
    body.shown("drops", FLAG)
    body.shown("indices", Many(I32))


def _optional_columns(body: Body) -> None:
    for _ in body.rows("optional"):
        body.field("name", NAME)
        body.field("type", TYPE)
    body.entry("Schema.idv", Prefixed(SCHEMA))


def _passed_through(scope: Scope, component: Component) -> dict[str, Lazy]:
    """The columns pass through. One that an output needs is a required input of the graph."""
    for row in component["optional"]:
        scope.read(row["name"], row["type"])
    return {}


def _convert(body: Body) -> None:
    if body.version < (1, 3):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        if not body.field("kind", U8) & _KEY_KIND:
            continue
        if body.version >= (1, 4):
            body.field("key_count", U64)
            continue
        body.field("minimum", U64)
        if body.version == (1, 3):
            body.field("maximum", U64)
        else:
            body.field("key_count", COUNT)
        body.field("contiguous", FLAG)


def _converted(graph: Graph, component: Component, at: int, value: Value) -> Value:
    """Only the casts that cannot fail or overflow, since ML.NET has its own rules for those."""
    row, source = component["columns"][at], value.type
    target = ColumnType.of_kind(row["kind"] & ~_KEY_KIND, source.dims)
    if row["kind"] & _KEY_KIND:
        count = row["maximum"] - row["minimum"] + 1 if "maximum" in row else row["key_count"]
        target = target.keyed(count)
    if target == source or (source.key_count and source.key_count == target.key_count):
        return replace(value, type=target)
    if not _is_safe_cast(source, target):
        raise UnconvertibleError(f"it converts {source} to {target}")
    return Value(graph.cast(value.name, str(target.element_type)), target, sparse=value.sparse)


def _is_safe_cast(source: ColumnType, target: ColumnType) -> bool:
    for each in (source, target):
        if each.key_count or each.is_time or each.element_type not in dtypes.NATIVE_BITS:
            return False
    old, new = np.dtype(source.element_type), np.dtype(target.element_type)
    return new.kind == "f" or (old.kind in (new.kind, "b") and np.can_cast(old, new))


def _convert_label(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    column_pairs(body)


def _indicate_label(body: Body) -> None:
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.shown("class_index", I32)


_COPIED = each_pair(lambda graph, component, at, value: value, takes_lists=True)
_SELECTED, _BY_INDEX = Step(_selected), refused("it picks columns by their position")
_LABEL = refused_if_needed("it prepares a label for training")

LAYOUTS = (
    Layout("CopyTransform", "COPYCOLT", column_pairs, _COPIED),
    Layout("ConcatTransform", "CONCAT F", _concat, Step(_joined), (1, 3)),
    Layout("SelectColumnsTransform", "SELCOLST", _select, _SELECTED),
    Layout("DropColumnsTransform", "DRPCOLST", _drop, _SELECTED, (1, 2), (1, 2)),
    Layout("ChooseColumnsTransform", "CHSCOLSF", _choose, Step(_chosen)),
    Layout("ChooseColumnsIdxTrans", "CHSCOLIF", _choose_by_index, _BY_INDEX),
    Layout(
        "OptColTransform",
        "OPTCOL T",
        _optional_columns,
        Step(_passed_through),
        (1, 2),
        (1, 2),
        "Transforms",
    ),
    Layout("ConvertTransform", "CONVERTF", _convert, each_pair(_converted), (1, 4), (1, 2)),
    Layout("LabelConvertTransform", "LABCONVT", _convert_label, _LABEL),
    Layout("LabelIndicatorTransform", "LBINDTRN", _indicate_label, _LABEL),
)
