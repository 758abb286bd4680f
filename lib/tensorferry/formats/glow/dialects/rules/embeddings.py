"""Embedding tables."""

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.operands import Operand
from tensorferry.formats.glow.dialects.refusals import require
from tensorferry.formats.glow.dialects.registry import (
    Index,
    Number,
    Plain,
    Real,
    Stored,
    Table,
    rule,
)
from tensorferry.formats.glow.dialects.runs import Runs

_END_OFFSET_LOST = Plain(lost={"HasEndOffset": 0})


def _rows(table: Operand, indices: Value) -> Value:
    """Only the rows that are looked up are dequantized."""
    require(table.shape, "its table is a scalar")
    return table.holding(table.stored.take(indices)).number()


def _weighted(rows: Value, weights: Value) -> Value:
    require(weights.shape == rows.shape[:1], "it needs one weight for each index")
    return rows * weights.cast(rows.dtype).along(0, rows.rank)


def _count(indices: Value) -> int:
    require(indices.rank == 1, f"{list(indices.shape)} is not a list of indices")
    return indices.size


def _check_fused(table: Operand, fused: bool) -> None:
    wanted = "a fused table" if fused else "a table that is not fused"
    kind = table.element.kind
    require(bool(kind.fused_bits) == fused, f"it takes {wanted}, and has {kind.name}")


def _bag_rules(prefix: str, bag: str, fused: bool) -> None:
    @rule(f"{prefix}SparseLengthsSum")
    def lengths_sum(node: Node, table: Table, indices: Index, lengths: Index) -> Value:
        _check_fused(table, fused)
        runs = Runs.of_lengths(lengths, _count(indices))
        return runs.combine(_rows(table, runs.unpadded(indices)))

    @rule(f"{prefix}SparseLengthsWeightedSum")
    def lengths_weighted_sum(
        node: Node, table: Table, weights: Number, indices: Index, lengths: Index
    ) -> Value:
        _check_fused(table, fused)
        runs = Runs.of_lengths(lengths, _count(indices))
        return runs.combine(_weighted(_rows(table, runs.unpadded(indices)), weights))

    @rule(bag, plain=_END_OFFSET_LOST)
    def offsets_weighted_sum(
        node: Node, table: Table, weights: Number, indices: Index, offsets: Index
    ) -> Value:
        _check_fused(table, fused)
        count, shape = _count(indices), node.results[0].shape
        fitting = [end for end in (0, 1) if not shape or shape[0] == offsets.size - end]
        if not node.choice("HasEndOffset", fitting):
            offsets = offsets.join([offsets.like([count])])
        runs = Runs.of_offsets(offsets, count)
        return runs.combine(_weighted(_rows(table, runs.unpadded(indices)), weights))


_bag_rules("", "EmbeddingBag", fused=False)
_bag_rules("FusedRowwiseQuantized", "EmbeddingBagByteRowwiseOffsets", fused=True)


@rule("RowwiseQuantizedSparseLengthsWeightedSum")
def rowwise_weighted_sum(
    node: Node,
    table: Stored,
    scales: Stored,
    offsets: Stored,
    weights: Real,
    indices: Index,
    lengths: Index,
) -> Value:
    require(
        table.shape and scales.shape == offsets.shape == table.shape[:1],
        "it needs a scale and an offset for each row",
    )
    runs = Runs.of_lengths(lengths, _count(indices))
    chosen = runs.unpadded(indices)
    rows = _weighted(table.stored.take(chosen).cast(weights.dtype), _rows(scales, chosen))
    rows += _rows(offsets, chosen).cast(rows.dtype).along(0, rows.rank)
    return runs.combine(_weighted(rows, weights))


@rule("Embedding", plain=Plain(lost={"PadIdx": -1}))
def embedding(node: Node, table: Table, indices: Index) -> Value:
    flat = indices.flat()
    kept = ~flat.op("Equal", node.integer("PadIdx"))
    rows = _rows(table, kept.where(flat, 0))
    return kept.along(0, rows.rank).where(rows, 0).reshape(*indices.shape, *rows.shape[1:])


@rule("BatchedUnaryEmbeddingsBags")
def unary_bags(node: Node, weights: Table, tables: Index, offsets: Index, indices: Index) -> Value:
    count, bags = tables.size - 1, offsets.size - 1
    require(
        len(weights.shape) >= 2 and set(weights.shape[2:]) <= {1},
        f"{list(weights.shape)} is not one weight for each task and row",
    )
    require(count > 0 and bags > 0 and bags % count == 0, f"{bags} bags do not fit {count} tables")
    tasks, batch = weights.shape[0], bags // count
    runs = Runs.bounded(offsets, _count(indices))
    chosen = runs.unpadded(tables.flat().take(runs.owners / batch) + indices)
    found = weights.holding(weights.stored.take(chosen, axis=1)).number()
    sums = runs.combine(found.reshape(tasks, indices.size).transpose(1, 0))
    return sums.reshape(count, batch, tasks).transpose(2, 1, 0)
