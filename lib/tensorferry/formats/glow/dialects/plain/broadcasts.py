"""Recover the Broadcasts that the plain writer removes before element-wise nodes."""

from tensorferry.formats.glow.dialects.graph import Shape
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.operands import Operand
from tensorferry.formats.glow.dialects.refusals import LOST, require


def restore_broadcast(node: Node, left: Operand, right: Operand) -> list[Operand]:
    """Return the operands with one rank."""
    operands = [left, right]
    at = int(len(right.shape) <= len(left.shape))
    small, large = operands[at], operands[1 - at]
    rank = len(large.shape)
    written = node.integer("axis") if at and "axis" in node.attributes else -1
    axis = written if written >= 0 else _lost_axis(node, small.shape, large.shape)
    operands[at] = small.holding(small.stored.along(axis, rank))
    return operands


def _lost_axis(node: Node, small: Shape, large: Shape) -> int:
    trailing = len(large) - len(small)
    fitting: dict[Shape, int] = {}
    for axis in reversed(range(trailing + 1)):
        aligned = (1,) * axis + small + (1,) * (trailing - axis)
        joint = _joint(aligned, large)
        # Only ONNX's and NumPy's rule stretches both operands, unless the result says so.
        usual = joint == large or axis == trailing or node.results[0].shape is not None
        if joint is not None and usual and node.allows(joint):
            fitting.setdefault(aligned, axis)
    require(fitting, f"shapes {list(small)} and {list(large)} do not broadcast to its result")
    axes = sorted(fitting.values())
    if len(axes) > 1:
        reason = f"{LOST} the axis at which {list(small)} is broadcast to {list(large)}"
        require(trailing in axes, reason)
        node.assume(f"the broadcast axis {trailing}, as in NumPy", reason)
    return axes[-1]


def _joint(one: Shape, other: Shape) -> Shape | None:
    pairs = list(zip(one, other, strict=True))
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(second if first == 1 else first for first, second in pairs)
