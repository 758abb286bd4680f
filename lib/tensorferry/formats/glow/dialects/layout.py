"""Glow's images are channels-last, and ONNX's channels-first."""

from collections.abc import Callable

from tensorferry.formats.glow.dialects.graph import Shape, Value
from tensorferry.formats.glow.dialects.refusals import require

LAYOUTS = ("NHWC", "NCHW", "NTHWC", "NCTHW")  # in the order of Glow's enumeration


def channels_first_order(rank: int) -> Shape:
    return (0, rank - 1, *range(1, rank - 1))


def channels_first(image: Value) -> Value:
    return image.transpose(*channels_first_order(image.rank))


def channels_last(image: Value) -> Value:
    return image.transpose(0, *range(2, image.rank), 1)


def as_channels_first(image: Value, layout: str) -> tuple[Value, Callable[[Value], Value]]:
    """Also returns what takes a result back to the layout."""
    require(image.rank == len(layout), f"shape {list(image.shape)} is not {layout}")
    if layout.endswith("C"):
        return channels_first(image), channels_last
    return image, lambda result: result
