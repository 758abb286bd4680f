"""The steps that embed a model of another framework, and those that prepare images for one."""

from functools import partial

from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.components.pairs import column_pairs
from tensorferry.formats.mlnet.embedded import GRAPH_DEF, ONNX_MODEL, ONNX_NAME, SAVED_MODEL
from tensorferry.formats.mlnet.graph import embedded
from tensorferry.formats.mlnet.layout import Layout, Step, refused
from tensorferry.formats.mlnet.settings import (
    COUNT,
    F32,
    FLAG,
    FLOAT_SIZE,
    I32,
    NAME,
    NAME_OR_NONE,
    NAMES,
    POSITIVE,
    STRING,
    U8,
    Choice,
    Many,
)


def _onnx(body: Body) -> None:
    if body.version < (1, 2):
        body.field("input", ONNX_NAME)
        body.field("output", ONNX_NAME)
    else:
        body.field("inputs", Many(ONNX_NAME, least=1))
        body.field("outputs", Many(ONNX_NAME, least=1))
    # Release 1.3 added the shapes and left the version at 1.2.
    if body.version > (1, 2) or (body.version == (1, 2) and body.has("shapes", bool)):
        for _ in body.rows("shapes"):
            body.field("name", ONNX_NAME)
            body.field("shape", Many(I32))
    if body.version >= (1, 3):
        body.field("recursion_limit", I32)
    body.entry("OnnxModel", ONNX_MODEL)


def _tensorflow(body: Body) -> None:
    # Early builds of 1.2 lack the one-byte `frozen`. The other fields take four bytes each.
    has_flag = body.version > (1, 2) or body.has("frozen", lambda left: left % 4 == 1)
    frozen = body.field("frozen", FLAG) if has_flag and body.version >= (1, 2) else True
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


def _image_classifier(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)
    body.field("classes", COUNT)
    for name in ("decoder_input", "decoder_output", "graph_input", "graph_output"):
        body.field(name, STRING)
    body.entry("TFModel", GRAPH_DEF)


def _load_images(body: Body) -> None:
    column_pairs(body)
    body.field("folder", NAME_OR_NONE, lambda _: None)  # a path on the machine that trained it
    if body.version >= (1, 3):
        body.shown("decodes", FLAG)


def _resize_images(body: Body) -> None:
    if body.version < (1, 3):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.shown("width", POSITIVE)
        body.shown("height", POSITIVE)
        body.shown("resizing", Choice("B", ("pad", "crop", "fill")))
        body.field("anchor", U8)


def _extract_pixels(body: Body) -> None:
    # Only early builds of 1.2 have this field. The rest is a count, and 19 bytes for each column.
    if body.version < (1, 3) and body.has("float_size", lambda left: left % 19 == 8):
        body.field("float_size", FLOAT_SIZE)
    column_pairs(body)
    for _ in body.rows_again("columns"):
        body.field("colours", U8)
        if body.version >= (1, 3):
            body.field("colour_order", U8)
        body.shown("as_floats", FLAG)
        body.shown("offset", F32)
        body.shown("scale", F32)
        body.shown("interleaved", FLAG)


def _custom_mapping(body: Body) -> None:
    body.shown("contract", NAME)
    if body.version >= (1, 2):
        body.field("assembly", NAME)


_TENSORFLOW = refused("it runs a TensorFlow graph")
_IMAGES = refused("it works on images, which .NET decodes and resizes in its own way")
_CUSTOM = refused("it runs the user's own code, which is not in the zip")
_image_step = partial(Layout, convert=_IMAGES, assembly="ImageAnalytics")

LAYOUTS = (
    Layout(
        "OnnxTransform",
        "ONNXSCOR",
        _onnx,
        Step(embedded.onnx_step),
        (1, 3),
        assembly="OnnxTransformer",
    ),
    Layout(
        "TensorFlowTransform", "TENSFLOW", _tensorflow, _TENSORFLOW, (1, 4), assembly="TensorFlow"
    ),
    Layout("TFMapper", "TENSFLOW", _tensorflow, _TENSORFLOW, (1, 2), assembly="TensorFlow"),
    Layout("ImageClassificationPred", "IMAGPRED", _image_classifier, assembly="Vision"),
    _image_step("ImageLoaderTransform", "IMGLOADR", _load_images, newest=(1, 3), oldest=(1, 2)),
    _image_step("ImageScalerTransform", "IMGSCALF", _resize_images, newest=(1, 3), oldest=(1, 2)),
    _image_step("ImagePixelExtractor", "IMGPXEXT", _extract_pixels, newest=(1, 3), oldest=(1, 2)),
    _image_step("ImageGrayscaleTransform", "IMGGRAYT", column_pairs),
    Layout(
        "CustomTransformer", "CUSTOMXF", _custom_mapping, _CUSTOM, (1, 2), assembly="Transforms"
    ),
)
