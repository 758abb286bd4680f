"""Assemble an ONNX graph, node by node."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import dtypes
from tensorferry.blob import Blob, Memory
from tensorferry.formats.mlnet import loading
from tensorferry.formats.mlnet.values import Values
from tensorferry.formats.onnx.document import Document, Names
from tensorferry.formats.onnx.schema import DATA_TYPES, pb

OLDEST_OPSET = 9  # the first with Where, IsNaN and today's Scan
TEXT_OPSET = 20  # the first with StringSplit, StringConcat and RegexFullMatch
ML_DOMAIN = "ai.onnx.ml"
BATCH = "batch"

# The opset from which each reduction takes its axes as an input, and not as an attribute.
_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMax": 18}

# A value's name, or a constant. A Python integer is an int64.
Operand = str | int | Values | NDArray[Any] | np.generic


class UnconvertibleError(Exception):
    """Holds only the cause. `converting` adds the name of the step."""


class Graph:
    def __init__(self, opset: int, imported: dict[str, int]) -> None:
        self.document = Document()
        self.proto = self.document.proto.graph
        self.opset = opset
        self.imported = imported  # the other domains of embedded models, with their versions
        self.own_imports: dict[str, int] = {}  # the same, for our own nodes
        self.names = Names()  # those that are taken, by values or by columns
        self.caveats: list[str] = []
        self._body = self.proto  # where new nodes go
        self._computed_bytes = 0  # of the constants that are in memory, and not in the zip
        self._scalars: dict[tuple[str, bytes], str] = {}

    def caveat(self, inputs: str) -> None:
        """Note the inputs on which the graph does not match ML.NET, and what it does with them."""
        if inputs not in self.caveats:
            self.caveats.append(inputs)

    def constant(self, values: Operand, stem: str = "constant") -> str:
        if isinstance(values, str):
            return values
        if isinstance(values, Values):
            return self._initializer(values, stem)
        array = np.asarray(values, np.int64 if isinstance(values, int) else None)
        self._computed_bytes += array.nbytes
        if self._computed_bytes > loading.MAX_LOADED_BYTES:
            raise UnconvertibleError(f"its tables would pass {loading.MAX_LOADED_BYTES:,} bytes")
        data = array.tobytes()
        packed = Values(array.dtype.name, array.shape, Memory(data))
        if array.ndim:
            return self._initializer(packed, stem)
        if (array.dtype.name, data) not in self._scalars:
            self._scalars[array.dtype.name, data] = self._initializer(packed, stem)
        return self._scalars[array.dtype.name, data]

    def _initializer(self, values: Values, stem: str) -> str:
        name = self.names.unique(stem)
        if isinstance(values.data, Blob):
            tensor = self.document.new_tensor(name, values.element_type, values.shape, values.data)
        else:
            tensor = pb.TensorProto(name=name, data_type=DATA_TYPES[dtypes.STRING])
            tensor.dims.extend(values.shape)
            tensor.string_data.extend(utf8(each) for each in values.data or ())
        self.proto.initializer.append(tensor)
        return name

    def node(
        self, op_type: str, inputs: list[Operand], outputs: list[str], **attributes: Any
    ) -> pb.NodeProto:
        names = [self.constant(each) for each in inputs]
        node = self._body.node.add(op_type=op_type, input=names, output=outputs)
        for name, value in attributes.items():
            node.attribute.add(name=name, **_attribute(value))
        return node

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        outputs = [self.names.unique(op_type.lower()) for _ in range(count)]
        self.node(op_type, list(inputs), outputs, **attributes)
        return outputs

    def ml_version(self, wanted: int) -> int:
        """Ask for at least this version of `ai.onnx.ml`, unless an embedded model has chosen."""
        self.own_imports[ML_DOMAIN] = max(wanted, self.own_imports.get(ML_DOMAIN, 0))
        return (self.own_imports | self.imported)[ML_DOMAIN]

    def ml_op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node of the domain `ai.onnx.ml`."""
        self.ml_version(1)
        output = self.op(op_type, *inputs, **attributes)
        self._body.node[-1].domain = ML_DOMAIN
        return output

    @contextmanager
    def subgraph(self, name: str) -> Iterator[pb.GraphProto]:
        """Inside this block, nodes go to a new graph. Constants still go to the outermost."""
        outer, self._body = self._body, pb.GraphProto(name=name)
        yield self._body
        self._body = outer

    def cast(self, value: Operand, element_type: str) -> str:
        return self.op("Cast", value, to=DATA_TYPES[element_type])

    def reshape(self, value: str, *dims: int) -> str:
        """Give each row this shape."""
        return self.op("Reshape", value, np.array([0, *dims], np.int64))

    def columns(self, value: str, indices: Any) -> str:
        """Take these slots of each row."""
        return self.op("Gather", value, np.asarray(indices, np.int64), axis=1)

    def sum(self, value: str, axis: int) -> str:
        """Sum over an axis, which stays with size 1."""
        return self._reduce("ReduceSum", value, axis)

    def max(self, value: str, axis: int) -> str:
        """The largest along an axis, which stays with size 1."""
        return self._reduce("ReduceMax", value, axis)

    def _reduce(self, op_type: str, value: str, axis: int) -> str:
        if self.opset < _AXES_AS_INPUT[op_type]:
            return self.op(op_type, value, axes=[axis])
        return self.op(op_type, value, np.array([axis], np.int64))

    def square(self, value: str) -> str:
        return self.op("Mul", value, value)

    def unless_nan(self, tested: str, value: Operand, otherwise: Operand) -> str:
        return self.op("Where", self.op("IsNaN", tested), otherwise, value)

    def zero_for_each_row(self, value: str) -> str:
        return self.unless_nan(self.columns(value, [0]), np.float32(0), np.float32(0))

    def at_least(self, value: str, floor: Operand) -> str:
        """Unlike Max, this keeps a NaN in every runtime."""
        return self.op("Where", self.op("Less", value, floor), floor, value)


def _attribute(value: Any) -> dict[str, Any]:
    kinds = pb.AttributeProto
    if isinstance(value, int):
        return {"type": kinds.INT, "i": value}
    if isinstance(value, str):
        return {"type": kinds.STRING, "s": utf8(value)}
    if isinstance(value, pb.GraphProto):
        return {"type": kinds.GRAPH, "g": value}
    if isinstance(value, pb.TensorProto):
        return {"type": kinds.TENSOR, "t": value}
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(items[0], bytes):
        return {"type": kinds.STRINGS, "strings": items}
    if isinstance(items[0], float):
        return {"type": kinds.FLOATS, "floats": items}
    return {"type": kinds.INTS, "ints": items}


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UnconvertibleError(f"ONNX cannot hold {text!r}, which is not Unicode") from None


def value_info(name: str, element_type: str, shape: list[int | str]) -> pb.ValueInfoProto:
    """A 0 in the shape is a dimension that is not known."""
    info = pb.ValueInfoProto(name=utf8(name).decode())
    tensor = info.type.tensor_type
    tensor.elem_type = DATA_TYPES[element_type]
    tensor.shape.SetInParent()
    for extent in shape:
        dim = tensor.shape.dim.add()
        if isinstance(extent, str):
            dim.dim_param = extent
        elif extent:
            dim.dim_value = extent
    return info
