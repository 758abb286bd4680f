"""NumPy statements of the kinds that slide a window over a channels-last image."""

import numpy as np


def sides(pads):
    return (pads[:2], pads[2:]) if len(pads) == 4 else (pads[::2], pads[1::2])


def windows(extents, kernels, strides, pads, dilations=(1, 1, 1)):
    """The result's extents, and each result position with its (tap, input position) pairs."""
    before, after = sides(pads)
    counts = [
        (n + b + a - (k - 1) * d - 1) // s + 1
        for n, b, a, k, d, s in zip(
            extents, before, after, kernels, dilations, strides, strict=False
        )
    ]
    found = {}
    for cell in np.ndindex(*counts):
        found[cell] = []
        for tap in np.ndindex(*kernels):
            at = np.multiply(cell, strides) - before + np.multiply(tap, dilations[: len(tap)])
            if np.all((at >= 0) & (at < extents)):
                found[cell].append((tap, tuple(at)))
    return counts, found


def convolve(x, filters, bias, strides, pads, group=1, dilations=(1, 1, 1)):
    counts, cells = windows(x.shape[1:-1], filters.shape[1:-1], strides, pads, dilations)
    result = np.zeros((len(x), *counts, len(filters))) + bias
    width = filters.shape[-1]
    for cell, taps in cells.items():
        for out, weights in enumerate(filters):
            first = out // (len(filters) // group) * width
            for tap, at in taps:
                result[:, *cell, out] += x[:, *at, first : first + width] @ weights[tap]
    return result.astype("f4")


def max_pool(x, kernels, strides, pads):
    counts, cells = windows(x.shape[1:-1], kernels, strides, pads)
    values = np.zeros((len(x), *counts, x.shape[-1]), x.dtype)
    places = np.zeros(values.shape, "i8")
    for batch, *cell, channel in np.ndindex(*values.shape):
        inside = [(batch, *at, channel) for _, at in cells[tuple(cell)]]
        if inside:
            best = max((x[at], np.ravel_multi_index(at, x.shape)) for at in inside)
            values[batch, *cell, channel], places[batch, *cell, channel] = best
    return values, places


def average_pool(x, kernels, strides, pads, with_pads):
    counts, cells = windows(x.shape[1:-1], kernels, strides, pads)
    result = np.zeros((len(x), *counts, x.shape[-1]), x.dtype)
    for cell, taps in cells.items():
        if taps:
            area = np.prod(kernels) if with_pads else len(taps)
            result[:, *cell] = sum(x[:, *at] for _, at in taps) / area
    return result


def first(image):
    return np.ascontiguousarray(np.moveaxis(image, -1, 1))


def last(image):
    return np.ascontiguousarray(np.moveaxis(image, 1, -1))
