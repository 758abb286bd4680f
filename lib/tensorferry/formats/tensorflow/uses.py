"""Tell the constants that give a graph its meaning from those that it learned, by their uses."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tensorferry.formats.tensorflow.schema import attribute, element_type, producer
from tensorferry.proto.tables import text

# What each structural input is for, by its position. A negative position counts from the end.
_ROLE_ROWS = {
    "Reshape BroadcastTo QuantizedReshape": {1: "shape"},
    "Fill RandomUniform RandomStandardNormal TruncatedNormal Empty": {0: "shape"},
    "StatelessRandomUniformV2 StatelessRandomNormalV2": {0: "shape", 3: "algorithm"},
    "StatelessRandomUniformFullIntV2": {0: "shape", 3: "algorithm"},
    "RngReadAndSkip": {1: "algorithm"},
    "RaggedTensorToTensor": {0: "shape"},
    "Conv2DBackpropInput Conv3DBackpropInputV2": {0: "shape"},
    "DepthwiseConv2dNativeBackpropInput": {0: "shape"},
    "ScatterNd": {2: "shape"},
    "SparseToDense": {1: "shape"},
    "Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin": {1: "axes"},
    "ExpandDims Cumsum Cumprod ReverseV2": {1: "axes"},
    "Concat Split": {0: "axis"},
    "ConcatV2": {-1: "axis"},
    "GatherV2": {2: "axis"},
    "SplitV": {1: "sizes", 2: "axis"},
    "Transpose ConjugateTranspose": {1: "permutation"},
    "Slice": {1: "bounds", 2: "bounds"},
    "StridedSlice": {1: "bounds", 2: "bounds", 3: "bounds"},
    "Range": {0: "bounds", 1: "bounds", 2: "bounds"},
    "Pad PadV2 MirrorPad": {1: "paddings"},
    "Tile": {1: "multiples"},
    "OneHot": {1: "depth"},
    "TopKV2": {1: "k"},
    "ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea": {1: "size"},
    "CropAndResize": {3: "size"},
    "SpaceToBatchND BatchToSpaceND": {1: "blocks", 2: "paddings"},
    "MaxPoolV2": {1: "window", 2: "strides"},
    "MatrixBandPart": {1: "bounds", 2: "bounds"},
    "TensorArrayV3": {0: "size"},
    "TensorListReserve": {0: "shape", 1: "size"},
    "EmptyTensorList": {0: "shape", 1: "size"},
    "TensorListFromTensor TensorListStack TensorListPopBack": {1: "shape"},
    "TensorListGetItem TensorListGather": {2: "shape"},
    "NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4": {2: "size"},
}
_ROLES = {op: roles for ops, roles in _ROLE_ROWS.items() for op in ops.split()}
# Shapes are computed with these, so their inputs are structural if their results are.
_ARITHMETIC = {
    *("Identity", "Cast", "Pack", "Unpack", "ConcatV2", "Concat", "ExpandDims", "Squeeze"),
    *("Reshape", "StridedSlice", "Slice", "Add", "AddV2", "Sub", "Mul", "FloorDiv", "FloorMod"),
    *("Maximum", "Minimum", "Prod", "Enter"),
}
LOOPS = ("While", "StatelessWhile")
_COUNTING = ("Add", "AddV2", "Sub", "Less", "LessEqual", "Greater", "GreaterEqual")
_COPIES = ("Identity", "Max")  # Keras takes the maximum of a loop's one limit
_COPIES_FOLLOWED = 8


def structural_nodes(nodes: Sequence[Any], results: Collection[str] = ()) -> dict[str, str]:
    """Name the nodes whose every use is structural, each with one such use.

    `results` are the nodes that a function returns. Being returned is not a structural use.
    """
    by_name = {text(node.name): node for node in nodes}
    other_uses = Counter(results)
    reasons: dict[str, str] = {}
    # Keras leaves slices of a shape that nothing reads. Outside a function, any node is an output.
    read = {*results, *(name for node in nodes for name, _ in _inputs(node))}
    for node in nodes:
        is_dead = bool(results) and node.op in _ARITHMETIC and text(node.name) not in read
        for name, role in _inputs(node):
            if role:
                reasons.setdefault(name, f"{text(node.op)} {role}")
            elif not is_dead:
                other_uses[name] += 1
    other_uses.update(_shared_names(nodes))
    found = [name for name in reasons if not other_uses[name]]
    for name in found:  # the loop appends to `found`, and visits those names too
        if name in by_name and by_name[name].op in _ARITHMETIC:
            for source in (source for source, role in _inputs(by_name[name]) if not role):
                other_uses[source] -= 1
                if not other_uses[source]:
                    reasons.setdefault(source, reasons[name])
                    found.append(source)
    return {name: reasons[name] for name in found}


def loop_counters(nodes: Sequence[Any], is_loop: bool) -> set[str]:
    """Name the int32 scalars that start, step or stop a loop. Without them it might never end.

    `is_loop` says that the nodes are a loop's body or condition, whose arguments are its state.
    """
    by_name = {text(node.name): node for node in nodes}

    def origin(name: str) -> str:
        for _ in range(_COPIES_FOLLOWED):
            if name in by_name and by_name[name].op in _COPIES and by_name[name].input:
                name = producer(text(by_name[name].input[0]))
        return name

    def is_state(name: str) -> bool:
        return by_name[name].op in ("Merge", "Switch") if name in by_name else is_loop

    counters = set()
    for node in nodes:
        if node.op in (*LOOPS, "Enter", *_COUNTING):
            sources = [origin(name) for name, _ in _inputs(node)]
            if node.op not in _COUNTING or any(map(is_state, sources)):
                counters.update(sources)
    counters -= _shared_names(nodes)
    values = {name: attribute(by_name[name], "value").tensor for name in counters & by_name.keys()}
    return {
        name
        for name, tensor in values.items()
        if element_type(tensor.dtype) == "int32" and not tensor.tensor_shape.dim
    }


def _shared_names(nodes: Sequence[Any]) -> set[str]:
    """A name that two nodes share is never kept: one of them could be a weight."""
    return {name for name, count in Counter(text(x.name) for x in nodes).items() if count > 1}


def _inputs(node: Any) -> list[tuple[str, str | None]]:
    """The nodes whose values this one reads, each with its structural role, if it has one."""
    names = [producer(each) for each in map(text, node.input) if not each.startswith("^")]
    roles = _ROLES.get(node.op, {})
    return [(name, roles.get(at) or roles.get(at - len(names))) for at, name in enumerate(names)]
