"""Sort every field of a MINDIR or ANF graph into structure, names, values and free text.

A field that no list here names is free text, so one that a schema gains is removed by default.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tensorferry import limits
from tensorferry.formats.mindspore.schema import TYPED_FIELDS
from tensorferry.formats.mindspore.scrub.flow import Function, Node
from tensorferry.formats.scrub import binary_name, holds_binary
from tensorferry.formats.scrub.renaming import REFERENCE, Site
from tensorferry.proto.tables import text

_STRUCTURE = frozenset(
    """ir_version producer_name producer_version model_version mind_ir_version little_endian
    dims min_dims max_dims data_type compression_type quant_algo_name type ref_attr_name denotation
    is_dyn_len prim_type input_shape_index scalar_op_type in_index
    device_arrangement_int tensor_map_int slice_shape_int field_size uniform_split opt_shard_group
    pipeline_shared is_send peer_rank sr_tag opt_shard_slice_shape_int
    elem_type dim_value dim_param size dtype output_i finished truncate""".split()  # noqa: SIM905
)
_NAMES = ("name", "input", "output", "op_type", "key", "ref_key", "instance_name", "root_name")
_LAYER_PATHS = ("domain", "scope", "full_name")  # of a node
_VALUES = frozenset(
    [
        *("f", "i", "d", "s", "floats", "doubles", "ints", "strings", "value", *TYPED_FIELDS),
        *(
            f"{kind}_val{plural}"
            for kind in ("bool", "int", "uint", "float", "double", "str")
            for plural in ("", "s")
        ),
    ]
)
_WRAPPING = ("tensors", "dims", *TYPED_FIELDS)  # how the ONNX layout holds even one number
# A preprocessor holds the statistics of the training data, and paths.
_FREE_TEXT_MESSAGES = ("user_info", "preprocessor", "metadata_operators", "external_data")


class Role(Enum):
    CONSTANT = "constant"  # or a parameter: nodes refer to it by name
    SETTING = "attribute"  # of an operator
    QUANTIZATION = "quantization parameter"
    NOTE = "annotation"  # on a graph, a type or a map parameter


@dataclass(eq=False)
class Value:
    """A constant, a parameter or an attribute, with everything that is nested in it."""

    role: Role
    name: str
    operator: str = ""
    sites: list[Site] = field(default_factory=list)  # its Python numbers and strings
    tensors: list[Any] = field(default_factory=list)
    is_list: bool = False  # even if of one item


class Survey:
    def __init__(self, root: Any) -> None:
        self.values: list[Value] = []
        self.names: list[Site] = []
        self.free_text: list[Site] = []
        self.nodes: list[Node] = []
        self.functions: dict[str, Function] = {}
        self.definitions: Counter[str] = Counter()  # of the names that nodes can refer to
        self.constant_names: set[str] = set()  # old releases print a constant's value in its name
        primitives = getattr(root, "primitives", ())
        self.primitives = {text(each.name): text(each.op_type) for each in primitives}
        self._visit(root, None)

    def _visit(self, message: Any, value: Value | None) -> None:
        kind = message.DESCRIPTOR.name
        if kind == "Graph":
            self._graph(message)
            value = None
        elif kind == "Node":
            self._node(message)
        elif kind == "Tensor" and value:
            value.tensors.append(message)
        for descriptor, held in message.ListFields():
            name = descriptor.name
            if value and descriptor.is_repeated and name not in _WRAPPING:
                value.is_list = True
            if descriptor.message_type and name not in _FREE_TEXT_MESSAGES:
                for each in held if descriptor.is_repeated else [held]:
                    self._visit(each, self._owner(message, name, each, value))
            elif value and (name in _VALUES or _is_dict_key(message, name, value)):
                value.sites.append((message, descriptor))
            elif name in _NAMES or (name in _LAYER_PATHS and kind != "Model"):
                _check_kept(descriptor, held)
                self.names.append((message, descriptor))
            elif name in _STRUCTURE:
                _check_kept(descriptor, held)
            else:
                self.free_text.append((message, descriptor))

    def _owner(self, parent: Any, place: str, child: Any, outer: Value | None) -> Value | None:
        """The value that a child belongs to: a new one, or the one that it is nested in."""
        match parent.DESCRIPTOR.name, place:
            case "Node", "attribute" if parent.op_type == "Constant" and _holds_constant(child):
                value = Value(Role.CONSTANT, _output(parent))
            case "Node" | "Primitive", "attribute" | "node_attr" | "primal_attr":
                value = Value(Role.SETTING, text(child.name), self._operator(parent))
            case "Graph", "parameter" | "parameters":
                value = Value(Role.CONSTANT, text(child.name))
            case "Graph", "const_vals":
                value = Value(Role.CONSTANT, text(child.key))
                self.constant_names |= {value.name, text(child.full_name)}
            case "QuantParam", "attribute":
                value = Value(Role.QUANTIZATION, text(child.name), "Quant")
            case _, "attribute" | "attr_info" | "default_value":
                value = Value(Role.NOTE, text(child.name) or place)
            case _:
                return outer
        if value.role is Role.CONSTANT:
            self.definitions[value.name] += 1
        self.values.append(value)
        return value

    def _operator(self, node: Any) -> str:
        operator = text(node.op_type).removeprefix(REFERENCE)
        return self.primitives.get(operator, operator)

    def _node(self, node: Any) -> None:
        if node.op_type == "Constant":
            self.constant_names |= {text(node.name), *map(text, getattr(node, "output", ()))}
            return
        inputs = [text(getattr(each, "name", each)) for each in node.input]
        self.nodes.append(Node(self._operator(node), inputs, _output(node)))
        self.definitions[_output(node)] += 1

    def _graph(self, graph: Any) -> None:
        inputs = [text(each.name) for each in getattr(graph, "input", ())]
        results = graph.output if hasattr(graph, "output") else graph.outputs
        name = text(graph.name)
        while name in self.functions:  # a second graph of one name is still traced
            name += f"#{len(self.functions)}"
        self.functions[name] = Function(inputs, [text(each.name) for each in results])


def _check_kept(descriptor: Any, held: Any) -> None:
    """After one wrong bit in a tag, weights can parse as a name, or as a list of dimensions."""
    if holds_binary(descriptor, held):
        raise binary_name(descriptor)
    if descriptor.name.endswith("dims"):
        limits.enforce(len(held), limits.MAX_RANK, "dimensions")


def _output(node: Any) -> str:
    """An ANF node has no output of its own: its name stands for its result."""
    return text(next(iter(getattr(node, "output", ())), node.name))


def _holds_constant(attribute: Any) -> bool:
    return not text(getattr(attribute, "ref_attr_name", "")).startswith("shape")


def _is_dict_key(message: Any, name: str, value: Value) -> bool:
    """The keys of a constant dictionary may be a vocabulary."""
    if value.role is not Role.CONSTANT:
        return False
    kind = message.DESCRIPTOR.name
    return (kind, name) in (("Attribute", "name"), ("NamedValue", "key")) and (
        text(getattr(message, name)) not in ("value", value.name)
    )
