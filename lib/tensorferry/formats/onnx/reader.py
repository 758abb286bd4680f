"""Locate the tensors of an ONNX model, wherever the schema lets one sit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorferry import dtypes, limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError
from tensorferry.formats.base import SCRUB_MARK, Contents, Probe
from tensorferry.formats.onnx import payloads
from tensorferry.formats.onnx.document import Document
from tensorferry.formats.onnx.schema import ELEMENT_TYPES, pb, schema_of
from tensorferry.options import ExportOptions
from tensorferry.proto.splicer import Splicer
from tensorferry.proto.tables import text
from tensorferry.proto.walker import Holder, Outline
from tensorferry.tensor import Tensor

_EXTERNAL_KEYS = ("location", "offset", "length", "checksum", "basepath")


@dataclass(eq=False)
class Located:
    holder: Holder
    tensor: Tensor
    stored: Blob | None = None  # what `raw_data` would hold


@dataclass(eq=False, kw_only=True)
class OnnxContents(Contents):
    proto: pb.ModelProto  # the outline
    located: list[Located] = field(default_factory=list)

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


def read_model(blob: Blob, probe: Probe) -> OnnxContents:
    """Locate a binary ModelProto. `probe` is the file that it came from, for its data files."""
    return located_model(walk_model(blob), probe)


def walk_model(blob: Blob) -> Outline[pb.ModelProto]:
    try:
        outline = schema_of(pb.ModelProto).walk(blob)
    except DamagedError as error:
        raise DamagedError(f"not a whole ONNX model: {error}") from None
    if not outline.message.HasField("graph"):
        raise DamagedError(f"not an ONNX model: it {'has no graph' if blob.size else 'is empty'}")
    return outline


def located_model(outline: Outline[pb.ModelProto], probe: Probe) -> OnnxContents:
    model = outline.message
    details = _model_details(model)
    # The root graph's weights come first, so that a twin elsewhere never takes their keys.
    holders = sorted(outline.holders, key=lambda holder: not _is_root_initializer(holder))
    located = [read_tensor(holder, probe, "scrubbed" in details) for holder in holders]
    tensors = [each.tensor for each in located]
    _check_overlap(tensors, probe)
    return OnnxContents(tensors, details, damage_of(tensors), proto=model, located=located)


def read_tensor(holder: Holder, probe: Probe, weight_free: bool) -> Located:
    """Describe one tensor. A fault in it goes into its details, and spares the other tensors."""
    message = holder.message
    known = message.data_type in ELEMENT_TYPES and not message.HasField("segment")
    element_type = ELEMENT_TYPES[message.data_type] if known else f"onnx:{message.data_type}"
    tensor = Tensor(text(message.name), element_type, tuple(message.dims))
    if not _is_root_initializer(holder) and holder.path:
        tensor.details["place"] = holder.place
        tensor.alias = _alias(holder)
    located = Located(holder, tensor)
    try:
        _find_payload(located, probe)
        if tensor.payload is None and not weight_free:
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
        size = dtypes.byte_size(tensor.element_type, tensor.shape)
        located.stored = payloads.sized_payload(holder, probe, tensor.element_type, size)
        if located.stored is not None:
            dtypes.check_size(tensor.element_type, tensor.shape, located.stored.size)
        tensor.payload = located.stored
    else:
        tensor.payload = payloads.opaque_payload(holder, probe)
        if set(holder.payloads) <= {"raw_data"}:
            located.stored = tensor.payload


def damage_of(tensors: Sequence[Tensor]) -> list[str]:
    """One line for each cause, naming the first tensor that has it."""
    first: dict[str, Tensor] = {}
    for tensor in tensors:
        if "damage" in tensor.details:
            first.setdefault(tensor.details["damage"], tensor)
    return [f"tensor {tensor.name or tensor.alias!r}: {cause}" for cause, tensor in first.items()]


def _is_root_initializer(holder: Holder) -> bool:
    return [step.field for step in holder.path] == ["graph", "initializer"]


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


def _check_overlap(tensors: Sequence[Tensor], probe: Probe) -> None:
    """Tensors may share a data file's bytes, but a small file must not stand for petabytes."""
    if probe.data_files:
        held = probe.blob.size + sum(file.size for file in probe.data_files.values())
        claimed = sum(tensor.payload.size for tensor in tensors if tensor.payload)
        limits.enforce(claimed // held, limits.MAX_OVERLAP, "copies of the files' bytes in tensors")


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
    for entry in model.metadata_props:
        if entry.key == SCRUB_MARK:
            details["scrubbed"] = text(entry.value)
    return details
