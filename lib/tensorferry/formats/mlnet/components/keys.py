"""The transforms that turn values into keys, and keys into values or vectors."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.codecs import CODECS, ColumnType
from tensorferry.formats.mlnet.component import Component, Fields
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair, trained_type
from tensorferry.formats.mlnet.cursor import MAX_TERMS
from tensorferry.formats.mlnet.graph import lists, texts
from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.scope import Scope
from tensorferry.formats.mlnet.graph.tables import find_number, find_string
from tensorferry.formats.mlnet.graph.values import SINGLE, TEXT, Form, Keys, Value, singles
from tensorferry.formats.mlnet.layout import Layout
from tensorferry.formats.mlnet.learned import Block, Terms
from tensorferry.formats.mlnet.settings import COUNT, FLAG, FLOAT_SIZE, TYPE
from tensorferry.formats.mlnet.values import Values

_EXACT_DIGITS = 10**7  # .NET prints a whole float below this as an integer, in every release


def _term(body: Body) -> None:
    column_pairs(body)
    if body.version >= (1, 3):
        for _ in body.rows_again("columns"):
            body.field("as_text", FLAG)
    body.children("Vocabulary")


def _vocabularies(body: Body) -> None:
    for _ in body.rows("vocabularies"):
        if body.version >= (1, 2) and body.field("typed", FLAG):
            column = body.field("type", TYPE)
            body.field("terms", Block(column, body.field("count", COUNT), distinct=True))
        else:
            body.field("terms", Terms(body.field("count", COUNT)))


def _vocabulary(component: Component, at: int) -> Fields:
    vocabularies: list[Fields] = component.children["Vocabulary"].get("vocabularies", [])
    if at >= len(vocabularies):
        raise UnconvertibleError("it has fewer vocabularies than columns")
    return {"type": TEXT} | vocabularies[at]


def _term_input(scope: Scope, component: Component, at: int) -> ColumnType | None:
    """Infer the input's type from the output's in the training schema: keys, or one-hots."""
    seen, vocabulary = trained_type(scope, component, at), _vocabulary(component, at)
    item: ColumnType = vocabulary["type"]
    if seen and seen.key_count == vocabulary["count"]:
        return replace(item, dims=seen.dims)
    if seen and seen.dims and seen.dims[-1] == vocabulary["count"]:
        return replace(item, dims=seen.dims[:-1] or None)
    return None


def _keyed(graph: Graph, component: Component, at: int, value: Form) -> Form:
    terms: Values = _vocabulary(component, at)["terms"]
    if terms.element_type != value.type.element_type or not terms.count or isinstance(value, Keys):
        raise UnconvertibleError(f"its vocabulary is empty, or not of type {value.type}")
    column = ColumnType(CODECS["uint32"], value.type.dims, terms.count)
    if isinstance(value, Value):
        found: Form = Value(places_in(graph, terms, value), column)
    else:
        known = graph.cast(texts.not_empty(graph, value), "int64")
        keys = graph.op("Mul", texts.find(graph, value, terms.array().tolist()), known)
        found = texts.keys_column(graph, Keys(keys, value.rows, column, value.extra_words))
    if not isinstance(found, Value):
        return found
    as_text = bool(component["columns"][at].get("as_text"))
    return replace(found, key_values=partial(_key_values, terms, value, as_text))


def _key_values(terms: Values, source: Form, as_text: bool) -> Values | None:
    """What the new keys stand for. A term that is itself a key stands for that key's value."""
    if isinstance(source, Value) and source.type.key_count is not None:
        values, keys = source.key_values(), terms.array()
        if values is None or keys.min() < 1 or keys.max() > values.count:
            return None
        chosen = values.array()[keys - 1]
        is_text = isinstance(values.data, list)
        terms = Values.of_strings([*chosen]) if is_text else Values.of(values.element_type, chosen)
    return _printed(terms) if as_text else terms


def places_in(graph: Graph, terms: Values, value: Value, *, finds_empty: bool = False) -> str:
    """The place of each of a column's values among the terms, from 1, or 0 if it is not there."""
    if isinstance(terms.data, list):
        places = {term: at for at, term in enumerate(terms.data, 1) if term or finds_empty}
        return find_string(graph, places, value.name)
    if "float" in terms.element_type:
        return find_number(graph, terms.array(), value.name)
    return find_number(graph, terms.array().astype(np.int64), graph.cast(value.name, "int64"))


def values_at(graph: Graph, values: Values, places: str, missing: float) -> str:
    """The values at places that count from 1. Place 0 gives `missing`, or an empty text."""
    if isinstance(values.data, list):
        table = Values.of_strings(["", *values.data])
    else:
        table = Values.of(values.element_type, np.insert(values.array(), 0, missing))
    return graph.op("Gather", graph.constant(table, "values"), places)


def _printed(terms: Values) -> Values:
    if isinstance(terms.data, list):
        return terms
    items: list[Any] = terms.array().tolist()
    if "float" in terms.element_type and not all(
        abs(item) < _EXACT_DIGITS and item == int(item) and str(item) != "-0.0" for item in items
    ):
        raise UnconvertibleError("its values are floats that releases of .NET print differently")
    return Values.of_strings([str(int(item)) for item in items])


def _key_count(value: Form) -> int:
    if value.type.key_count is None or value.type.key_count > MAX_TERMS:
        raise UnconvertibleError(f"its input is a {value.type}, not a key of at most {MAX_TERMS:,}")
    return value.type.key_count


def _unkeyed(graph: Graph, component: Component, at: int, value: Value) -> Value:
    count, values = _key_count(value), value.key_values()
    if values is None or values.count != count:
        raise UnconvertibleError("its input has no key values")
    missing = np.nan if "float" in values.element_type else 0
    in_range = graph.op("Where", graph.op("Less", value.name, count + 1), value.name, 0)
    name = values_at(graph, values, in_range, missing)
    return Value(name, ColumnType(CODECS[values.element_type], value.type.dims))


def _key_to_vector(body: Body) -> None:
    if body.version < (1, 2):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.field("bag", FLAG)


def _one_hot(graph: Graph, component: Component, at: int, value: Form) -> Value:
    count, bag = _key_count(value), component["columns"][at]["bag"]
    if not isinstance(value, Value):
        if not bag:
            raise UnconvertibleError(f"its input is a {value.type}, whose length varies")
        keys = texts.as_keys(graph, value)
        counts = lists.counts_by_row(graph, keys.items, keys.rows, count)
        return Value(counts, singles(count), sparse="wholly")
    upright = graph.reshape(value.name, value.width, 1)
    hot = graph.cast(graph.op("Equal", upright, np.arange(1, count + 1, dtype=np.int64)), "float32")
    dims = (count,) if value.width == 1 else (value.width, count)
    if bag:
        hot, dims = graph.sum(hot, 1), (count,)
    column = replace(SINGLE, dims=dims)
    return Value(graph.reshape(hot, column.width), column, sparse="wholly")


def _binary_digits(graph: Graph, component: Component, at: int, value: Value) -> Value:
    """The digits of the key less 1, with one more than the count needs. A missing key is all 1s."""
    op, digits = graph.op, _key_count(value).bit_length() + 1
    number = op("Add", value.name, (1 << digits) - 1)
    powers = 1 << np.arange(digits - 1, -1, -1, dtype=np.int64)
    shifted = op("Div", graph.reshape(number, value.width, 1), powers)
    bits = op("Sub", shifted, op("Mul", op("Div", shifted, 2), 2))
    column = replace(SINGLE, dims=(digits,) if value.width == 1 else (value.width, digits))
    return Value(graph.reshape(graph.cast(bits, "float32"), column.width), column)


_KEYED = each_pair(_keyed, _term_input, takes_lists=True)
_ONE_HOT, _DIGITS = each_pair(_one_hot, takes_lists=True), each_pair(_binary_digits)

LAYOUTS = (
    Layout("TermTransform", "TERMTRNF", _term, _KEYED, (1, 3)),
    Layout("TermManager", "TERM MAN", _vocabularies, newest=(1, 2)),
    Layout("KeyToValueTransform", "KEY2VALT", column_pairs, each_pair(_unkeyed)),
    Layout("KeyToVectorTransform", "KEY2VECT", _key_to_vector, _ONE_HOT, (1, 2)),
    Layout("KeyToBinaryTransform", "KEY2BINR", column_pairs, _DIGITS, (0, 1), (0, 1), "Transforms"),
)
