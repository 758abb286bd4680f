"""Export any model that has a graph as an ONNX file."""

from tensorferry.formats.base import Output
from tensorferry.formats.glow.annotations import dialect_of
from tensorferry.formats.onnx import reader, writer
from tensorferry.formats.onnx.document import WEIGHT_FREE_MARK, Document, has_data
from tensorferry.model import Model
from tensorferry.options import ExportOptions


def write_onnx(model: Model, path: str, options: ExportOptions) -> Output:
    return _write(model, path, options, text=False)


def write_text(model: Model, path: str, options: ExportOptions) -> Output:
    return _write(model, path, options, text=True)


def _write(model: Model, path: str, options: ExportOptions, *, text: bool) -> Output:
    document = document_of(model, options)
    proto = document.proto
    if not all(has_data(tensor) for tensor in proto.graph.initializer):
        rules = reader.rules_of(proto)
        if not rules.scrubbed and not rules.weight_free:
            proto.metadata_props.add(key=WEIGHT_FREE_MARK, value="1")
    output = writer.write_model(document, path, text=text, external=options.external_data)
    if len(output.files) > 1 and dialect_of(proto):
        output.warnings.append("Glow's loader does not follow external data; it reads onnx-zip")
    return output


def document_of(model: Model, options: ExportOptions) -> Document:
    """The model's graph, with the metadata that the user adds."""
    assert model.contents
    document = model.contents.to_onnx(options)
    document.load_tiny_payloads()
    metadata = document.proto.metadata_props
    for key, value in options.metadata:
        # ONNX's checker refuses a key that occurs twice.
        for entry in [each for each in metadata if each.key == key] or [metadata.add(key=key)]:
            entry.value = value
    return document
