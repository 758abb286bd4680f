"""Edit a copy of an outline, so that a located model can be used more than once."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tensorferry.proto.walker import Holder, Outline


def copied(root: Any, holder: Holder) -> Holder:
    """The same holder in a copy of its outline."""
    message = root
    for _, field, position in holder.path:
        message = getattr(message, field) if position is None else getattr(message, field)[position]
    return replace(holder, message=message)


def copy_of(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def load(holder: Holder, fields: Iterable[str]) -> None:
    for field in fields:
        holder.load(field)


def loaded(outline: Outline[Any]) -> Any:
    """The whole message. Payloads are read one by one, so it may pass protobuf's 2 GiB."""
    message = copy_of(outline.message)
    for holder in outline.holders:
        load(copied(message, holder), holder.payloads)
    return message
