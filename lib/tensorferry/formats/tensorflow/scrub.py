"""Write a GraphDef again without what it learned."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorferry import dtypes
from tensorferry.blob import Blob
from tensorferry.formats import fill
from tensorferry.formats.base import SCRUB_MARK
from tensorferry.formats.scrubbing import Tally, check_unknown_fields
from tensorferry.formats.tensorflow import schema
from tensorferry.formats.tensorflow.uses import LOOPS, loop_counters, structural_nodes
from tensorferry.limits import KIB
from tensorferry.options import ScrubOptions
from tensorferry.proto.splicer import Splicer
from tensorferry.proto.tables import text
from tensorferry.proto.walker import Holder

MAX_SETTING_BYTES = 4 * KIB  # a longer attribute is no setting, whatever it is called
FILL_ATTRIBUTE = "_fill"  # of the NoOp that marks a scrubbed graph

_FREE_TEXT = (
    *("debug_info", "experimental_debug_info", "experimental_type", "experimental_full_type"),
    *("device", "summary", "description", "deprecation"),
)
# The attributes that may be a string or a list and are settings. Any other could be a table.
_SETTINGS = {
    *("padding", "data_format", "filter_format", "mode", "method", "round_mode", "equation"),
    *("strides", "ksize", "ksizes", "dilations", "rates", "explicit_paddings", "squeeze_dims"),
    *("fused_ops", "activation_mode", "direction", "rnn_mode", "input_mode", "frame_name"),
    *("container", "shared_name", "tensor_array_name", "dct_method", "src_format", "dst_format"),
    *("_class", "_read_only_resource_inputs", "_user_specified_name", "executor_type"),
}
# These are dropped without a word, as are strings under a key with a leading underscore.
_FREE_TEXT_ATTRIBUTES = {"config", "config_proto"}
_QUANTIZATION_RANGES = {"min": 0.0, "max": 1.0, "input_min": 0.0, "input_max": 1.0}
_INDEX_TYPES = ("int32", "int64")


def scrub_graph(blob: Blob, options: ScrubOptions, tally: Tally) -> Blob:
    """Raises RefusedError for content that cannot be classified. Only kept constants are read."""
    if options.fill == "mindspore":
        options = replace(options, fill="empty")
    outline = schema.GRAPH.walk(blob)
    graph = outline.message
    check_unknown_fields(graph, options, tally)
    structural = {} if options.drop_structural else _structural(graph)
    splicer = Splicer()
    for holder in outline.holders:
        name, reason = structural.get(holder.place.rpartition(".attr[")[0], ("", ""))
        if reason and schema.element_type(holder.message.dtype) in _INDEX_TYPES:
            tally.keep(reason, name)
            _keep(holder)
        elif (payload := _stand_in(holder, options)) is not None:
            holder.message.tensor_content = splicer.stub(payload)
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name == SCRUB_MARK:
            del graph.node[index]
    _scrub_message(graph, "the graph", options, tally)
    mark = graph.node.add(name=SCRUB_MARK, op="NoOp")
    mark.attr.add(key=FILL_ATTRIBUTE).value.s = options.fill.encode()
    return splicer.serialize(graph)


def _structural(graph: Any) -> dict[str, tuple[str, str]]:
    """The structural Const nodes by their place, each with its name and its use."""
    functions = graph.library.function
    in_loops = {
        schema.attribute(node, part).func.name
        for nodes in (graph.node, *(each.node_def for each in functions))
        for node in nodes
        if node.op in LOOPS
        for part in ("body", "cond")
    }
    scopes: list[tuple[str, Any, list[str], bool]] = [("node", graph.node, [], False)]
    for index, function in enumerate(functions):
        results = [schema.producer(text(each.value)) for each in function.ret]
        is_loop = function.signature.name in in_loops
        scopes.append((f"library.function[{index}].node_def", function.node_def, results, is_loop))
    places = {}
    for prefix, nodes, results, is_loop in scopes:
        reasons = dict.fromkeys(loop_counters(nodes, is_loop), "loop counter")
        reasons |= structural_nodes(nodes, results)
        for index, node in enumerate(nodes):
            name = text(node.name)
            tensors = sum(entry.value.HasField("tensor") for entry in node.attr)
            if node.op == "Const" and name in reasons and tensors == 1:
                places[f"{prefix}[{index}]"] = name, reasons[name]
    return places


def _keep(holder: Holder) -> None:
    for field in holder.payloads:
        holder.load(field)
    tensor = holder.message
    # TensorFlow leaves a zero out, which in a scrubbed graph would read as a value that went.
    if not holder.payloads and all(schema.shape_of(tensor.tensor_shape)):
        getattr(tensor, schema.TYPES[tensor.dtype][1]).append(0)


def _stand_in(holder: Holder, options: ScrubOptions) -> Blob | None:
    """New content for a constant. TensorFlow reads one with none as zeros or empty strings."""
    element_type = schema.element_type(holder.message.dtype)
    if options.fill == "empty" or element_type not in dtypes.BITS:
        return None
    shape = schema.shape_of(holder.message.tensor_shape)
    if options.fill == "random" and element_type not in _INDEX_TYPES:
        return fill.filler(element_type, shape, holder.place, options)
    # A constant that was one repeated value stays as small as it was.
    written = "tensor_content" in holder.payloads
    return fill.zeros(dtypes.byte_size(element_type, shape)) if written else None


def _scrub_message(message: Any, owner: str, options: ScrubOptions, tally: Tally) -> None:
    kind = message.DESCRIPTOR.name
    if kind == "NodeDef":
        owner = f"{text(message.op)} node {text(message.name)!r}"
        _scrub_ranges(message, options, tally)
    elif kind == "FunctionDef":
        owner = f"function {text(message.signature.name)!r}"
    if kind == "AttrDef":
        for value in (message.default_value, message.allowed_values):
            _scrub_attribute(text(message.name), value, owner, options, tally)
    elif kind == "AttrEntry":
        _scrub_attribute(text(message.key), message.value, owner, options, tally)
    for descriptor, value in message.ListFields():
        if descriptor.name in _FREE_TEXT:
            message.ClearField(descriptor.name)
        elif descriptor.message_type:
            for each in value if descriptor.is_repeated else [value]:
                _scrub_message(each, owner, options, tally)


def _scrub_ranges(node: Any, options: ScrubOptions, tally: Tally) -> None:
    for entry in node.attr:
        if "Quant" in text(node.op) and entry.key in _QUANTIZATION_RANGES:
            if options.keep_quantization:
                tally.keep("quantization range", f"{text(node.name)}.{entry.key}")
            elif entry.value.HasField("f"):
                entry.value.f = _QUANTIZATION_RANGES[entry.key]


def _scrub_attribute(key: str, value: Any, owner: str, options: ScrubOptions, tally: Tally) -> None:
    for holder, field in _open_ended(value):
        if key in _SETTINGS and field != "f" and value.ByteSize() <= MAX_SETTING_BYTES:
            continue
        if key not in _FREE_TEXT_ATTRIBUTES and not (key.startswith("_") and holder is value):
            tally.unknown(f"attribute {key!r} of {owner}", options)
        if holder is value:
            value.s = b""  # an attribute with no value at all is invalid
        else:
            holder.ClearField(field)


def _open_ended(value: Any) -> Iterator[tuple[Any, str]]:
    """The filled fields of an attribute that could hold a table of any size."""
    if value.s:
        yield value, "s"
    yield from ((value.list, field) for field in "sifb" if getattr(value.list, field))
