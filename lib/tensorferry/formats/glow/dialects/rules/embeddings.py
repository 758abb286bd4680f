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


def _result_type(node: Node, usual: str | None) -> str | None:
    declared = node.results[0]
    return declared.element.dtype if declared.element else declared.dtype or usual


def _sums(runs: Runs, rows: Value, dtype: str | None, rounds: bool) -> Value:
    """`rounds` says that Glow adds up in the result's type, which shows when that is float16."""
    if dtype != "float16" or not rows.floating:
        return runs.combine(rows)
    return runs.sum_in(dtype, rows) if rounds else runs.combine(rows).cast(dtype)


def _asks_for_float16(node: Node) -> bool:
    # It changes only the rounding, so the plain dialect's loss of it needs no assumption.
    return "UseFP16Accumulation" in node.attributes and node.flag("UseFP16Accumulation")


def _bags(
    node: Node, table: Operand, weights: Value | None, indices: Value, runs: Runs, rounds: bool
) -> Value:
    rows = _rows(table, runs.unpadded(indices))
    if weights is None:
        usual = table.element.kind.fused_type or table.element.dtype
    else:
        rows, usual = _weighted(rows, weights), node.elements[1].dtype
    return _sums(runs, rows, _result_type(node, usual), rounds or _asks_for_float16(node))


def _bag_rules(prefix: str, bag: str, fused: bool) -> None:
    def check(table: Operand) -> None:
        wanted, kind = "a fused table" if fused else "a table that is not fused", table.element.kind
        require(bool(kind.fused_bits) == fused, f"it takes {wanted}, and has {kind.name}")

    def by_lengths(
        node: Node, table: Operand, weights: Value | None, indices: Value, lengths: Value
    ) -> Value:
        check(table)
        # With float16 scales, Glow's recorded sums are float16 whatever UseFP16Accumulation says.
        rounds = table.element.kind.fused_type != "float32"
        runs = Runs.of_lengths(lengths, _count(indices))
        return _bags(node, table, weights, indices, runs, rounds)

    @rule(f"{prefix}SparseLengthsSum")
    def lengths_sum(node: Node, table: Table, indices: Index, lengths: Index) -> Value:
        return by_lengths(node, table, None, indices, lengths)

    @rule(f"{prefix}SparseLengthsWeightedSum")
    def lengths_weighted_sum(
        node: Node, table: Table, weights: Number, indices: Index, lengths: Index
    ) -> Value:
        return by_lengths(node, table, weights, indices, lengths)

    @rule(bag, plain=Plain(lost={"HasEndOffset": 0}))
    def offsets_weighted_sum(
        node: Node, table: Table, weights: Number, indices: Index, offsets: Index
    ) -> Value:
        check(table)
        count, shape = _count(indices), node.results[0].shape
        fitting = [end for end in (0, 1) if not shape or shape[0] == offsets.size - end]
        if not node.choice("HasEndOffset", fitting):
            offsets = offsets.join([offsets.like([count])])
        return _bags(node, table, weights, indices, Runs.of_offsets(offsets, count), not fused)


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
    dtype = _result_type(node, node.elements[3].dtype)
    return _sums(runs, _weighted(rows, weights), dtype, _asks_for_float16(node))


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
