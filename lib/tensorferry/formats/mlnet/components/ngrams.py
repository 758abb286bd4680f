"""Counts of n-grams, by a dictionary or by their hashes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensorferry import limits
from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet.body import Body, Kind, Sink, Source
from tensorferry.formats.mlnet.component import Component, Fields
from tensorferry.formats.mlnet.components.hashing import hash_bits
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair
from tensorferry.formats.mlnet.cursor import MAX_TERMS, i32
from tensorferry.formats.mlnet.graph import lists, murmur, texts
from tensorferry.formats.mlnet.graph.builder import TEXT_OPSET, Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.scope import Lazy, Scope
from tensorferry.formats.mlnet.graph.tables import find_number
from tensorferry.formats.mlnet.graph.values import Form, Keys, Value, singles
from tensorferry.formats.mlnet.layout import Layout, Step
from tensorferry.formats.mlnet.learned import Counted
from tensorferry.formats.mlnet.loading import charge
from tensorferry.formats.mlnet.settings import FLAG, FLOAT_SIZE, NAME, NAMES, Choice, Number
from tensorferry.formats.mlnet.values import Bundle, Filler, Values

_LONGEST = 10  # ML.NET's limit on the length of an n-gram, with the items that it skips
_KEY_BYTES = 5  # the most that a 32-bit key takes, at 7 bits to a byte


@dataclass(frozen=True, eq=False)
class Dictionary(Bundle):
    lengths: NDArray[np.int64]  # of each n-gram, in the order of their slots
    keys: NDArray[np.int64]  # of all the n-grams, end to end

    def parts(self) -> dict[str, Values]:
        return {"lengths": Values.of("uint8", self.lengths), "keys": Values.of("uint32", self.keys)}


class _Dictionary(Kind[Dictionary]):
    """A count, the offset of each n-gram and of the end, and then the keys as LEB128 numbers."""

    def read(self, source: Source) -> Dictionary:
        offsets = source.array("<i4", source.count(4, MAX_TERMS) + 1)
        if offsets[0] or (offsets[1:] <= offsets[:-1]).any():
            raise DamagedError("the offsets of its n-grams do not rise from 0")
        limits.enforce(
            int(np.diff(offsets).max(initial=0)), _LONGEST * _KEY_BYTES, "bytes in an n-gram"
        )
        data = source.array("u1", int(offsets[-1]))
        charge(8 * data.size)
        ends = np.flatnonzero(data < 0x80) + 1
        sizes = np.diff(ends, prepend=0)
        if (data[offsets[1:] - 1] >= 0x80).any() or (sizes > _KEY_BYTES).any():
            raise DamagedError("a key of an n-gram is cut short or too long")
        keys = np.zeros(ends.size, np.int64)
        for place in range(_KEY_BYTES):
            has = sizes > place
            keys[has] |= (data[(ends - sizes)[has] + place] & 0x7F).astype(np.int64) << 7 * place
        if (keys >= murmur.WORD).any() or (sizes != _sizes(keys)).any():
            raise DamagedError("a key of an n-gram has more bytes than it needs, or than 32 bits")
        return Dictionary(np.diff(np.searchsorted(ends, offsets, "right")), keys)

    def write(self, value: Dictionary, sink: Sink) -> None:
        sizes, places = _sizes(value.keys)[:, None], np.arange(_KEY_BYTES)
        digits = value.keys[:, None] >> 7 * places & 0x7F | (places < sizes - 1) << 7
        offsets = np.r_[0, np.cumsum(sizes)][np.r_[0, np.cumsum(value.lengths)]]
        sink.add(i32(value.lengths.size) + offsets.astype("<i4").tobytes())
        sink.add(digits[places < sizes].astype(np.uint8).tobytes())

    def scrub(self, value: Dictionary, filler: Filler) -> Dictionary:
        """As many n-grams, so that the later steps still fit: the single keys from 1 on."""
        count = value.lengths.size
        return Dictionary(np.ones(count, np.int64), np.arange(1, count + 1))

    def summary(self, value: Dictionary) -> int:
        return value.lengths.size


def _sizes(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.searchsorted(1 << 7 * np.arange(1, _KEY_BYTES), keys, "right") + 1


def _lengths(body: Body) -> int:
    length = body.shown("length", Number("i", least=1, most=_LONGEST))
    body.shown("skips", Number("i", least=0, most=_LONGEST - length))
    return int(length)


def _is_unigram(length: int, filler: Filler) -> int:
    return int(length == 1)


def _frequencies(count: int, filler: Filler) -> Values:
    return filler.numbers("float64", (count,))


def _ngrams(body: Body) -> None:
    if body.version < (1, 3):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        length = _lengths(body)
        if body.version >= (1, 2):
            body.shown("weighting", Choice("i", ("tf", "idf", "tf-idf")))
        for each in range(1, length + 1):  # whether the dictionary has n-grams of each length
            body.field(f"has_length_{each}", FLAG, partial(_is_unigram, each))
        count = body.shown("ngrams", _Dictionary()).lengths.size
        if body.version >= (1, 2):
            # The list may be longer than the dictionary, and end in zeros.
            size = 0 if body.fields["weighting"] == "tf" else count
            body.field("inverse_frequencies", Counted("float64"), partial(_frequencies, size))


def _windows(graph: Graph, keys: Keys, row: Fields) -> Iterator[tuple[list[int], str, str]]:
    """For each length from 1 on, the n-grams that start at each key, one for each way to skip.

    Yields which shorter n-gram each way extends, then two tensors of shape [keys, ways]: the key
    that extends it, and whether that key is still in the same row.
    """
    op, beyond = graph.op, np.full(_LONGEST, -1, np.int64)
    items, rows = (op("Concat", each, beyond, axis=0) for each in (keys.items, keys.rows))
    firsts = lists.upright(graph, lists.indices(graph, lists.size(graph, keys.items)))
    ways = [(0, 0)]  # the shorter n-gram, and the distance of the last key from the first
    for length in range(1, row["length"] + 1):
        at = op("Add", firsts, np.array([distance for _, distance in ways], np.int64))
        inside_row = op("Equal", op("Gather", rows, at), lists.upright(graph, keys.rows))
        yield [shorter for shorter, _ in ways], op("Gather", items, at), inside_row
        ways = [
            (shorter, further)
            for shorter, (_, distance) in enumerate(ways)
            for further in range(distance + 1, length + row["skips"] + 1)
        ]


def _counted(graph: Graph, component: Component, at: int, value: Form) -> Value:
    op, row, keys = graph.op, component["columns"][at], texts.as_keys(graph, value)
    dictionary: Dictionary = row["ngrams"]
    count = dictionary.lengths.size
    if not count:
        raise UnconvertibleError("its dictionary is empty")
    if keys.extra_zeros and (row["length"] > 1 or not dictionary.keys.all()):
        raise UnconvertibleError(keys.extra_zeros)

    # The dictionary is walked as a trie. A state is the number of a prefix of this length, from 1.
    starts = np.cumsum(dictionary.lengths) - dictionary.lengths
    prefixes, state, slots = np.zeros(count, np.int64), None, []
    for length, (shorter, key, inside_row) in enumerate(_windows(graph, keys, row), 1):
        long_enough = np.flatnonzero(dictionary.lengths >= length)
        if not long_enough.size:
            break
        edges = (
            prefixes[long_enough] * murmur.WORD + dictionary.keys[starts[long_enough] + length - 1]
        )
        edges, numbers = np.unique(edges, return_inverse=True)
        prefixes[long_enough] = numbers + 1
        if state:
            key = op("Add", op("Mul", graph.columns(state, shorter), murmur.WORD), key)
        state = op("Where", inside_row, find_number(graph, edges, key), 0)
        slot_of = np.zeros(edges.size + 1, np.int64)
        if row[f"has_length_{length}"]:
            ending = np.flatnonzero(dictionary.lengths == length)
            slot_of[prefixes[ending]] = ending + 1
        slots.append(op("Gather", graph.constant(slot_of, "slots"), state))
    counts = lists.counts_by_row(
        graph, op("Concat", *slots, axis=1), lists.upright(graph, keys.rows), count
    )
    return Value(_weighted(graph, row, counts), singles(count), sparse="wholly")


def _weighted(graph: Graph, row: Fields, counts: str) -> str:
    if row.get("weighting", "tf") == "tf":
        return counts
    frequencies, count = row["inverse_frequencies"].array(), row["ngrams"].lengths.size
    if frequencies.size < count:
        raise UnconvertibleError("it has fewer inverse frequencies than n-grams")
    weights = graph.constant(frequencies[:count].astype(np.float32), "inverse_frequencies")
    return graph.op(
        "Mul", graph.op("Sign", counts) if row["weighting"] == "idf" else counts, weights
    )


def _hashed_ngrams(body: Body) -> None:
    """Version 1.2 lists the names of all the columns before their settings."""
    if body.version < (1, 3):
        body.field("float_size", FLOAT_SIZE)
        for _ in body.rows("columns"):
            body.field("output", NAME)
            body.field("inputs", NAMES)
    for _ in body.rows_again("columns") if body.version < (1, 3) else body.rows("columns"):
        if body.version >= (1, 3):
            body.field("inputs", NAMES)
            body.field("output", NAME)
        _lengths(body)
        hash_bits(body)
        for name in ("rehashes_unigrams", "ordered", "all_lengths"):
            body.shown(name, FLAG)


def _hash_counts(scope: Scope, component: Component) -> dict[str, Lazy]:
    graph = scope.graph

    def counted(row: Fields, *values: Form) -> Value:
        width, counts = 1 << row["bits"], []
        for index, keys in enumerate(texts.as_keys(graph, each) for each in values):
            if keys.extra_zeros:
                raise UnconvertibleError(keys.extra_zeros)
            slots = graph.op("Concat", *_hashed_slots(graph, keys, row, index), axis=1)
            counts.append(lists.counts_by_row(graph, slots, lists.upright(graph, keys.rows), width))
        return Value(graph.op("Sum", *counts), singles(width), sparse="wholly")

    return {
        row["output"]: scope.derive(
            component, [*map(scope.read, row["inputs"])], partial(counted, row), takes_lists=True
        )
        for row in component["columns"]
    }


def _hashed_slots(graph: Graph, keys: Keys, row: Fields, input_index: int) -> Iterator[str]:
    op, state = graph.op, None
    only_longest = not row["all_lengths"] and row["length"] > 1
    for length, (shorter, key, inside_row) in enumerate(_windows(graph, keys, row), 1):
        key = op("Max", key, 0)
        state = murmur.step(graph, graph.columns(state, shorter) if state else row["seed"], key)
        if only_longest and length < row["length"]:
            continue
        hashed = key
        if length > 1 or row["rehashes_unigrams"]:
            hashed = murmur.finish(graph, murmur.step(graph, state, length))
        if row["ordered"]:
            hashed = murmur.step(graph, hashed, input_index) if input_index else hashed
            hashed = murmur.finish(graph, hashed)
        yield op("Where", inside_row, op("Add", op("Mod", hashed, 1 << row["bits"]), 1), 0)


_layout = partial(Layout, newest=(1, 3), assembly="Transforms", opset=TEXT_OPSET)

LAYOUTS = (
    _layout("NgramTransform", "NGRAMTRN", _ngrams, each_pair(_counted, takes_lists=True)),
    _layout("NgramHashTransform", "HASHGRAM", _hashed_ngrams, Step(_hash_counts), oldest=(1, 2)),
)
