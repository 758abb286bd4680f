"""The windows that convolutions and pools slide over a channels-first image."""

from __future__ import annotations

from dataclasses import dataclass

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.refusals import require


@dataclass(frozen=True)
class Window:
    """Each list has one entry for each spatial axis."""

    kernels: list[int]
    strides: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, node: Node, image: Value, kernels: list[int] | None = None) -> Window:
        """`kernels` are a filter's, which stand in where the plain dialect has none."""
        axes = image.rank - 2
        if kernels is None or "Kernels" in node.attributes:
            written = node.integers("Kernels", axes, least=1)
            require(kernels in (None, written), f"Kernels {written} are not the filter's {kernels}")
            kernels = written
        pads = node.integers("Pads", 2 * axes, least=0)
        # Two axes have top, left, bottom, right, but three have near, far, top, bottom, and so on.
        before, after = (pads[:2], pads[2:]) if axes == 2 else (pads[::2], pads[1::2])
        return cls(kernels, node.integers("Strides", axes, least=1), before, after)

    def counts(self, image: Value, dilations: list[int] | None = None) -> list[int]:
        """How many windows fit along each axis."""
        counts = []
        for at, extent in enumerate(image.shape[2:]):
            span = (self.kernels[at] - 1) * (dilations[at] if dilations else 1) + 1
            room = self.before[at] + extent + self.after[at] - span
            require(room >= 0, f"a window of {span} does not fit an axis of {extent}")
            counts.append(room // self.strides[at] + 1)
        return counts

    def attributes(self) -> dict[str, list[int]]:
        pads = self.before + self.after
        return {"kernel_shape": self.kernels, "strides": self.strides, "pads": pads}


def gather_windows(x: Value, axis: int, starts: Value, length: int) -> tuple[Value, Value]:
    """Split an axis into windows and their elements, for what ONNX's own pools cannot do.

    Also returns where along the axis each element was meant to be, shaped to broadcast. One
    that lies outside repeats the nearest edge.
    """
    positions = starts.along(0, 2) + x.graph.range(length)
    inside = positions.clip(0, x.shape[axis] - 1)
    return x.take(inside, axis), positions.along(axis, x.rank + 1)


def window_sums(x: Value, axis: int, starts: Value, stops: Value, longest: int) -> Value:
    """Sum from each start up to its stop. Positions outside the axis add nothing."""
    windows, positions = gather_windows(x, axis, starts, longest)
    ends = stops.op("Min", x.shape[axis]).along(axis, x.rank + 1)
    return ((positions >= 0) & (positions < ends)).where(windows, 0).reduce("ReduceSum", [axis + 1])
