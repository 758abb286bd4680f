"""What the scrubbers of all formats share: refusing the unknown, and counting what stays."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorferry.blob import Blob, Span, View
from tensorferry.errors import RefusedError
from tensorferry.formats.base import SCRUB_MARK
from tensorferry.limits import KIB, MAX_RANK
from tensorferry.options import ScrubOptions
from tensorferry.proto.tables import text

KEPT_KEY = "tensorferry.kept"  # in a scrubbed file's metadata: `Tally.kept`, as JSON
NO_SETTING = "not known to be a setting, so it lost its value"
MISSED = "may be learned, so it was scrubbed although structure depends on it"
MAX_LISTED = 10_000  # names in one model's report; the counts are never cut
MAX_STRUCTURAL_ELEMENTS = 2 * MAX_RANK  # a Pad has two numbers for each axis
MAX_SPLIT_SIZES = 1 << 16  # a Split has one for each output
MAX_SETTING_BYTES = 4 * KIB  # a longer attribute could hold weights, whatever it is called

# Control characters other than white space and NUL. Every encoded tensor has them, and no name.
_BINARY = re.compile(r"[\x01-\x08\x0e-\x1f]")
# Bare values can lack them, as quantized weights near 128 do. But those are far from UTF-8.
_MAX_STRAY_BYTES = 64  # a name in an old encoding has a few


@dataclass
class Tally:
    """What a scrub left in a model and why, and what it dropped because it was told to."""

    kept: dict[str, list[str]] = field(default_factory=dict)  # names, by reason
    dropped: list[str] = field(default_factory=list)
    doubts: dict[str, list[str]] = field(default_factory=dict)  # what was removed, by warning
    cautions: list[str] = field(default_factory=list)  # warnings about the model as a whole

    def keep(self, reason: str, name: str) -> None:
        """Count a value that stays. A reason is a short noun phrase, such as `Reshape shape`."""
        self.kept.setdefault(reason, []).append(name)

    def doubt(self, why: str, what: str) -> None:
        """Warn that something was removed which the model may need."""
        self.doubts.setdefault(why, []).append(what)

    def unknown(self, what: str, options: ScrubOptions) -> None:
        """Refuse content that cannot be classified. If this returns, the caller must drop it."""
        if not options.drop_unknown:
            raise RefusedError(f"{what} may hold learned values; --drop-unknown drops it")
        self.dropped.append(what)

    def absorb(self, other: "Tally") -> None:
        """Add the tally of a model that is embedded in this one."""
        self.dropped += other.dropped
        self.cautions += [each for each in other.cautions if each not in self.cautions]
        for ours, theirs in ((self.kept, other.kept), (self.doubts, other.doubts)):
            for reason, names in theirs.items():
                ours.setdefault(reason, []).extend(names)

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
        warnings = [f"dropped {_first(self.dropped)}"] if self.dropped else []
        warnings += [f"{why}: {_first(each)}" for why, each in self.doubts.items()]
        return warnings + self.cautions

    def notes(self, options: ScrubOptions) -> dict[str, str]:
        """What a scrubbed file records: the mark, and what `show` lists."""
        kept = {KEPT_KEY: json.dumps(self.kept, sort_keys=True)} if self.kept else {}
        return {SCRUB_MARK: options.fill} | kept


def _first(subjects: Sequence[str]) -> str:
    return subjects[0] + (f", and {len(subjects) - 1:,} more" if len(subjects) > 1 else "")


def outside_mindspore(options: ScrubOptions) -> ScrubOptions:
    """The options for a format that is not MindSpore's: the `mindspore` fill becomes `empty`."""
    return replace(options, fill="empty") if options.fill == "mindspore" else options


def scrub_details(notes: Mapping[str, str]) -> dict[str, Any]:
    """What a scrub recorded in a file's metadata, as a model's details have it."""
    details: dict[str, Any] = {}
    if SCRUB_MARK in notes:
        details["scrubbed"] = notes[SCRUB_MARK]
        with suppress(KeyError, ValueError, RecursionError, AttributeError, TypeError):
            kept = json.loads(notes[KEPT_KEY]).items()
            details["kept"] = {reason: [str(name) for name in each] for reason, each in kept}
    return details


def holds_binary(descriptor: Any, value: Any) -> bool:
    """Whether a field for names holds something else.

    Protobuf encodes a string as it does a message, so one wrong bit in a tag can turn a tensor
    into a name. The file still parses, and a scrub keeps names.
    """
    if descriptor.type != descriptor.TYPE_STRING:
        return False
    return any(map(_is_binary, value)) if descriptor.is_repeated else _is_binary(value)


def _is_binary(name: str | bytes) -> bool:
    stray = len(name) - len(name.decode(errors="ignore").encode()) if isinstance(name, bytes) else 0
    return stray > _MAX_STRAY_BYTES or bool(_BINARY.search(text(name)))


def binary_name(descriptor: Any, where: str = "") -> RefusedError:
    """The refusal for such a field. It leaves out the name, which may be weights."""
    return RefusedError(
        f"{descriptor.name!r} of {descriptor.containing_type.name}{where} holds binary data, "
        "which may be learned values; the model is probably damaged"
    )


def check_no_overlap(kept: Iterable[Blob | None], payloads: Iterable[Blob | None]) -> None:
    """Refuse to keep a payload that overlaps one of the other `payloads`.

    One wrong bit in an offset into a data file makes a shape out of a weight's bytes. The very
    same range is allowed, since a writer may store equal tensors once.
    """
    staying = _spans(kept)
    spans = staying | _spans(payloads) if staying else ()
    ends: dict[tuple[Blob, bool], int] = {}  # how far into each file the kept and the others reach
    for span in sorted(spans, key=lambda each: each.offset):
        stays = span in staying
        if span.offset < ends.get((span.blob, not stays), 0):
            raise RefusedError(
                "a constant that would stay shares bytes with another tensor, which may be "
                "learned values; the model is probably damaged"
            )
        ends[span.blob, stays] = max(ends.get((span.blob, stays), 0), span.offset + span.length)


def _spans(payloads: Iterable[Blob | None]) -> set[Span]:
    return {span for each in payloads if isinstance(each, View) for span in each.spans}


def unknown_numbers(message: Message) -> list[int]:
    """The numbers of the message's own unknown fields."""
    fields = UnknownFieldSet(message)
    return sorted({fields[at].field_number for at in range(len(fields))}) if len(fields) else []


def check_unknown_fields(
    message: Any, options: ScrubOptions, tally: Tally, place: str = ""
) -> None:
    """Refuse a message with a field that its schema lacks, at any depth, or drop all such fields.

    A known number with the wrong wire type, and an enum's unknown value, are such fields too.
    """
    # The library's own DiscardUnknownFields gives up silently at a depth that it can still parse.
    # Children come first, or discarding their parent's unknown fields would drop theirs unreported.
    for descriptor, value in message.ListFields():
        if descriptor.message_type and descriptor.is_repeated:
            for index, each in enumerate(value):
                check_unknown_fields(each, options, tally, f"{place}.{descriptor.name}[{index}]")
        elif descriptor.message_type:
            check_unknown_fields(value, options, tally, f"{place}.{descriptor.name}")
    if numbers := unknown_numbers(message):
        where = f" at {place[1:]}" if place else ""
        for number in numbers:
            tally.unknown(f"unknown field {number} of {message.DESCRIPTOR.name}{where}", options)
        message.DiscardUnknownFields()
