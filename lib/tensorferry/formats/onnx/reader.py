"""Locate the tensors of an ONNX model, wherever the schema lets one sit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorferry import dtypes, limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError
from tensorferry.formats.base import SCRUB_MARK, Contents, Output, Probe, damage_of, inside
from tensorferry.formats.onnx import payloads, writer
from tensorferry.formats.onnx.document import WEIGHT_FREE_MARK, Document
from tensorferry.formats.onnx.glow_types import annotations as glow
from tensorferry.formats.onnx.glow_types import padding
from tensorferry.formats.onnx.glow_types.details import (
    ORIGIN_NAMES,
    describe_model,
    describe_tensor,
)
from tensorferry.formats.onnx.schema import ELEMENT_TYPES, pb, schema_of
from tensorferry.formats.scrub import scrub_details
from tensorferry.options import ExportOptions, ScrubOptions
from tensorferry.proto.budget import Budget
from tensorferry.proto.splicer import Splicer
from tensorferry.proto.tables import text
from tensorferry.proto.walker import Holder, Outline
from tensorferry.tensor import Tensor

_EXTERNAL_KEYS = ("location", "offset", "length", "checksum", "basepath")


@dataclass(eq=False)
class Located:
    holder: Holder
    tensor: Tensor
    stored: Blob | None = None  # the bytes as `raw_data` would hold them, padding included
    external: bool = False


@dataclass(frozen=True)
class Rules:
    """What the file around a tensor says about how to read it."""

    scrubbed: bool = False  # any tensor may lack its data
    weight_free: bool = False  # an initializer of the root graph may lack its data
    glow: bool = False  # Glow wrote it, so an annotation that does not parse is damage
    stand_ins: bool = False  # STAND_IN_SCALE means that the real scale is kept elsewhere


@dataclass(eq=False, kw_only=True)
class OnnxContents(Contents):
    proto: pb.ModelProto  # the outline
    located: list[Located] = field(default_factory=list)
    text: bool = False  # whether the model was protobuf text

    def document(self) -> Document:
        """Return a new document of this model, with every payload in the raw layout."""
        splicer = Splicer()
        for each in self.located:
            attach(each, splicer)
        document = Document(splicer=splicer)
        document.proto.CopyFrom(self.proto)
        return document

    def to_onnx(self, options: ExportOptions) -> Document:
        return self.document()

    def scrubbed(self, options: ScrubOptions) -> Document:
        from tensorferry.formats.onnx.scrub import scrub_document

        document = self.document()
        scrub_document(document, options)
        return document

    def scrub(self, name: str, options: ScrubOptions) -> Output:
        external = {each.tensor.name for each in self.located if each.external}
        return writer.write_model(self.scrubbed(options), name, text=self.text, external=external)


def attach(located: Located, splicer: Splicer) -> None:
    """Make the outline's tensor message stand for its payload, wherever that was."""
    holder, message = located.holder, located.holder.message
    if message.data_location == pb.TensorProto.EXTERNAL:
        others = [entry for entry in message.external_data if entry.key not in _EXTERNAL_KEYS]
        message.ClearField("external_data")
        message.ClearField("data_location")
        message.external_data.extend(others)
    if located.stored is not None:
        message.raw_data = splicer.stub(located.stored)
        return
    for name in holder.payloads:  # strings, or the typed field of an unknown type
        message.ClearField(name)
        holder.load(name)


def read_model(blob: Blob, probe: Probe, budget: Budget | None = None) -> OnnxContents:
    """Locate a binary ModelProto. `probe` is the file that it came from, for its data files."""
    return located_model(walk_model(blob, budget), probe)


def walk_model(blob: Blob, budget: Budget | None = None) -> Outline[pb.ModelProto]:
    with inside("not a whole ONNX model"):
        outline = schema_of(pb.ModelProto).walk(blob, budget)
    if not outline.message.HasField("graph"):
        raise DamagedError(f"not an ONNX model: it {'has no graph' if blob.size else 'is empty'}")
    return outline


def located_model(
    outline: Outline[pb.ModelProto], probe: Probe, rules: Rules | None = None
) -> OnnxContents:
    model = outline.message
    rules = rules or rules_of(model)
    # The root graph's weights come first, or a tensor of the same name could take their key.
    holders = sorted(outline.holders, key=lambda holder: not _is_root_initializer(holder))
    located = [
        read_tensor(holder, probe, rules) for holder in holders if not _is_result_type(holder)
    ]
    tensors = [each.tensor for each in located]
    details = _model_details(model)
    return OnnxContents(tensors, details, damage_of(tensors), proto=model, located=located)


def rules_of(model: pb.ModelProto) -> Rules:
    keys = {entry.key for entry in model.metadata_props}
    by_glow = glow.dialect_of(model) is not None
    return Rules(
        scrubbed=SCRUB_MARK in keys,
        weight_free=by_glow or WEIGHT_FREE_MARK in keys,
        glow=by_glow,
        stand_ins=ORIGIN_NAMES in keys,
    )


def mark_details(metadata: Iterable[pb.StringStringEntryProto]) -> dict[str, Any]:
    return scrub_details({entry.key: text(entry.value) for entry in metadata})


def read_tensor(holder: Holder, probe: Probe, rules: Rules) -> Located:
    """Describe one tensor. A fault in it goes into its details, and spares the other tensors."""
    message = holder.message
    known = message.data_type in ELEMENT_TYPES and not message.HasField("segment")
    element_type = ELEMENT_TYPES[message.data_type] if known else f"onnx:{message.data_type}"
    # An impossible shape is cut short, or the manifest would repeat millions of dimensions.
    tensor = Tensor(text(message.name), element_type, tuple(message.dims[: limits.MAX_RANK + 1]))
    root = _is_root_initializer(holder)
    if not root and holder.path:
        tensor.details["place"] = holder.place
        tensor.alias = _alias(holder)
    located = Located(holder, tensor, external=message.data_location == pb.TensorProto.EXTERNAL)
    try:
        limits.enforce(len(message.dims), limits.MAX_RANK, "dimensions")
        if message.doc_string or message.external_data:
            describe_tensor(message, tensor, strict=rules.glow, stand_ins=rules.stand_ins)
        _find_payload(located, probe)
        if tensor.payload is None and not (rules.scrubbed or (rules.weight_free and root)):
            raise DamagedError("it has no data, and the model does not say that it is scrubbed")
    except DamagedError as error:
        tensor.payload = located.stored = None
        tensor.details["damage"] = str(error)
    return located


def _find_payload(located: Located, probe: Probe) -> None:
    holder, tensor = located.holder, located.tensor
    count = dtypes.element_count(tensor.shape)
    if holder.message.data_type == pb.TensorProto.UNDEFINED:
        raise DamagedError("it has no data type")
    if tensor.element_type == dtypes.STRING:
        tensor.payload = payloads.string_payload(holder, count)
    elif tensor.element_type in dtypes.BITS:
        strides = tensor.details.get("strides")
        shape = (padding.stored_count(tensor.shape, strides),) if strides else tensor.shape
        size = dtypes.byte_size(tensor.element_type, shape)
        stored = payloads.sized_payload(holder, probe, tensor.element_type, size)
        if stored is not None:
            located.stored = stored
            tensor.payload = padding.unpadded(stored, tensor.element_type, tensor.shape, strides)
    else:
        tensor.payload = payloads.opaque_payload(holder, probe)
        if set(holder.payloads) <= {"raw_data"}:
            located.stored = tensor.payload


def _is_root_initializer(holder: Holder) -> bool:
    path = holder.path
    return len(path) == 2 and (path[0].field, path[1].field) == ("graph", "initializer")


def _is_result_type(holder: Holder) -> bool:
    """Glow's lossy dialect gives ConvertTo its result type as a tensor with no data."""
    match holder.path:
        case *_, (node, "attribute", _), (attribute, "t", _) if not holder.payloads:
            external = holder.message.data_location == pb.TensorProto.EXTERNAL
            return (node.op_type, attribute.name) == ("ConvertTo", "shape") and not external
    return False


def _alias(holder: Holder) -> str:
    """Call a nameless tensor after its sparse tensor's values, or after its node's output."""
    parent, field, _ = holder.path[-1]
    if field == "indices" and parent.values.name:
        return f"{text(parent.values.name)}.indices"
    names: list[str] = [field] if field in ("values", "indices") else []
    for parent, field, position in reversed(holder.path):
        if field in ("attribute", "attribute_proto"):
            owner = parent.output[0] if field == "attribute" and parent.output else parent.name
            attribute = text(getattr(parent, field)[position].name)
            own = [] if attribute in ("value", "sparse_value") else [attribute]
            return ".".join([text(owner), *own, *names])
    return ".".join(names)


def _model_details(model: pb.ModelProto) -> dict[str, Any]:
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    details: dict[str, Any] = {
        "ir_version": model.ir_version,
        "producer": f"{text(model.producer_name)} {text(model.producer_version)}".strip(),
        "opsets": {text(each.domain) or "ai.onnx": each.version for each in model.opset_import},
        "inputs": [text(each.name) for each in graph.input if each.name not in weights],
        "outputs": [text(each.name) for each in graph.output],
        "nodes": len(graph.node),
    }
    if recorded := describe_model(model):
        details["glow"] = recorded
    return details | mark_details(model.metadata_props)
