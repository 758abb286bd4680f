"""Box regression."""

import math

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.node import Node
from tensorferry.formats.glow.dialects.refusals import require
from tensorferry.formats.glow.dialects.registry import Plain, Real, rule
from tensorferry.formats.glow.dialects.runs import Runs, scatter_rows

_MAX_GROWTH = math.log(1000 / 16)  # Caffe2's limit on the logarithm of a box's growth


@rule("BBoxTransform", results=2, plain=Plain(lost={"Weights": None, "LegacyPlusOne": None}))
def transform_boxes(node: Node, rois: Real, deltas: Real, images: Real) -> tuple[Value, Value]:
    """Points and sizes are [box, class, 2], with x before y."""
    weights = node.graph.constant(node.numbers("Weights", 4), deltas.dtype)
    rotated, extra = node.flag("Rotated"), int(node.flag("LegacyPlusOne"))
    width = 5 if rotated else 4
    require(
        rois.rank == deltas.rank == images.rank == 2
        and rois.shape in ((deltas.shape[0], width), (deltas.shape[0], width + 1))
        and deltas.shape[1] % width == 0
        and images.shape[1] == 3,
        f"its operands are not boxes of {width}, their deltas, and images' sizes and scales",
    )
    count, columns = rois.shape
    splits = _boxes_per_image(rois, images.shape[0], numbered=columns > width)
    image = images.take(Runs.of_lengths(splits, count).owners).reshape(count, 1, 3)
    scale = image.slice(2, 2, 3)
    limit = (image.take(image.like([1, 0]), axis=2) / scale + 0.5).op("Floor") - extra
    boxes = rois.slice(1, columns - width, columns).reshape(count, 1, width)
    change = deltas.reshape(count, deltas.shape[1] // width, width)

    one, other = _pairs(boxes.slice(2, 0, 4) / scale)
    size = other if rotated else other - one + extra
    shift, growth = _pairs(change.slice(2, 0, 4) / weights)
    centre = (one if rotated else one + size * 0.5) + shift * size
    size *= growth.op("Min", _MAX_GROWTH).op("Exp")
    after = scale if node.flag("ApplyScale") else scale.like(1)
    if rotated:
        angle = _bounded(node, boxes.slice(2, 4, 5) + change.slice(2, 4, 5) * (180 / math.pi))
        half = (size - extra) * 0.5
        low, high = (centre - half).clip(0, limit), (centre + half).clip(0, limit)
        upright = angle.op("Abs") <= node.number("ClipAngleThresh")  # only these are clipped
        clipped = ((low + high) * 0.5).join([high - low + extra], axis=2)
        result = (upright.where(clipped, centre.join([size], axis=2)) * after).join([angle], axis=2)
    else:
        low, high = centre - size * 0.5, centre + size * 0.5 - extra
        result = low.clip(0, limit).join([high.clip(0, limit)], axis=2) * after
    return result.reshape(*deltas.shape), splits.cast(rois.dtype)


def _pairs(four: Value) -> tuple[Value, Value]:
    return four.slice(2, 0, 2), four.slice(2, 2, 4)


def _boxes_per_image(rois: Value, images: int, numbered: bool) -> Value:
    graph, count = rois.graph, rois.shape[0]
    owners = rois.take(0, axis=1).cast("int64") if numbered else graph.full((count,), 0, "int64")
    zeros, ones = graph.full((images,), 0, "int64"), graph.full((count,), 1, "int64")
    return scatter_rows(zeros, owners, ones, "add")


def _bounded(node: Node, angle: Value) -> Value:
    if not node.flag("AngleBoundOn"):
        return angle
    low, high = node.integer("AngleBoundLo"), node.integer("AngleBoundHi")
    whole = angle.cast("int64")  # Glow compares whole degrees
    lowered = (whole > high).where(angle - (high - low), angle)
    return (whole < low).where(angle + (high - low), lowered)
