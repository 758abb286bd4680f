"""Reductions, matrix products and losses."""

import numpy as np
import pytest

from tests.lib.formats.glow.dialects.models import Typed, check, integers, quantized, reals


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(5,), (2, 3, 1, 4)])
def test_reduce_one_axis(dtype, shape):
    x = integers(*shape, dtype=dtype, low=-3, high=4)
    for axis in range(len(shape)):
        for kind, result in (("Add", x.sum(axis)), ("SumSquare", (x * x).sum(axis))):
            check(f"BatchedReduce{kind}", [x], np.atleast_1d(result).astype(dtype), Axis=axis)
        check("BatchedReduceProd", [x], x.prod(axis).astype(dtype), Axis=axis)


def test_large_integers_are_reduced_exactly():
    x = np.array([[2**60 + 1, 3, 1], [-(2**31) - 1, 2**31 + 1, -1]])
    check("BatchedReduceAdd", [x], x.sum(1), Axis=1)
    check("BatchedReduceProd", [x], x.prod(1), Axis=1)
    check("BatchedReduceMax", [x], x.max(1), Axes=[1])
    check("BatchedReduceMin", [x], x.min(0), Axes=[0])
    check("CumSum", [x], x.cumsum(1), Dim=1, Exclusive=0, Reverse=0)


@pytest.mark.parametrize("axes", [[], [1], [3, 0], [0, 1, 2, 3]])
@pytest.mark.parametrize("name", ["Mean", "Min", "Max"])
def test_reduce_several_axes(name, axes):
    meaning, x = getattr(np, name.lower()), reals(2, 3, 2, 4)
    check(f"BatchedReduce{name}", [x], meaning(x, tuple(axes)), Axes=axes)
    q = quantized(x, 0.02, 5)
    check(f"BatchedReduce{name}", [q], quantized(meaning(q.real, tuple(axes)), 0.03), Axes=axes)


def test_a_reduction_takes_any_shape_of_its_size():
    x = reals(2, 3, 4)
    check("BatchedReduceAdd", [x], x.sum(0).reshape(12), Axis=0)
    check("VectorNorm", [x], np.linalg.norm(x, axis=1), Axis=1, P=2)


@pytest.mark.parametrize("kind", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("keep", [0, 1])
def test_position_of_the_first_extreme(kind, keep):
    x = integers(4, 9, 3, low=0, high=3)
    expected = getattr(np, kind.lower())(x, 1, keepdims=bool(keep))
    check(kind, [x.astype("f2")], expected.astype("i4"), Axis=1, KeepDims=keep)
    check(kind, [Typed(x.astype("i1"), "i8", 0.1, 1)], expected, Axis=1, KeepDims=keep)


@pytest.mark.parametrize("count", [1, 4, 9])
def test_top_k_prefers_the_lower_index(count):
    x = integers(2, 3, 9, low=0, high=4)
    order = np.argsort(-x, axis=-1, kind="stable")[..., :count]
    top = np.take_along_axis(x, order, -1)
    check("TopK", [x.astype("f2")], (top.astype("f2"), order.astype("i4")), K=count)
    stored = Typed(x.astype("i1"), "i8", 0.1, 1)
    coarser = quantized((top - 1) * 0.1, 0.45)
    check("TopK", [stored], (coarser, order), K=count)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sum(exclusive, reverse):
    x = integers(2, 4, 3, dtype="i4")
    sums = np.flip(np.flip(x, 1).cumsum(1), 1) if reverse else x.cumsum(1)
    expected = (sums - exclusive * x).astype("i4")
    check("CumSum", [x], expected, Dim=1, Exclusive=exclusive, Reverse=reverse)


def test_softmax():
    x, selected = reals(3, 5) * 40, np.zeros((3, 1), "i8")
    logs = x - np.log(np.exp(x.astype("f8")).sum(1, keepdims=True))
    check("LogSoftMax", [x, selected], logs.astype("f4"))
    check("SoftMax", [x, selected], np.exp(logs).astype("f4"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_products(dtype):
    a, b = integers(2, 3, 4, dtype=dtype), integers(2, 4, 5, dtype=dtype)
    check("MatMul", [a[0], b[0]], a[0] @ b[0])
    check("BatchMatMul", [a, b], a @ b)
    weights, bias = integers(12, 5, dtype=dtype), integers(5, dtype=dtype)
    check("FullyConnected", [a, weights, bias], a.reshape(2, 12) @ weights + bias)


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
@pytest.mark.parametrize("bias_shape", [(4,), (2, 4), (2, 1)])
def test_gemm(flip_a, flip_b, bias_shape):
    a, b, c = reals(2, 3), reals(3, 4), reals(*bias_shape)
    operands = [a.T.copy() if flip_a else a, b.T.copy() if flip_b else b, c]
    flips = {"TransposeA": flip_a, "TransposeB": flip_b}
    check("Gemm", operands, -0.5 * a @ b + 3 * c, Alpha=-0.5, Beta=3.0, **flips)


def test_quantized_fully_connected():
    x, bias = quantized(reals(3, 6), 0.02, -7), quantized(reals(4), 1e-4, 999, "int32")
    stored = Typed(integers(4, 6, dtype="i1", low=-128, high=128), "i8", 1.0)
    scales, offsets = reals(4, low=0.001, high=0.01), integers(4, dtype="i4") * 30
    weights = (stored.stored - offsets[:, None]) * scales[:, None]
    expected = quantized(x.real @ weights.T + bias.real, 0.1, 2)
    check("RowwiseQuantizedFullyConnected", [x, stored, scales, offsets, bias], expected)
    whole = quantized(reals(6, 4), 0.02, 3)
    check("FullyConnected", [x, whole, reals(4)], quantized(x.real @ whole.real + reals(4), 0.1))


def test_dynamic_quantization_of_each_row():
    x = np.stack([reals(6), np.zeros(6), -np.abs(reals(6)), np.abs(reals(6)) * 9]).astype("f2")
    wide = x.astype("f4")
    scale = np.maximum(wide.max(1) / 127, wide.min(1) / -128).clip(1e-9)[:, None]
    rounded = np.rint(wide / scale) * scale
    weights, bias = quantized(reals(6, 3), 0.02, 4), reals(3)
    flags = {"IsSymmetric": 1, "IsPerBatchElement": 1}
    expected = (rounded @ weights.real + bias).astype("f4")
    check("DynamicQuantizedFullyConnected", [x, weights, bias], expected, **flags)
    scales, offsets = reals(3, low=0.01, high=0.03), integers(3, dtype="i4")
    expected = (rounded @ ((weights.stored - offsets) * scales) + bias).astype("f4")
    operands = [x, weights, bias, scales, offsets]
    check("DynamicRowwiseQuantizedFullyConnected", operands, expected, **flags)


@pytest.mark.parametrize("count", [2, 5])
def test_pairwise_dot_products(count):
    rows = [reals(3, 4, seed=seed) for seed in range(count)]
    pairs = [(rows[i] * rows[j]).sum(1) for i in range(count) for j in range(i)]
    check("BatchedPairwiseDotProduct", rows, np.stack(pairs, axis=1))


def test_lstm_unit_gives_the_hidden_state_first():
    gates, cell = reals(3, 8), reals(3, 2)
    i, f, g, o = np.split(gates, 4, axis=1)
    new = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
    check("LSTMUnit", [gates, cell], (sigmoid(o) * np.tanh(new), new))


def test_cross_entropies():
    x, targets = reals(2, 3, 4) * 60, reals(2, 3, 4, low=0, high=1)
    losses = np.maximum(x, 0) - x * targets + np.log1p(np.exp(-np.abs(x)))
    check("SigmoidCrossEntropyWithLogits", [x, targets], losses.mean(-1))
    p, labels = targets[0], np.array([[3], [0], [1]], "i4")
    expected = -np.log(np.take_along_axis(p, labels, 1)).sum(0)
    check("CrossEntropyLoss", [p, labels], expected)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("prefix", ["", "Simple", "Weight", "PosWeight"])
def test_binary_cross_entropy(prefix, reduction):
    x, targets = reals(3, 4) * 3, reals(3, 4, low=0, high=1)
    weight = [reals(3, 4, low=0, seed=1)] * (prefix in ("", "Weight"))
    positive = [reals(4, low=0)] * (prefix in ("", "PosWeight"))
    hits = np.prod(positive, axis=0) * targets * np.log(sigmoid(x))
    losses = -np.prod(weight, axis=0) * (hits + (1 - targets) * np.log(sigmoid(-x)))
    expected = [losses, losses.mean(), losses.sum().reshape(1)][reduction].astype("f4")
    operands = [x, targets, *weight, *positive]
    check(f"{prefix}BinaryCrossEntropyWithLogits", operands, expected, Reduction=reduction)
