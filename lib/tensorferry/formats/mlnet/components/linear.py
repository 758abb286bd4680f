"""Linear predictors, and their statistics."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.graph.builder import Graph
from tensorferry.formats.mlnet.graph.tables import check_size
from tensorferry.formats.mlnet.graph.values import SINGLE, Value, singles
from tensorferry.formats.mlnet.layout import BINARY, MULTICLASS, REGRESSION, Layout, Predictor
from tensorferry.formats.mlnet.learned import ONE_DOUBLE, ONE_SINGLE, Numbers, Rest, Terms, Weights
from tensorferry.formats.mlnet.settings import COUNT, FLAG, FLOAT_SIZE, I32, POSITIVE
from tensorferry.formats.mlnet.values import Sparse, Values


def _multiclass(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    features = body.field("features", POSITIVE)
    classes = body.field("classes", POSITIVE)
    body.field("biases", Numbers("float32", (classes,)))
    body.field("weights", Weights((classes, features)))
    body.entry("LabelNames", Terms(classes), optional=True)


def _linear(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.field("bias", ONE_SINGLE)
    body.field("weights", Weights((body.field("features", POSITIVE),)))


def _least_squares(body: Body) -> None:
    _linear(body)
    body.field("r_squared", ONE_DOUBLE)
    body.field("adjusted_r_squared", ONE_DOUBLE)
    if body.field("has_statistics", FLAG):
        for name in ("standard_errors", "t_values", "p_values"):
            body.field(name, Numbers("float64", (body.fields["features"] + 1,)))


def _statistics(body: Body) -> None:
    # Both counts tell of the training, so a scrub replaces them. ML.NET would refuse a 0.
    body.field("parameter_count", POSITIVE, lambda _: 1)
    body.field("training_rows", Numbers("int64"), lambda filler: filler.constant("int64", (), 1))
    body.field("deviance", ONE_SINGLE)
    body.field("null_deviance", ONE_SINGLE)


def _linear_statistics(body: Body) -> None:
    _statistics(body)
    if body.version < (1, 2) and not body.field("has_errors", FLAG):
        return
    count = body.fields["parameter_count"]
    body.field("standard_errors", Numbers("float32", (count,)))
    length = body.field("error_length", I32)
    if length < count:
        raise DamagedError(f"{count:,} standard errors do not fit a vector of {length:,}")
    if length > count:
        body.field("error_indices", Numbers("int32", (count,)))
    if body.version >= (1, 2):  # a second copy of the model
        body.field("bias", ONE_SINGLE)
        dense = body.field("dense", FLAG, lambda _: 1)
        features = body.field("features", COUNT)
        body.field("weights", Numbers("float32", (features,)) if dense else Rest())


def _products(graph: Graph, core: Component, biases: Values, features: Value) -> str:
    count, weights = core["features"], core["weights"]
    inputs = features.features(count)
    bias = graph.constant(replace(biases, shape=(biases.count,)), "biases")
    if isinstance(weights, Sparse):
        if features.sparse == "partly":  # ML.NET makes the weights dense for a sparse row
            graph.caveat(
                f"{core.label} may score NaN for a missing value that it has no weight for"
            )
        return graph.op("Add", _sparse_products(graph, weights, inputs), bias)
    matrix = graph.constant(replace(weights, shape=(biases.count, count)), "weights")
    return graph.op("Gemm", inputs, matrix, bias, transB=1)


def _sparse_products(graph: Graph, weights: Sparse, features: str) -> str:
    """As in ML.NET, a NaN in a feature does not spoil a class that has no weight for it."""
    values, products = weights.values.array(), []
    for start, stop in pairwise(weights.row_starts.tolist()):
        if start == stop:  # a class with no weights
            products.append(graph.zero_for_each_row(features))
            continue
        indices = graph.constant(weights.indices[start:stop].astype(np.int64), "indices")
        column = graph.constant(values[start:stop, None], "weights")
        products.append(graph.op("MatMul", graph.op("Gather", features, indices, axis=1), column))
    return graph.op("Concat", *products, axis=1)


def _score(graph: Graph, core: Component, features: Value) -> Value:
    return Value(_products(graph, core, core["bias"], features), SINGLE)


def _poisson_score(graph: Graph, core: Component, features: Value) -> Value:
    return Value(graph.op("Exp", _score(graph, core, features).name), SINGLE)


def _class_scores(graph: Graph, core: Component, features: Value) -> Value:
    return Value(_products(graph, core, core["biases"], features), singles(core["classes"]))


def _softmax_scores(graph: Graph, core: Component, features: Value) -> Value:
    scores = _class_scores(graph, core, features)
    return Value(graph.op("Softmax", scores.name, axis=1), scores.type)


def _contributions(graph: Graph, core: Component, features: Value) -> str:
    weights = core["weights"].dense() if isinstance(core["weights"], Sparse) else core["weights"]
    check_size(weights.count, "weights")
    return graph.op("Mul", features.features(weights.count), graph.constant(weights, "weights"))


_BINARY = Predictor(BINARY, _score, contributions=_contributions)
_REGRESSION = replace(_BINARY, task=REGRESSION)
_POISSON = replace(_REGRESSION, score=_poisson_score)
_layout = partial(Layout, assembly="StandardTrainers")

LAYOUTS = (
    _layout(
        "MultiClassLRExec", "MULTI LR", _multiclass, Predictor(MULTICLASS, _softmax_scores), (1, 3)
    ),
    _layout("MulticlassLinear", "MCLINEAR", _multiclass, Predictor(MULTICLASS, _class_scores)),
    _layout("Linear2CExec", "LINEAR2C", _linear, _BINARY, (2, 2), (2, 1)),
    _layout("LinearRegressionExec", "LIN RGRS", _linear, _REGRESSION, (2, 1), (2, 1)),
    _layout("PoissonRegressionExec", "POI RGRS", _linear, _POISSON, (2, 1), (2, 1)),
    Layout(
        "OlsLinearRegressionExec",
        "OLS RGRS",
        _least_squares,
        _REGRESSION,
        assembly="Mkl.Components",
    ),
    _layout("ModelStats", "MOD STAT", _statistics),
    _layout("LinearModelStats", "LMODSTAT", _linear_statistics, newest=(1, 2)),
)
