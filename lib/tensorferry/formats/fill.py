"""The payloads that stand in for scrubbed values. They never depend on the real ones."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from blake3 import blake3

from tensorferry import dtypes
from tensorferry.blob import Blob, Blocks, block_sizes
from tensorferry.limits import MIB
from tensorferry.options import ScrubOptions

_BLOCK_BYTES = 3 * MIB  # a whole number of elements of every width, six bits included
# Positive, so that a divisor, a variance or the input of a logarithm stays finite.
_RANDOM_RANGE = 0.01, 0.1
_RANDOM_INTEGERS = 2  # 0 and 1 fit every type


def zeros(size: int) -> Blob:
    sizes = block_sizes(size, _BLOCK_BYTES)
    return Blocks(sizes, partial(_zero_block, sizes))


def _zero_block(sizes: Sequence[int], index: int) -> bytes:
    return bytes(sizes[index])


def filler(element_type: str, shape: Sequence[int], label: str, options: ScrubOptions) -> Blob:
    """A payload for a type of fixed width: seeded noise if the fill is `random`, else zeros.

    `label` tells one tensor's noise from another's.
    """
    size = dtypes.byte_size(element_type, shape)
    if options.fill != "random":
        return zeros(size)
    seed = blake3(f"{options.seed} {label}".encode(errors="surrogatepass")).digest()
    sizes = block_sizes(size, _BLOCK_BYTES)
    return Blocks(sizes, partial(_random_block, element_type, int.from_bytes(seed), sizes))


def _random_block(element_type: str, seed: int, sizes: Sequence[int], index: int) -> bytes:
    generator = np.random.default_rng([seed, index])
    bits = dtypes.BITS[element_type]
    count = -(-sizes[index] * 8 // bits)
    if "float" in element_type or "complex" in element_type:
        low, high = _RANDOM_RANGE
        noise = generator.random(count, np.float32) * (high - low) + low
        values = noise.astype(dtypes.numpy_dtype(element_type))
    else:
        noise = generator.integers(_RANDOM_INTEGERS, size=count, dtype=np.uint8)
        values = noise if bits <= 8 else noise.astype(element_type)
    if bits < 8:
        return dtypes.pack_bits(values.view(np.uint8), bits)[: sizes[index]]
    return values.tobytes()
