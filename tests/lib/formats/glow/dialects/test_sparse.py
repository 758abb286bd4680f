"""Embedding tables and lengths. The index lists end in padding that points nowhere."""

import numpy as np
import pytest

from tests.lib.formats.glow.dialects.models import Typed, check, fused, integers, quantized, reals

LENGTHS = np.array([0, 3, 0, 1, 2, 0], "i4")
INDICES = np.array([4, 0, 4, 6, 1, 2, 10**6, -(10**6)])
WEIGHTS = reals(8)
ONES = np.ones(8, "f4")


def bags(table, weights, lengths=LENGTHS, indices=INDICES, dtype="f4"):
    """Adds up in `dtype`."""
    result, at = np.zeros((len(lengths), *table.shape[1:]), dtype), 0
    for bag, length in enumerate(lengths):
        for _ in range(length):
            result[bag] += (table[indices[at]] * np.float32(weights[at])).astype(dtype)
            at += 1
    return result


@pytest.mark.parametrize("shape", [(7,), (7, 3), (7, 2, 3)])
@pytest.mark.parametrize("index_type", ["i4", "i8"])
def test_sparse_lengths_sums(shape, index_type):
    table, indices = reals(*shape), INDICES.astype(index_type)
    check("SparseLengthsSum", [table, indices, LENGTHS], bags(table, ONES))
    check("SparseLengthsWeightedSum", [table, WEIGHTS, indices, LENGTHS], bags(table, WEIGHTS))
    check("LengthsSum", [table, LENGTHS], bags(table, ONES, indices=range(7)))


def test_padding_does_not_spread_a_nan():
    table = reals(7, 2)
    table[0] = np.nan
    indices, lengths = np.array([1, 2, 0, 0]), np.array([1, 1], "i4")
    check("SparseLengthsSum", [table, indices, lengths], table[1:3])


def test_quantized_table():
    table, weights = quantized(reals(7, 3), 0.02, 9), quantized(WEIGHTS, 0.02, -5)
    expected = quantized(bags(table.real, weights.real), 0.05, 4)
    check("SparseLengthsWeightedSum", [table, weights, INDICES, LENGTHS], expected)


@pytest.mark.parametrize("kind", ["ui8fused", "ui8fusedfp16", "ui4fused", "ui4fusedfp16"])
def test_fused_tables(kind):
    values = integers(7, 6, dtype="u1", low=0, high=16 if "4" in kind else 256)
    table, meaning = fused(values, reals(7) / 50, reals(7, seed=1), kind)
    name = "FusedRowwiseQuantizedSparseLengths"
    check(f"{name}Sum", [table, INDICES, LENGTHS], bags(meaning, ONES))
    check(f"{name}WeightedSum", [table, WEIGHTS, INDICES, LENGTHS], bags(meaning, WEIGHTS))
    offsets = np.append(0, LENGTHS.cumsum())
    operands = [table, WEIGHTS, INDICES, offsets]
    check("EmbeddingBagByteRowwiseOffsets", operands, bags(meaning, WEIGHTS), HasEndOffset=1)


@pytest.mark.parametrize(
    ("kind", "asked", "sums"),
    [("ui8fusedfp16", 0, "f2"), ("ui8fused", 1, "f2"), ("ui8fused", 0, "f4")],
)
def test_float16_sums_round_as_in_glow(kind, asked, sums):
    table, meaning = fused(integers(7, 4, dtype="u1", low=0, high=256), reals(7), reals(7), kind)
    lengths, indices = np.array([90, 0, 7], "i4"), integers(100, low=0, high=7)
    weights = reals(100, dtype="f2")
    expected = bags(meaning, weights, lengths, indices, sums).astype("f2")
    operands = [table, weights, indices, lengths]
    name = "FusedRowwiseQuantizedSparseLengthsWeightedSum"
    check(name, operands, expected, exact=True, UseFP16Accumulation=asked)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_rowwise_table(dtype):
    table = Typed(integers(7, 3, dtype="u1", low=0, high=256), "ui8", 0.0)
    scales, offsets, weights = (each.astype(dtype) for each in (reals(7) / 99, reals(7), WEIGHTS))
    expected = bags(table.stored * scales[:, None].astype("f4") + offsets[:, None], weights)
    operands = [table, scales, offsets, weights, INDICES, LENGTHS]
    check("RowwiseQuantizedSparseLengthsWeightedSum", operands, expected.astype(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_embedding_bag(dtype):
    table, weights = reals(7, 3, dtype=dtype), WEIGHTS.astype(dtype)
    starts, expected = LENGTHS.cumsum() - LENGTHS, bags(table, weights, dtype=dtype)
    check("EmbeddingBag", [table, weights[:6], INDICES[:6], starts], expected, HasEndOffset=0)
    # The offsets are padded with zeros, too.
    ends = np.array([0, 0, 3, 3, 4, 6, 0, 0], "i4")
    longer = np.pad(expected, [(0, 1), (0, 0)])
    check("EmbeddingBag", [table, weights, INDICES, ends], longer, HasEndOffset=1)


@pytest.mark.parametrize("pad", [-1, 0, 4])
def test_embedding(pad):
    table, indices = reals(5, 3), np.array([[0, 4, 2], [pad, 1, 4]])
    expected = np.where((indices == pad)[..., None], 0, table[indices])
    check("Embedding", [table, indices], expected, PadIdx=pad)


def test_unary_bags():
    weights, tables = reals(2, 12, 1), np.array([0, 3, 7, 12], "i4")
    offsets, indices = np.array([0, 2, 2, 3, 6, 6, 7], "i4"), np.array([2, 0, 3, 1, 1, 0, 4, 99])
    expected = np.zeros((2, 2, 3), "f4")
    for table, row in np.ndindex(3, 2):
        bag = indices[offsets[2 * table + row] : offsets[2 * table + row + 1]]
        expected[:, row, table] = weights[:, tables[table] + bag, 0].sum(1)
    check("BatchedUnaryEmbeddingsBags", [weights, tables, offsets, indices], expected)


def test_lengths():
    starts = (LENGTHS.cumsum() - LENGTHS).astype("i4")
    check("LengthsToRanges", [LENGTHS], np.stack([starts, LENGTHS], axis=1))
    check("LengthsRangeFill", [LENGTHS], np.array([0, 1, 2, 0, 0, 1, 0, 0], "i4"))


def test_gather_ranges():
    data, ranges = reals(9), np.array([[[7, 2], [9, 0]], [[0, 0], [0, 0]], [[1, 3], [2, 1]]])
    expected = np.append(data[[7, 8, 1, 2, 3, 2]], np.zeros(2, "f4"))
    check("GatherRanges", [data, ranges], (expected, np.array([2, 0, 4])))


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_one_hot(dtype):
    data, lengths = integers(4, 3, low=0, high=3, dtype=dtype), np.array([2, 0, 3], "i4")
    values = np.array([0, 1, 0, 1, 2], dtype)
    expected = (data.repeat(lengths, axis=1) == values).astype(dtype)
    check("BatchOneHot", [data, lengths, values], expected)


def test_permute_pooled_embeddings():
    x, bounds, order = reals(2, 7), np.array([0, 1, 4, 7]), np.array([2, 0, 1])
    operands = [x, bounds, order, np.array([0, 3, 4, 7]), np.array([1, 2, 0])]
    check("PermutePooledEmbeddings", operands, x[:, [4, 5, 6, 0, 1, 2, 3]])


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_no_indices_at_all(dtype):
    table, lengths = reals(7, 3, dtype=dtype), np.zeros(2, "i4")
    check("SparseLengthsSum", [table, INDICES[:0], lengths], np.zeros((2, 3), dtype))
