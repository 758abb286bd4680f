import math

import ml_dtypes
import numpy as np
import pytest

from tests.lib.formats.glow.dialects.models import (
    Typed,
    check,
    check_model,
    fused,
    glow_node,
    integers,
    quantized,
    reals,
)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


UNARY = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Truncate": np.trunc,
    "Sign": np.sign,
    "Exp": np.exp,
    "Sin": np.sin,
    "Cos": np.cos,
    "Atan": np.arctan,
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "Relu": lambda x: np.maximum(x, 0),
    "Gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "Swish": lambda x: x * sigmoid(x),
    "HardSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "SoftPlus": lambda x: np.log1p(np.exp(x)),
}
OF_FRACTIONS = {
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: x**-0.5,
    "Reciprocal": np.reciprocal,
    "Log": np.log,
    "Asin": np.arcsin,
    "Acos": np.arccos,
}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Fmod": np.fmod,
}
COMPARISONS = {
    "CmpEQ": np.equal,
    "CmpNEQ": np.not_equal,
    "CmpLT": np.less,
    "CmpLTE": np.less_equal,
}
FUSED = ("ui8fused", "ui8fusedfp16", "ui4fused", "ui4fusedfp16")


@pytest.mark.parametrize("kind", [*UNARY, *OF_FRACTIONS])
def test_functions_of_every_real_kind(kind):
    meaning = (UNARY | OF_FRACTIONS)[kind]
    bounds = {"low": -4, "high": 4} if kind in UNARY else {"low": 0.1, "high": 0.9}
    for dtype, shape in (("float32", ()), ("float16", (7,)), ("float64", (2, 1, 3, 1, 2, 2))):
        x = reals(*shape, dtype=dtype, **bounds)
        check(kind, [x], np.asarray(meaning(x.astype("f8"))).astype(dtype))
    x = quantized(reals(40, **bounds), 0.037, -9)
    check(kind, [x], quantized(meaning(x.real), 0.05, 140, "uint8"))


@pytest.mark.parametrize("kind", ["Abs", "Neg", "Sign", "Relu", "Floor", "Truncate"])
def test_integers_keep_every_bit(kind):
    x = np.array([-(2**62) - 1, -(2**31) - 5, -3, 0, 2**32 + 1, 2**31 + 7, 2**62 + 1])
    check(kind, [x], x if kind in ("Floor", "Truncate") else UNARY[kind](x))


@pytest.mark.parametrize("kind", [*BINARY, *COMPARISONS])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int32", "int64"])
def test_two_operands(kind, dtype):
    left, right = integers(3, 9, dtype=dtype), integers(3, 9, dtype=dtype, low=1, seed=1)
    if dtype == "int64":
        left[0] += 2**55 + 2**31 + 1
    check(kind, [left, right], (BINARY | COMPARISONS)[kind](left, right))


def test_operands_have_their_own_scales_and_offsets_outside_the_stored_type():
    left, right = (
        quantized(reals(30) - 6, 0.02, 300),
        quantized(reals(30, seed=1), 1e-3, 7, "int16"),
    )
    check("Sub", [left, right], quantized(left.real - right.real, 0.03, 200))
    check("CmpLT", [left, right], left.real < right.real)
    mask = reals(30) > 0
    check("Select", [mask, left, right], quantized(np.where(mask, left.real, right.real), 0.1))


def test_division():
    left, right = np.array([7, -7, 7, -7, 6], "i4"), np.array([2, 2, -2, -2, -3], "i4")
    check("Div", [left, right], np.array([3, -3, -3, 3, -2], "i4"))
    for dtype in ("i4", "i8", "f4"):
        pair = [left.astype(dtype), right.astype(dtype)]
        check("FloorDiv", pair, (left // right).astype(dtype), Truncate=0)
        check("FloorDiv", pair, np.trunc(left / right).astype(dtype), Truncate=1)


@pytest.mark.parametrize("divisor", [1, 7, -5, 2**40])
@pytest.mark.parametrize("follows", [0, 1])
def test_modulo(divisor, follows):
    x = np.array([-(2**60) - 3, -14, -1, 0, 13, 2**60 + 1])
    rest = np.fmod(x, divisor)
    expected = np.where((rest < 0) & bool(follows), rest + divisor, rest)
    check("Modulo", [x], expected, Divisor=divisor, SignFollowDivisor=follows)


@pytest.mark.parametrize("name", ["And", "Or", "Xor"])
def test_logic_and_bits(name):
    meaning = getattr(np, f"bitwise_{name.lower()}")
    flags = [reals(12) > 0, reals(12, seed=1) > 0]
    check(name, flags, meaning(*flags))
    for operands in (flags, [integers(9), integers(9, seed=1) << 40]):
        check(f"Bitwise{name}", operands, meaning(*operands))
        check("BitwiseNot", operands[:1], ~operands[0])
    check("Not", flags[:1], ~flags[0])
    check("Select", [flags[0], flags[1], ~flags[1]], flags[0] == flags[1])


def test_attributes():
    x, slope = reals(3, 5), reals(3, 5, seed=1)
    check("LeakyRelu", [x], np.where(x < 0, x * -1.5, x), Alpha=-1.5)
    check("PRelu", [x, slope], np.where(x < 0, x * slope, x))
    check("MulConst", [x], x * 2.5, LHS=2.5)
    check("RsubConst", [x], 2.5 - x, LHS=2.5)
    check("ThresholdGrad", [slope, x], np.where(x <= 0.5, 0, slope), Threshold=0.5)
    check("Pow", [np.abs(x), slope], np.abs(x) ** slope)
    check("Pow", [integers(4), np.arange(4)], integers(4) ** np.arange(4))
    check("Regression", [x, slope], x)
    p = np.clip(x, 0.2, 0.8)
    check("Logit", [x], np.log(p / (1 - p)), Epsilon=0.2)
    check("Clip", [x], np.minimum(x, 1), Min=-math.inf, Max=1.0)
    check("Clip", [integers(9)], np.maximum(integers(9), -2), Min=-2.0, Max=3e38)
    holes = np.where(x > 0, np.nan, x).astype("f2")
    check("IsNaN", [holes], x > 0)
    check("ReplaceNaN", [holes], np.where(x > 0, -3, holes), Value=-3.0)


@pytest.mark.parametrize("boundaries", [[], [0.0], [-1.0, 1.0, 1.0, 2.0]])
def test_bucketize_counts_boundaries_strictly_below(boundaries):
    x = np.array([[-2, -1, 0], [1, 2, 3]], "f4")
    check("Bucketize", [x], np.searchsorted(boundaries, x).astype("i4"), Boundaries=boundaries)


def test_batched_operands():
    batch, each = quantized(reals(2, 3, 4), 0.02), quantized(reals(3, 4), 1e-4, 50, "int32")
    check("BatchedAdd", [batch, each], quantized(batch.real + each.real, 0.04, 3))
    check("BatchedMul", [reals(5), reals()], reals(5) * reals())
    x, power, shift = reals(4, 3), np.array([0, 0.5, -1], "f4"), reals(3)
    base = np.maximum(x + shift, 1e-6)
    expected = np.where(power == 0, np.log(base), (base**power - 1) / (power + 0.25))
    check("BatchBoxCox", [x, power, shift], expected, Epsilon=0.25)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_quantize_rounds_after_the_offset_and_saturates(dtype):
    x = np.array([0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -1e30], "f4")
    result = quantized(x, 0.5, 3, dtype)
    check("Quantize", [x], result, exact=True)
    check("Dequantize", [result], result.real.astype("f4"))
    check("RescaleQuantized", [result], quantized(result.real, 0.125, -20))


def test_a_large_offset_is_subtracted_exactly():
    x = Typed(np.array([2**30 + 1, 2**30 - 2], "i4"), "i32", 0.5, 2**30)
    check("Dequantize", [x], np.array([0.5, -1], "f4"), exact=True)


@pytest.mark.parametrize("source", ["float32", "float16", "int32", "int64", "bool"])
def test_convert(source):
    x = reals(12, low=-3, high=3).astype(source)
    for target in ("float32", "float16", "float64", "int32", "int64", "bool"):
        check("ConvertTo", [x], x.astype(target), exact=True)


def test_bfloat16_is_computed_and_moved():
    x = integers(2, 3, dtype="f4")
    half, tiled = (each.astype(ml_dtypes.bfloat16) for each in (x, np.tile(x, 2)))
    nodes = [
        glow_node("ConvertTo", ["x"], {"a": half}),
        glow_node("Splat", [], {"b": half}, Value=0.5),
        glow_node("Add", ["a", "b"], {"c": half}),
        glow_node("Mul", ["c", "w"], {"d": half}),
        glow_node("Tile", ["d"], {"e": tiled}, Count=2, Axis=1),
        glow_node("ConvertTo", ["e"], {"y": tiled.astype("f4")}),
    ]
    check_model(nodes, {"x": x}, {"y": np.tile((x + 0.5) * x, 2)}, [("w", half)])


@pytest.mark.parametrize(("dtype", "kind"), [("int8", "i8"), ("uint8", "ui8"), ("int16", "i16")])
def test_lookup_table(dtype, kind):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, 0, 5, limits.max], dtype)
    mapping = integers(1 << limits.bits, dtype=dtype, low=0, high=99)
    expected = Typed(mapping[x.astype(int) - limits.min], kind, 0.5, 1)
    operands = [Typed(x, kind, 0.1, 3), Typed(mapping, kind, 1.0)]
    check("IntLookupTable", operands, expected, exact=True)


@pytest.mark.parametrize("kind", FUSED)
def test_fused_scales_and_offsets_are_read_exactly(kind):
    # Every finite float16, or float32s from all over the range, subnormal ones among them.
    if "fp16" in kind:
        numbers = np.arange(1 << 16, dtype="u2").view("f2")
    else:
        numbers = integers(5000, low=0, high=1 << 32, dtype="u4").view("f4")
    numbers = numbers[np.isfinite(numbers)]
    values = np.tile(np.array([1, 0], "u1"), (len(numbers), 1))
    for scales, offsets in ((numbers, numbers * 0), (numbers * 0, numbers)):
        table, meaning = fused(values, scales, offsets, kind)
        check("Dequantize", [table], meaning, exact=True)


@pytest.mark.parametrize(
    ("source", "target"), [(a, b) for a in FUSED for b in FUSED if a[2] <= b[2]]
)
def test_convert_between_fused_kinds(source, target):
    values = integers(200, 4, dtype="u1", low=0, high=16)
    scales = reals(200) * np.logspace(-9, 4, 200, dtype="f4")
    # Zero of both signs, a mantissa that rounds up into the exponent, and two ties.
    offsets = np.array([0, -0.0, 1.9999, 2049, 2051, *reals(195)], "f4")
    if "fp16" in source:
        scales, offsets = scales.astype("f2"), offsets.astype("f2")
    tables = [fused(values, scales, offsets, kind)[0] for kind in (source, target)]
    check("ConvertTo", tables[:1], tables[1], exact=True)
