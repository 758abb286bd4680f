"""Recover the Transposes that the plain writer removes round channels-last nodes.

It removes them whatever their permutation, and a Reshape before the node too. Models imported
from ONNX have the ones to and from channels-first there, so those are the default.
"""

from itertools import permutations

from tensorferry.formats.glow.dialects.graph import Shape
from tensorferry.formats.glow.dialects.layout import channels_first_order, channels_last
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.operands import Operand
from tensorferry.formats.glow.dialects.refusals import LOST, require


def restore_before(node: Node, name: str, operand: Operand, rank: int) -> Operand:
    """The channels-last operand that the node read in Glow."""
    require(
        operand.stored.rank == rank,
        f"{LOST} the Reshape that gave {name!r} {list(operand.shape)} its {rank} axes",
    )
    node.assume(
        f"that {name!r} is channels-first", f"{LOST} the Transpose or Reshape before the node"
    )
    return operand.holding(channels_last(operand.stored))


def restore_after(
    node: Node, name: str, result: Operand, shape: Shape | None, saved: bool, imported: bool
) -> Operand:
    """What the file calls `name`: the result behind a Transpose, or, if `saved`, perhaps as it is.

    `shape` is that of `name`, if known. `imported` says that a Transpose came before the node.
    """
    same, first = tuple(range(result.stored.rank)), channels_first_order(result.stored.rank)
    defaults = [first, same] if imported or not saved else [same, first]
    # Orders that differ only in where unit axes go are one and the same.
    fitting: dict[tuple[Shape, Shape], Shape] = {}
    for order in (*defaults, *permutations(same)):
        extents = tuple(result.shape[axis] for axis in order)
        if shape in (None, extents):
            moving = tuple(axis for axis in order if result.shape[axis] != 1)
            fitting.setdefault((moving, extents), order)
    require(fitting, f"{name!r} is declared {list(shape or ())}, but is {list(result.shape)}")
    order = next(iter(fitting.values()))
    if len(fitting) > 1:
        reason = f"{LOST} the Transpose after the node"
        require(order in defaults, reason)
        node.assume(f"that {name!r} is channels-{'first' if order == first else 'last'}", reason)
    return result.holding(result.stored.transpose(*order))
