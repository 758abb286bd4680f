"""Lengths and sparse features."""

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.refusals import require
from tensorferry.formats.glow.dialects.registry import Index, Moved, Number, Plain, rule
from tensorferry.formats.glow.dialects.runs import Runs, scatter_rows


@rule("LengthsSum")
def lengths_sum(node: Node, data: Number, lengths: Index) -> Value:
    require(data.rank, "its data is a scalar")
    return Runs.of_lengths(lengths, data.shape[0]).combine(data)


@rule("LengthsToRanges")
def lengths_to_ranges(node: Node, lengths: Index) -> Value:
    column = lengths.reshape(lengths.size, 1)
    return column.cumsum(exclusive=1).join([column], axis=1)


@rule("LengthsRangeFill")
def lengths_range_fill(node: Node, lengths: Index) -> Value:
    return Runs.of_lengths(lengths, node.rows("size")).steps()


@rule("BatchOneHot")
def one_hot(node: Node, data: Number, lengths: Index, values: Number) -> Value:
    require(
        data.rank == 2 and lengths.shape == data.shape[1:] and values.rank == 1,
        "it takes a matrix, a length for each column, and a list of values",
    )
    runs = Runs.of_lengths(lengths, values.size)
    equal = data.take(runs.unpadded(runs.owners), axis=1).op("Equal", values)
    return (equal & runs.inside()).cast(data.dtype)


@rule("BatchSparseToDense", plain=Plain(lost={"DefaultValue": 0.0, "DenseLastDim": None}))
def batch_sparse_to_dense(node: Node, lengths: Index, indices: Index, values: Moved) -> Value:
    require(indices.rank == 1 and values.shape == indices.shape, "it needs a value for each index")
    known = node.results[0].shape
    width = node.choice("DenseLastDim", known[-1:]) if known else node.integer("DenseLastDim", 1)
    runs = Runs.of_lengths(lengths, indices.size)
    # The padding lands in a spare row.
    dense = node.fill(((runs.count + 1) * width,), node.number("DefaultValue"))
    dense = scatter_rows(dense, runs.owners * width + runs.unpadded(indices), values)
    return dense.reshape(runs.count + 1, width).slice(0, 0, runs.count)


@rule("SparseToDenseMask")
def sparse_to_dense_mask(
    node: Node, indices: Index, values: Moved, default: Moved, lengths: Index
) -> Value:
    require(
        indices.rank == 1 and values.shape == (indices.size, *default.shape),
        "it needs a value shaped like the default for each index",
    )
    matches = indices.along(0, 2).op("Equal", node.integers("Mask"))
    # Row 0 is the default. Of several values for one slot, the last stays.
    numbered = matches.where(node.graph.range(indices.size).along(0, 2) + 1, 0)
    chosen = Runs.of_lengths(lengths, indices.size).combine(numbered, "max")
    return _after(default, values).take(chosen if lengths.rank else chosen.flat())


@rule("FillExamplesWithIndicator")
def fill_examples(node: Node, data: Moved, indicator: Index) -> Value:
    require(data.rank and indicator.rank == 1, "it takes rows and a list of flags")
    present = indicator.cast("bool").cast("int64")
    return _after(node.fill(data.shape[1:], 0), data).take(present.cumsum() * present)


def _after(first: Value, rows: Value) -> Value:
    return first.reshape(1, *first.shape).join([rows])
