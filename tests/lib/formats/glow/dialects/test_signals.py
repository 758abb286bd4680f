"""Object detection and audio."""

import itertools
import math

import numpy as np
import pytest

from tests.lib.formats.glow.dialects.models import check, reals


def sample(image, y, x):
    height, width = image.shape[:2]
    if not (-1 <= y <= height and -1 <= x <= width):
        return np.zeros(image.shape[2])
    down = np.maximum(1 - np.abs(np.arange(height) - np.clip(y, 0, height - 1)), 0)
    across = np.maximum(1 - np.abs(np.arange(width) - np.clip(x, 0, width - 1)), 0)
    return np.einsum("h,w,hwc->c", down, across, image)


@pytest.mark.parametrize(("mode", "ratio"), [(0, 0), (0, 1), (0, 3), (1, 1), (1, 2)])
@pytest.mark.parametrize("aligned", [0, 1])
def test_roi_align(mode, ratio, aligned):
    features, owners = reals(2, 6, 7, 2), np.array([1, 0, 1], "i4")
    boxes = np.array([[1, 2, 11, 9], [3, 3, 3.5, 4], [-6, 5, 19, 17]], "f4")
    expected = np.zeros((3, 2, 3, 2), "f4")
    for at, i, j in np.ndindex(3, 2, 3):
        corner, size = boxes[at, 1::-1] / 2 - aligned / 2, (boxes[at, 2:] - boxes[at, :2])[::-1] / 2
        cell = (size if aligned else np.maximum(size, 1)) / (2, 3)
        grid = [ratio or math.ceil(extent) for extent in cell]
        points = [corner + cell * ((i, j) + np.add(tap, 0.5) / grid) for tap in np.ndindex(*grid)]
        values = [sample(features[owners[at]], *point) for point in points]
        expected[at, i, j] = np.max(values, 0) if mode else np.mean(values, 0)
    attributes = {"Mode": mode, "SamplingRatio": ratio, "Aligned": aligned, "Rotated": 0}
    attributes |= {"OutputHeight": 2, "OutputWidth": 3, "SpatialScale": 0.5}
    check("ROIAlign", [features, boxes, owners], expected, **attributes)
    numbered = np.column_stack([owners, boxes]).astype("f4")
    check("ROIAlign", [features, numbered, owners * 0], expected, **attributes)


def overlap(one, other):
    shared = np.prod((np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0))
    return shared / (np.prod(one[2:] - one[:2]) + np.prod(other[2:] - other[:2]) - shared)


def suppressed(boxes, scores, most, threshold):
    """One batch's (class, box) rows with Glow's filler, and how many are real."""
    rows = []
    for label, own in enumerate(scores):
        kept = []
        for box in np.argsort(-own):
            if own[box] > threshold and all(overlap(boxes[box], boxes[k]) <= 0.3 for k in kept):
                kept.append(box)
        rows += [(label, box) for box in kept[:most]]
    filler = min([(0, 0), *rows], key=lambda row: scores[row])
    return rows + [filler] * (len(scores) * most - len(rows)), len(rows)


@pytest.mark.parametrize("threshold", [0.1, 0.7, 2.0])
@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(threshold, centred):
    centres, sizes = reals(3, 8, 2), reals(3, 8, 2, low=1, high=3, seed=1)
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=2)
    boxes = np.concatenate([centres, sizes], axis=2) if centred else corners
    scores = reals(3, 2, 8, low=0, high=1)
    found = [suppressed(*batch, 5, threshold) for batch in zip(corners, scores, strict=True)]
    rows = np.array([(batch, *row) for batch, (each, _) in enumerate(found) for row in each])
    counts = np.repeat([count for _, count in found], 5)
    attributes = {"CenterPointBox": centred, "MaxOutputBoxesPerClass": 5}
    attributes |= {"IouThreshold": 0.3, "ScoreThreshold": threshold}
    check("NonMaxSuppression", [boxes, scores], (rows, counts), IsTFVersion4=0, **attributes)
    rows, count = suppressed(corners[0], scores[0, :1], 5, threshold)
    results = np.array(rows, "i4")[:, 1], np.array([count], "i4")
    check("NonMaxSuppression", [boxes[0], scores[0, 0]], results, IsTFVersion4=1, **attributes)


def test_suppression_into_a_result_smaller_than_its_worst_case():
    boxes = np.array([[[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]]], "f4")
    attributes = {"CenterPointBox": 0, "MaxOutputBoxesPerClass": 3, "IsTFVersion4": 0}
    attributes |= {"IouThreshold": 0.5, "ScoreThreshold": 0.0}
    results = np.array([[0, 0, 2], [0, 0, 1]]), np.full(3, 2)
    check("NonMaxSuppression", [boxes, np.array([[[1, 2, 3]]], "f4")], results, **attributes)


def test_collect_proposals():
    rois, scores = [reals(count, 5) for count in (2, 4, 3)], [reals(count) for count in (2, 4, 3)]
    expected = np.concatenate(rois)[np.argsort(-np.concatenate(scores))[:6]]
    check("CollectRpnProposals", rois + scores, expected, RpnPostNmsTopN=6)


def moved_box(box, delta, image, rescale, extra):
    limit = np.floor(image[1::-1] / image[2] + 0.5) - extra
    one, other, delta4 = box[:2] / image[2], box[2:4] / image[2], delta[:4] / (10, 8, 5, 0.3)
    size = other if len(box) == 5 else other - one + extra
    centre = (one if len(box) == 5 else one + size / 2) + delta4[:2] * size
    size = size * np.exp(np.minimum(delta4[2:], math.log(1000 / 16)))
    after = image[2] if rescale else 1
    if len(box) == 4:
        return np.clip([centre - size / 2, centre + size / 2 - extra], 0, limit).ravel() * after
    angle = box[4] + math.degrees(delta[4])
    angle += 180 if int(angle) < -90 else -180 if int(angle) > 90 else 0
    if abs(angle) <= 30:
        low, high = np.clip([centre - (size - extra) / 2, centre + (size - extra) / 2], 0, limit)
        centre, size = (low + high) / 2, high - low + extra
    return [*centre * after, *size * after, angle]


@pytest.mark.parametrize(("rotated", "rescale", "extra"), list(itertools.product((0, 1), repeat=3)))
def test_box_transform(rotated, rescale, extra):
    images, owners = np.array([[40, 61, 1.5], [9, 9, 1], [55, 30, 0.5]], "f4"), [0, 0, 2, 2, 2]
    boxes = np.column_stack(
        [reals(5, 2, low=0, high=20), reals(5, 2, low=21, high=40), reals(5) * 9]
    )
    boxes, deltas = boxes[:, : 4 + rotated], reals(5, 3, 4 + rotated)
    attributes = {"Weights": [10.0, 8.0, 5.0, 0.3], "ApplyScale": rescale, "Rotated": rotated}
    attributes |= {"AngleBoundOn": 1, "AngleBoundLo": -90, "AngleBoundHi": 90}
    attributes |= {"ClipAngleThresh": 30.0, "LegacyPlusOne": extra}
    for rois, each in ((np.column_stack([owners, boxes]), owners), (boxes, [0] * 5)):
        expected = [
            [moved_box(box, delta, images[owner], rescale, extra) for delta in classes]
            for box, classes, owner in zip(boxes, deltas, each, strict=True)
        ]
        results = (
            np.array(expected, "f4").reshape(5, -1),
            np.bincount(each, minlength=3).astype("f4"),
        )
        operands = [rois.astype("f4"), deltas.reshape(5, -1), images]
        check("BBoxTransform", operands, results, **attributes)


@pytest.mark.parametrize(
    ("size", "stride", "length"), [(1, 9, 1), (2, 1, 2), (8, 3, 8), (25, 30, 32), (400, 160, 512)]
)
@pytest.mark.parametrize("squared", [0, 1])
def test_spectrogram(size, stride, length, squared):
    x, window, unused = reals(1, 2 * size + 30), reals(size, low=0, high=0.2), reals(2)
    frames = np.lib.stride_tricks.sliding_window_view(x[0], size)[::stride] * window
    expected = np.abs(np.fft.rfft(frames.astype("f8"), length)) ** (1 + squared)
    attributes = {"WindowSize": size, "WindowStride": stride, "MagnitudeSquared": squared}
    check("AudioSpectrogram", [x, window, *[unused] * 3], expected.astype("f4"), **attributes)


def test_mfcc():
    power, weights, dct = reals(3, 9, low=0), reals(14, low=0.1), reals(2, 3)
    power[2] = 0
    ranges, roots = np.array([1, 4, 3, 3, 2, 8], "i4"), np.sqrt(power)
    banks = [roots[:, 1:5] @ weights[:4], roots[:, 3] * weights[4], roots[:, 2:] @ weights[5:12]]
    logs = np.log(np.maximum(np.stack(banks, axis=1), np.finfo("f4").tiny))
    check("MFCC", [power, weights, ranges, dct], logs @ dct.T)
