"""Keep what a reader has peeked at in a remote file, so that it is not requested again.

To save round trips, a walk over a graph peeks far beyond the bytes that it needs. Those windows
hold the model's skeleton and many of its tensors, which storing it must read next.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter

from tensorferry.blob import PEEK_BYTES, Blob, Memory, Range, Span, View, read_all
from tensorferry.limits import MIB

_MOST_KEPT_BYTES = 64 * MIB
_START = itemgetter(0)


class Peeked(Blob):
    remote = True

    def __init__(self, origin: Blob) -> None:
        self._origin = origin
        # Each with its offset, in order. A new list replaces it, since a thread may be reading it.
        self._windows: list[tuple[int, Memory]] = []
        self.kept_bytes = 0
        self.size = origin.size

    def peek(self, offset: int) -> bytes:
        span = next(self._sources(offset, self.size - offset), None)
        if span and span.blob is not self._origin:
            return span.blob.read(span.offset, min(span.length, PEEK_BYTES))
        data = self._origin.peek(offset)
        # The last byte is never kept. So storing a file always takes one more request, which fails
        # if the file has changed since it was located.
        length = min(len(data), span.length, self.size - offset - 1) if span else 0
        if length and self.kept_bytes + length <= _MOST_KEPT_BYTES:
            self._windows = sorted([*self._windows, (offset, Memory(data[:length]))], key=_START)
            self.kept_bytes += length
        return data

    def read(self, offset: int, length: int) -> bytes:
        return self.read_many([(offset, length)])[0]

    def read_many(self, ranges: Sequence[Range]) -> list[bytes]:
        return read_all([View(self._sources(*each)) for each in ranges])

    def _sources(self, offset: int, length: int) -> Iterator[Span]:
        """Cut a range into spans of the windows, and spans of the origin between them."""
        end, windows = offset + length, self._windows
        for start, window in windows[max(0, bisect_right(windows, offset, key=_START) - 1) :]:
            if start >= end:
                break
            if start > offset:
                yield Span(self._origin, offset, start - offset)
                offset = start
            if (stop := min(end, start + window.size)) > offset:
                yield Span(window, offset - start, stop - offset)
                offset = stop
        if offset < end:
            yield Span(self._origin, offset, end - offset)
