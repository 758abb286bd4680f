"""ONNX: binary models, protobuf text, and standalone tensors."""

from contextlib import suppress

from tensorferry.errors import DamagedError
from tensorferry.formats.base import SCRUB_MARK, Contents, Format, Probe
from tensorferry.formats.onnx import reader, textproto
from tensorferry.formats.onnx.schema import ELEMENT_TYPES, pb, schema_of
from tensorferry.proto.wire import LEN, VARINT

_TEXT_SUFFIXES = (".onnx", ".onnxtxt", ".textproto", ".txtpb", ".prototxt", ".pbtxt")
_MODEL_VARINTS = (1, 5)  # ir_version and model_version; a model's other fields all have a length
_GRAPH = 7
_MAX_IR_VERSION = 99


def _is_model(probe: Probe) -> bool:
    fields = probe.fields
    known = [each for each in fields if each.number in pb.ModelProto.DESCRIPTOR.fields_by_number]
    return (
        any(each.number == 1 and 0 < each.value <= _MAX_IR_VERSION for each in fields)
        and any(each.number == _GRAPH for each in fields)
        and all(f.wire_type == (VARINT if f.number in _MODEL_VARINTS else LEN) for f in known)
    )


def _is_text(probe: Probe) -> bool:
    # Other protobuf texts open with `graph {` too, so only `ir_version` speaks for itself.
    return textproto.opens_as_text(probe.head) and (
        probe.suffix in _TEXT_SUFFIXES[:2]
        or (b"ir_version" in probe.head and (probe.suffix in _TEXT_SUFFIXES or b"{" in probe.head))
    )


def _is_tensor(probe: Probe) -> bool:
    """Nothing names the message in a file, so a tensor must also have the size of its shape."""
    fields = probe.fields
    if any(
        f.number == 2 and f.wire_type == VARINT and f.value in ELEMENT_TYPES for f in fields
    ) and (all(each.number in pb.TensorProto.DESCRIPTOR.fields_by_number for each in fields)):
        with suppress(DamagedError):
            return not _locate_tensor(probe).damage
    return False


def _locate_tensor(probe: Probe) -> Contents:
    holder = schema_of(pb.TensorProto).walk(probe.blob).holders[0]
    scrubbed = any(entry.key == SCRUB_MARK for entry in holder.message.metadata_props)
    tensors = [reader.read_tensor(holder, probe, scrubbed).tensor]
    return Contents(tensors, damage=reader.damage_of(tensors))


FORMATS = (
    Format("onnx", _is_model, lambda probe: reader.read_model(probe.blob, probe), (".onnx",)),
    Format("onnx-text", _is_text, lambda p: reader.read_model(textproto.to_binary(p.blob), p)),
    Format("onnx-tensor", _is_tensor, _locate_tensor),
)
