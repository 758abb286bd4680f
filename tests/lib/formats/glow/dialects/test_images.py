"""Convolutions, pools, normalizations and resizing."""

import math

import numpy as np
import pytest

from tests.lib.formats.glow.dialects.meanings import average_pool, convolve, first, max_pool
from tests.lib.formats.glow.dialects.models import (
    Typed,
    check,
    check_model,
    glow_node,
    integers,
    model,
    quantized,
    reals,
    translated,
)

ACTIVATIONS = {
    "NONE": ([], lambda x: x),
    "RELU": ([], lambda x: np.maximum(x, 0)),
    "CLIP": ([-1.0, 0.5], lambda x: x.clip(-1, 0.5)),
    "TANH": ([], np.tanh),
    "SIGMOID": ([], lambda x: 1 / (1 + np.exp(-x))),
    "LEAKY_RELU": ([0.25], lambda x: np.where(x < 0, x / 4, x)),
}
NCHW = {"Layout": "NCHW"}
POOLS = [
    ((2, 5, 6, 3), [2, 3], [2, 1], [1, 0, 0, 2]),
    ((1, 4, 4, 2), [1, 2], [3, 1], [0, 0, 0, 0]),
    ((1, 3, 3, 2), [2, 2], [1, 2], [3, 2, 2, 4]),  # some windows hold only padding
    ((1, 3, 4, 5, 2), [2, 3, 2], [1, 2, 2], [1, 0, 2, 1, 0, 1]),
]


def convolution(filters, strides=(1, 1), pads=(0, 0, 0, 0), group=1, dilation=(1, 1), **more):
    return {
        "Kernels": list(filters.shape[1:-1]),
        "Strides": list(strides),
        "Pads": list(pads),
        "Group": group,
        "Dilation": list(dilation),
        "Layout": "NHWC",
        "FusedActivation": "NONE",
    } | more


@pytest.mark.parametrize(
    "window",
    [
        ([1, 1], [0, 0, 0, 0], 1, [1, 1]),
        ([2, 3], [4, 0, 1, 3], 2, [2, 1]),
        ([1, 2], [0, 1, 2, 0], 4, [1, 3]),
    ],
)
def test_convolution(window):
    x, filters, bias = reals(2, 6, 7, 4), reals(8, 3, 2, 4 // window[2]), reals(8)
    expected, attributes = convolve(x, filters, bias, *window), convolution(filters, *window)
    check("Convolution", [x, filters, bias], expected, **attributes)
    check("Convolution", [first(x), first(filters), bias], first(expected), **attributes | NCHW)
    halves = [each.astype("f2") for each in (x, filters, bias)]
    expected = convolve(*(each.astype("f4") for each in halves), *window).astype("f2")
    check("Convolution", halves, expected, **attributes)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_activation_comes_before_quantizing(activation):
    arguments, meaning = ACTIVATIONS[activation]
    x, filters = quantized(reals(1, 4, 4, 2), 0.02, 11), quantized(reals(3, 2, 2, 2), 0.02, -4)
    bias, pads = quantized(reals(3), 4e-4, 9, "int32"), [1, 1, 0, 1]
    expected = quantized(meaning(convolve(x.real, filters.real, bias.real, [1, 1], pads)), 0.05, 6)
    fusion = {"FusedActivation": activation, "FusedActivationArgs": arguments}
    attributes = convolution(filters.stored, pads=pads, **fusion)
    check("Convolution", [x, filters, bias], expected, **attributes)


@pytest.mark.parametrize(
    ("shape", "kernels", "strides", "pads"), [POOLS[0], POOLS[3]], ids=["2-D", "3-D"]
)
def test_channelwise_and_three_dimensional_convolution(shape, kernels, strides, pads):
    x = quantized(reals(*shape), 0.02, 3)
    filters = Typed(integers(4, *kernels, shape[-1], dtype="i1", low=-99, high=99), "i8", 1.0)
    scales, offsets = reals(4, low=0.004, high=0.01), integers(4, dtype="i4")
    weights = ((filters.stored.T - offsets) * scales).T.astype("f4")
    stored = Typed(integers(4, dtype="i4") * 20, "i32", 1.0)
    bias = ((stored.stored + offsets) * scales).astype("f4")
    real, attributes = (
        convolve(x.real, weights, bias, strides, pads),
        convolution(weights, strides, pads),
    )
    for given in (stored, bias):
        operands = [x, filters, given, scales, offsets, scales, -offsets]
        check("ChannelwiseQuantizedConvolution", operands, quantized(real, 0.1), **attributes)
    if len(shape) == 5:
        check("Convolution3D", [x.real.astype("f4"), weights, bias], real, **attributes)


@pytest.mark.parametrize(
    ("strides", "pads", "group", "dilation", "extra"),
    [
        ([1, 1], [0, 0, 0, 0], 1, [1, 1], [0, 0]),
        ([2, 3], [1, 0, 2, 1], 2, [2, 1], [1, 2]),
        ([2, 1], [0, 1, 0, 0], 4, [1, 2], [3, 1]),
    ],
)
def test_transposed_convolution(strides, pads, group, dilation, extra):
    x, filters, bias = reals(2, 3, 4, 4), reals(3, 3, 2, 4), reals(3 * group)
    extents = (np.array([3, 4]) - 1) * strides + np.array([2, 1]) * dilation + 1
    extents += np.array(extra) - pads[:2] - pads[2:]
    expected = np.zeros((2, *extents, len(bias)), "f4") + bias
    for *cell, i, j, channel in np.ndindex(3, 4, 3, 2, 4):
        at = np.multiply(cell, strides) + np.multiply((i, j), dilation) - pads[:2]
        if np.all((at >= 0) & (at < extents)):
            start = channel // (4 // group) * 3
            expected[:, *at, start : start + 3] += np.outer(
                x[:, *cell, channel], filters[:, i, j, channel]
            )
    attributes = convolution(filters, strides, pads, group, dilation)
    check("ConvTranspose", [x, filters, bias], expected, **attributes)


@pytest.mark.parametrize(("shape", "kernels", "strides", "pads"), POOLS)
def test_max_pool_names_the_last_of_equal_values(shape, kernels, strides, pads):
    x = integers(*shape, low=-4, high=-1)
    values, places = max_pool(x, kernels, strides, pads)
    window = {"Kernels": kernels, "Strides": strides, "Pads": pads, "Layout": 2 * (len(shape) == 5)}
    for dtype in ("f4", "f2"):
        check("MaxPool", [x.astype(dtype)], (values.astype(dtype), places), **window)
    for dtype in ("int8", "int16"):
        results = quantized(values, 0.5, 9, dtype), places.astype("i4")
        check("MaxPool", [quantized(x, 0.5, 9, dtype)], results, exact=True, **window)


@pytest.mark.parametrize(("shape", "kernels", "strides", "pads"), POOLS)
@pytest.mark.parametrize("with_pads", [0, 1])
def test_average_pool(shape, kernels, strides, pads, with_pads):
    x, layout = reals(*shape), 2 * (len(shape) == 5)
    window = {"Kernels": kernels, "Strides": strides, "Pads": pads, "CountIncludePads": with_pads}
    expected = average_pool(x, kernels, strides, pads, with_pads)
    check("AvgPool", [x], expected, Layout=layout, **window)
    check("AvgPool", [first(x)], first(expected), Layout=layout + 1, **window)
    q = quantized(x, 0.02, 20)
    expected = quantized(average_pool(q.real, kernels, strides, pads, with_pads), 0.03, -5)
    check("AvgPool", [q], expected, Layout=layout, **window)


@pytest.mark.parametrize("kind", ["MaxPool", "AvgPool"])
@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("width", [1, 2])
def test_zeros_from_a_pad_count_in_the_pool_after_it(kind, layout, width):
    x = reals(1, 3, 3, 2, high=-1)
    padded = np.pad(x, [(0, 0), (width, width), (width, width), (0, 0)])
    window = [2, 2], [1, 1], [0, 0, 0, 0]
    y = max_pool(padded, *window)[0] if kind == "MaxPool" else average_pool(padded, *window, 0)
    pads = [0, 0, width, width] if layout else [0, width, width, 0]
    x, padded, y = (first(each) if layout else each for each in (x, padded, y))
    attributes = dict(zip(("Kernels", "Strides", "Pads"), window, strict=True))
    nodes = [
        glow_node("Pad", ["x"], {"p": padded}, Mode=0, Pads=pads * 2, Value=0.0),
        glow_node(kind, ["p"], {"y": y}, Layout=layout, CountIncludePads=0, **attributes),
    ]
    check_model(nodes, {"x": x}, {"y": y})


def test_layouts_change_only_at_the_ends_of_a_network():
    x, filters, bias = reals(1, 4, 4, 2), reals(2, 1, 1, 2), reals(2)
    nodes = [
        glow_node("Convolution", [source, "w", "b"], {result: x}, **convolution(filters))
        for source, result in (("x", "a"), ("a", "c"), ("c", "y"))
    ]
    graph = translated(model(nodes, {"x": x}, {"y": x}, [("w", filters), ("b", bias)])).proto.graph
    moved = [each for each in graph.node if each.op_type == "Transpose" and each.input[0] != "w"]
    assert len(moved) == 2


@pytest.mark.parametrize("cells", [(1, 1), (3, 4), (7, 5), (9, 13)])
def test_adaptive_average_pool(cells):
    x = reals(2, 7, 10, 3)
    expected = np.zeros((2, *cells, 3), "f4")
    for cell in np.ndindex(*cells):
        parts = [
            slice(i * n // o, math.ceil((i + 1) * n / o))
            for i, n, o in zip(cell, x.shape[1:3], cells, strict=True)
        ]
        expected[:, *cell] = x[:, *parts].mean((1, 2))
    check("AdaptiveAvgPool", [x], expected)


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 3), 1), ((2, 5, 3), 2), ((2, 3, 3, 3, 3), 4), ((2, 3, 3, 4), 1)]
)
def test_normalizations_on_any_axis(shape, axis):
    x, (scale, bias, mean) = reals(*shape) + 5, reals(3, 3)
    var, attributes = reals(3, low=0.1), {"ChannelIdx": axis, "Epsilon": 0.1, "Momentum": 0.75}
    moved = np.moveaxis(x, axis, -1)

    def normalized(mean, var):
        return np.moveaxis((moved - mean) / np.sqrt(var + 0.1) * scale + bias, -1, axis)

    check("BatchNormalization", [x, scale, bias, mean, var], normalized(mean, var), **attributes)
    inner = tuple(range(1, x.ndim - 1))
    expected = normalized(moved.mean(inner, keepdims=True), moved.var(inner, keepdims=True))
    check("InstanceNormalization", [x, scale, bias], expected, **attributes)
    rows = moved.reshape(-1, 3)
    running = 0.75 * rows.mean(0) + 0.25 * mean, 0.75 * rows.var(0) + 0.25 * var
    check("MeanVarNormalization", [x, mean, var], running, **attributes)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_layer_normalization(axis):
    x = reals(2, 3, 4)
    scale, bias, axes = reals(*x.shape[axis:]), reals(*x.shape[axis:], seed=1), (*range(axis, 3),)
    spread = np.sqrt(x.var(axes, keepdims=True) + 0.01)
    expected = (x - x.mean(axes, keepdims=True)) / spread * scale + bias
    check("LayerNormalization", [x, scale, bias], expected, Epsilon=0.01)


@pytest.mark.parametrize(("half", "alpha", "beta"), [(0, 0.5, 0.75), (2, 0.0, 1.0), (9, 2.0, -0.5)])
def test_local_response_normalization(half, alpha, beta):
    x = reals(2, 2, 3, 6)
    sums = np.stack([(x * x)[..., max(c - half, 0) : c + half + 1].sum(-1) for c in range(6)], -1)
    expected = x / (1.5 + alpha / (2 * half + 1) * sums) ** beta
    attributes = {"HalfWindowSize": half, "Alpha": alpha, "Beta": beta, "K": 1.5}
    check("LocalResponseNormalization", [x], expected, **attributes)


@pytest.mark.parametrize("scales", [(2.0, 1.5), (0.5, 0.7), (1.0, 3.3)])
def test_resizing_divides_by_the_scale(scales):
    x = reals(2, 5, 7, 3)
    ys, xs = (
        np.arange(int(extent * scale), dtype="f4") / np.float32(scale)
        for extent, scale in zip((5, 7), scales, strict=True)
    )
    nearest = x[:, ys.astype(int)][:, :, xs.astype(int)]
    check("ResizeNearest", [x], nearest, Scale=[1.0, *scales, 1.0])
    linear = np.apply_along_axis(lambda row: np.interp(ys, range(5), row), 1, x)
    linear = np.apply_along_axis(lambda row: np.interp(xs, range(7), row), 2, linear)
    check("ResizeBilinear", [x], linear.astype("f4"), Scale=[1.0, *scales, 1.0])


def test_nearest_resizes_any_axis_of_any_kind():
    x = integers(2, 3, dtype="i4")
    check("ResizeNearest", [x], x.repeat(2, 0).repeat(3, 1), Scale=[2.0, 3.0])
