"""The transform that hashes values into keys, and the texts that it remembers for each key."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import dtypes
from tensorferry.blob import Blob, join
from tensorferry.formats.mlnet import codecs
from tensorferry.formats.mlnet.body import Body, Kind, Sink, Source
from tensorferry.formats.mlnet.codecs import CODECS, ColumnType
from tensorferry.formats.mlnet.component import Component, Fields
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair
from tensorferry.formats.mlnet.embedded import Prefixed
from tensorferry.formats.mlnet.graph import lists, murmur, texts
from tensorferry.formats.mlnet.graph.builder import TEXT_OPSET, Graph, Operand, UnconvertibleError
from tensorferry.formats.mlnet.graph.values import TEXT, VARYING, Form, Keys, Texts
from tensorferry.formats.mlnet.layout import Layout
from tensorferry.formats.mlnet.settings import FLAG, TYPE, U32, Number
from tensorferry.formats.mlnet.values import Bundle, Filler, Values


def hash_bits(body: Body) -> None:
    body.shown("bits", Number("i", least=1, most=31))
    body.field("seed", U32)


def _hash(body: Body) -> None:
    column_pairs(body)
    for _ in body.rows_again("columns"):
        hash_bits(body)
        body.shown("ordered", FLAG)
        if body.version >= (1, 4):
            body.shown("combines", FLAG)


@dataclass(frozen=True, eq=False)
class Sources(Bundle):
    """The values in the training data that had each hash."""

    hash_count: int
    hashes: NDArray[Any]
    texts: Values
    encoded: Blob

    def parts(self) -> dict[str, Values]:
        return {"hashes": Values.of("int32", self.hashes), "texts": self.texts}


class _Sources(Kind[Sources]):
    """A vector of texts, which can be far too long to make dense."""

    def read(self, source: Source) -> Sources:
        count, hashes, found = codecs.read_vector(source, replace(TEXT, dims=VARYING))
        return Sources(
            count, np.arange(count) if hashes is None else hashes, found, source.since(0)
        )

    def write(self, value: Sources, sink: Sink) -> None:
        sink.add(value.encoded)

    def scrub(self, value: Sources, filler: Filler) -> Sources:
        """A sparse vector of the same length that stores nothing."""
        nothing = Values.of_strings([])
        head = codecs.vector_head(value.hash_count, dense=False)
        encoded = join([head, codecs.write_block(TEXT, nothing)])
        return Sources(value.hash_count, np.zeros(0), nothing, encoded)


def _hashed_texts(body: Body) -> None:
    body.field("type", TYPE)
    body.field("sources", Prefixed(_Sources()))


def _hashed(graph: Graph, component: Component, at: int, value: Form) -> Form:
    """From version 1.3 on, the hash is meant to be the standard MurmurHash3."""
    op, row, standard = graph.op, component["columns"][at], component.version >= (1, 3)
    if row.get("combines") and value.type.dims is not None:
        raise UnconvertibleError("it combines the hashes of a vector")
    present: Operand
    if value.type.element_type == dtypes.STRING:
        words = texts.as_texts(graph, value)
        if words.extra_words:
            raise UnconvertibleError(words.extra_words)
        rows, present = words.rows, texts.not_empty(graph, words)
        hashes = murmur.of_texts(
            graph, texts.trimmed(graph, words), _seeds(graph, row, rows), standard
        )
    else:
        rows, present, parts = _numbers(graph, value)
        hashes = murmur.step(graph, _seeds(graph, row, rows), parts[0])
        for high in parts[1:]:
            longer = murmur.step(graph, hashes, high)
            hashes = longer if standard else op("Where", op("Equal", high, 0), hashes, longer)
        hashes = murmur.finish(graph, hashes, 4 * len(parts) if standard else 0)
    keys = op("Where", present, op("Add", op("Mod", hashes, 1 << row["bits"]), 1), 0)
    dims = None if value.type.dims is None else (value.type.width,)
    return texts.keys_column(
        graph, Keys(keys, rows, ColumnType(CODECS["uint32"], dims, 1 << row["bits"]))
    )


def _seeds(graph: Graph, row: Fields, rows: str) -> Operand:
    seed: int = row["seed"]
    if not row["ordered"]:
        return seed
    places = lists.places(graph, rows, lists.sums(graph, 1, rows, lists.batch_size(graph)))
    return murmur.step(graph, seed, places)


def _numbers(graph: Graph, value: Form) -> tuple[str, Operand, list[str]]:
    """Each number's row, whether it is present, and its one or two words."""
    element_type = str(value.type.element_type)
    if isinstance(value, Texts) or value.type.is_time:
        raise UnconvertibleError(f"it hashes a {value.type}")
    if isinstance(value, Keys):
        if value.extra_zeros:
            raise UnconvertibleError(value.extra_zeros)
        items, rows = value.items, value.rows
    else:
        items = lists.flat(graph, value.name)
        rows = texts.rows_of(graph, items, value)
    if "float" in element_type:
        present = graph.op("Not", graph.op("IsNaN", items))
        return rows, present, murmur.float_words(graph, items, element_type)
    items = graph.cast(items, "int64")
    words = murmur.integer_words(graph, items)[: 2 if "64" in element_type else 1]
    return rows, np.True_ if value.type.key_count is None else graph.cast(items, "bool"), words


_HASHED = each_pair(_hashed, takes_lists=True)

LAYOUTS = (
    Layout("HashTransform", "HASHTRNS", _hash, _HASHED, (1, 4), (1, 2), opset=TEXT_OPSET),
    Layout("TextSpanBuffer", "TEXTSPBF", _hashed_texts),
)
