"""Reductions, sorting and softmax."""

import math

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.refusals import require
from tensorferry.formats.glow.dialects.registry import (
    Moved,
    Number,
    Plain,
    Real,
    Stored,
    Unused,
    rule,
)

_ONE_AXIS = {"Axis": "axes"}
_STEPS = {"ReduceSum": "Add", "ReduceProd": "Mul"}  # onnxruntime reduces integers as doubles


def _reduced(node: Node, x: Value, op_type: str, axes: list[int]) -> Value:
    """Glow lets the result have any shape with the right number of elements."""
    exact = not x.floating and op_type in _STEPS and x.size
    result = _halved(x, _STEPS[op_type], *axes) if exact else x.reduce(op_type, axes)
    shape = node.results[0].shape
    return result.reshape(*shape) if shape and math.prod(shape) == result.size else result


def _halved(x: Value, op_type: str, axis: int) -> Value:
    """Combine the halves of an axis until one element is left."""
    while (extent := x.shape[axis]) > 1:
        half = extent // 2
        pairs = x.slice(axis, 0, half).op(op_type, x.slice(axis, half, 2 * half))
        x = pairs.join([x.slice(axis, 2 * half, extent)] if extent % 2 else [], axis)
    return x.take(0, axis)


def _over_axes(name: str) -> None:
    @rule(f"BatchedReduce{name}", plain=Plain((f"Reduce{name}",)))
    def lower(node: Node, x: Number) -> Value:
        return _reduced(node, x, f"Reduce{name}", node.axes("Axes", x.rank))


def _position_of(kind: str) -> None:
    @rule(kind, plain=Plain(loose=("axis", "keepDims")))
    def lower(node: Node, x: Stored) -> Value:
        # Stored integers are in the order of their meanings, so a lost scale does no harm.
        known = x.element.quantization or x.element.family == "fused"
        values = x.number() if known else x.stored
        axis = node.axis("Axis", values.rank)
        return values.op(kind, axis=axis, keepdims=int(node.flag("KeepDims")))


def _softmax(kind: str, op_type: str) -> None:
    @rule(kind, elementwise=True, plain=Plain((op_type,), first_results=True))
    def lower(node: Node, x: Real, selected: Unused) -> Value:
        require(x.rank == 2, f"it takes a matrix, not shape {list(x.shape)}")
        return x.op(op_type, axis=1)


for _name in ("Mean", "Min", "Max"):
    _over_axes(_name)
_position_of("ArgMax")
_position_of("ArgMin")
_softmax("SoftMax", "Softmax")
_softmax("LogSoftMax", "LogSoftmax")


@rule("BatchedReduceAdd", plain=Plain(("ReduceSum",), renamed=_ONE_AXIS, lost={"SumSquare": 0}))
def reduce_add(node: Node, x: Number) -> Value:
    # The plain writer spells the next kind in the very same way.
    if node.lost and node.flag("SumSquare"):
        return reduce_sum_square(node, x)
    return _reduced(node, x, "ReduceSum", [node.axis("Axis", x.rank)])


@rule("BatchedReduceSumSquare", plain=Plain(("ReduceSumSquare",), renamed=_ONE_AXIS))
def reduce_sum_square(node: Node, x: Number) -> Value:
    return _reduced(node, x * x, "ReduceSum", [node.axis("Axis", x.rank)])


@rule("BatchedReduceProd", plain=Plain(("ReduceProd",), renamed=_ONE_AXIS))
def reduce_product(node: Node, x: Number) -> Value:
    return _reduced(node, x, "ReduceProd", [node.axis("Axis", x.rank)])


@rule("VectorNorm")
def vector_norm(node: Node, x: Real) -> Value:
    # Glow ignores P.
    return _reduced(node, x, "ReduceL2", [node.axis("Axis", x.rank)])


@rule("CumSum", elementwise=True, plain=Plain(lost={"Dim": 0}))
def cumulative_sum(node: Node, x: Number) -> Value:
    axis = node.choice("Dim", range(x.rank), x.rank)
    return x.cumsum(axis, exclusive=int(node.flag("Exclusive")), reverse=int(node.flag("Reverse")))


@rule("TopK", results=2, plain=Plain(constants=("K",)))
def top_k(node: Node, x: Moved) -> tuple[Value, Value]:
    count = node.integer("K", least=1)
    require(x.rank and count <= x.shape[-1], f"shape {list(x.shape)} has no {count} largest")
    values, indices = node.graph.add("TopK", [x, x.like([count])], {}, results=2)
    return values, indices
