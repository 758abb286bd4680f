"""Field-aware factorization machines, and matrix factorization."""

import math
from functools import partial

import numpy as np

from tensorferry import limits
from tensorferry.formats.mlnet.body import Body, Sink, Source
from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.components.prediction import prediction, predicts, threshold
from tensorferry.formats.mlnet.cursor import MAX_ROWS
from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.values import SINGLE, Value
from tensorferry.formats.mlnet.layout import BINARY, REGRESSION, Layout, Predictor
from tensorferry.formats.mlnet.learned import Counted, Numbers
from tensorferry.formats.mlnet.settings import FLAG, NAME, POSITIVE, U64, Number, Setting


class _FieldColumns(Setting[list[str]]):
    """Names with no count: only the child says how many fields there are."""

    def read(self, source: Source) -> list[str]:
        # The threshold follows, unless a scrub left it out, and then the name of its column.
        count = source.left // 4 - (1 if source.no_values else 2)
        limits.enforce(count, MAX_ROWS, "fields")
        return [str(NAME.read(source)) for _ in range(count)]

    def write(self, value: list[str], sink: Sink) -> None:
        for name in value:
            NAME.write(name, sink)


def _machine_prediction(body: Body) -> None:
    body.shown("feature_columns", _FieldColumns())
    prediction(body)
    threshold(body)


def _machine(body: Body) -> None:
    body.shown("normalizes", FLAG)
    fields = body.shown("fields", POSITIVE)
    features = body.field("features", POSITIVE)
    shape = features, fields, body.shown("rank", POSITIVE)
    body.field("weights", Counted("float32", (features,)))
    body.field("latent_count", Number("i", choices=(math.prod(shape),)))
    body.field("latent_weights", Numbers("float32", shape))


def _machine_score(graph: Graph, core: Component, *fields: Value) -> Value:
    """Each feature has a vector for each field. Two features add the product of their vectors for
    each other's field, so summing the vectors of a field first gives all its pairs at once.
    """
    op, count, rank = graph.op, core["fields"], core["rank"]
    widths = [each.width for each in fields]
    if (len(fields), sum(widths)) != (count, core["features"]):
        raise UnconvertibleError(f"it takes {core['features']:,} features in {count:,} columns")
    inputs = [each.features(each.width) for each in fields]
    if core["normalizes"]:
        norm = op("Sqrt", graph.sum(graph.square(op("Concat", *inputs, axis=1)), 1))
        if all(each.sparse == "wholly" for each in fields):  # ML.NET has no zeros to divide by 0
            norm = graph.at_least(norm, np.finfo(np.float32).tiny)
        else:
            graph.caveat(f"{core.label} scores a row of zeros as 0, not NaN, if it is sparse")
        inputs = [op("Div", each, norm) for each in inputs]
    blocks = np.split(core["latent_weights"].array(), np.cumsum(widths)[:-1])
    by_field = [
        op("MatMul", each, graph.constant(block.reshape(len(block), -1), "latent_weights"))
        for each, block in zip(inputs, blocks, strict=True)
    ]
    sums = graph.reshape(op("Concat", *by_field, axis=1), count, count, rank)
    products = op("Mul", sums, op("Transpose", sums, perm=[0, 2, 1, 3]))
    # That counts each pair twice, and also pairs each feature with itself.
    own = np.concatenate([np.square(block[:, at]).sum(1) for at, block in enumerate(blocks)])
    joined = op("Concat", *inputs, axis=1)
    with_itself = op("MatMul", graph.square(joined), own[:, None])
    twice = op("Sub", graph.sum(graph.reshape(products, count * count * rank), 1), with_itself)
    linear = op("MatMul", joined, graph.constant(core["weights"].array()[:, None], "weights"))
    return Value(op("Add", linear, op("Mul", twice, np.float32(0.5))), SINGLE)


def _matrix_prediction(body: Body) -> None:
    body.shown("column_key", NAME)
    body.shown("row_key", NAME)
    prediction(body)


def _matrix(body: Body) -> None:
    for side in ("rows", "matrix_columns"):
        body.shown(side, POSITIVE)
        if body.version < (1, 2):
            body.field(f"first_key_of_{side}", U64)
    rank = body.shown("rank", POSITIVE)
    body.field("row_factors", Numbers("float32", (body.fields["rows"], rank)))
    body.field("column_factors", Numbers("float32", (body.fields["matrix_columns"], rank)))


def _matrix_score(graph: Graph, core: Component, *keys: Value) -> Value:
    """A key that is missing or out of range scores NaN."""
    op, factors = graph.op, []
    if len(keys) != 2 or any(key.type.key_count is None or key.type.dims for key in keys):
        raise UnconvertibleError("it takes two keys")
    for key, name in zip(keys, ("column_factors", "row_factors"), strict=True):
        known = op("And", op("Greater", key.name, 0), op("Less", key.name, core[name].shape[0] + 1))
        index = op("Where", known, op("Sub", key.name, 1), 0)
        found = graph.reshape(op("Gather", graph.constant(core[name], name), index), core["rank"])
        factors.append(op("Where", known, found, np.float32(np.nan)))
    return Value(graph.sum(op("Mul", *factors), 1), SINGLE)


_MACHINE = Predictor(
    BINARY, _machine_score, lambda g, score: g.op("Sigmoid", score), many_columns=True
)
_MACHINE_STEP = predicts(BINARY, lambda step: step["feature_columns"])
_MATRIX = Predictor(REGRESSION, _matrix_score, many_columns=True)
_MATRIX_STEP = predicts(REGRESSION, lambda step: [step["column_key"], step["row_key"]])
_trainer = partial(Layout, assembly="StandardTrainers")
_recommender = partial(Layout, assembly="Recommender")

LAYOUTS = (
    _trainer("FAFMPredXfer", "FAFMPRED", _machine_prediction, _MACHINE_STEP),
    _trainer("FieldAwareFactMacPredict", "FAFAMAPD", _machine, _MACHINE),
    _recommender("MaFactPredXf", "MAFAPRED", _matrix_prediction, _MATRIX_STEP),
    _recommender("MFPredictor", "FAFAMAPD", _matrix, _MATRIX, (1, 2)),
)
