"""Tell the attributes that are settings from those that could hold what a model learned."""

import re
from collections.abc import Iterator
from typing import Any

from tensorferry.formats.scrub import MAX_SETTING_BYTES, NO_SETTING, Tally
from tensorferry.formats.tensorflow import schema
from tensorferry.options import ScrubOptions
from tensorferry.proto.tables import text

# The attributes that may be a string or a list and are settings. Any other could be a table.
_SETTINGS = {
    *("padding", "data_format", "filter_format", "mode", "method", "round_mode", "equation"),
    *("strides", "ksize", "ksizes", "dilations", "rates", "explicit_paddings", "squeeze_dims"),
    *("fused_ops", "activation_mode", "direction", "rnn_mode", "input_mode", "frame_name"),
    *("container", "shared_name", "tensor_array_name", "dct_method", "src_format", "dst_format"),
    *("_class", "_read_only_resource_inputs", "_user_specified_name", "executor_type"),
}
_REAL_SETTINGS = {
    *("epsilon", "variance_epsilon", "exponential_avg_factor", "alpha", "leakyrelu_alpha", "beta"),
    *("extrapolation_value", "iou_threshold", "tolerance", "dropout", "forget_bias", "cell_clip"),
    *("lower_frequency_limit", "upper_frequency_limit", "min_separation"),
}
_QUANTIZATION_RANGES = {"min": 0.0, "max": 1.0, "input_min": 0.0, "input_max": 1.0}


def _by_operator(rows: dict[str, str]) -> set[tuple[str, str]]:
    return {(op, key) for ops, keys in rows.items() for op in ops.split() for key in keys.split()}


FUNCTION = "<function>"  # stands for the operator where an attribute is a function's own

# These names are too common to be trusted on any other operator.
_OPERATOR_SETTINGS = _by_operator(
    {
        FUNCTION: """api_implements api_preferred_device
            forward_function_name backward_function_name""",
        "StringLower StringUpper": "encoding",
        "StringLength Substr": "unit",
        "AsString": "fill",
        "StringNGrams": "ngram_widths",
        "UnicodeDecode UnicodeDecodeWithOffsets": "input_encoding errors",
        "UnicodeEncode UnicodeTranscode": "input_encoding output_encoding errors",
        "RaggedTensorToTensor": "row_partition_types",
        "RaggedCross": "input_order",
        "DenseToDenseSetOperation DenseToSparseSetOperation": "set_operation",
        "SparseToSparseSetOperation": "set_operation",
        "MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3": "align",
        "GatherNd ScatterNd TensorScatterUpdate TensorScatterAdd": "bad_indices_policy",
        "ImageProjectiveTransformV2 ImageProjectiveTransformV3": "interpolation fill_mode",
        "ScaleAndTranslate ScaleAndTranslateGrad": "kernel_type",
        "ExtractGlimpse ExtractGlimpseV2": "noise",
        "EncodeJpeg": "format density_unit",
        "DecodeCompressed": "compression_type",
        "DecodeCSV": "select_cols",
        "ParseSingleExample": "dense_keys sparse_keys",
        "DeviceIndex": "device_names",
        "BatchFunction": "allowed_batch_sizes batch_padding_policy mixed_priority_policy",
        "EagerPyFunc PyFunc PyFuncStateless": "token",
        "TensorArrayGradV3": "source",
    }
)
# Text that an operator matches or inserts. It could be a list of words, so it stays only if it
# has none: if it is short, and no letter or digit in it follows another.
_PATTERNS = _by_operator(
    {
        "StaticRegexFullMatch StaticRegexReplace": "pattern rewrite",
        "StringJoin ReduceJoin UnsortedSegmentJoin StringNGrams": "separator left_pad right_pad",
        "DecodeCSV": "field_delim na_value",
        "InitializeTableFromTextFile InitializeTableFromTextFileV2": "delimiter",
        "PrintV2": "end",
    }
)
_WORDLESS = re.compile(rb"(?:[^A-Za-z0-9\x80-\xff]|[A-Za-z0-9](?![A-Za-z0-9])){0,64}")
_SAVER_PATTERN = b"^s3://.*"  # every TensorFlow 2 SavedModel tests its own path with this

# These are dropped with no warning, as are strings under a key with a leading underscore.
_FREE_TEXT = {"config", "config_proto"}
_OPERATOR_FREE_TEXT = _by_operator(
    {
        "VarHandleOp": "debug_name allowed_devices",
        "CheckNumerics CheckNumericsV2 PreventGradient Print": "message",
        "Abort": "error_msg",
        "EncodeJpeg": "xmp_metadata",
        "BatchFunction": "batching_queue",
    }
)
# Hints to the runtime, which grow with the number of variables. A graph runs without them.
_HINTS = {"_read_only_resource_inputs", "_collective_manager_ids"}
# `scrub_node` has given these a value of its own.
_REWRITTEN = _by_operator({"PrintV2": "output_stream", "StringFormat": "placeholder template"})
_STREAMS = (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")


def _is_range(op: str, key: str) -> bool:
    return "Quant" in op and key in _QUANTIZATION_RANGES


def scrub_node(node: Any, options: ScrubOptions, tally: Tally) -> None:
    """Scrub the ranges and strings that would be invalid if they were simply emptied."""
    for entry in node.attr:
        if _is_range(text(node.op), entry.key):
            if options.keep_quantization:
                tally.keep("quantization range", f"{text(node.name)}.{entry.key}")
            elif entry.value.HasField("f"):
                entry.value.f = _QUANTIZATION_RANGES[entry.key]
        elif (node.op, entry.key) == ("PrintV2", "output_stream"):
            entry.value.s = entry.value.s if entry.value.s in _STREAMS else b"stderr"  # not a path
        elif (node.op, entry.key) == ("StringFormat", "placeholder"):
            entry.value.s = b"%s"  # the default, so it is also right for a node that has none
        elif (node.op, entry.key) == ("StringFormat", "template"):
            entry.value.s = b" ".join(b"%s" for _ in schema.attribute(node, "T").list.type)


def scrub_attribute(
    op: str, key: str, value: Any, owner: str, options: ScrubOptions, tally: Tally
) -> None:
    """Empty a float, string or list that is no setting. `op` is empty if no node has it."""
    if value.f and not (key in _REAL_SETTINGS or op == "LRN" or _is_range(op, key)):
        tally.doubt(NO_SETTING, f"attribute {key!r} of {owner}")
        value.f = 0
    is_setting = key in _SETTINGS or (op, key) in _OPERATOR_SETTINGS
    for holder, field in _unbounded_fields(value):
        is_string = holder is value
        if is_setting and field != "f" and value.ByteSize() <= MAX_SETTING_BYTES:
            continue
        if is_string and (op, key) in _REWRITTEN:
            continue
        if is_string and (op, key) in _PATTERNS:
            if value.s == _SAVER_PATTERN or _WORDLESS.fullmatch(value.s):
                continue
            tally.doubt(NO_SETTING, f"attribute {key!r} of {owner}")
        elif not (
            key in _FREE_TEXT | _HINTS
            or (op, key) in _OPERATOR_FREE_TEXT
            or (is_string and key.startswith("_"))
        ):
            tally.unknown(f"attribute {key!r} of {owner}", options)
        if is_string:
            value.s = b""  # an attribute with no value at all is invalid
        else:
            holder.ClearField(field)


def _unbounded_fields(value: Any) -> Iterator[tuple[Any, str]]:
    """The filled fields of an attribute that could hold a table of any size."""
    if value.s:
        yield value, "s"
    yield from ((value.list, field) for field in "sifb" if getattr(value.list, field))
