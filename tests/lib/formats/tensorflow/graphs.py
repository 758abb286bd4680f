"""Write GraphDefs field by field, without the schema that is being tested."""

import struct

import numpy as np

FLOAT, DOUBLE, INT32, UINT8, INT8, STRING, COMPLEX64, INT64, BOOL = 1, 2, 3, 4, 6, 7, 8, 9, 10
HALF, VARIANT = 19, 21
_CODES = {"float32": FLOAT, "float64": DOUBLE, "int32": INT32, "int64": INT64, "uint8": UINT8}


def varint(value):
    value %= 1 << 64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def shape(dims):
    return b"".join(field(2, field(1, extent)) for extent in dims)


def tensor(code, dims, values=b""):
    """An attribute's value. `values` are fields of the TensorProto."""
    return field(8, field(1, code) + field(2, shape(dims)) + values)


def node_body(name, op, *inputs, more=b"", **attributes):
    entries = (field(5, field(1, key) + field(2, value)) for key, value in attributes.items())
    return b"".join([field(1, name), field(2, op), *(field(3, i) for i in inputs), *entries, more])


def node(*arguments, **attributes):
    return field(1, node_body(*arguments, **attributes))


def op(name, kind, *inputs, **attributes):
    return node(name, kind, *inputs, T=field(6, FLOAT), **attributes)


def placeholder(name, *dims, code=FLOAT):
    return node(name, "Placeholder", dtype=field(6, code), shape=field(7, shape(dims)))


def const(name, array):
    code = _CODES[array.dtype.name]
    value = tensor(code, array.shape, field(4, array.tobytes()))
    return node(name, "Const", dtype=field(6, code), value=value)


def typed_const(name, code, dims, values=b""):
    return node(name, "Const", dtype=field(6, code), value=tensor(code, dims, values))


_generator = np.random.default_rng(8)
W, B = (_generator.normal(size=size).astype(np.float32) for size in ((4, 3), 3))

# y = reshape(x, [-1, 4]) W + B
LINEAR = b"".join(
    [
        placeholder("x", -1, 2, 2),
        const("shape", np.array([-1, 4], np.int32)),
        op("flat", "Reshape", "x", "shape", Tshape=field(6, INT32)),
        const("W", W),
        typed_const("B", FLOAT, [3], field(5, B.tobytes())),
        op("product", "MatMul", "flat", "W"),
        op("y", "BiasAdd", "product", "B", data_format=field(2, "NHWC")),
        field(4, field(1, 27)),
    ]
)


def saved_model(graph):
    return field(1, 1) + field(2, field(1, field(4, "serve")) + field(2, graph))


def variable_files(**arrays):
    """A bundle of one shard, whose index has one block. Its checksums are left as zeros."""

    def block(rows):
        body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in rows)
        return body + struct.pack("<II", 0, 1)

    rows, data = [(b"", field(1, 1))], b""
    for name, array in sorted(arrays.items()):
        entry = field(1, _CODES[array.dtype.name]) + field(2, shape(array.shape))
        rows.append((name.encode(), entry + field(4, len(data)) + field(5, array.nbytes)))
        data += array.tobytes()
    first = block(rows)
    index = block([(b"\xff", varint(0) + varint(len(first)))])
    handles = varint(0) + varint(0) + varint(len(first) + 5) + varint(len(index))
    footer = handles.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")
    table = first + bytes(5) + index + bytes(5) + footer
    return {"variables/variables.index": table, "variables/variables.data-00000-of-00001": data}
