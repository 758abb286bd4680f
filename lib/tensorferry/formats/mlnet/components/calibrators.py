"""Calibrators, which turn a score into a probability."""

import numpy as np

from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.components.prediction import PROBABILITY, SCORE
from tensorferry.formats.mlnet.graph.builder import Graph, UnconvertibleError
from tensorferry.formats.mlnet.graph.scope import Lazy, Scope
from tensorferry.formats.mlnet.graph.tables import SortedTables
from tensorferry.formats.mlnet.graph.values import SINGLE, Value
from tensorferry.formats.mlnet.layout import Calibrator, Layout, Step, Wrapper, conversion
from tensorferry.formats.mlnet.learned import ONE_DOUBLE, ONE_SINGLE, Counted, Numbers
from tensorferry.formats.mlnet.settings import COUNT, FLOAT_SIZE, NAME

_LEAST_ISOTONIC = np.float32(1e-15)  # never 0, so that one-versus-all can take ratios


def _calibrated(body: Body) -> None:
    body.children("Predictor", "Calibrator")


def _calibrator_step(body: Body) -> None:
    if body.version >= (1, 2):
        body.field("score_column", NAME)
    body.children("Calibrator")


def _platt(body: Body) -> None:
    body.field("slope", ONE_DOUBLE)
    body.field("offset", ONE_DOUBLE)


def _platt_curve(graph: Graph, calibrator: Component, score: str) -> str:
    # Not Sigmoid: runtimes round its tiny results to 0, and one-versus-all needs their ratios.
    op = graph.op
    scaled = op("Mul", graph.cast(score, "float64"), graph.constant(calibrator["slope"], "slope"))
    odds = op("Exp", op("Add", scaled, graph.constant(calibrator["offset"], "offset")))
    return graph.cast(op("Div", np.float64(1), op("Add", odds, np.float64(1))), "float32")


def _naive(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.field("bin_width", ONE_SINGLE, lambda filler: filler.constant("float32", (), 1))
    body.field("minimum", ONE_SINGLE)
    body.field("probabilities", Counted("float32"))


def _naive_bins(graph: Graph, calibrator: Component, score: str) -> str:
    probabilities = calibrator["probabilities"].array()
    if not probabilities.size:
        raise UnconvertibleError(f"{calibrator.label} has no bins")
    op, last = graph.op, np.float32(probabilities.size - 1)
    at = op("Div", op("Sub", score, calibrator["minimum"]), calibrator["bin_width"])
    at = op("Where", op("Greater", at, last), last, at)
    at = op("Where", op("Greater", at, np.float32(0)), at, np.float32(0))
    return graph.unless_nan(score, op("Gather", probabilities, graph.cast(at, "int64")), score)


def _isotonic(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    shape = body.field("count", COUNT, lambda _: 1), 3  # each piece's low, high and value
    body.field("pieces", Numbers("float32", shape), lambda f: f.constant("float32", shape, 0))


def _isotonic_curve(graph: Graph, calibrator: Component, score: str) -> str:
    """The probability is constant within a piece, and linear in the gap between two pieces."""
    pieces = calibrator["pieces"].array() if calibrator["count"] else np.zeros((1, 3), np.float32)
    lows, highs, levels = pieces.T
    tables = SortedTables(graph, [highs[:-1]])
    position = tables.search(score)
    slopes = np.insert(np.diff(levels) / (lows[1:] - highs[:-1]), 0, 0)
    lows = np.insert(lows[1:], 0, -np.inf)
    low, level, slope = (
        graph.op("Gather", tables.padded([each]), position) for each in (lows, levels, slopes)
    )
    in_gap = graph.op("Add", level, graph.op("Mul", graph.op("Sub", score, low), slope))
    result = graph.op("Where", graph.op("Less", score, low), in_gap, level)
    return graph.unless_nan(score, graph.at_least(result, _LEAST_ISOTONIC), score)


def _calibration(scope: Scope, step: Component) -> dict[str, Lazy]:
    def probability(score: Value) -> Value:
        if score.type != SINGLE:
            raise UnconvertibleError(f"its score is a {score.type}")
        calibrator = step.children["Calibrator"]
        calibrate = conversion(calibrator, Calibrator).probability
        return Value(calibrate(scope.graph, calibrator, score.name), SINGLE)

    score = scope.read(step.get("score_column", SCORE), SINGLE)
    return {PROBABILITY: scope.derive(step, [score], probability)}


_WRAPPER, _STEP = Wrapper("Predictor"), Step(_calibration)

LAYOUTS = (
    Layout("PMixCaliPredExec", "PMIXCALP", _calibrated, _WRAPPER),
    Layout("FeatWCaliPredExec", "FTWTCALP", _calibrated, _WRAPPER),
    Layout("CaliPredExec", "CALIPRED", _calibrated, _WRAPPER),
    Layout("SchemaBindableCalibrated", "BINDCALI", _calibrated, _WRAPPER),
    Layout("PlattCalibratTransf", "CALTRANS", _calibrator_step, _STEP, (1, 2)),
    Layout("NaiveCalibratTransf", "CALTRANS", _calibrator_step, _STEP, (1, 2)),
    Layout("PavCalibratTransf", "CALTRANS", _calibrator_step, _STEP, (1, 2)),
    Layout("PlattCaliExec", "PLATTCAL", _platt, Calibrator(_platt_curve)),
    Layout("NaiveCaliExec", "NAIVECAL", _naive, Calibrator(_naive_bins)),
    Layout("PAVCaliExec", "PAV  CAL", _isotonic, Calibrator(_isotonic_curve)),
)
