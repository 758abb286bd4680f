"""Element-wise, one operand."""

import math
from typing import Any

import numpy as np

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.operands import Operand
from tensorferry.formats.glow.dialects.refusals import require
from tensorferry.formats.glow.dialects.registry import Mask, Number, Plain, Real, Stored, rule

_FROM_POW = Plain(first_results=True)  # the plain writer also spells some Pows like these


def _real_function(kind: str, op_type: str = "", plain: Plain | None = None, **fixed: Any) -> None:
    @rule(kind, elementwise=True, plain=plain or Plain())
    def lower(node: Node, x: Real) -> Value:
        return x.op(op_type or kind, **fixed)


def _number_function(kind: str, rounds: bool = False) -> None:
    @rule(kind, elementwise=True)
    def lower(node: Node, x: Number) -> Value:
        return x if rounds and not x.floating else x.op(kind)


for _kind in ("Exp", "Log", "Sin", "Cos", "Asin", "Acos", "Atan", "Erf", "Tanh", "Sigmoid"):
    _real_function(_kind)
_real_function("HardSwish")
_real_function("IsNaN")
_real_function("Sqrt", plain=_FROM_POW)
_real_function("Reciprocal", plain=_FROM_POW)
_real_function("SoftPlus", "Softplus")
_real_function("Gelu", approximate="tanh")
for _kind in ("Abs", "Neg", "Sign"):
    _number_function(_kind)
for _kind in ("Floor", "Ceil", "Round"):
    _number_function(_kind, rounds=True)


# Not a kind of Glow's, but the plain writer's name for a Pow by 2.
@rule("Sqr", elementwise=True, plain=_FROM_POW)
def square(node: Node, x: Number) -> Value:
    return x * x


@rule("Truncate", elementwise=True)
def truncate(node: Node, x: Number) -> Value:
    return x.op("Sign") * x.op("Abs").op("Floor") if x.floating else x


@rule("Rsqrt", elementwise=True)
def rsqrt(node: Node, x: Real) -> Value:
    return x.op("Sqrt").op("Reciprocal")


@rule("Relu", elementwise=True)
def relu(node: Node, x: Number) -> Value:
    return x.op("Relu") if x.floating else x.op("Max", 0)


@rule("LeakyRelu", elementwise=True, plain=Plain(lost={"Alpha": 0.01}))
def leaky_relu(node: Node, x: Real) -> Value:
    return x.op("LeakyRelu", alpha=node.number("Alpha"))


@rule("Swish", elementwise=True)
def swish(node: Node, x: Real) -> Value:
    return x * x.op("Sigmoid")


@rule("Logit", elementwise=True, plain=Plain(lost={"Epsilon": 1e-6}))
def logit(node: Node, x: Real) -> Value:
    epsilon = node.number("Epsilon")
    p = x.clip(epsilon, 1 - epsilon)
    return (p / (1 - p)).op("Log")


@rule("Clip", elementwise=True)
def clip(node: Node, x: Number) -> Value:
    bounds = [node.number("Min"), node.number("Max")]
    require(not any(map(math.isnan, bounds)), "a bound is NaN")
    if not x.floating:
        limits = np.iinfo(x.dtype)
        bounds = [int(min(max(bound, limits.min), limits.max)) for bound in bounds]
    return x.clip(*bounds)


@rule("ReplaceNaN", elementwise=True, plain=Plain(omitted={"Value": 0.0}))
def replace_nan(node: Node, x: Real) -> Value:
    return x.op("IsNaN").where(x.like(node.number("Value")), x)


@rule("Not", elementwise=True)
def logical_not(node: Node, x: Mask) -> Value:
    return ~x


@rule("BitwiseNot", elementwise=True)
def bitwise_not(node: Node, x: Number) -> Value:
    return 1 - x if node.elements[0].family == "bool" else x.op("BitwiseNot")


@rule("Modulo", elementwise=True)
def modulo(node: Node, x: Number) -> Value:
    divisor = node.integer("Divisor")
    require(divisor and not x.floating, "it takes integers, and a Divisor other than 0")
    rest = x.cast("int64") % divisor
    return (rest < 0).where(rest + divisor, rest) if node.flag("SignFollowDivisor") else rest


@rule("Bucketize", elementwise=True)
def bucketize(node: Node, x: Real) -> Value:
    boundaries = node.graph.constant(node.numbers("Boundaries"), x.dtype)
    return (x.along(0, x.rank + 1) > boundaries).cast("int32").reduce("ReduceSum", [x.rank])


@rule("MulConst", elementwise=True, plain=None)
def times_constant(node: Node, x: Number) -> Value:
    return (_as_real(x) * node.number("LHS")).cast(x.dtype)


@rule("RsubConst", elementwise=True, plain=None)
def constant_minus(node: Node, x: Number) -> Value:
    return (node.number("LHS") - _as_real(x)).cast(x.dtype)


def _as_real(x: Value) -> Value:
    return x if x.floating else x.cast("float64")


@rule("Identity", elementwise=True)
def identity(node: Node, x: Stored) -> Operand:
    return x
