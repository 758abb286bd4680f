"""Element types, and how their bytes become NumPy arrays.

An element type is a name. The known ones are NumPy's and ml_dtypes' names, and `string`. Any
other is opaque, is spelled `<format>:<what the file calls it>`, and is carried as bytes.

A payload is row-major and little-endian. Types under a byte fill each byte from its low bits up,
across row ends. A payload of n strings is n + 1 uint64 offsets, then the strings' bytes.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tensorferry import limits
from tensorferry.errors import DamagedError
from tensorferry.lazy import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_T = TypeVar("_T")

STRING = "string"
OFFSET_BYTES = 8
NUMPY_PREFIX = "numpy:"  # followed by the `descr` of a .npy header

NATIVE_BITS = {
    "bool": 8,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits for bits in (16, 32, 64)},
    **{f"complex{bits}": bits for bits in (64, 128)},
}
_ML_DTYPES_BITS = {
    "bfloat16": 16,
    **{f"float8_{kind}": 8 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{f"float6_{kind}": 6 for kind in ("e2m3fn", "e3m2fn")},
    "float4_e2m1fn": 4,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4)},
}
BITS = NATIVE_BITS | _ML_DTYPES_BITS


def element_count(shape: Sequence[int]) -> int:
    """Multiply out a shape that came from a file, refusing one that no array can have."""
    limits.enforce(len(shape), limits.MAX_RANK, "dimensions")
    if shape and min(shape) < 0:
        raise DamagedError(f"shape {list(shape)} has a negative dimension")
    count = math.prod(shape)
    limits.enforce(count or math.prod(filter(None, shape)), limits.MAX_ELEMENTS, "elements")
    return count


def byte_size(element_type: str, shape: Sequence[int]) -> int:
    """The size of the payload, for a type with a fixed width."""
    return (element_count(shape) * BITS[element_type] + 7) // 8


def check_size(element_type: str, shape: Sequence[int], size: int) -> None:
    needed = byte_size(element_type, shape)
    if size != needed:
        raise DamagedError(
            f"shape {list(shape)} of {element_type} needs {needed:,} bytes, "
            f"but the payload has {size:,}"
        )


def numpy_dtype(element_type: str) -> np.dtype[Any] | None:
    """The dtype that holds one element, or None if the type is only bytes to us."""
    if element_type in NATIVE_BITS:
        return np.dtype(element_type)
    if element_type in _ML_DTYPES_BITS:
        import ml_dtypes  # takes over a second

        return cast(np.dtype[Any], np.dtype(getattr(ml_dtypes, element_type)))
    if element_type == STRING:
        return np.dtype(object)
    if element_type.startswith(NUMPY_PREFIX):
        descr = ast.literal_eval(element_type.removeprefix(NUMPY_PREFIX))
        try:
            dtype: np.dtype[Any] = with_ml_dtypes(lambda: np.lib.format.descr_to_dtype(descr))
        except TypeError:  # it was stored with a newer ml_dtypes, which has more types
            return None
        return None if dtype.hasobject or not dtype.itemsize else dtype
    return None


def with_ml_dtypes(parse: Callable[[], _T]) -> _T:
    """Have NumPy parse something that may name a type, such as `bfloat16`, of ml_dtypes.

    NumPy knows those names only once ml_dtypes is imported, which is too slow to do every time.
    """
    try:
        return parse()
    except (TypeError, ValueError):
        import ml_dtypes  # noqa: F401

        return parse()


def unpack_bits(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """Give each of `count` narrow elements a byte of its own."""
    stream = np.unpackbits(packed, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little").reshape(count)


def pack_bits(elements: NDArray[np.uint8], bits: int) -> bytes:
    stream = np.unpackbits(elements.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little").tobytes()


def string_offsets(lengths: Sequence[int] | NDArray[Any]) -> bytes:
    return np.cumsum(np.insert(np.asarray(lengths, "<u8"), 0, 0), dtype="<u8").tobytes()
