"""Multiclass predictors that are not linear: those made of binary ones, and naive Bayes."""

from collections.abc import Callable

import numpy as np

from tensorferry import limits
from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.component import Component, numbered
from tensorferry.formats.mlnet.components.prediction import Scoring
from tensorferry.formats.mlnet.cursor import MAX_ROWS
from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.tables import check_size
from tensorferry.formats.mlnet.graph.values import SINGLE, Value, singles
from tensorferry.formats.mlnet.keyfile import Version
from tensorferry.formats.mlnet.layout import MULTICLASS, Layout, Predictor
from tensorferry.formats.mlnet.learned import Numbers
from tensorferry.formats.mlnet.settings import COUNT, FLOAT_SIZE, POSITIVE, Number

_RAW, _NORMALIZED, _SOFTMAX = range(3)  # the modes of one-versus-all
MAX_COUPLED_CLASSES = 512  # each pair of them is a component


def _one_versus_all(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.field("mode", Number("B", choices=(0, 1, 2)))
    classes = body.field("classes", POSITIVE)
    body.children(*numbered("SubPredictor", min(classes, MAX_ROWS)))


def _one_versus_all_scores(graph: Graph, core: Component, features: Value) -> Value:
    names, mode = numbered("SubPredictor", core["classes"]), core["mode"]
    scores = _side_by_side(graph, core, names, features, probabilities=mode == _NORMALIZED)
    if mode == _NORMALIZED:
        scores = _shares(graph, scores)
    elif mode == _SOFTMAX:
        # Not Softmax: ML.NET does not subtract the largest score first, so a huge one overflows.
        powers = graph.op("Exp", graph.cast(scores, "float64"))
        scores = graph.cast(graph.op("Div", powers, graph.sum(powers, 1)), "float32")
    return Value(scores, singles(len(names)))


def _side_by_side(
    graph: Graph, core: Component, names: list[str], features: Value, *, probabilities: bool
) -> str:
    results = []
    for name in names:
        child = Scoring(core.children[name])
        score = child.score(graph, features)
        if score.type != SINGLE:
            raise UnconvertibleError(f"{child.core.label} gives more than one score")
        results.append(child.probability(graph, score) if probabilities else score)
    return graph.op("Concat", *(each.name for each in results), axis=1)


def _shares(graph: Graph, scores: str) -> str:
    total = graph.sum(graph.unless_nan(scores, scores, np.float32(0)), 1)
    divisor = graph.op("Where", graph.op("Greater", total, np.float32(0)), total, np.float32(1))
    return graph.op("Div", scores, divisor)


def _pairwise(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    classes = body.field("classes", POSITIVE)
    limits.enforce(classes, MAX_COUPLED_CLASSES, "coupled classes")
    body.children(*numbered("SubPredictor", classes), *_pair_names(classes))


def _pair_names(classes: int) -> list[str]:
    pairs = zip(*np.tril_indices(classes, -1), strict=True)
    return [f"SubPredictor_{high:03}_{low:03}" for high, low in pairs]


def _pairwise_scores(graph: Graph, core: Component, features: Value) -> Value:
    """There is a predictor for each class, and one for being in either class of each pair."""
    op, classes, zero = graph.op, core["classes"], np.float32(0)
    names = [*numbered("SubPredictor", classes), *_pair_names(classes)]
    found = _side_by_side(graph, core, names, features, probabilities=True)
    found = graph.unless_nan(found, found, zero)
    alone = graph.columns(found, np.arange(classes))
    table = np.diag(np.arange(classes))
    table[np.tril_indices(classes, -1)] = np.arange(classes, len(names))
    either = graph.columns(found, np.maximum(table, table.T))
    # A pair is at least as likely as each of its classes.
    either = op("Max", either, graph.reshape(alone, classes, 1), graph.reshape(alone, 1, classes))
    total = graph.reshape(graph.sum(either, 2), classes)
    divisor = op("Max", alone, op("Sub", total, op("Mul", alone, np.float32(classes - 1))))
    odds = op("Where", op("Greater", alone, zero), op("Div", alone, divisor), zero)
    return Value(_shares(graph, odds), singles(classes))


def _naive_bayes(body: Body) -> None:
    """Only a class that had rows has counts of features. A scrub gives every class one row."""
    body.field("float_size", FLOAT_SIZE)
    integer = "int64" if body.version >= (1, 2) else "int32"
    classes = body.field("classes", POSITIVE)
    shape = (classes,)
    rows = body.field(
        "class_rows", Numbers(integer, shape), lambda f: f.constant(integer, shape, 1)
    )
    seen = classes if rows.data is None else int((rows.array() > 0).sum())
    body.field("feature_rows", Numbers(integer, (seen, body.field("features", COUNT))))
    body.field("none_present", Numbers("float64", shape))  # each class's log probability of that


def _naive_bayes_scores(graph: Graph, core: Component, features: Value) -> Value:
    """A feature is present if it is above 0, or NaN."""
    inputs = features.features(core["features"])
    check_size(core["classes"] * core["features"], "weights")
    rows, having = (core[name].array().astype(float) for name in ("class_rows", "feature_rows"))
    weights = np.zeros((core["features"], rows.size))
    weights[:, rows > 0] = np.log((having + 1) / (rows[rows > 0, None] - having + 1)).T
    biases = np.log(rows / rows.sum()) + core["none_present"].array()
    present = graph.op("Or", graph.op("Greater", inputs, np.float32(0)), graph.op("IsNaN", inputs))
    sums = graph.op("MatMul", graph.cast(present, "float64"), graph.constant(weights, "weights"))
    scores = graph.op("Add", sums, graph.constant(biases, "biases"))
    return Value(graph.cast(scores, "float32"), singles(rows.size))


def _layout(
    loader: str,
    signature: str,
    describe: Callable[[Body], None],
    scores: Callable[..., Value],
    newest: Version = (1, 1),
) -> Layout:
    predictor = Predictor(MULTICLASS, scores)
    return Layout(loader, signature, describe, predictor, newest, assembly="StandardTrainers")


LAYOUTS = (
    _layout("OVAExec", "TLC OVA ", _one_versus_all, _one_versus_all_scores),
    _layout("PKPDExec", "TLC PKPD", _pairwise, _pairwise_scores),
    _layout("MultiClassNaiveBayesPred", "MNABYPRD", _naive_bayes, _naive_bayes_scores, (1, 2)),
)
