"""Normalizers: those that learn a function for each slot, and those that scale by a norm."""

import math

import numpy as np

from tensorferry import limits
from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.component import Component, numbered
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair, trained_type
from tensorferry.formats.mlnet.cursor import MAX_SLOTS
from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.scope import Scope
from tensorferry.formats.mlnet.graph.tables import SortedTables, check_size
from tensorferry.formats.mlnet.graph.values import Value
from tensorferry.formats.mlnet.layout import Layout, Normalizer, conversion
from tensorferry.formats.mlnet.learned import BinBounds, Bins, Counted, Numbers
from tensorferry.formats.mlnet.settings import (
    COUNT,
    F32,
    FLAG,
    FLOAT_SIZE,
    POSITIVE,
    U8,
    Choice,
    Many,
    Number,
)

_ERF_CONSTANT = 0.147  # of the approximation that ML.NET uses, which is off by up to 6e-5
_SMALLEST_FACTOR = 1e-8  # ML.NET does not scale a vector by less


def _normalizer(body: Body) -> None:
    body.children(*numbered("Normalizer", column_pairs(body)))
    for _ in body.rows_again("columns"):
        vector = body.field("is_vector", FLAG)
        if body.version < (1, 2):
            body.field("size", COUNT)
        body.field("kind", U8)
        if vector and body.version >= (1, 2):
            body.field("dims", Many(COUNT))


def _legacy_normalizer(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.children(*numbered("Normalizer", column_pairs(body)))


def _declared_input(scope: Scope, component: Component, at: int) -> ColumnType:
    row = component["columns"][at]
    dims = tuple(row["dims"] if "dims" in row else [row["size"]]) if row["is_vector"] else None
    return ColumnType.of_kind(row["kind"], dims)


def _normalized(graph: Graph, component: Component, at: int, value: Value) -> Value:
    function = component.children[f"Normalizer_{at:03}"]
    name = conversion(function, Normalizer).apply(graph, function, value)
    return Value(name, value.type, sparse=value.sparse)


def _check(value: Value, float_size: int, size: int) -> None:
    if (value.element_type, value.width) != (f"float{8 * float_size}", size):
        raise UnconvertibleError(f"a function of {size:,} slots does not fit a {value.type}")


def _needs_dense(graph: Graph, step: Component, value: Value, skipping: str) -> None:
    """For a step that skips the zeros that a sparse vector leaves out, as no graph can."""
    if value.sparse != "no":
        raise UnconvertibleError(f"its input is sparse, and it {skipping}")
    if value.type.dims is not None:
        graph.caveat(f"{step.label} {skipping}")


def _real_type(body: Body) -> str:
    return f"float{8 * body.field('float_size', Number('i', choices=(4, 8)))}"


def _affine(body: Body) -> None:
    """A scrub leaves scales of 1, and no offsets: ML.NET cannot load a list of zero offsets."""
    real = _real_type(body)
    size = body.field("size", POSITIVE)
    limits.enforce(size, MAX_SLOTS, "slots")
    listed = body.field("listed", Number("i", least=-1), lambda _: -1)  # -1 means all slots
    if listed > 0:
        body.field("slots", Numbers("int32", (listed,)))
    count = size if listed < 0 else listed
    body.field("scales", Counted(real, (count,)), lambda f: f.constant(real, (count,), 1))
    body.field("offsets", Counted(real, (count, 0)), lambda f: f.constant(real, (0,), 0))


def _scaled(graph: Graph, function: Component, value: Value) -> str:
    size = function["size"]
    _check(value, function["float_size"], size)
    scales, offsets = function["scales"], function["offsets"]
    shifted = bool(offsets.count)
    if function["listed"] >= 0:  # only the listed slots are scaled
        check_size(size, "scales")
        slots = function["slots"].array() if function["listed"] else np.zeros(0, int)
        if ((slots < 0) | (slots >= size)).any():
            raise UnconvertibleError(f"a slot is out of range for a {value.type}")
        listed = scales.array(), offsets.array() if shifted else 0
        scales, offsets = np.ones(size, value.element_type), np.zeros(size, value.element_type)
        scales[slots], offsets[slots] = listed
    name = value.name
    if shifted:
        name = graph.op("Sub", name, graph.constant(offsets, "offsets"))
    return graph.op("Mul", name, graph.constant(scales, "scales"))


def _cdf(body: Body) -> None:
    real = _real_type(body)
    body.field("log", FLAG)
    size = body.field("size", POSITIVE)
    body.field("means", Numbers(real, (size,)))
    body.field("deviations", Numbers(real, (size,)))


def _cumulated(graph: Graph, function: Component, value: Value) -> str:
    _check(value, function["float_size"], function["size"])
    if not function["log"]:  # with a logarithm, a 0 gives 0 anyway
        _needs_dense(graph, function, value, "leaves the zeros of a sparse vector as they are")
    op, real = graph.op, np.dtype(value.element_type).type
    deviations = function["deviations"].array()
    v = op("Log", value.name) if function["log"] else value.name
    z = op("Div", op("Sub", v, graph.constant(function["means"], "means")), deviations)
    # In single precision, 1 - exp(-x) would be wrong in the fourth digit near the mean.
    z, one, half = graph.cast(z, "float64"), np.float64(1), np.float64(0.5)
    q = op("Mul", op("Mul", z, z), half)
    aq = op("Mul", q, np.float64(_ERF_CONSTANT))
    ratio = op("Div", op("Add", aq, np.float64(4 / math.pi)), op("Add", aq, one))
    erf = op("Sqrt", op("Sub", one, op("Exp", op("Neg", op("Mul", q, ratio)))))
    y = graph.cast(op("Add", op("Mul", op("Mul", op("Sign", z), erf), half), half), real.__name__)
    usable = op("And", op("Less", op("Abs", v), real(np.inf)), deviations != 0)
    return op("Where", usable, y, real(0))


def _binning(body: Body) -> None:
    body.field("fix_zero", FLAG)
    body.children("BinNormalizer")


def _bins(body: Body) -> None:
    body.field("bins", BinBounds(_real_type(body)))


def _binned(graph: Graph, function: Component, value: Value) -> str:
    inner = function.children["BinNormalizer"]
    bins: Bins | None = inner.get("bins")
    if bins is None:
        raise UnconvertibleError(f"{inner.label} has no bins")
    _check(value, inner["float_size"], bins.counts.size)
    real = np.dtype(value.element_type).type
    bounds = np.split(bins.bounds.array(), np.cumsum(bins.counts)[:-1])
    results = []
    for each in bounds:
        levels = np.arange(each.size, dtype=real) / real(max(1, each.size - 1))
        zero_at = np.searchsorted(each[:-1], 0)
        results.append(levels - levels[zero_at] if function["fix_zero"] else levels)
    tables = SortedTables(graph, [each[:-1] for each in bounds])  # the last bound is infinite
    binned = graph.op("Gather", tables.padded(results), tables.search(value.name))
    return graph.unless_nan(value.name, binned, value.name)


def _norms(body: Body) -> None:
    if body.version < (1, 3):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.shown("centred", FLAG)
        body.shown("norm", Choice("B", ("L2", "deviation", "L1", "infinity")))
        body.shown("scale", F32)


def _scaled_by_norm(graph: Graph, component: Component, at: int, value: Value) -> Value:
    op, row, one = graph.op, component["columns"][at], np.float32(1)
    inputs, width = value.features(value.width), np.float32(value.width)
    centred = inputs
    if row["centred"] or row["norm"] == "deviation":
        centred = op("Sub", inputs, op("Div", graph.sum(inputs, 1), width))
    result = centred if row["centred"] else inputs
    if row["norm"] == "deviation":
        norm = op("Sqrt", op("Div", graph.sum(graph.square(centred), 1), width))
    elif row["norm"] == "L2":
        norm = op("Sqrt", graph.sum(graph.square(result), 1))
    elif row["norm"] == "L1":
        norm = graph.sum(op("Abs", result), 1)
    else:
        norm = graph.max(op("Abs", result), 1)
        graph.caveat(f"{component.label} may take another norm of a vector with a missing value")
    if row["centred"] and row["norm"] != "deviation":
        _needs_dense(graph, component, value, "leaves the zeros of a sparse vector out of its norm")
    divisor = op("Where", op("Greater", norm, np.float32(0)), norm, one)
    factor = op("Div", np.float32(row["scale"]), divisor)
    factor = op("Where", op("Less", factor, np.float32(_SMALLEST_FACTOR)), one, factor)
    return Value(
        op("Mul", result, factor), value.type, sparse="no" if row["centred"] else value.sparse
    )


_BY_NORM = each_pair(_scaled_by_norm, trained_type)

LAYOUTS = (
    Layout("Normalizer", "NORMALZR", _normalizer, each_pair(_normalized, _declared_input), (1, 2)),
    Layout(
        "NormalizeTransform", "NORMFUNC", _legacy_normalizer, each_pair(_normalized), (1, 3), (1, 3)
    ),
    Layout("AffineNormExec", "AFF NORM", _affine, Normalizer(_scaled), (1, 3), (1, 3)),
    Layout("CdfNormalizeFunction", "CDFNORMF", _cdf, Normalizer(_cumulated)),
    Layout("BinNormalizeFunction", "BINNORMF", _binning, Normalizer(_binned)),
    Layout("BinNormExec", "BIN NORM", _bins),
    Layout("GcnTransform", "GCNORMAF", _norms, _BY_NORM, (1, 3), assembly="Transforms"),
)
