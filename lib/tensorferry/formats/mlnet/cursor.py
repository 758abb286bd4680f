"""ML.NET's primitives: little-endian numbers, counts and strings, with no padding."""

import struct
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet.loading import ITEM_BYTES, MAX_LOADED_BYTES, charge
from tensorferry.proto import wire

MAX_TERMS = 1 << 24  # strings in one component; values in one vocabulary or annotation
MAX_SLOTS = 1 << 28  # of an affine normalizer
MAX_ROWS = 1 << 20  # columns, steps or files in one list
LARGEST_I32 = 2**31 - 1


class UnknownLayoutError(Exception):
    """The component may be sound, but is of a form that we cannot interpret."""


class Cursor:
    """Reads forward through a blob. A size is checked against what is left before it is used."""

    def __init__(self, blob: Blob, at: int = 0) -> None:
        if not 0 <= at <= blob.size:
            raise DamagedError(f"offset {at:,} lies outside its {blob.size:,} bytes")
        self.blob = blob
        self.at = at
        self._window, self._base = b"", 0

    @property
    def left(self) -> int:
        return self.blob.size - self.at

    def take(self, size: int) -> Blob:
        """Pass over bytes without reading them."""
        return self.blob.slice(self._advance(size), size)

    def read(self, size: int) -> bytes:
        start = self._advance(size)
        limits.enforce(size, MAX_LOADED_BYTES, "bytes in one list")
        charge(max(size, ITEM_BYTES))
        if self.at > self._base + len(self._window):
            self._window, self._base = self.blob.peek(start) if size else b"", start
            if size > len(self._window):
                return self.blob.read(start, size)
        return self._window[start - self._base : self.at - self._base]

    def since(self, start: int) -> Blob:
        """The bytes that were passed from this offset on."""
        return self.blob.slice(start, self.at - start)

    def comes_next(self, data: bytes) -> bool:
        return self.blob.read(self.at, min(len(data), self.left)) == data

    def _advance(self, size: int) -> int:
        if size < 0:
            raise DamagedError(f"a size of {size:,} is negative")
        if size > self.left:
            raise DamagedError(f"cut short: it needs {size:,} bytes, but {self.left:,} are left")
        self.at += size
        return self.at - size

    def number(self, code: str) -> Any:
        """One value, by its code in the `struct` module."""
        return struct.unpack(f"<{code}", self.read(struct.calcsize(f"<{code}")))[0]

    def count(self, item_bytes: int, limit: int = LARGEST_I32) -> int:
        """Read a list's i32 count, and check that so many items of `item_bytes` can follow."""
        count: int = self.number("i")
        if count < 0:
            raise DamagedError(f"a count of {count:,} is negative")
        if count * item_bytes > self.left:
            raise DamagedError(
                f"a count of {count:,} is larger than the {self.left:,} bytes left can hold"
            )
        limits.enforce(count, limit, "items in one list")
        return count

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        return np.frombuffer(self.read(count * np.dtype(dtype).itemsize), dtype)

    def leb(self) -> int:
        data = self.read(1)
        while data[-1] & 0x80 and len(data) <= wire.LONGEST_VARINT:
            data += self.read(1)
        return wire.read_varint(data, 0)[0]

    def text(self) -> str:
        try:
            return self.read(self.leb()).decode(errors="surrogatepass")
        except UnicodeDecodeError:
            raise DamagedError("a string is not UTF-8") from None

    def finish(self) -> None:
        if self.left:
            raise DamagedError(f"{self.left:,} bytes are left over after its last field")


def i32(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def sized(data: bytes) -> bytes:
    return wire.varint(len(data)) + data


def str7(text: str) -> bytes:
    return sized(text.encode(errors="surrogatepass"))


def utf16(text: str) -> bytes:
    return text.encode("utf-16-le", "surrogatepass")


def cut_utf16(data: bytes, ends: NDArray[Any]) -> list[str]:
    """Split text at the byte positions where its strings end."""
    charge(ends.size * ITEM_BYTES)
    bounds = np.insert(ends.astype(np.int64), 0, 0)
    if (np.diff(bounds) < 0).any() or (bounds % 2).any() or bounds[-1] != len(data):
        raise DamagedError("the offsets of its strings do not fit their characters")
    pairs = pairwise(bounds.tolist())
    return [data[start:end].decode("utf-16-le", "surrogatepass") for start, end in pairs]
