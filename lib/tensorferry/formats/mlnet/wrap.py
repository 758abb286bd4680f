"""Wrap an ONNX or TensorFlow model as an ML.NET model whose columns are its inputs and outputs."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorferry.blob import Blob
from tensorferry.errors import RefusedError
from tensorferry.formats.mlnet import build
from tensorferry.formats.mlnet.codecs import CODECS
from tensorferry.formats.mlnet.component import Component, Fields
from tensorferry.formats.mlnet.embedded import Embedded, SavedModel
from tensorferry.formats.mlnet.idv import Column
from tensorferry.formats.mlnet.signatures import Port, TensorFlowGraph, onnx_ports
from tensorferry.formats.onnx.schema import pb
from tensorferry.formats.tensorflow.schema import producer


@dataclass(frozen=True)
class Columns:
    """What the caller says of the columns. Whatever is left out is taken from the graph."""

    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)


@dataclass
class Wrapped:
    root: Component
    warnings: list[str]


def wrap_onnx(
    blob: Blob, graph: pb.GraphProto, columns: Columns, recursion_limit: int | None = None
) -> Wrapped:
    ports, results = onnx_ports(graph)
    inputs = _chosen(columns.inputs, list(ports), ports, "input")
    outputs = _chosen(columns.outputs, list(results), results, "output")
    _chosen(list(columns.shapes) or inputs, [], ports | results, "input or output")
    fields: Fields = {
        "inputs": inputs,
        "outputs": outputs,
        "shapes": [{"name": name, "shape": list(each)} for name, each in columns.shapes.items()],
        "OnnxModel": Embedded(blob),
    }
    if recursion_limit is not None:
        fields["recursion_limit"] = recursion_limit
    step = build.component("OnnxTransform", (1, 2 if recursion_limit is None else 3), fields)
    return _wrapped(step, {name: ports[name] for name in inputs}, columns)


def wrap_tensorflow(
    model: Embedded | SavedModel,
    outline: Any,
    columns: Columns,
    add_batch_dimension: bool = False,
    output_is_batched: bool = True,
) -> Wrapped:
    graph, frozen = TensorFlowGraph(outline), isinstance(model, Embedded)
    asked = [*(columns.inputs or ()), *(columns.outputs or ())]
    known = {*graph.nodes, *(name for name in asked if producer(name) in graph.nodes)}
    if columns.outputs is None and not frozen:
        raise RefusedError("name the outputs: a SavedModel's graph also has nodes that save it")
    outputs = _chosen(columns.outputs, graph.results(), known, "output")
    inputs = _chosen(columns.inputs, graph.placeholders(outputs), known, "input")
    _chosen(list(columns.shapes) or inputs, [], inputs, "input")
    if frozen and (variables := graph.variables(outputs)):
        raise RefusedError(f"the graph is not frozen: node {variables[0]!r} is a variable")
    fields = {
        "frozen": frozen,
        "add_batch_dimension": add_batch_dimension,
        "output_is_batched": output_is_batched,
        "inputs": inputs,
        "outputs": outputs,
        "TFModel" if frozen else "TFSavedModel": model,
    }
    step = build.component("TensorFlowTransform", (1, 3 if output_is_batched else 4), fields)
    return _wrapped(step, {name: graph.port(name) for name in inputs}, columns)


def _chosen(
    asked: Sequence[str] | None, default: list[str], known: Container[str], role: str
) -> list[str]:
    names = default if asked is None else [asked] if isinstance(asked, str) else list(asked)
    if not names:
        raise RefusedError(f"ML.NET needs an {role} column, and the graph offers none")
    for name in names:
        if name not in known:
            raise RefusedError(f"the graph has no {role} {name!r}")
    return names


def _wrapped(step: Component, ports: dict[str, Port], columns: Columns) -> Wrapped:
    schema, warnings = [], []
    for name, declared in ports.items():
        port = declared.shaped(columns.shapes.get(name))
        if port.element_type not in CODECS:
            raise RefusedError(f"input {name!r} is a {port.element_type}, which ML.NET cannot feed")
        schema.append(Column(name, port.column_type()))
        if not all(port.row_shape):
            warnings.append(
                f"input {name!r} has open dimensions, so its column is a {schema[-1].type}; "
                "the `shapes` of a call in tensorferry.mlnet fix them"
            )
    return Wrapped(build.model(schema, step), warnings)
