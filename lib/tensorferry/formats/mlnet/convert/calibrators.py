"""The calibrators, which turn a score into a probability."""

import numpy as np

from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.convert.graph import Graph, SortedTables, UnconvertibleError


def calibrate(graph: Graph, calibrator: Component, score: str) -> str:
    if calibrator.loader not in _CALIBRATORS:
        raise UnconvertibleError(f"{calibrator.label} is no calibrator")
    return _CALIBRATORS[calibrator.loader](graph, calibrator, score)


def _platt(graph: Graph, calibrator: Component, score: str) -> str:
    # Runtimes cut Sigmoid's tails short, and one-versus-all divides those tails by each other.
    op = graph.op
    scaled = op("Mul", graph.cast(score, "float64"), graph.constant(calibrator["slope"], "slope"))
    odds = op("Exp", op("Add", scaled, graph.constant(calibrator["offset"], "offset")))
    return graph.cast(op("Div", np.float64(1), op("Add", odds, np.float64(1))), "float32")


def _naive(graph: Graph, calibrator: Component, score: str) -> str:
    probabilities = calibrator["probabilities"].array()
    if not probabilities.size:
        raise UnconvertibleError(f"{calibrator.label} has no bins")
    op, last = graph.op, np.float32(probabilities.size - 1)
    at = op("Div", op("Sub", score, calibrator["minimum"]), calibrator["bin_width"])
    at = op("Where", op("Greater", at, last), last, at)
    at = op("Where", op("Greater", at, np.float32(0)), at, np.float32(0))
    return graph.unless_nan(score, op("Gather", probabilities, graph.cast(at, "int64")), score)


def _isotonic(graph: Graph, calibrator: Component, score: str) -> str:
    """Level on each piece, and a straight line across each gap between two."""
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
    return graph.unless_nan(score, result, score)


_CALIBRATORS = {"PlattCaliExec": _platt, "NaiveCaliExec": _naive, "PAVCaliExec": _isotonic}
