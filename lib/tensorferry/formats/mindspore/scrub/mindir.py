"""Scrub a MINDIR in any of its forms. Its mark is an entry of `user_info`."""

import posixpath
from copy import deepcopy
from dataclasses import replace
from typing import Any

from tensorferry.blob import Blob, join
from tensorferry.errors import RefusedError
from tensorferry.formats.base import Output
from tensorferry.formats.mindspore import mindir
from tensorferry.formats.mindspore.mindir import DATA_HEADER_BYTES, MindirContents
from tensorferry.formats.mindspore.outlines import holder_in
from tensorferry.formats.mindspore.payloads import LOADS_WRONGLY, ONE_BYTE, Located
from tensorferry.formats.mindspore.schema import TYPED_FIELDS
from tensorferry.formats.mindspore.scrub.graph import GraphScrub
from tensorferry.formats.mindspore.scrub.survey import Survey
from tensorferry.formats.scrub import Tally, binary_name, check_unknown_fields, holds_binary
from tensorferry.formats.tensor_export import some
from tensorferry.limits import GIB
from tensorferry.options import ScrubOptions
from tensorferry.proto import wire
from tensorferry.proto.splicer import Splicer

SPLIT_ABOVE_BYTES = GIB  # of parameters, as in MindSpore's exporter


def scrub_mindir(contents: MindirContents, name: str, options: ScrubOptions) -> Output:
    if options.fill == "mindspore" and _suits_read_proto(contents):
        return _like_read_proto(contents, name, options)
    model, located = _editable(contents)
    scrub = GraphScrub(model, located, options)
    if mindir.is_big_endian(model):  # the tensors that stay were decoded to little-endian
        model.little_endian = True
    for key, note in scrub.tally.notes(options).items():
        model.user_info.add(key=key, value=note)
    for each in located:
        # A constant keeps its empty `raw_data`, or it would read as the description of a type.
        if mindir.needs_data(each.holder) and not each.holder.message.raw_data:
            each.holder.message.ClearField("raw_data")
    data_files = _split(model, name, scrub.splicer) if contents.dialect == "mindir" else {}
    written = scrub.splicer.serialize(model)
    if written.size > wire.MAX_MESSAGE_BYTES:
        raise RefusedError(
            f"filled, it would be one message of {written.size:,} bytes, which protobuf cannot "
            "read; use --fill empty"
        )
    return scrub.output({name: written} | data_files)


def _suits_read_proto(contents: MindirContents) -> bool:
    """MindSpore's function misses the weights of the old forms, and fails on 1.5's own fields."""
    model = contents.outline.message
    if contents.dialect == "mindir_1_5" and model.preprocessor:
        return False
    return contents.dialect != "onnx_layout" and not contents.detached


def _editable(contents: MindirContents) -> tuple[Any, list[Located]]:
    """A copy of the outline, with the old split form's parameters and the Python scalars in it."""
    model = deepcopy(contents.outline.message)
    for holder in contents.outline.holders:
        if holder.payloads and mindir.is_scalar(holder):
            holder_in(model, holder).load(*holder.payloads)
    located = []
    for each in contents.detached:
        parameter = model.graph.parameter.add()
        parameter.CopyFrom(each.holder.message)
        located.append(Located(replace(each.holder, message=parameter), each.tensor))
    located += [Located(holder_in(model, each.holder), each.tensor) for each in contents.located]
    return model, located


def _split(model: Any, name: str, splicer: Splicer) -> dict[str, Blob]:
    """Move the parameters to a data file, if they are too much for one message."""
    filled = [(each, splicer.blob(each.raw_data)) for each in model.graph.parameter]
    if sum(payload.size for _, payload in filled) <= SPLIT_ABOVE_BYTES:
        return {}
    location = mindir.data_location(name, 0)
    parts: list[Blob | bytes] = [mindir.data_header(little_endian=True)]
    offset = DATA_HEADER_BYTES
    for parameter, payload in filled:
        if payload.size:
            parameter.ClearField("raw_data")
            where = parameter.external_data
            where.location, where.offset, where.length = location, offset, payload.size
            padding = bytes(-payload.size % DATA_HEADER_BYTES)
            parts += [payload, padding]
            offset += payload.size + len(padding)
    return {posixpath.join(posixpath.dirname(name), location): join(parts)}


def _like_read_proto(contents: MindirContents, name: str, options: ScrubOptions) -> Output:
    splicer, tally = Splicer(), Tally()
    model = deepcopy(contents.outline.message)
    for original in contents.outline.holders:
        if original.payloads or mindir.is_weight(original):
            holder = holder_in(model, original)
            holder.load(*TYPED_FIELDS)
            if mindir.is_weight(holder):
                holder.message.raw_data = ONE_BYTE
            elif raw := holder.value("raw_data"):
                holder.message.raw_data = splicer.stub(raw)
    check_unknown_fields(model, options, tally)
    for message, descriptor in Survey(model).free_text:  # this fill keeps it, as it does names
        if holds_binary(descriptor, getattr(message, descriptor.name)):
            raise binary_name(descriptor)

    # To report what this fill leaves in, see what a full scrub would remove.
    full = GraphScrub(*_editable(contents), ScrubOptions(drop_unknown=True))
    tensors = [
        each.tensor.name or each.tensor.alias
        for each in contents.located
        if (each.tensor.has_data and not mindir.is_weight(each.holder))
        or not each.holder.payloads.keys().isdisjoint(TYPED_FIELDS)
    ]
    left = ({"tensor": tensors} if tensors else {}) | full.removed
    tally.kept = full.tally.kept | {
        f"{kind} that read_proto leaves": list(dict.fromkeys(names)) for kind, names in left.items()
    }
    warnings = [*tally.warnings(), LOADS_WRONGLY]
    if names := [name for each in left.values() for name in each]:
        warnings.insert(0, f"--fill mindspore leaves in what other fills remove: {some(names)}")
    return Output({name: splicer.serialize(model)}, warnings, tally.details())
