"""Bytes that can be read by range, wherever they lie and whether or not they exist yet.

A source file, a tensor's payload, a stored array, a zip entry and an output are all blobs.
Slicing and joining them reads nothing, so a job describes its result first and streams it later.
"""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tensorferry.errors import DamagedError
from tensorferry.limits import KIB, MIB
from tensorferry.threads import batched, claim, overlap, prefetch

PEEK_BYTES = 16 * KIB
PIECE_BYTES = 8 * MIB
_PIECES_AHEAD = 2
_JOINED_BYTES = 256 * KIB  # a stream passes a bigger piece on as it is, and so spares a copy

Range = tuple[int, int]  # offset, length


class Span(NamedTuple):
    blob: Blob
    offset: int
    length: int


class Blob(ABC):
    size: int
    remote = False  # whether each read costs a round trip

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Return exactly `length` bytes, from a range that lies inside the blob."""

    def read_many(self, ranges: Sequence[Range]) -> list[bytes]:
        return [self.read(*each) for each in ranges]

    def peek(self, offset: int) -> bytes:
        """Return as many bytes from `offset` as come cheaply: at least one, before the end."""
        return self.read(offset, min(PEEK_BYTES, self.size - offset))

    def cuts(self, offset: int, length: int) -> Iterator[Span]:
        """Resolve a range into spans that each cost one read of what really holds the bytes."""
        yield Span(self, offset, length)

    def slice(self, offset: int, length: int) -> View:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise DamagedError(
                f"cut short: needs {length:,} bytes at offset {offset:,}, but ends at {self.size:,}"
            )
        return View(self._spans(offset, length))

    def _spans(self, offset: int, length: int) -> Iterable[Span]:
        return [Span(self, offset, length)]

    def whole(self) -> bytes:
        return self.read(0, self.size)

    def stream(self) -> Iterator[bytes]:
        """Yield all the bytes in order, in bounded pieces that are read ahead in threads."""
        if self.size <= PIECE_BYTES:
            yield self.whole()
            return
        spans = (piece for span in self.cuts(0, self.size) for piece in _pieces(span))
        groups = batched(spans, lambda span: span.length, PIECE_BYTES)
        for pieces in prefetch(_read_spans, groups, _PIECES_AHEAD):
            yield from map(b"".join, batched(pieces, len, _JOINED_BYTES))


def _pieces(span: Span) -> Iterator[Span]:
    # A span the size of a chunk stays whole, or two threads would each decode that chunk.
    step = PIECE_BYTES if span.length > 2 * PIECE_BYTES else span.length
    for done in range(0, span.length, step):
        yield Span(span.blob, span.offset + done, min(step, span.length - done))


class Memory(Blob):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]


class View(Blob):
    """Spans of other blobs, end to end. None of those blobs is itself a view."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans: list[Span] = []
        self._starts = [0]
        self.size = 0
        for span in spans:
            if span.length:
                self.size += span.length
                self.spans.append(span)
                self._starts.append(self.size)

    def _spans(self, offset: int, length: int) -> Iterator[Span]:
        for index, start, count in _overlaps(self._starts, offset, length):
            span = self.spans[index]
            yield Span(span.blob, span.offset + start, count)

    def cuts(self, offset: int, length: int) -> Iterator[Span]:
        for span in self._spans(offset, length):
            yield from span.blob.cuts(span.offset, span.length)

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(_read_spans(list(self.cuts(offset, length))))

    def peek(self, offset: int) -> bytes:
        # Stopping at the span's end keeps a walk over a stored file out of its tensors' chunks.
        for span in self._spans(offset, self.size - offset):
            return span.blob.peek(span.offset)[: span.length]
        return b""


def join(parts: Iterable[Blob | bytes]) -> View:
    blobs = (Memory(part) if isinstance(part, bytes) else part for part in parts)
    return View(span for blob in blobs for span in blob._spans(0, blob.size))


def read_all(blobs: Sequence[Blob]) -> list[bytes]:
    """Read several blobs whole, with as few round trips as their neighbouring ranges allow."""
    cuts = [list(blob.cuts(0, blob.size)) if blob.size else [] for blob in blobs]
    pieces = iter(_read_spans([span for spans in cuts for span in spans]))
    return [b"".join([next(pieces) for _ in spans]) for spans in cuts]


def same_bytes(one: Blob, other: Blob) -> bool:
    if one.size != other.size:
        return False
    at = 0
    # Joined, since each read of the other blob may be a request.
    for piece in map(b"".join, batched(one.stream(), len, PIECE_BYTES)):
        if piece != other.read(at, len(piece)):
            return False
        at += len(piece)
    return True


def _read_spans(spans: Sequence[Span]) -> list[bytes]:
    if len(spans) == 1:
        return [spans[0].blob.read(spans[0].offset, spans[0].length)]
    wanted: defaultdict[Blob, list[Range]] = defaultdict(list)
    for blob, offset, length in spans:
        wanted[blob].append((offset, length))

    def read(blob: Blob) -> tuple[Blob, Iterator[bytes]]:
        return blob, iter(blob.read_many(wanted[blob]))

    pieces = dict(overlap(read, [blob for blob in wanted if blob.remote]))
    pieces.update(read(blob) for blob in wanted if not blob.remote)
    return [next(pieces[span.blob]) for span in spans]


def _overlaps(starts: Sequence[int], offset: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Yield (index, offset within it, length) for each part that a range touches."""
    index = bisect_right(starts, offset) - 1
    end = offset + length
    while offset < end:
        count = min(end, starts[index + 1]) - offset
        if count:
            yield index, offset - starts[index], count
        offset += count
        index += 1


class BlockCache(dict[tuple[object, int], bytes]):
    """The last few blocks that were read in part. Blobs share one to bound their total memory."""

    _CAPACITY = 3

    def keep(self, key: tuple[object, int], block: bytes) -> None:
        self[key] = block
        for stale in list(self)[: -self._CAPACITY]:
            self.pop(stale, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, ()


class Blocks(Blob):
    """Bytes that come a block at a time: decompressed, decoded or generated on demand."""

    def __init__(
        self,
        sizes: Iterable[int],
        load: Callable[[int], bytes],
        cache: BlockCache | None = None,
        remote: bool = False,
    ) -> None:
        self._starts = [0, *accumulate(sizes)]
        self._load = load
        self._cache = BlockCache() if cache is None else cache
        self._identity = object()  # as a cache key, `self` would make a reference cycle
        self.size = self._starts[-1]
        self.remote = remote

    def cuts(self, offset: int, length: int) -> Iterator[Span]:
        for index, start, count in _overlaps(self._starts, offset, length):
            yield Span(self, self._starts[index] + start, count)

    def read(self, offset: int, length: int) -> bytes:
        return b"".join([self._part(*part) for part in _overlaps(self._starts, offset, length)])

    def peek(self, offset: int) -> bytes:
        for index, start, count in _overlaps(self._starts, offset, self.size - offset):
            return self._part(index, start, min(count, PEEK_BYTES), again=True)
        return b""

    def _part(self, index: int, start: int, count: int, again: bool = False) -> bytes:
        key = self._identity, index
        claim(self._starts[index + 1] - self._starts[index])
        block = self._cache.get(key) or self._load(index)
        self._cache.pop(key, None)
        if again or start + count < len(
            block
        ):  # a reader that has reached a block's end will not need it again
            self._cache.keep(key, block)
        return block[start : start + count]


def block_sizes(total: int, step: int) -> list[int]:
    """Cut `total` into steps, with the remainder last."""
    return [min(step, total - start) for start in range(0, total, step)]


class BlobReader(io.RawIOBase):
    """A blob as a seekable file object, for libraries that want one."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._blob.size - self._position)
        length = left if size is None or size < 0 else min(size, left)
        data = self._blob.read(self._position, length) if length else b""
        self._position += length
        return data

    def readall(self) -> bytes:
        return self.read()  # the inherited method would make one read for every 8 KiB

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
