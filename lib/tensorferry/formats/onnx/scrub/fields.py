"""Classify every field of ONNX's schema, and remove the free text from a model.

The lists are explicit, so a field that a newer `onnx` package adds is unknown until it is listed.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from tensorferry.formats.onnx.glow_types.annotations import dialect_of
from tensorferry.formats.onnx.schema import PAYLOAD_FIELDS, pb
from tensorferry.formats.onnx.scrub import glow
from tensorferry.formats.scrub import Tally, binary_name, holds_binary, unknown_numbers
from tensorferry.options import ScrubOptions
from tensorferry.proto.tables import text

_Attribute = pb.AttributeProto
VALUE_FIELDS = {
    _Attribute.FLOAT: "f",
    _Attribute.INT: "i",
    _Attribute.STRING: "s",
    _Attribute.TENSOR: "t",
    _Attribute.GRAPH: "g",
    _Attribute.SPARSE_TENSOR: "sparse_tensor",
    _Attribute.TYPE_PROTO: "tp",
    _Attribute.FLOATS: "floats",
    _Attribute.INTS: "ints",
    _Attribute.STRINGS: "strings",
    _Attribute.TENSORS: "tensors",
    _Attribute.GRAPHS: "graphs",
    _Attribute.SPARSE_TENSORS: "sparse_tensors",
    _Attribute.TYPE_PROTOS: "type_protos",
}


class Fate(Enum):
    STAYS = auto()  # a name, a type, a shape, or a message whose own fields are classified
    GOES = auto()  # free text, and the layout of the owner's hardware
    FILTERED = auto()  # free text goes, but known words and keys stay
    VALUES = auto()  # numbers and strings, which stay or go by how the model uses them


_FIELDS = {
    Fate.STAYS: """
        ModelProto: ir_version opset_import producer_name producer_version domain model_version
        ModelProto: graph training_info functions
        OperatorSetIdProto: domain version
        GraphProto: node name initializer sparse_initializer input output value_info
        GraphProto: quantization_annotation
        TrainingInfoProto: initialization algorithm initialization_binding update_binding
        StringStringEntryProto: key value
        FunctionProto: name input output attribute attribute_proto node opset_import domain
        FunctionProto: overload value_info
        NodeProto: input output name op_type domain overload attribute
        AttributeProto: name ref_attr_name type t g sparse_tensor tp
        AttributeProto: tensors graphs sparse_tensors type_protos
        ValueInfoProto: name type
        TypeProto: tensor_type sequence_type map_type optional_type sparse_tensor_type opaque_type
        TypeProto.Tensor TypeProto.SparseTensor: elem_type shape
        TypeProto.Sequence TypeProto.Optional: elem_type
        TypeProto.Map: key_type value_type
        TypeProto.Opaque: domain name
        TensorShapeProto: dim
        TensorShapeProto.Dimension: dim_value dim_param
        TensorProto: dims data_type segment name
        TensorProto.Segment: begin end
        SparseTensorProto: values indices dims
        TensorAnnotation: tensor_name
    """,
    Fate.GOES: """
        ModelProto GraphProto FunctionProto NodeProto AttributeProto: doc_string
        GraphProto FunctionProto NodeProto ValueInfoProto TensorProto: metadata_props
        ModelProto: configuration
        NodeProto: device_configurations
        TensorProto: data_location
        DeviceConfigurationProto: name num_devices device
        NodeDeviceConfigurationProto: configuration_id sharding_spec pipeline_stage
        ShardingSpecProto: tensor_name device index_to_device_group_map sharded_dim
        IntIntListEntryProto: key value
        ShardedDimProto: axis simple_sharding
        SimpleShardedDimProto: dim_value dim_param num_shards
    """,
    Fate.FILTERED: """
        ModelProto: metadata_props
        TensorProto ValueInfoProto: doc_string
        TensorProto: external_data
        TypeProto TensorShapeProto.Dimension: denotation
        TensorAnnotation: quant_parameter_tensor_names
    """,
    Fate.VALUES: f"""
        AttributeProto: f i s floats ints strings
        TensorProto: {" ".join(PAYLOAD_FIELDS)}
    """,
}
FATES = {
    f"onnx.{message}.{name}": fate
    for fate, table in _FIELDS.items()
    for messages, _, names in (row.partition(":") for row in table.splitlines())
    for message in messages.split()
    for name in names.split()
}

SCALE_KEY, ZERO_POINT_KEY = "SCALE_TENSOR", "ZERO_POINT_TENSOR"
_DENOTATION = re.compile(
    "TENSOR|IMAGE|AUDIO|TEXT|DATA_(BATCH|CHANNEL|TIME|FEATURE)|FILTER_((IN|OUT)_CHANNEL|SPATIAL)"
)
_DEFINING = ("name", "output")
_NAMING = (*_DEFINING, "input", "tensor_name", "key", "value")
_VALUE_NAMES = frozenset(VALUE_FIELDS.values())

Path = tuple["Path", str, int | None] | None  # the parent's path, a field, a position in it


def value_field(attribute: pb.AttributeProto) -> str:
    """The field that holds an attribute's value. The oldest files, and Glow, leave `type` out."""
    if attribute.type in VALUE_FIELDS:
        return VALUE_FIELDS[attribute.type]
    return next((f.name for f, _ in attribute.ListFields() if f.name in _VALUE_NAMES), "i")


class Sweep:
    """One pass over every message. It removes free text, and lists the holders of values."""

    def __init__(self, model: pb.ModelProto, options: ScrubOptions, tally: Tally) -> None:
        self.options = options
        self.tally = tally
        self.tensors: list[pb.TensorProto] = []
        self.sparse_tensors: list[pb.SparseTensorProto] = []
        self.nodes: list[pb.NodeProto] = []  # only those that have attributes
        self.has_bracketed_name = False  # old MindSpore printed values in names, in brackets
        self._from_glow = dialect_of(model) is not None
        self._clean_types: set[bytes] = set()
        self._visit(model, None)

    def _visit(self, message: Any, path: Path) -> None:
        kind = type(message)
        if kind is pb.AttributeProto:
            _drop_shadowed_values(message)
        for descriptor, value in message.ListFields():
            fate = FATES.get(descriptor.full_name)
            if fate is None:
                self._unknown(repr(descriptor.name), message, path)
            elif descriptor.message_type is None:
                if fate is Fate.STAYS and holds_binary(descriptor, value) and not _is_note(path):
                    raise binary_name(descriptor, _where(path))
                if descriptor.name in _DEFINING and not self.has_bracketed_name:
                    names = value if descriptor.is_repeated else [value]
                    self.has_bracketed_name = any("(" in text(each) for each in names)
            elif descriptor.is_repeated:
                for position, each in enumerate(value):
                    self._visit(each, (path, descriptor.name, position))
            else:
                visit = self._visit_type if kind is pb.ValueInfoProto else self._visit
                visit(value, (path, descriptor.name, None))
            if fate is Fate.FILTERED:
                self._filter(message, descriptor.name)
            elif fate is Fate.GOES or fate is None:
                message.ClearField(descriptor.name)
        if numbers := unknown_numbers(message):
            for number in numbers:
                self._unknown(str(number), message, path)
            message.DiscardUnknownFields()
        if kind is pb.TensorProto:
            self.tensors.append(message)
        elif kind is pb.NodeProto and message.attribute:
            self.nodes.append(message)
        elif kind is pb.SparseTensorProto:
            self.sparse_tensors.append(message)

    def _visit_type(self, message: Any, path: Path) -> None:
        """Visit each distinct type once. Repeats of a few types are most of a model's messages."""
        if message.SerializeToString() not in self._clean_types:
            self._visit(message, path)
            self._clean_types.add(message.SerializeToString())

    def _filter(self, message: Any, name: str) -> None:
        value = getattr(message, name)
        if name == "doc_string":
            value = glow.annotation_of(value, self._from_glow, self.options)
        elif name == "denotation":
            value = value if isinstance(value, str) and _DENOTATION.fullmatch(value) else ""
        else:
            value = [(each.key, each.value) for each in value if self._stays(name, each)]
        message.ClearField(name)
        if isinstance(value, list):
            for key, content in value:
                getattr(message, name).add(key=key, value=content)
        elif value:
            setattr(message, name, value)

    def _stays(self, name: str, entry: pb.StringStringEntryProto) -> bool:
        if not isinstance(entry.value, str):  # not UTF-8, so the library could not write it back
            return False
        if name == "quant_parameter_tensor_names":
            return entry.key in (SCALE_KEY, ZERO_POINT_KEY)
        if name != "external_data" and not self.options.keep_quantization:
            return False
        allowed = glow.FOLD_ENTRIES if name == "external_data" else glow.QUANTIZATION_ENTRIES
        return entry.key in allowed and bool(allowed[entry.key].fullmatch(entry.value))

    def _unknown(self, name: str, message: Any, path: Path) -> None:
        self.tally.unknown(
            f"unknown field {name} of {message.DESCRIPTOR.name}{_where(path)}", self.options
        )


def _where(path: Path) -> str:
    steps = []
    while path:
        path, step, position = path
        steps.append(step if position is None else f"{step}[{position}]")
    return f" at {'.'.join(reversed(steps))}" if steps else ""


def _is_note(path: Path) -> bool:
    """Whether the path leads to a key and a value that are free text, and not names."""
    return path is not None and path[1] in ("metadata_props", "external_data")


def names_in(message: Any) -> Iterator[tuple[Any, Any]]:
    """Each field that names a node or a value, as its message and its descriptor."""
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for each in value if descriptor.is_repeated else [value]:
                yield from names_in(each)
        elif descriptor.name in _NAMING:
            yield message, descriptor


def _drop_shadowed_values(attribute: pb.AttributeProto) -> None:
    """Clear the value fields that the attribute's type does not name. They could hide weights."""
    own = "" if attribute.ref_attr_name else value_field(attribute)
    for descriptor, _ in attribute.ListFields():
        if descriptor.name in _VALUE_NAMES and descriptor.name != own:
            attribute.ClearField(descriptor.name)
