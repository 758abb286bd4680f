"""NumPy's .npy and .npz. An array of Python objects is a pickle: it is carried, never loaded."""

import math
import posixpath
import tokenize
import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tensorferry import dtypes, limits
from tensorferry.blob import PIECE_BYTES, Blob, BlobReader, Blocks, block_sizes
from tensorferry.errors import DamagedError
from tensorferry.formats.archive import Archive
from tensorferry.formats.base import Contents, Format, Probe
from tensorferry.tensor import Tensor

_MAGIC = b"\x93NUMPY"
_SUFFIX = ".npy"


def read_array(name: str, blob: Blob) -> Tensor:
    shape, fortran, dtype, start = _header(blob)
    data = blob.slice(start, blob.size - start)
    count = dtypes.element_count(shape)
    native = dtype.name in dtypes.NATIVE_BITS
    element_type = dtype.name if native else f"{dtypes.NUMPY_PREFIX}{npy.dtype_to_descr(dtype)!r}"
    if dtype.hasobject:
        return Tensor(name, element_type, shape, data)
    if data.size != count * dtype.itemsize:
        raise DamagedError(
            f"shape {list(shape)} of {dtype} needs {count * dtype.itemsize:,} bytes, "
            f"but the payload has {data.size:,}"
        )
    payload: Blob = data
    if fortran and data.size and math.prod(shape) != max(shape, default=1):
        limits.enforce(data.size, limits.MAX_FORTRAN_BYTES, "bytes of a column-major array")
        payload = Blocks([data.size], partial(_row_major, data, dtype.itemsize, shape))
    if native and dtype.byteorder == ">":
        payload = Blocks(block_sizes(data.size, PIECE_BYTES), partial(_swapped, payload, dtype))
    return Tensor(name, element_type, shape, payload)


def _header(blob: Blob) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    stream = BlobReader(blob.slice(0, min(blob.size, limits.MAX_NPY_HEADER_BYTES)))
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            major, _ = npy.read_magic(stream)
            # Version 3 differs from 2 only in having its field names in UTF-8.
            read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran, dtype = read(stream, max_header_size=limits.MAX_NPY_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DamagedError(f"not a NumPy array: {str(error)[:200]}") from None
    return shape, fortran, dtype, stream.tell()


def _row_major(data: Blob, item_size: int, shape: tuple[int, ...], _: int) -> bytes:
    return np.frombuffer(data.whole(), f"V{item_size}").reshape(shape, order="F").tobytes()


def _swapped(data: Blob, dtype: np.dtype[Any], index: int) -> bytes:
    start = index * PIECE_BYTES
    piece = data.read(start, min(PIECE_BYTES, data.size - start))
    return np.frombuffer(piece, dtype).byteswap().tobytes()


def _locate_npy(probe: Probe) -> Contents:
    name = posixpath.splitext(posixpath.basename(probe.name))[0]
    return Contents([read_array(name, probe.blob)])


def _is_npz(probe: Probe) -> bool:
    names = probe.archive.names if probe.archive else []
    return bool(names) and all(name.lower().endswith(_SUFFIX) for name in names)


def _locate_npz(probe: Probe) -> Contents:
    contents = Contents()
    for name, entry in (probe.archive or Archive(probe.blob)).entries.items():
        if not name.lower().endswith(_SUFFIX):
            contents.checks.append(entry.check)
            continue
        try:
            tensor = read_array(name[: -len(_SUFFIX)], entry.blob)
        except DamagedError as error:
            contents.damage.append(f"entry {name!r}: {error}")
        else:
            tensor.check = entry.check
            contents.tensors.append(tensor)
    return contents


FORMATS = (
    Format("npy", lambda probe: probe.head.startswith(_MAGIC), _locate_npy, (".npy",)),
    Format("npz", _is_npz, _locate_npz, (".npz",)),
)
