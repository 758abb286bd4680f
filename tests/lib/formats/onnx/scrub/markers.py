"""Plant a marker in every field of ONNX's schema that could hold a value, and search for it."""

import struct

import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import AttributeProto, TensorProto

from tensorferry.proto.wire import varint

TEXT, INTEGER, REAL = "M4RK3R", 0x5A5B5C5D, 1234.5677490234375
SPELLINGS = (
    TEXT.encode(),
    varint(INTEGER),
    struct.pack("<i", INTEGER),
    struct.pack("<f", REAL),
    struct.pack("<d", REAL),
    str(INTEGER).encode(),
    b"1234.56",
)

# This list is the test's own. Every other field that is not a message gets a marker.
STRUCTURE = """
ModelProto: ir_version producer_name producer_version domain model_version
OperatorSetIdProto: domain version
GraphProto: name
FunctionProto: name input output attribute domain overload
NodeProto: input output name op_type domain overload
AttributeProto: name ref_attr_name type
ValueInfoProto: name
Tensor: elem_type
SparseTensor: elem_type
Map: key_type
Opaque: domain name
Dimension: dim_value dim_param
TensorProto: dims data_type name data_location segment
SparseTensorProto: dims
TensorAnnotation: tensor_name
TrainingInfoProto: initialization_binding update_binding
"""
_STRUCTURE = {
    (message, name)
    for message, _, names in (row.partition(":") for row in STRUCTURE.splitlines())
    for name in names.split()
}
_DATA_TYPES = {
    "float_data": TensorProto.FLOAT,
    "int32_data": TensorProto.INT32,
    "string_data": TensorProto.STRING,
    "int64_data": TensorProto.INT64,
    "double_data": TensorProto.DOUBLE,
    "uint64_data": TensorProto.UINT64,
    "raw_data": TensorProto.UINT8,
}
_ATTRIBUTE_TYPES = {
    **{name.lower(): code for name, code in AttributeProto.AttributeType.items()},
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "tp": AttributeProto.TYPE_PROTO,
}


def paths(graphs, descriptor=onnx.ModelProto.DESCRIPTOR, above=()):
    """Every chain of fields that ends in a possible value, through at most that many graphs."""
    seen = sum(field.message_type is descriptor for field in above)
    if seen > {"GraphProto": graphs, "TypeProto": 1}.get(descriptor.name, graphs + 1):
        return
    for field in descriptor.fields:
        if (descriptor.name, field.name) in _STRUCTURE:
            continue
        if field.message_type:
            yield from paths(graphs, field.message_type, (*above, field))
        else:
            yield (*above, field)


def plant(model, path, operator):
    """Add the chain of messages, each valid enough to be read, with a marker at its end."""
    message = model
    for field in path:
        if isinstance(message, onnx.NodeProto):
            message.domain, message.op_type = operator
            message.output.append("out")
        elif isinstance(message, AttributeProto):
            message.name = "value"
            message.type = _ATTRIBUTE_TYPES.get(field.name, AttributeProto.INT)
        elif isinstance(message, TensorProto):
            message.data_type = _DATA_TYPES.get(field.name, TensorProto.FLOAT)
            size = len(TEXT) if field.name == "raw_data" else int(field.name in _DATA_TYPES)
            message.dims.append(size)
        if field.message_type:
            held = getattr(message, field.name)
            message = held.add() if field.is_repeated else held
        elif field.is_repeated:
            getattr(message, field.name).append(_marker(field))
        else:
            setattr(message, field.name, _marker(field))


def _marker(field):
    return {
        FieldDescriptor.TYPE_STRING: TEXT,
        FieldDescriptor.TYPE_BYTES: TEXT.encode(),
        FieldDescriptor.TYPE_FLOAT: REAL,
        FieldDescriptor.TYPE_DOUBLE: REAL,
    }.get(field.type, INTEGER)


def marked_model(operator, graphs, skip=()):
    model = onnx.ModelProto(ir_version=10, opset_import=[onnx.OperatorSetIdProto(version=21)])
    for path in paths(graphs):
        if path[-1].full_name not in skip:
            plant(model, path, operator)
    return model


def holds_marker(data):
    return any(spelling in data for spelling in SPELLINGS)


def leaks(message, place="model"):
    """The places in a message that hold a marker."""
    for field, value in message.ListFields():
        for each in value if field.is_repeated else [value]:
            if field.message_type:
                if holds_marker(each.SerializeToString()):
                    yield from leaks(each, f"{place}.{field.name}")
            elif holds_marker(each if isinstance(each, bytes) else str(each).encode()):
                yield f"{place}.{field.name}"
