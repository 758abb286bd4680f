"""Encode a chunk as a blosc frame, which every Zarr reader decodes.

In a trained weight, all but the highest byte are noise. Blosc's own encoder tries to compress every
byte, and searches the highest ones for repeats that are not there. But its format allows one stream
for each *plane* of a block (all the first bytes of its elements, all the second ones, and so on),
and allows a stream to be raw. So frames are built here, plane by plane, which is smaller and up to
twice as fast.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import zstandard

from tensorferry.errors import CorruptError
from tensorferry.lazy import np
from tensorferry.limits import KIB, MIB

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Plane = NDArray[np.uint8]

Frame = bytes | memoryview  # an encoded chunk

BLOCK_BYTES = MIB  # with blosc's default block size, the shuffle gains next to nothing on weights
LEVEL = 1
# With its search for repeats all but off, this leaves zstd's Huffman coder.
ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    window_log=17,
    hash_log=6,
    chain_log=6,
    search_log=1,
    min_match=7,
    strategy=zstandard.STRATEGY_FAST,
    write_content_size=True,
)

# Versions of the format and of its codec, flags, item size; sizes of the data, a block, the frame.
_HEADER = struct.Struct("<4B3I")
_LENGTH = struct.Struct("<I")
_SHUFFLED_ZSTD = 0b1000_0001  # and the flag "do not split" is off
_ITEM_SIZES = (2, 4, 8)
_SMALLEST_BY_PLANES = 16 * KIB  # below this, blosc is quicker than the Python around the planes
_SAMPLE_ELEMENTS = 4 * KIB
_NOISY = 0.9  # a plane whose sample keeps this share of its size would show any repeats plainly
_NOT_WORTH_CODING = 0.99
_REPEATS_SAVE = 0.02


class _Coders(threading.local):
    """A zstd context is slow to make, and serves one thread at a time."""

    def __init__(self) -> None:
        self.entropy = zstandard.ZstdCompressor(compression_params=ENTROPY_ONLY).compress
        self.matching = zstandard.ZstdCompressor(LEVEL).compress


_coders = _Coders()


def encode(data: bytes, item_size: int) -> Frame:
    if item_size not in _ITEM_SIZES or len(data) < _SMALLEST_BY_PLANES:
        from numcodecs import blosc  # here, so that a run that moves no chunk never loads NumPy

        return bytes(blosc.compress(data, b"zstd", LEVEL, blosc.SHUFFLE, BLOCK_BYTES, item_size))
    # Blosc never splits a short last block into planes, so the blocks are equal. The few elements
    # that are left over make a last block of one raw stream.
    count, blocks = len(data) // item_size, -(-len(data) // BLOCK_BYTES)
    step = count // blocks
    firsts = range(0, count, step)
    at = _HEADER.size + _LENGTH.size * len(firsts)
    frame = np.empty(at + len(data) + _LENGTH.size * item_size * len(firsts), np.uint8)
    for number, first in enumerate(firsts):
        _LENGTH.pack_into(frame.data, _HEADER.size + _LENGTH.size * number, at)
        # Each plane is put where its stream would lie if all were raw, so few are copied again.
        width = _LENGTH.size + min(step, count - first)
        planes = frame[at : at + item_size * width].reshape(item_size, width)[:, _LENGTH.size :]
        _split(memoryview(data)[first * item_size :], planes)
        for stream in list(_streams(planes)) if first + step <= count else [planes.flatten()]:
            _LENGTH.pack_into(frame.data, at, len(stream))
            at += _LENGTH.size + len(stream)
            frame[at - len(stream) : at] = stream
    _HEADER.pack_into(
        frame.data, 0, 2, 1, _SHUFFLED_ZSTD, item_size, len(data), step * item_size, at
    )
    # A pack for a bucket is gathered in memory, so a frame that shrank much must free its buffer.
    return frame.data[:at] if 2 * at > len(frame) else frame[:at].tobytes()


def _split(data: memoryview, planes: Plane) -> None:
    """Fill a row for each plane, from the first elements of the data."""
    item_size, count = planes.shape
    # Narrowing integers that start at a plane's byte is twice as fast as NumPy's transposition.
    # The last such integer could reach past the data, so the last element is copied apart.
    for position, plane in enumerate(planes):
        plane[:-1] = np.frombuffer(data, f"<u{item_size}", count - 1, position)
    planes[:, -1] = np.frombuffer(data, np.uint8, item_size, (count - 1) * item_size)


def _streams(planes: Plane) -> Iterator[Plane]:
    """Code each plane of a block. Blosc takes a stream that is as long as its plane for raw."""
    samples = planes[:, :_SAMPLE_ELEMENTS]
    shares = [min(1, len(_coders.entropy(each.data)) / len(each)) for each in samples]
    # Zeros, masks and equal rows repeat in every plane. The noisiest shows that at the least cost.
    noisiest = shares.index(max(shares))
    matched = _coders.matching(planes[noisiest].data)
    saved = shares[noisiest] - len(matched) / planes.shape[1]
    may_repeat = shares[noisiest] < _NOISY or saved > _REPEATS_SAVE
    for position, (plane, share) in enumerate(zip(planes, shares, strict=True)):
        stream = b""
        if position == noisiest:
            stream = matched
        elif may_repeat:
            stream = _coders.matching(plane.data)
        elif share < _NOT_WORTH_CODING:
            stream = _coders.entropy(plane.data)
        yield np.frombuffer(stream, np.uint8) if 0 < len(stream) < len(plane) else plane


def decode(frame: Frame, size: int) -> bytes:
    """Raise CorruptError unless the frame holds `size` bytes."""
    from numcodecs import blosc

    # Blosc trusts its header: a wrong one would allocate gigabytes, or read past the buffer.
    if len(frame) < _HEADER.size or _HEADER.unpack_from(frame)[4::2] != (size, len(frame)):
        raise CorruptError("has the wrong size")
    try:
        data: bytes = blosc.decompress(frame)
    except RuntimeError:
        raise CorruptError("does not decompress") from None
    return data
