"""Kinds that only move elements, in every element kind."""

import numpy as np
import pytest

from tests.lib.formats.glow.dialects.models import (
    Typed,
    check,
    check_model,
    glow_node,
    integers,
    model,
    quantized,
    reals,
    run,
    single,
    translated,
)

ELEMENTS = {
    "float": lambda x: x.astype("f4"),
    "float16": lambda x: x.astype("f2"),
    "float64": lambda x: x.astype("f8"),
    "index32": lambda x: x.astype("i4"),
    "index64": lambda x: x.astype("i8"),
    "uindex8": lambda x: x.astype("u1"),
    "bool": lambda x: x.astype(bool),
    "i8": lambda x: quantized(x, 0.25, -100),
    "ui8": lambda x: quantized(x, 0.25, 3, "uint8"),
    "i16": lambda x: quantized(x, 0.25, 999, "int16"),
}


@pytest.fixture(params=ELEMENTS)
def moves(request):
    """Checks a kind exactly. Operands and results that are float64 take each element kind."""

    def convert(value):
        return ELEMENTS[request.param](value) if value.dtype == "f8" else value

    def moves(kind, operands, results, **attributes):
        results = results if isinstance(results, tuple) else (results,)
        parts = single(kind, [*map(convert, operands)], (*map(convert, results),), **attributes)
        assert not check_model(*parts, exact=True)

    return moves


def counts(*shape, seed=0):
    return integers(*shape, dtype="f8", low=0, high=9, seed=seed)


def test_rearranging(moves):
    x = counts(2, 6, 4, 3)
    moves("Reshape", [x], x.reshape(12, 1, 12), Dims=[12, 1, 12])
    moves("Transpose", [x], x.transpose(2, 0, 3, 1), Shuffle=[2, 0, 3, 1])
    moves("Concat", [x, x[:, :, :1], x], np.concatenate([x, x[:, :, :1], x], 2), Dim=2)
    moves("Slice", [x], x[1:, 2:5, :1], Start=[1, 2, 0, 0])
    moves("Tile", [x], np.tile(x, (1, 1, 3, 1)), Count=3, Axis=2)
    moves("Flip", [x], x[:, ::-1], Axis=1)
    shuffled = x.reshape(2, 3, 2, 4, 3).swapaxes(1, 2).reshape(x.shape)
    moves("ChannelShuffle", [x], shuffled, Group=3, Kernel=1)
    blocks = np.concatenate([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=3)
    moves("SpaceToDepth", [x], blocks, BlockSize=2)


def test_filling(moves):
    x = counts(3, 1)
    wide = np.broadcast_to(x[None, :, :, None], (2, 3, 4, 5))
    moves("Broadcast", [x], wide, Axis=1, TargetDim=[2, 3, 4, 5])
    moves("Splat", [], np.full((2, 3), 5.0), Value=5.0)
    padded = np.pad(x, [(1, 0), (2, 3)], constant_values=7)
    moves("Pad", [x], padded, Mode=0, Pads=[1, 2, 0, 3], Value=7.0)
    big, small = counts(7, 3, 4), counts(2, 3, 1, seed=1)
    expected = big.copy()
    expected[1:, :, 2:3] = np.tile(small, (3, 1, 1))
    moves("InsertTensor", [big, small], expected, Start=[1, 0, 2], Count=3, Axis=0)


def test_gathering(moves):
    x, indices = counts(3, 4, 5), integers(3, 2, low=0, high=4, dtype="i4")
    moves("Gather", [x, indices], x[:, :, indices], BatchDims=2)
    moves("GatherND", [x, indices], x[np.arange(3), *indices.T], BatchDims=1)
    picks = integers(3, 6, 5, low=0, high=4)
    moves("GatherElements", [x, picks], np.take_along_axis(x, picks, 1), Dim=1)
    flags = np.array([0, 1, 0, 0, 7, 1], "i4")
    spread = np.zeros((6, 4, 5))
    spread[flags != 0] = x
    moves("FillExamplesWithIndicator", [x, flags], spread)


def test_sparse_to_dense(moves):
    lengths, values = np.array([2, 0, 3], "i4"), counts(7) + 1
    indices = np.array([3, 0, 1, 2, 1, 99, -99])  # the last two are padding
    dense = np.zeros((3, 4))
    dense[0, [3, 0]], dense[2, [2, 1]] = values[:2], values[3:5]
    moves("BatchSparseToDense", [lengths, indices, values], dense, DefaultValue=0.0, DenseLastDim=4)
    rows, default = counts(7, 2), counts(2, seed=1)
    masked = np.array([[default, rows[0], default], [default] * 3, [rows[4], default, default]])
    moves("SparseToDenseMask", [indices, rows, default, lengths], masked, Mask=[1, 3, 99])
    whole = np.array([rows[4], rows[0], rows[5]])
    moves("SparseToDenseMask", [indices, rows, default, np.array(7, "i4")], whole, Mask=[1, 3, 99])


@pytest.mark.parametrize("cumulative", [0, 1])
def test_scatter_with_repeated_positions(cumulative):
    data, slices = reals(3, 4, 2), reals(300, 2)
    indices = integers(300, 2, low=0, high=3, dtype="i4")
    expected = data.copy()
    for at, row in zip(indices, slices, strict=True):
        expected[*at] = row + cumulative * expected[*at]
    check("ScatterData", [data, indices, slices], expected, Cumulative=cumulative)


def test_index_add():
    x, source, indices = reals(2, 4, 3), reals(2, 5, 3), np.array([3, 0, 3, 1, 3])
    expected = x.copy()
    np.add.at(expected, (slice(None), indices), -1.5 * source)
    check("IndexAdd", [x, indices, source], expected, Dim=1, Alpha=-1.5)


@pytest.mark.parametrize(("code", "mode"), [(1, "reflect"), (2, "edge")])
def test_other_pad_modes(code, mode):
    x = reals(3, 4)
    expected = np.pad(x[:, 1:], [(2, 1), (0, 2)], mode)
    check("Pad", [x], expected, Mode=code, Pads=[2, -1, 1, 2], Value=0.0)


def test_a_negative_pad_crops():
    x = reals(3, 4)
    expected = np.pad(x[1:, :2], [(0, 2), (1, 0)], constant_values=0.5)
    check("Pad", [x], expected, Mode=0, Pads=[-1, 1, 2, -2], Value=0.5)


def test_moving_to_another_scale_requantizes():
    one, other = quantized(reals(4), 0.02, 5), quantized(reals(3), 0.05, -9)
    check("Concat", [one, other], quantized(np.append(one.real, other.real), 0.03), Dim=0)
    check("Slice", [one], quantized(one.real[1:], 0.1, 50), Start=[1])


def test_large_stored_integers_are_not_rounded_when_moved():
    x = Typed(np.array([2**30 + 1, -(2**30) - 3], "i4"), "i32", 0.1, 5)
    check("Flip", [x], Typed(x.stored[::-1], "i32", 0.1, 5), exact=True, Axis=0)


@pytest.mark.parametrize("shape", [(2,), (4, 1), (6,)])
def test_non_zero_fills_a_fixed_shape(shape):
    condition = np.array([[0, 1, 1], [0, 1, 1]], bool)
    expected = np.array([1, 2, 4, 5, 0, 0], "i4")[: shape[0]].reshape(shape)
    check("NonZero", [condition], expected)


def test_touch_is_zeros():
    check("Touch", [], np.zeros((2, 3), "i4"))


def test_gaussian_fill_has_the_distribution_and_says_that_its_values_differ():
    noise = np.zeros((100, 100), "f2")
    nodes = [glow_node("GaussianFill", ["x"], {"y": noise}, Mean=3.0, Scale=0.5, Seed=1.0)]
    document = translated(model(nodes, {"x": reals(1)}, {"y": noise}), assume=True)
    values = run(document, {"x": reals(1)})["y"].astype("f8")
    assert (values.mean(), values.std()) == pytest.approx((3, 0.5), abs=0.05)
    assert "other noise" in document.warnings[0]
