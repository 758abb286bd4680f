"""Element-wise, several operands."""

from dataclasses import replace

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.operands import Operand
from tensorferry.formats.glow.dialects.refusals import require
from tensorferry.formats.glow.dialects.registry import (
    Mask,
    Number,
    Plain,
    Real,
    Stored,
    Unused,
    rule,
)
from tensorferry.formats.glow.dialects.rules.unary import truncate

_ARITHMETIC = Plain(broadcasts=True, first_results=True)
_BOX_COX_FLOOR = 1e-6


def _number_operator(kind: str, op_type: str = "", plain: Plain = _ARITHMETIC) -> None:
    @rule(kind, elementwise=True, plain=plain)
    def lower(node: Node, left: Number, right: Number) -> Value:
        return left.op(op_type or kind, right)


def _logical_operator(kind: str) -> None:
    @rule(kind, elementwise=True, plain=_ARITHMETIC)
    def lower(node: Node, left: Mask, right: Mask) -> Value:
        return left.op(kind, right)


def _batched_operator(op_type: str) -> None:
    @rule(f"Batched{op_type}")
    def lower(node: Node, batch: Number, each: Number) -> Value:
        require(
            batch.rank and each.shape == batch.shape[1:],
            f"{list(each.shape)} is not a slice of {list(batch.shape)}",
        )
        return batch.op(op_type, each)


for _kind in ("Add", "Sub", "Mul", "Div", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    _number_operator(_kind)
for _kind in ("Min", "Max"):
    _number_operator(_kind, plain=Plain())
_number_operator("Pow", plain=Plain(("", "Pow"), first_results=True))
_number_operator("CmpEQ", "Equal", replace(_ARITHMETIC, op_types=("Equal", "CmpEQ")))
_number_operator("CmpLT", "Less", replace(_ARITHMETIC, op_types=("Less", "CmpLT")))
_number_operator("CmpLTE", "LessOrEqual")
for _kind in ("And", "Or", "Xor"):
    _logical_operator(_kind)
for _kind in ("Add", "Mul"):
    _batched_operator(_kind)


@rule("CmpNEQ", elementwise=True)
def not_equal(node: Node, left: Number, right: Number) -> Value:
    return ~left.op("Equal", right)


@rule("FloorDiv", elementwise=True, plain=replace(_ARITHMETIC, lost={"Truncate": 0}))
def floor_divide(node: Node, left: Number, right: Number) -> Value:
    # Glow divides integers as float32, and so loses the low bits of large ones.
    quotient = left / right if left.floating else left.cast("float32") / right.cast("float32")
    whole = truncate(node, quotient) if node.flag("Truncate") else quotient.op("Floor")
    return whole.cast(left.dtype)


@rule("Fmod", elementwise=True, plain=_ARITHMETIC)
def fmod(node: Node, left: Number, right: Number) -> Value:
    return left.op("Mod", right, fmod=1) if left.floating else left % right


@rule("PRelu", elementwise=True, plain=_ARITHMETIC)
def prelu(node: Node, x: Real, slope: Real) -> Value:
    return (x < 0).where(x * slope, x)


@rule("Select", elementwise=True)
def select(node: Node, condition: Mask, left: Number, right: Number) -> Value:
    return condition.where(left, right)


@rule("Regression", elementwise=True)
def regression(node: Node, x: Stored, expected: Unused) -> Operand:
    return x


@rule("ThresholdGrad", elementwise=True, plain=Plain(lost={"Threshold": 0.0}))
def threshold_gradient(node: Node, gradient: Real, x: Real) -> Value:
    return (x <= node.number("Threshold")).where(gradient.like(0), gradient)


@rule("BatchBoxCox")
def box_cox(node: Node, x: Real, power: Real, shift: Real) -> Value:
    require(power.shape == shift.shape == x.shape[1:], "it needs two lambdas for each column")
    base = (x + shift).op("Max", _BOX_COX_FLOOR)
    powered = (base.op("Pow", power) - 1) / (power + node.number("Epsilon"))
    return power.op("Equal", 0).where(base.op("Log"), powered)
