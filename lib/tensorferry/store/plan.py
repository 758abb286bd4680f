"""Decide which arrays a model becomes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from tensorferry import dtypes
from tensorferry.blob import Blob, View, join
from tensorferry.files import File
from tensorferry.limits import KIB, PARSED_GROWTH
from tensorferry.model import Model
from tensorferry.store.holders import axis_order, holders
from tensorferry.store.objects import Array, FileRange, digest
from tensorferry.store.record import keys
from tensorferry.store.record.manifest import ArrayRange, Entry, Gather, described
from tensorferry.strided import Strided
from tensorferry.tensor import Tensor

SKELETON = "@skeleton"
DECODED = "@decoded"  # the small decoded tensors that have no array of their own, end to end
OFFSETS = "@offsets"

_NAMELESS_BELOW = KIB  # a constant with no name gets an array only from this size on
_FEW_REQUESTS = 8
# TensorStore opens no array past these. Only an empty tensor can have such an extent.
_MAX_RANK, _MAX_EXTENT = 32, 2**62 - 1


class Planned(NamedTuple):
    array: Array
    content: Blob
    movable: bool  # another worker may write it: its content is only an address, and cheap to read


class Plan:
    """Each tensor gets an array unless it is small. All other bytes become the skeleton."""

    def __init__(self, model: Model, inline_below: int) -> None:
        self._is_plain = not model.tensors and len(model.files) == 1
        self.arrays: list[Planned] = []
        self.entries: list[Entry] = []
        self.files = list(model.files.values())
        self._positions: dict[Blob, int] = {file: at for at, file in enumerate(self.files)}
        big: dict[str, Tensor] = {}
        pooled: list[tuple[Entry, Blob]] = []
        for key, tensor in model.tensors.items():
            self.entries.append(Entry(key, _without_payload(tensor)))
            if tensor.payload is None:
                continue
            if tensor.payload.size >= max(inline_below, 0 if tensor.name else _NAMELESS_BELOW):
                big[key] = tensor
            elif not self._point_at_files(self.entries[-1], tensor.payload):
                pooled.append((self.entries[-1], tensor.payload))
        self._add_tensors(big, model.size)
        self._add_pool(pooled)
        self._add_skeleton()

    @property
    def memory(self) -> int:
        """Roughly, the bytes that the plan and its located model hold in memory."""
        own = (each for each in self.arrays if each.array.key == SKELETON or not each.movable)
        parsed = sum(each.array.size for each in own)
        return PARSED_GROWTH * parsed + sum(file.peeked_bytes for file in self.files)

    def _add_skeleton(self) -> None:
        skeleton = join(self._uncovered())
        if skeleton.size:
            self._add(SKELETON, "uint8", (skeleton.size,), skeleton)
        # This worker has peeked at the skeleton, and any other would need a request for each
        # stretch of it.
        if len(skeleton.spans) > _FEW_REQUESTS and skeleton.size <= self.files[0].peeked_bytes:
            self.arrays[-1] = self.arrays[-1]._replace(movable=False)

    def _add_tensors(self, tensors: dict[str, Tensor], file_bytes: int) -> None:
        entries = {entry.key: entry for entry in self.entries}
        payloads = {key: each.payload for key, each in tensors.items() if each.payload}
        spans = {key: self._ranges(_stored_bytes(payload)) for key, payload in payloads.items()}
        ranges = {key: each for key, each in spans.items() if each is not None}
        chosen = holders(tensors, ranges, file_bytes)

        def identity(key: str) -> object:
            """Tied weights have one identity, and so they get one array."""
            tensor, payload = tensors[key], payloads[key]
            if not (tensor.shared and payload.size):
                return key
            where = tuple(ranges[key]) if key in ranges else _stored_bytes(payload)
            return tensor.element_type, tensor.shape, where, getattr(payload, "strides", None)

        holder_of: dict[object, Entry] = {}
        names = keys.tensor_keys(tensor.name or key for key, tensor in tensors.items())
        for key, name in zip(tensors, names, strict=True):
            if (key in chosen or key not in ranges) and identity(key) not in holder_of:
                holder_of[identity(key)] = entry = entries[key]
                if key in ranges and isinstance(payload := payloads[key], Strided):
                    self._add_permuted(name, entry, payload)
                else:
                    entry.parts = self._add_tensor(name, entry.tensor, payloads[key])
        for key in tensors:
            if holder := holder_of.get(identity(key)):
                entries[key].parts, entries[key].gather = holder.parts, holder.gather
            else:
                self._point_at_files(entries[key], payloads[key])

    def _point_at_files(self, entry: Entry, payload: Blob) -> bool:
        """Let a tensor be read from the model's files. False if it is decoded, and so cannot be."""
        ranges = self._ranges(_stored_bytes(payload))
        if ranges is not None and isinstance(payload, Strided):
            entry.gather = Gather(ranges, payload.strides, payload.item_size)
        else:
            entry.ranges = ranges
        return ranges is not None

    def _add_permuted(self, key: str, entry: Entry, view: Strided) -> None:
        """Store a transposed tensor's bytes as they lie. A Zarr codec reorders them on reading."""
        self._point_at_files(entry, view)
        order = axis_order(view)
        assert entry.gather
        assert order
        lying = replace(entry.tensor, shape=tuple(view.shape[axis] for axis in order))
        position = self._add_tensor(key, lying, view.base)[0][0]
        array = self.arrays[position].array
        entry.parts = [(position, 0, 0)]  # release 0.1 reads only arrays that some tensor names
        # A chunk's key counts along the tensor's own axes, so only unmoved axes may be cut.
        cut = (axis for axis, step in enumerate(array.chunk_shape) if step < array.shape[axis])
        if array.shape == lying.shape and all(order[axis] == axis for axis in cut):
            array.order = order
            entry.gather = entry.gather._replace(array=position)

    def _ranges(self, payload: Blob) -> list[FileRange] | None:
        """Where a payload lies in the files, or None if it is decoded."""
        spans = (payload if isinstance(payload, View) else join([payload])).spans
        try:
            return [(self._positions[blob], offset, length) for blob, offset, length in spans]
        except KeyError:
            return None

    def _add(self, key: str, data_type: str, shape: tuple[int, ...], content: Blob) -> ArrayRange:
        array = Array.planned(key, data_type, shape, self._ranges(content) or [])
        self.arrays.append(Planned(array, content, bool(array.ranges)))
        return len(self.arrays) - 1, 0, content.size

    def _add_tensor(self, key: str, tensor: Tensor, payload: Blob) -> list[ArrayRange]:
        if tensor.element_type == dtypes.STRING:
            count = dtypes.element_count(tensor.shape) + 1
            offsets = payload.slice(0, count * dtypes.OFFSET_BYTES)
            text = payload.slice(offsets.size, payload.size - offsets.size)
            return [
                self._add(key + OFFSETS, "uint64", (count,), offsets),
                self._add(key, "uint8", (text.size,), text),
            ]
        data_type = _data_type(tensor)
        # TensorStore refuses a bool that is neither 0 nor 1.
        if data_type == "bool" and any(each.translate(None, b"\0\1") for each in payload.stream()):
            data_type = None
        return [
            self._add(
                key, data_type or "uint8", tensor.shape if data_type else (payload.size,), payload
            )
        ]

    @classmethod
    def of_arrays(cls, arrays: list[Planned], entries: list[Entry], files: list[File]) -> Plan:
        """The plan that a stored revision was written by."""
        plan = cls.__new__(cls)
        plan.arrays, plan.entries, plan.files, plan._is_plain = arrays, entries, files, False
        return plan

    def divide_like(self, lent: Sequence[Array]) -> None:
        """If this is a plain file that a lender has as a data file, cut it into the same arrays.

        A Hugging Face cache has each data file twice: beside its model, and under a hash.
        """
        by_file: defaultdict[int, list[Array]] = defaultdict(list)
        for array in lent if self._is_plain else ():
            if len(array.ranges) == 1 and array.ranges[0][0] and not array.key.startswith("@"):
                by_file[array.ranges[0][0]].append(array)
        for arrays in by_file.values():
            file, end = self.files[0], max(sum(each.ranges[0][1:]) for each in arrays)
            first = arrays[0].chunks()[0]
            if not end <= file.size < 2 * end:
                continue
            if digest(file.read(arrays[0].ranges[0][1], first.length)) == arrays[0].digests[0]:
                self.arrays = []
                for number, each in enumerate({a.ranges[0][1]: a for a in arrays}.values()):
                    content = file.slice(*each.ranges[0][1:])
                    self._add(f"@{number}", each.data_type, each.shape, content)
                self._add_skeleton()
                return

    @cached_property
    def _tensors(self) -> dict[str, Entry]:
        """By an array's key, the first tensor that it holds."""
        positions = ((entry.array, entry) for entry in reversed(self.entries))
        return {self.arrays[at].array.key: entry for at, entry in positions if at is not None}

    def attributes(self, array: Array) -> dict[str, Any]:
        """What an open store tells stock readers of an array's tensor."""
        if array.key == DECODED or not (entry := self._tensors.get(array.key)):
            return {}
        tensor, facts = entry.tensor, described(entry.tensor)
        if tensor.element_type == dtypes.STRING:
            return facts | {"stored_as": "strings"}
        if array.data_type != _data_type(tensor):
            return facts | {"stored_as": "bytes"}
        return facts if array.data_type == tensor.element_type else facts | {"stored_as": "bits"}

    def _add_pool(self, pooled: list[tuple[Entry, Blob]]) -> None:
        if not pooled:
            return
        pool = join(payload for _, payload in pooled)
        array, at, _ = self._add(DECODED, "uint8", (pool.size,), pool)
        for entry, payload in pooled:
            entry.parts = [(array, at, payload.size)]
            at += payload.size

    def _uncovered(self) -> list[Blob]:
        """The ranges of the files that no array holds yet."""
        covered: dict[File, list[tuple[int, int]]] = {file: [] for file in self.files}
        for each in self.arrays:
            for position, offset, length in each.array.ranges:
                covered[self.files[position]].append((offset, offset + length))
        gaps: list[Blob] = []
        for file, ranges in covered.items():
            at = 0
            for start, end in [*sorted(ranges), (file.size, file.size)]:
                if start > at:
                    gaps.append(file.slice(at, start - at))
                at = max(at, end)
        return gaps


def _without_payload(tensor: Tensor) -> Tensor:
    """What a record says of a tensor."""
    facts = tensor.name, tensor.element_type, tensor.shape
    return Tensor(*facts, quantization=tensor.quantization, details=tensor.details)


def _stored_bytes(payload: Blob) -> Blob:
    return payload.base if isinstance(payload, Strided) else payload


def _data_type(tensor: Tensor) -> str | None:
    """The Zarr type that holds the tensor in its real shape, if stock readers have one."""
    bits = dtypes.BITS.get(tensor.element_type, 0)
    if bits < 8 or len(tensor.shape) > _MAX_RANK or max(tensor.shape, default=0) > _MAX_EXTENT:
        return None
    return tensor.element_type if tensor.element_type in dtypes.NATIVE_BITS else f"uint{bits}"
