"""Write a GraphDef again without what it learned."""

from collections.abc import Mapping
from typing import Any

from tensorferry import dtypes
from tensorferry.blob import Blob
from tensorferry.formats.base import SCRUB_MARK
from tensorferry.formats.scrub import (
    KEPT_KEY,
    MAX_SPLIT_SIZES,
    MAX_STRUCTURAL_ELEMENTS,
    MISSED,
    Tally,
    binary_name,
    check_unknown_fields,
    fill,
    holds_binary,
    outside_mindspore,
)
from tensorferry.formats.tensorflow import attributes, payloads, schema
from tensorferry.formats.tensorflow.uses import LOOPS, loop_counters, structural_nodes
from tensorferry.options import ScrubOptions
from tensorferry.proto.splicer import Splicer
from tensorferry.proto.tables import text
from tensorferry.proto.walker import Holder, Outline

NOTES = {SCRUB_MARK: "_fill", KEPT_KEY: "_kept"}  # attributes of the NoOp that marks a scrub

_FREE_TEXT = (
    *("debug_info", "experimental_debug_info", "experimental_type", "experimental_full_type"),
    *("device", "summary", "description", "deprecation"),
    # A SavedModel's graph runs without these, which can hold Python values and paths.
    *("meta_graph_version", "stripped_op_list", "any_info", "function_aliases", "saver_def"),
    *("collection_def", "asset_file_def", "object_graph_def", "defaults"),
)
_INDEX_TYPES = ("int32", "int64")


def scrub_graph(blob: Blob, options: ScrubOptions, tally: Tally) -> Blob:
    """Raises RefusedError for content that cannot be classified. Only kept constants are read."""
    outline = schema.GRAPH.walk(blob)
    return _scrub(outline, {"": outline.message}, options, tally)


def scrub_saved_model(blob: Blob, options: ScrubOptions, tally: Tally) -> Blob:
    """Scrub a `saved_model.pb`, keeping only its graphs with their tags and signatures."""
    outline = schema.SAVED_MODEL.walk(blob)
    graphs = {
        f"meta_graphs[{index}].graph_def.": each.graph_def
        for index, each in enumerate(outline.message.meta_graphs)
    }
    for graph in graphs.values():
        for node in graph.node:
            if node.op in schema.VARIABLES:
                tally.doubt("the SavedModel has lost its variables", repr(text(node.name)))
    return _scrub(outline, graphs, options, tally)


def _scrub(
    outline: Outline[Any], graphs: Mapping[str, Any], options: ScrubOptions, outer: Tally
) -> Blob:
    """`graphs` are the outline's GraphDefs, each under the prefix of its tensors' places."""
    options, tally, splicer = outside_mindspore(options), Tally(), Splicer()
    check_unknown_fields(outline.message, options, tally)
    structural = {
        prefix + place: use
        for prefix, graph in graphs.items()
        for place, use in ({} if options.drop_structural else _structural(graph)).items()
    }
    for holder in outline.holders:
        name, reason = structural.get(holder.place, ("", ""))
        if reason and _can_be_structural(holder, reason):
            tally.keep(reason, name)
            # Write back only what TensorFlow would read. A field that it ignores could leak.
            shape = schema.shape_of(holder.message.tensor_shape)
            holder.message.tensor_content = payloads.payload_of(holder, shape)[0].whole()
            continue
        if reason:
            tally.doubt(MISSED, f"{name!r} ({reason})")
        if (payload := _stand_in(holder, options)) is not None:
            holder.message.tensor_content = splicer.stub(payload)
    for graph in graphs.values():
        for index in reversed(range(len(graph.node))):
            if graph.node[index].name == SCRUB_MARK:
                del graph.node[index]
    _scrub_message(outline.message, "the graph", options, tally)
    for graph in graphs.values():
        mark = graph.node.add(name=SCRUB_MARK, op="NoOp")
        for key, note in tally.notes(options).items():
            mark.attr.add(key=NOTES[key]).value.s = note.encode()
    outer.absorb(tally)
    return splicer.serialize(outline.message)


def _structural(graph: Any) -> dict[str, tuple[str, str]]:
    """The values of the structural Const nodes by their place, each with its name and its use."""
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
            values = [at for at, entry in enumerate(node.attr) if entry.key == "value"]
            if node.op == "Const" and name in reasons and values:  # a key's last entry counts
                places[f"{prefix}[{index}].attr[{values[-1]}].value.tensor"] = name, reasons[name]
    return places


def _can_be_structural(holder: Holder, reason: str) -> bool:
    """Only a few integers may stay. A larger constant is a lookup table, and may be learned."""
    tensor = holder.message
    limit = MAX_SPLIT_SIZES if reason == "SplitV sizes" else MAX_STRUCTURAL_ELEMENTS
    count = dtypes.element_count(schema.shape_of(tensor.tensor_shape))
    return schema.element_type(tensor.dtype) in _INDEX_TYPES and count <= limit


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


def _scrub_message(
    message: Any, owner: str, options: ScrubOptions, tally: Tally, op: str = ""
) -> None:
    """`op` is the operator of the node that the message is directly in, if it is in one."""
    for descriptor, value in message.ListFields():
        if descriptor.name not in _FREE_TEXT and holds_binary(descriptor, value):
            raise binary_name(descriptor, f" in {owner}")
    kind, inner_op = message.DESCRIPTOR.name, ""
    if kind == "NodeDef":
        owner = f"{text(message.op)} node {text(message.name)!r}"
        inner_op = text(message.op)
        attributes.scrub_node(message, options, tally)
    elif kind == "FunctionDef":
        owner = f"function {text(message.signature.name)!r}"
        inner_op = attributes.FUNCTION
    if kind == "AttrDef":
        for value in (message.default_value, message.allowed_values):
            attributes.scrub_attribute("", text(message.name), value, owner, options, tally)
    elif kind == "AttrEntry":
        attributes.scrub_attribute(op, text(message.key), message.value, owner, options, tally)
    for descriptor, value in message.ListFields():
        if descriptor.name in _FREE_TEXT:
            message.ClearField(descriptor.name)
        elif descriptor.message_type:
            for each in value if descriptor.is_repeated else [value]:
                _scrub_message(each, owner, options, tally, inner_op)
