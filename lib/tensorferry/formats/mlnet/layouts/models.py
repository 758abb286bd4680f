"""The transforms that embed a model of another framework."""

from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.embedded import GRAPH_DEF, ONNX_MODEL, SAVED_MODEL
from tensorferry.formats.mlnet.layouts.base import Layout
from tensorferry.formats.mlnet.settings import FLAG, I32, NAME, NAMES, Many


def _onnx(body: Body) -> None:
    if body.version < (1, 2):
        body.field("input", NAME)
        body.field("output", NAME)
    else:
        body.field("inputs", NAMES)
        body.field("outputs", NAMES)
    # Release 1.3 added the shapes and left the version at 1.2.
    if body.version > (1, 2) or (body.version == (1, 2) and body.has("shapes", bool)):
        for _ in body.rows("shapes"):
            body.field("name", NAME)
            body.field("shape", Many(I32))
    if body.version >= (1, 3):
        body.field("recursion_limit", I32)
    body.entry("OnnxModel", ONNX_MODEL)


def _tensorflow(body: Body) -> None:
    # Early builds of version 1.2 lack the flag. All else in the body is four bytes wide.
    flagged = body.version > (1, 2) or body.has("frozen", lambda left: left % 4 == 1)
    frozen = body.field("frozen", FLAG) if flagged and body.version >= (1, 2) else True
    if body.version >= (1, 3):
        body.field("add_batch_dimension", FLAG)
    if body.version >= (1, 4):
        body.field("output_is_batched", FLAG)
    body.field("inputs", NAMES)
    if body.version < (1, 2):
        body.field("output", NAME)
    else:
        body.field("outputs", NAMES)
    if frozen:
        body.entry("TFModel", GRAPH_DEF)
        return
    body.entry("TFSavedModel", SAVED_MODEL, optional=True)
    if "TFSavedModel" not in body.fields:
        body.fault(
            "its TensorFlow SavedModel is not in the zip: ML.NET releases 1.3.1 to 1.5.5 "
            "stored no model, so keep the folder that it was made from"
        )


LAYOUTS = (
    Layout("OnnxTransform", "ONNXSCOR", _onnx, (1, 3), assembly="OnnxTransformer"),
    Layout("TensorFlowTransform", "TENSFLOW", _tensorflow, (1, 4), assembly="TensorFlow"),
    Layout("TFMapper", "TENSFLOW", _tensorflow, (1, 2), assembly="TensorFlow"),
)
