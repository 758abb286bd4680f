"""Scrub a checkpoint. The CRC trailer goes too: it is a fingerprint of the weights."""

from collections.abc import Iterator
from copy import deepcopy

from tensorferry import dtypes
from tensorferry.blob import Blob, Memory, join
from tensorferry.formats.base import Output
from tensorferry.formats.mindspore import entries
from tensorferry.formats.mindspore.ckpt import MARK_PREFIX, CkptContents, Item, declared_tensor
from tensorferry.formats.mindspore.entries import Part
from tensorferry.formats.mindspore.outlines import holder_in
from tensorferry.formats.mindspore.payloads import LOADS_WRONGLY, ONE_BYTE, stand_in
from tensorferry.formats.scrub import Tally, binary_name, check_unknown_fields, holds_binary
from tensorferry.options import ScrubOptions
from tensorferry.proto.tables import text
from tensorferry.proto.walker import Holder
from tensorferry.tensor import Tensor


def scrub_ckpt(contents: CkptContents, name: str, options: ScrubOptions) -> Output:
    tally = Tally()
    checkpoint = deepcopy(contents.outline.message)
    for holder in contents.outline.holders:  # as `read_proto` leaves them
        holder_in(checkpoint, holder).message.tensor_content = ONE_BYTE
    check_unknown_fields(checkpoint, options, tally)
    for entry in checkpoint.value:  # an entry whose length is too great has the next as its tag
        if holds_binary(tag := entry.DESCRIPTOR.fields_by_name["tag"], entry.tag):
            raise binary_name(tag)
    if options.fill == "mindspore":  # no mark is added: the one-byte payloads serve as one
        if checkpoint.model_type and contents.details["crc"]:
            checkpoint.ClearField("model_type")
        elif checkpoint.model_type:
            tally.keep("free text that read_proto leaves", "model_type")
        written = Memory(checkpoint.SerializeToString())
        return Output({name: written}, [*tally.warnings(), LOADS_WRONGLY], tally.details())
    parts: list[Blob | bytes] = [
        entry
        for index, item in enumerate(contents.items)
        for entry in _entries(item, str(index), options)
    ]
    parts.append(entries.text_field(2, MARK_PREFIX + options.fill))  # `model_type`
    return Output({name: join(parts)}, tally.warnings(), tally.details())


def _entries(item: Item, label: str, options: ScrubOptions) -> Iterator[Blob]:
    first = item.entries[0][0]
    tag = text(first.path[0].parent.value[first.path[0].position].tag)
    if not item.is_map:
        yield from entries.tensor_entries(tag, _part(item.tensors[0], first, label, options))
        return
    for row, holders in enumerate(item.entries):  # keep each entry: releases split maps differently
        parts = [
            _part(declared_tensor(tag, holder), holder, f"{label} {row} {index}", options)
            for index, holder in enumerate(holders)
        ]
        yield entries.map_entry(tag, parts)


def _part(tensor: Tensor, holder: Holder, label: str, options: ScrubOptions) -> Part:
    content = stand_in(tensor, label, options)
    if tensor.element_type == dtypes.STRING and options.fill != "empty":
        content = Memory(entries.string_content(""))
    # With no content, the old spelling of a scalar would read as an empty vector.
    dims = holder.message.dims if content else tensor.shape
    return Part(dims, text(holder.message.tensor_type), content or Memory(b""))
