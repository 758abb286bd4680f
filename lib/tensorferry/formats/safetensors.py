"""safetensors: a length, a JSON header, and payloads that tile the rest of the file."""

import json
from typing import Any

from tensorferry import dtypes, limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError
from tensorferry.formats.base import Contents, Format, Probe
from tensorferry.tensor import Tensor

_LENGTH_BYTES = 8
_METADATA = "__metadata__"

ELEMENT_TYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
}


def _header_size(probe: Probe) -> int:
    return int.from_bytes(probe.head[:_LENGTH_BYTES], "little")


def _recognises(probe: Probe) -> bool:
    opening = probe.head[_LENGTH_BYTES : _LENGTH_BYTES + 2]
    return opening in (b'{"', b"{}") and _LENGTH_BYTES + _header_size(probe) <= probe.blob.size


def _locate(probe: Probe) -> Contents:
    size = _header_size(probe)
    if not probe.head[_LENGTH_BYTES:].lstrip().startswith(b"{"):
        raise DamagedError("not a safetensors file: it has no header")
    limits.enforce(size, limits.MAX_HEADER_BYTES, "bytes of header")
    try:
        text = probe.blob.slice(_LENGTH_BYTES, size).whole()
        header = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"its header is not JSON: {error}") from None
    metadata = header.pop(_METADATA, None)
    data = probe.blob.slice(_LENGTH_BYTES + size, probe.blob.size - _LENGTH_BYTES - size)
    tensors = [_tensor(name, entry, data) for name, entry in header.items()]
    _check_tiling([entry["data_offsets"] for entry in header.values()], data.size)
    return Contents(tensors, {"metadata": metadata} if metadata else {})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise DamagedError(f"its header names {key!r} twice")
        result[key] = value
    return result


def _tensor(name: str, entry: Any, data: Blob) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            all(type(extent) is int for extent in shape)
        ):
            element_type = ELEMENT_TYPES.get(code, f"safetensors:{code}")
        case _:
            raise DamagedError(f"tensor {name!r} has no valid dtype, shape and data_offsets")
    try:
        dtypes.element_count(shape)
        payload = data.slice(start, end - start)
        if element_type in dtypes.BITS:
            dtypes.check_size(element_type, shape, payload.size)
    except DamagedError as error:
        raise DamagedError(f"tensor {name!r}: {error}") from None
    return Tensor(name, element_type, tuple(shape), payload)


def _check_tiling(ranges: list[list[int]], size: int) -> None:
    at = 0
    for start, end in [*sorted(ranges), [size, size]]:
        if start != at:
            fault = "belongs to no tensor" if start > at else "belongs to two tensors"
            raise DamagedError(f"byte {min(start, at):,} of its data {fault}")
        at = end


FORMATS = (Format("safetensors", _recognises, _locate, (".safetensors",)),)
