"""NumPy's .npy and .npz. An array of Python objects is a pickle: it is carried, never loaded."""

import ast
import io
import math
import posixpath
import re
import tokenize
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tensorferry import dtypes, limits
from tensorferry.blob import PIECE_BYTES, Blob, Blocks, block_sizes, join
from tensorferry.errors import DamagedError
from tensorferry.formats import tensor_export
from tensorferry.formats.base import SCRUB_MARK, Contents, Format, Output, Probe
from tensorferry.formats.containers.zip_reader import Archive
from tensorferry.formats.containers.zip_writer import Zip
from tensorferry.formats.scrub import Tally, outside_mindspore
from tensorferry.formats.tensor_export import Warnings, some
from tensorferry.model import Model
from tensorferry.options import ExportOptions, ScrubOptions
from tensorferry.tensor import Tensor

_MAGIC = b"\x93NUMPY"
_SUFFIX = ".npy"
_ALIGNMENT = 64
_USUAL_HEADER_BYTES = 128
# The scrub's mark is a Python comment after the header's dict, since NumPy refuses extra keys.
_MARK = re.compile(rb"\} # %b=(\w+)\s*\Z" % re.escape(SCRUB_MARK.encode()))


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    element_type: str
    size: int
    fill: str | None  # from the scrub's mark; None if the array is not scrubbed


@dataclass(eq=False, kw_only=True)
class _Contents(Contents):
    entry_names: list[str] | None = None  # of each tensor in an .npz; None for a .npy
    others: list[str] = field(default_factory=list)  # names of zip entries that are not arrays
    repeated: list[str] = field(default_factory=list)  # names that several zip entries have
    padded: list[str] = field(default_factory=list)  # names of arrays with stray bytes after them

    def add(self, name: str, blob: Blob, header: _Header) -> Tensor:
        """Add the array at the start of `blob`. As NumPy does, ignore any bytes after it."""
        end = blob.size
        if not header.dtype.hasobject:
            end = min(end, header.size + dtypes.element_count(header.shape) * header.dtype.itemsize)
        self.tensors.append(tensor := _array(name, blob.slice(0, end), header))
        if end < blob.size:
            self.padded.append(name)
        return tensor

    def scrub(self, name: str, options: ScrubOptions) -> Output:
        if not self.tensors:
            return super().scrub(name, options)
        arrays = [_scrubbed(each, options) for each in self.tensors]
        left_out = {
            "entries that are no arrays": self.others,
            "all but the last entry of the same name": self.repeated,
            "the bytes after an array": self.padded,
        }
        notes = [f"left out {what}: {some(names)}" for what, names in left_out.items() if names]
        names = self.entry_names
        blob = join(arrays) if names is None else Zip(dict(zip(names, arrays, strict=True)))
        return Output({name: blob}, notes, Tally().details())


def _scrubbed(tensor: Tensor, options: ScrubOptions) -> Blob:
    dtype, count = dtypes.numpy_dtype(tensor.element_type), math.prod(tensor.shape)
    size = None if dtype is None else count * dtype.itemsize
    header = _header_bytes(tensor, f" # {SCRUB_MARK}={outside_mindspore(options).fill}")
    payload = tensor_export.scrubbed_payload(tensor, size, options)
    if payload.size and (bits := dtypes.BITS.get(tensor.element_type, 8)) < 8:
        payload = Blocks(block_sizes(count, PIECE_BYTES), partial(_unpacked, payload, bits, count))
    return join([header, payload])


def _array(name: str, blob: Blob, header: _Header) -> Tensor:
    shape, fortran, dtype, element_type, start, fill = header
    data = blob.slice(start, blob.size - start)
    count = dtypes.element_count(shape)
    details = {"scrubbed": fill} if fill else {}
    if fill == "empty" and count and not data.size:
        return Tensor(name, element_type, shape, details=details)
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
    if element_type in dtypes.NATIVE_BITS and dtype.byteorder == ">":
        payload = Blocks(block_sizes(data.size, PIECE_BYTES), partial(_swapped, payload, dtype))
    if (bits := dtypes.BITS.get(element_type, 8)) < 8:
        sizes = block_sizes(dtypes.byte_size(element_type, shape), PIECE_BYTES * bits // 8)
        payload = Blocks(sizes, partial(_packed, payload, element_type))
    return Tensor(name, element_type, shape, payload, details=details)


class _HeaderBudget:
    """Limits long headers. Each takes seconds to parse, and a small zip can hold many of them."""

    excess = 0  # bytes beyond the usual length, over all the headers of a file

    def add(self, header_bytes: int) -> None:
        self.excess += max(0, header_bytes - _USUAL_HEADER_BYTES)
        limits.enforce(self.excess, limits.MAX_NPY_EXCESS_BYTES, "bytes of long headers")

    @property
    def is_spent(self) -> bool:
        return self.excess > limits.MAX_NPY_EXCESS_BYTES


def _header(blob: Blob, budget: _HeaderBudget) -> _Header:
    length_at = len(_MAGIC) + 2  # after the two bytes of the version
    head = blob.read(0, min(blob.size, length_at + 4))
    if not head.startswith(_MAGIC) or len(head) < length_at + 4:
        raise DamagedError("not a NumPy array: it has no header")
    major = head[len(_MAGIC)]
    start = length_at + (2 if major == 1 else 4)
    length = int.from_bytes(head[length_at:start], "little")
    limits.enforce(length, limits.MAX_NPY_HEADER_BYTES, "bytes of header")
    budget.add(length)
    text = blob.slice(start, length).whole()
    try:
        # Version 3 differs from 2 only in being UTF-8, and NumPy has no public reader for it.
        source = text.decode().encode("ascii", "backslashreplace") if major >= 3 else text
        shape, fortran, dtype = dtypes.with_ml_dtypes(partial(_parse_header, source))
        if dtype.base.itemsize == dtype.itemsize:  # NumPy unwraps a subarray of one element
            dtype = dtype.base
        element_type = _element_type(dtype, source)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        # NumPy quotes a header that it cannot parse. If its length is wrong, that has values in it.
        cause = re.sub(r"(?s)(?<=^Cannot parse header):.*", "", str(error))
        raise DamagedError(f"not a NumPy array: {cause[:200]}") from None
    mark = _MARK.search(text)
    fill = mark[1].decode() if mark else None
    return _Header(shape, fortran, dtype, element_type, start + length, fill)


def _parse_header(source: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(len(source).to_bytes(4, "little") + source)
    with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
        return npy.read_array_header_2_0(stream, max_header_size=len(source))


def _element_type(dtype: np.dtype[Any], header: bytes) -> str:
    if dtype.name in dtypes.BITS:
        return dtype.name
    if _uses_ml_dtypes(dtype):  # NumPy would describe these types as bare bytes
        descr = ast.literal_eval(header.decode("latin-1"))["descr"]
    else:
        descr = npy.dtype_to_descr(dtype)
    return f"{dtypes.NUMPY_PREFIX}{descr!r}"


def _uses_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    fields = (dtype[name].base for name in dtype.names or ())
    return dtype.type.__module__ == "ml_dtypes" or any(map(_uses_ml_dtypes, fields))


def _row_major(data: Blob, item_size: int, shape: tuple[int, ...], _: int) -> bytes:
    return np.frombuffer(data.whole(), f"V{item_size}").reshape(shape, order="F").tobytes()


def _piece(data: Blob, dtype: np.dtype[Any], index: int) -> NDArray[Any]:
    start = index * PIECE_BYTES
    return np.frombuffer(data.read(start, min(PIECE_BYTES, data.size - start)), dtype)


def _swapped(data: Blob, dtype: np.dtype[Any], index: int) -> bytes:
    return _piece(data, dtype, index).byteswap().tobytes()


def _packed(data: Blob, element_type: str, index: int) -> bytes:
    """NumPy gives a byte to each element of a narrow type, whereas a payload packs them."""
    dtype = dtypes.numpy_dtype(element_type)
    assert dtype is not None
    # ml_dtypes takes a float's spare high bits for a sign, so they cannot just be cut off.
    values = _piece(data, dtype, index).astype(np.float32).astype(dtype)
    return dtypes.pack_bits(values.view(np.uint8), dtypes.BITS[element_type])


def _unpacked(payload: Blob, bits: int, total: int, index: int) -> bytes:
    first = index * PIECE_BYTES
    count = min(PIECE_BYTES, total - first)
    packed = payload.read(first * bits // 8, (count * bits + 7) // 8)
    return dtypes.unpack_bits(np.frombuffer(packed, np.uint8), bits, count).tobytes()


def _locate_npy(probe: Probe) -> Contents:
    name = posixpath.splitext(posixpath.basename(probe.name))[0]
    contents, rest, budget = _Contents(), probe.blob, _HeaderBudget()
    while not contents.tensors or rest.size:
        try:
            header = _header(rest, budget)
            end = _end_of_array(rest, header)
            contents.add(name, rest.slice(0, end), header)
        except DamagedError as error:
            if not contents.tensors or budget.is_spent:
                raise
            contents.damage.append(f"array {len(contents.tensors) + 1}: {error}")
            break
        limits.enforce(len(contents.tensors), limits.MAX_TENSORS, "tensors")
        rest = rest.slice(end, rest.size - end)
    return _marked(contents)


def _end_of_array(blob: Blob, header: _Header) -> int:
    """`np.save` to an open file puts one array after another. A pickle's end is not known."""
    count = 0 if header.fill == "empty" else dtypes.element_count(header.shape)
    end = header.size + count * header.dtype.itemsize
    end_is_known = header.fill == "empty" or not header.dtype.hasobject
    followed = end + len(_MAGIC) <= blob.size and blob.read(end, len(_MAGIC)) == _MAGIC
    return end if end_is_known and followed else blob.size


def _marked(contents: Contents) -> Contents:
    """Move the scrub's mark from the arrays to the file, if all of them have the same one."""
    fills = {tensor.details.pop("scrubbed", None) for tensor in contents.tensors}
    if len(fills) == 1 and None not in fills:
        contents.details["scrubbed"] = fills.pop()
    return contents


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIX)


def _is_npz(probe: Probe) -> bool:
    names = probe.archive.names if probe.archive else []
    return bool(names) and all(map(_has_suffix, names))


def _locate_npz(probe: Probe) -> Contents:
    """As in NumPy, an entry is an array whatever its suffix, and the last of a name wins."""
    archive, budget = probe.archive or Archive(probe.blob), _HeaderBudget()
    repeated = [name for name, count in Counter(archive.names).items() if count > 1]
    contents = _Contents(repeated=repeated)
    arrays: dict[str, Tensor] = {}
    for name, entry in archive.last_entries.items():
        try:
            arrays[name] = contents.add(name, entry.blob, _header(entry.blob, budget))
            arrays[name].check = entry.check
        except DamagedError as error:
            if budget.is_spent:
                raise
            if _has_suffix(name):
                contents.damage.append(f"entry {name!r}: {error}")
            else:
                contents.checks.append(entry.check)
                contents.others.append(name)
    for name in filter(_has_suffix, arrays):
        stem = name[: -len(_SUFFIX)]
        # Beside an entry `w`, NumPy gives the entry `w.npy` only by its whole name.
        if stem not in arrays or _has_suffix(stem):
            arrays[name].name = stem
    contents.entry_names = list(arrays)
    return _marked(contents)


def write_npz(model: Model, path: str, options: ExportOptions) -> Output:
    notes = Warnings()
    exported = tensor_export.tensors_of(model, notes)
    arrays: dict[str, Blob] = {}
    for key, tensor, payload in exported:
        from_numpy = tensor.element_type.startswith(dtypes.NUMPY_PREFIX)
        writable = from_numpy and dtypes.numpy_dtype(tensor.element_type) is not None  # no pickle
        if not writable and tensor.element_type not in dtypes.NATIVE_BITS:
            raise tensor_export.cannot_hold("npz", key, tensor)
        if tensor.quantization and not tensor.quantization.fused_type:
            notes.add("npz does not hold the scale and offset, which the report has", key)
        elif tensor.quantization:
            notes.add("npz does not say that each row ends in its scale and offset", key)
        arrays[key + _SUFFIX] = join([_header_bytes(tensor), payload])
    quantizations = tensor_export.quantizations(exported)
    details = {"quantization": quantizations} if quantizations else {}
    return Output({path: Zip(arrays)}, notes.lines(), details)


def _header_bytes(tensor: Tensor, comment: str = "") -> bytes:
    if tensor.element_type in dtypes.NATIVE_BITS:
        descr = np.dtype(tensor.element_type).str
    elif tensor.element_type in dtypes.BITS:
        descr = tensor.element_type  # ml_dtypes' types have only their names
    else:
        descr = ast.literal_eval(tensor.element_type.removeprefix(dtypes.NUMPY_PREFIX))
    text = ascii({"descr": descr, "fortran_order": False, "shape": tensor.shape}) + comment
    major, width = (1, 2) if len(text) + _ALIGNMENT <= 0xFFFF else (2, 4)
    prefix = _MAGIC + bytes([major, 0])
    text += " " * (-(len(prefix) + width + len(text) + 1) % _ALIGNMENT) + "\n"
    return prefix + len(text).to_bytes(width, "little") + text.encode()


FORMATS = (
    Format(
        "npy", lambda p: p.head.startswith(_MAGIC), _locate_npy, (".npy",), may_be_data_file=True
    ),
    Format("npz", _is_npz, _locate_npz, (".npz",), may_be_data_file=True),
)
