"""Split a protobuf file into its payloads, left where they lie, and an outline of all the rest.

The walker knows no format. A schema's descriptors tell it which fields can lead to a payload, and
it enters only those. Everything else is copied as it is, and the protobuf library parses it.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from tensorferry import limits
from tensorferry.blob import Blob, Memory
from tensorferry.errors import DamagedError
from tensorferry.proto import wire
from tensorferry.proto.budget import Budget
from tensorferry.proto.wire import FIXED32, FIXED64, LEN, VARINT

M = TypeVar("M", bound=Message)

_RUN_BYTES = limits.MIB  # a run of tagged elements is decoded in one piece
_SHORT_LEN_TAGS = frozenset(number << 3 | LEN for number in range(1, 16))
_SHORT_VARINT_TAGS = frozenset(number << 3 | VARINT for number in range(1, 16))
_ELEMENT_WIRE_TYPES = {
    **dict.fromkeys((FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_STRING), LEN),
    FieldDescriptor.TYPE_FLOAT: FIXED32,
    FieldDescriptor.TYPE_DOUBLE: FIXED64,
}


class Run(NamedTuple):
    """One stretch of a payload field: a bytes value, a packed list, or elements with their tags."""

    content: Blob
    tag_bytes: int = 0  # the width of the tag before each element; 0 if there are no tags


class Step(NamedTuple):
    parent: Any  # a message
    field: str
    position: int | None  # in a repeated field


@dataclass(eq=False)
class Holder:
    """A message that has payload fields in its schema, such as a tensor, and what they held."""

    message: Any  # part of the outline, so without its payload fields
    path: tuple[Step, ...]  # from the root
    payloads: dict[str, list[Run]]  # by field name; only the fields that were present

    @property
    def place(self) -> str:
        """Such as `graph.node[3].attribute[0].t`."""
        return ".".join([f if at is None else f"{f}[{at}]" for _, f, at in self.path])

    def value(self, field: str) -> Blob | None:
        """The content of a single bytes field. Of several occurrences, the last counts."""
        runs = self.payloads.get(field)
        return runs[-1].content if runs else None

    def load(self, *fields: str) -> None:
        """Read payload fields into the message, as the protobuf library would have."""
        for field in fields:
            number = self.message.DESCRIPTOR.fields_by_name[field].number
            budget = Budget()
            for content, tag_bytes in self.payloads.get(field, ()):
                data = (b"" if tag_bytes else wire.header(number, content.size)) + content.whole()
                if not tag_bytes:  # the walker has counted the others
                    budget.admit(self.message.DESCRIPTOR, data)
                try:
                    self.message.MergeFromString(data)
                except DecodeError:
                    raise DamagedError(f"{self.place}: {field} is not a list of numbers") from None


@dataclass(eq=False)
class Outline(Generic[M]):
    message: M
    holders: list[Holder]  # in file order


class _Route:
    """What to do with the fields of one message type, by their tags."""

    def __init__(self) -> None:
        self.inner: dict[int, tuple[str, bool, _Route]] = {}  # name, repeated, where it leads
        self.payloads: dict[int, tuple[str, bool]] = {}  # name, whether elements have tags

    @cached_property
    def tag_start(self) -> re.Pattern[bytes]:
        """Matches the first byte of any tag in `inner`, even of one written with spare bytes."""
        firsts = bytes(tag & 0x7F | more for tag in self.inner for more in (0, 0x80))
        return re.compile(b"[%b]" % re.escape(firsts))


class Schema(Generic[M]):
    """A root message type and its payload fields, given by full name."""

    def __init__(self, root: type[M], payload_fields: Collection[str]) -> None:
        self.root = root
        types = reachable_types(root.DESCRIPTOR)
        routes = {name: _Route() for name in types}
        for full_name in payload_fields:
            owner, _, name = full_name.rpartition(".")
            field = types[owner].fields_by_name[name]
            element = _ELEMENT_WIRE_TYPES.get(field.type, VARINT)
            # A list of numbers may come packed or not, whatever its declaration says.
            routes[owner].payloads[field.number << 3 | LEN] = name, False
            routes[owner].payloads[field.number << 3 | element] = name, field.is_repeated
        for name, descriptor in types.items():
            for field in descriptor.fields:
                inner = field.message_type
                if inner and any(routes[each].payloads for each in reachable_types(inner)):
                    step = field.name, field.is_repeated, routes[inner.full_name]
                    routes[name].inner[field.number << 3 | LEN] = step
        self._route = routes[root.DESCRIPTOR.full_name]

    def walk(self, blob: Blob, budget: Budget | None = None) -> Outline[M]:
        """Read everything but the payloads. Raises DamagedError unless it is such a message."""
        budget = budget or Budget()
        walk = _Walk(blob, budget)
        top = _Visit(None, "", None)
        walk.message(top, {}, self._route, 0, blob.size, 0)
        walk.copy_to(blob.size)
        walk.count_to(blob.size)
        outline = bytes(walk.outline)
        walk.outline.clear()
        budget.admit(self.root.DESCRIPTOR, outline)
        try:
            message = self.root.FromString(outline)
        except (DecodeError, UnicodeDecodeError) as error:
            raise DamagedError(f"invalid protobuf: {error}") from None
        top.found = message, ()
        holders = [
            Holder(*found, payloads) for visit, payloads in walk.holders if (found := visit.find())
        ]
        return Outline(message, holders)


@cache
def reachable_types(root: Descriptor) -> dict[str, Descriptor]:
    """Every message type that can occur in a message of this type, by full name."""
    types = {root.full_name: root}
    pending = [root]
    while pending:
        for field in pending.pop().fields:
            if field.message_type and field.message_type.full_name not in types:
                types[field.message_type.full_name] = field.message_type
                pending.append(field.message_type)
    return types


# The fields that the walk has met in one message, by name. For a repeated field, the value is its
# count so far; for a single field, its visit and its own children. A visit points to its parent, so
# storing these in the visit would make a cycle, and keep the outline in memory until a collection.
_Children = dict[str, Any]


@dataclass(eq=False, slots=True)
class _Visit:
    """One message on the way to a holder. A single field that occurs twice is one message."""

    parent: _Visit | None
    field: str
    position: int | None
    payloads: dict[str, list[Run]] | None = None
    found: tuple[Any, tuple[Step, ...]] | None = None

    def find(self) -> tuple[Any, tuple[Step, ...]] | None:
        """The parsed message and its path, unless a later member of a `oneof` displaced it."""
        if self.found is None and self.parent and (above := self.parent.find()):
            parent, path = above
            value = getattr(parent, self.field)
            path += (Step(parent, self.field, self.position),)
            if self.position is None:
                self.found = (value, path) if parent.HasField(self.field) else None
            elif self.position < len(value):
                self.found = value[self.position], path
        return self.found


class _Walk:
    def __init__(self, blob: Blob, budget: Budget) -> None:
        self._budget = budget
        self._count = budget.walked
        self._earlier_bytes = budget.walked.size  # of the model's other records or files
        self.outline = bytearray()
        self.holders: list[tuple[_Visit, dict[str, list[Run]]]] = []
        self._blob = blob
        self._window = b""
        self._base = 0  # the offset of the window
        self._copied = 0  # every byte before this offset is in the outline, or is payload

    def copy_to(self, offset: int) -> None:
        start, base = self._copied, self._base
        if offset <= start:
            return
        size = self._budget.parsed.size + len(self.outline) + offset - start
        limits.enforce(size, self._budget.max_bytes, "bytes outside the tensors")
        held = self._window[start - base : offset - base]
        self.outline += held
        if start + len(held) < offset:
            self.outline += self._blob.read(start + len(held), offset - start - len(held))
        self._copied = offset

    def count_to(self, offset: int) -> None:
        self._count.size = self._earlier_bytes + offset
        self._count.enforce()

    def _move_window(self, at: int) -> None:
        self.count_to(at)
        self.copy_to(at)
        self._window = wire.extended(self._blob, self._window, self._base, at)
        self._base = at

    def message(
        self, visit: _Visit, children: _Children, route: _Route, at: int, end: int, depth: int
    ) -> int:
        """Walk one message, and return how many of its bytes the outline leaves out."""
        limits.enforce(depth, limits.MAX_NESTING, "nested messages")
        count = self._count
        if route.payloads and visit.payloads is None:
            visit.payloads = {}
            self.holders.append((visit, visit.payloads))
            count.tensors += 1
            count.fields += depth  # each holder gets its own copy of the path that leads to it
        dropped = 0
        its_children: _Children
        while at < end:
            window, base = self._window, self._base
            try:
                # Nearly all headers have a tag of one byte, and then one or two bytes.
                tag, length = window[at - base], window[at - base + 1]
                if length < 0x80 and tag in _SHORT_LEN_TAGS:
                    stop = at + 2 + length
                elif length < 0x80 and tag in _SHORT_VARINT_TAGS:
                    stop = at + 2
                elif tag in _SHORT_LEN_TAGS and (high := window[at - base + 2]) < 0x80:
                    length = length & 0x7F | high << 7
                    stop = at + 3 + length
                else:
                    number, wire_type, length, stop = wire.read_field(window, at, base)
                    tag = number << 3 | wire_type
            except IndexError:
                self._move_window(at)
                continue
            if stop > end:
                raise wire.overrun(tag >> 3, at, stop, end)
            count.fields += 1
            if tag in route.inner:
                count.messages += 1
                field, repeated, inner = route.inner[tag]
                position = children.get(field, 0) if repeated else None
                if position is not None:
                    children[field] = position + 1
                if (
                    repeated
                    and not inner.payloads
                    and stop - base <= len(window)
                    and not inner.tag_start.search(window, stop - length - base, stop - base)
                ):  # no byte of this message could start a field that leads to a payload
                    at = stop
                    continue
                header_at = len(self.outline) + at - self._copied  # an offset in the outline
                child, its_children = _Visit(visit, field, position), {}
                if not repeated:
                    child, its_children = children.setdefault(field, (child, its_children))
                removed = self.message(child, its_children, inner, stop - length, stop, depth + 1)
                if removed:  # the header must give the length that is left
                    shorter = wire.header(tag >> 3, length - removed)
                    self.outline[header_at : header_at + stop - length - at] = shorter
                    dropped += removed + stop - length - at - len(shorter)
            elif tag in route.payloads:
                stop = self._payload(visit, route, tag, at, length, stop, end)
                dropped += stop - at
            elif tag & 7 != LEN and stop - base < len(window) and window[stop - base] == tag:
                stop = self._skip_numbers(tag, stop, end)
            at = stop
        return dropped

    def _skip_numbers(self, tag: int, at: int, end: int) -> int:
        """Skip the window's next numbers with this tag. One at a time, a long list is slow."""
        match = wire.numbers_with(tag).match(self._window, at - self._base, end - self._base)
        return self._base + match.end() if match else at

    def _payload(
        self, visit: _Visit, route: _Route, tag: int, at: int, length: int, stop: int, end: int
    ) -> int:
        """Leave the payload field at `at` out of the outline, and return where its run stops."""
        assert visit.payloads is not None
        field, tagged = route.payloads[tag]
        self._budget.runs += 1
        limits.enforce(self._budget.runs, limits.MAX_RUNS, "stretches of payload")
        self.copy_to(at)
        if tagged:
            tag_bytes = wire.read_varint(self._window, at - self._base)[1] - (at - self._base)
            if tag_bytes == len(wire.varint(tag)):  # an over-long tag gets a run of its own
                stop = self._run_end(tag, stop, end, at + _RUN_BYTES)
            held = at >= self._base and stop <= self._base + len(self._window)
            content: Blob = (
                Memory(self._window[at - self._base : stop - self._base])
                if held and stop - at < limits.KIB
                else self._blob.slice(at, stop - at)
            )
            run = Run(content, tag_bytes)
        else:
            run = Run(self._blob.slice(stop - length, length))
        visit.payloads.setdefault(field, []).append(run)
        self._copied = stop
        return stop

    def _run_end(self, tag: int, at: int, end: int, limit: int) -> int:
        """Return where the elements with this tag stop, or the first boundary past the limit."""
        prefix = wire.varint(tag)
        while at < min(end, limit):
            self._copied = at
            try:
                stop = wire.read_field(self._window, at, self._base).end
            except IndexError:
                self._move_window(at)
                continue
            if stop > end or not self._window.startswith(prefix, at - self._base):
                break
            self._count.fields += 1
            at = stop if tag & 7 == LEN else self._skip_numbers(tag, stop, end)
        return at
