"""What the scrubbers of all formats share: failing closed, and counting what they keep."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorferry.errors import RefusedError
from tensorferry.formats.base import SCRUB_MARK
from tensorferry.options import ScrubOptions

KEPT_KEY = "tensorferry.kept"  # in a scrubbed file's metadata: `Tally.kept`, as JSON
MAX_LISTED = 10_000  # names in one model's report; the counts are never cut


@dataclass
class Tally:
    """What a scrub left in a model and why, and what it dropped because it was told to."""

    kept: dict[str, list[str]] = field(default_factory=dict)  # names, by reason
    dropped: list[str] = field(default_factory=list)

    def keep(self, reason: str, name: str) -> None:
        """Count a value that stays. A reason is a short noun phrase, such as `Reshape shape`."""
        self.kept.setdefault(reason, []).append(name)

    def unknown(self, what: str, options: ScrubOptions) -> None:
        """Refuse content that cannot be classified. If this returns, the caller must drop it."""
        if not options.drop_unknown:
            raise RefusedError(f"{what} may hold learned values; --drop-unknown drops it")
        self.dropped.append(what)

    def details(self) -> dict[str, Any]:
        """The tally as `Output.details`."""
        reasons = sorted(self.kept)
        share = MAX_LISTED // max(1, len(reasons))
        details: dict[str, Any] = {
            "kept": {reason: len(self.kept[reason]) for reason in reasons},
            "kept_names": {reason: self.kept[reason][:share] for reason in reasons},
        }
        if self.dropped:
            details["dropped"] = dict(Counter(self.dropped).most_common(MAX_LISTED))
        return details

    def warnings(self) -> list[str]:
        """The tally as `Output.warnings`."""
        if not self.dropped:
            return []
        more = f", and {len(self.dropped) - 1:,} more" if len(self.dropped) > 1 else ""
        return [f"dropped {self.dropped[0]}{more}"]


def scrub_details(notes: Mapping[str, str]) -> dict[str, Any]:
    """What a scrub recorded in a file's metadata, as a model's details have it."""
    details: dict[str, Any] = {}
    if SCRUB_MARK in notes:
        details["scrubbed"] = notes[SCRUB_MARK]
        with suppress(KeyError, ValueError, RecursionError, AttributeError, TypeError):
            kept = json.loads(notes[KEPT_KEY]).items()
            details["kept"] = {reason: [str(name) for name in each] for reason, each in kept}
    return details


def unknown_numbers(message: Message) -> list[int]:
    """The numbers of the message's own unknown fields."""
    fields = UnknownFieldSet(message)
    return sorted({fields[at].field_number for at in range(len(fields))}) if len(fields) else []


def check_unknown_fields(message: Message, options: ScrubOptions, tally: Tally) -> None:
    """Refuse a message with a field that its schema lacks, at any depth, or drop all such fields.

    A known number with the wrong wire type, and an enum's unknown value, are such fields too.
    """
    # The library's own DiscardUnknownFields gives up silently at a depth that it can still parse.
    for holder, place in _with_unknown_fields(message, ""):
        where = f" at {place[1:]}" if place else ""
        for number in unknown_numbers(holder):
            tally.unknown(f"unknown field {number} of {holder.DESCRIPTOR.name}{where}", options)
        holder.DiscardUnknownFields()


def _with_unknown_fields(message: Any, place: str) -> Iterator[tuple[Any, str]]:
    """Children come first, since discarding a message's unknown fields takes theirs too."""
    for descriptor, value in message.ListFields():
        if descriptor.message_type is None:
            continue
        if descriptor.is_repeated:
            for index, each in enumerate(value):
                yield from _with_unknown_fields(each, f"{place}.{descriptor.name}[{index}]")
        else:
            yield from _with_unknown_fields(value, f"{place}.{descriptor.name}")
    if unknown_numbers(message):
        yield message, place
