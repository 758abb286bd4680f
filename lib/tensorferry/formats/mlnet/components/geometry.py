"""Models of where the rows lie in space: k-means, and principal components."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet.body import Body, Kind, Sink, Source
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.component import Component
from tensorferry.formats.mlnet.components.pairs import column_pairs, each_pair
from tensorferry.formats.mlnet.cursor import MAX_ROWS, i32
from tensorferry.formats.mlnet.graph.builder import Graph
from tensorferry.formats.mlnet.graph.scope import Scope
from tensorferry.formats.mlnet.graph.values import SINGLE, Value, singles
from tensorferry.formats.mlnet.layout import ANOMALY, CLUSTERING, Layout, Predictor
from tensorferry.formats.mlnet.learned import Counted, Numbers
from tensorferry.formats.mlnet.loading import ITEM_BYTES, charge
from tensorferry.formats.mlnet.settings import FLAG, FLOAT_SIZE, POSITIVE
from tensorferry.formats.mlnet.values import Filler, Values

_ROUNDING = "{} subtracts large squares in single precision, and so loses digits of a small score"


class _Centroids(Kind[Values]):
    """For each centroid: a count of values, their indices if it is sparse, and the values."""

    def __init__(self, shape: tuple[int, int], may_be_sparse: bool) -> None:
        self._shape = shape
        self._may_be_sparse = may_be_sparse

    def read(self, source: Source) -> Values:
        start, (clusters, features) = source.at, self._shape
        limits.enforce(clusters, MAX_ROWS, "clusters")
        charge(clusters * max(4 * features, ITEM_BYTES))
        if source.no_values:
            return Values("float32", self._shape, None)
        centroids = np.zeros(self._shape, np.float32)
        for centroid in centroids:
            count = source.count(4, features) if self._may_be_sparse else features
            indices = source.array("<i4", count) if count < features else np.arange(features)
            if ((indices < 0) | (indices >= features)).any():
                raise DamagedError(f"an index is out of range for {features:,} features")
            centroid[indices] = source.array("<f4", count)
        return replace(Values.of("float32", centroids), encoded=source.since(start))

    def write(self, value: Values, sink: Sink) -> None:
        if value.encoded is not None:
            sink.add(value.encoded)
        elif isinstance(value.data, Blob):
            clusters, features = self._shape
            for at in range(clusters):
                sink.add(i32(features) if self._may_be_sparse else None)
                sink.add(value.data.slice(4 * features * at, 4 * features))

    def scrub(self, value: Values, filler: Filler) -> Values:
        return filler.numbers("float32", self._shape)


def _k_means(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    shape = body.shown("clusters", POSITIVE), body.field("features", POSITIVE)
    body.field("centroids", _Centroids(shape, may_be_sparse=body.version >= (1, 2)))


def _squared_distances(graph: Graph, inputs: str, points: NDArray[Any]) -> str:
    """From each row, in double precision, to each point."""
    op, points = graph.op, points.astype(np.float64)
    products = op("MatMul", inputs, graph.constant(-2 * points.T, "points"))
    squares = op("Add", graph.sum(graph.square(inputs), 1), np.square(points).sum(1))
    return graph.at_least(op("Add", products, squares), np.float64(0))


def _cluster_scores(graph: Graph, core: Component, features: Value) -> Value:
    graph.caveat(_ROUNDING.format(core.label))
    inputs = graph.cast(features.features(core["features"]), "float64")
    distances = _squared_distances(graph, inputs, core["centroids"].array())
    return Value(graph.cast(distances, "float32"), singles(core["clusters"]))


def _eigenvector_shape(body: Body) -> tuple[int, int]:
    features = body.field("features", POSITIVE)
    return body.shown("rank", POSITIVE), features


def _anomalies(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    rank, features = _eigenvector_shape(body)
    if body.shown("centred", FLAG):
        body.field("mean", Numbers("float32", (features,)))
    body.field("eigenvectors", Numbers("float32", (rank, features)))


def _anomaly_score(graph: Graph, core: Component, features: Value) -> Value:
    """The share of a row's distance from the mean that the eigenvectors do not explain."""
    op = graph.op
    graph.caveat(_ROUNDING.format(core.label))
    centred = graph.cast(features.features(core["features"]), "float64")
    if core["centred"]:
        centred = op("Sub", centred, graph.constant(core["mean"].array().astype(float), "mean"))
    axes = graph.constant(core["eigenvectors"].array().T.astype(float), "eigenvectors")
    total = graph.sum(graph.square(centred), 1)
    explained = graph.sum(graph.square(op("MatMul", centred, axes)), 1)
    share = op("Div", op("Sub", total, explained), total)
    return Value(graph.cast(op("Sqrt", share), "float32"), SINGLE)


def _projection(body: Body) -> None:
    if body.version < (1, 2):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        shape = _eigenvector_shape(body)
        body.field("eigenvectors", Numbers("float32", shape))
        body.field("projected_mean", Counted("float32", (shape[0], 0)))


def _projected_input(scope: Scope, component: Component, at: int) -> ColumnType:
    return singles(component["columns"][at]["features"])


def _projected(graph: Graph, component: Component, at: int, value: Value) -> Value:
    row = component["columns"][at]
    mean = row["projected_mean"] if row["projected_mean"].count else np.zeros(1, np.float32)
    axes = graph.constant(row["eigenvectors"], "eigenvectors")
    offsets = graph.op("Neg", graph.constant(mean, "projected_mean"))
    name = graph.op("Gemm", value.features(row["features"]), axes, offsets, transB=1)
    return Value(name, singles(row["rank"]))


_CLUSTERS = Predictor(CLUSTERING, _cluster_scores)
_PROJECTED = each_pair(_projected, _projected_input)

LAYOUTS = (
    Layout("KMeansPredictor", "KMEANS  ", _k_means, _CLUSTERS, (1, 2), assembly="KMeansClustering"),
    Layout(
        "pcaAnomExec", "PCA ANOM", _anomalies, Predictor(ANOMALY, _anomaly_score), assembly="PCA"
    ),
    Layout("PcaTransform", "PCA FUNC", _projection, _PROJECTED, (1, 2), assembly="PCA"),
)
