"""The three things that are done with a layout: read, write and scrub.

A layout is a function that names a component's fields in order, through a `Body`. Each call gives
back the field's value, in all three cases, so later fields can depend on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from tensorferry.blob import Blob, join
from tensorferry.errors import DamagedError
from tensorferry.formats.base import inside
from tensorferry.formats.mlnet.component import Component, Fields
from tensorferry.formats.mlnet.cursor import MAX_ROWS, Cursor, i32
from tensorferry.formats.mlnet.keyfile import Version
from tensorferry.formats.mlnet.loading import ITEM_BYTES, charge
from tensorferry.formats.mlnet.values import Filler

T = TypeVar("T")


class Source(Cursor):
    def __init__(self, blob: Blob, strings: Sequence[str], no_values: bool) -> None:
        super().__init__(blob)
        self.strings = strings
        self.no_values = no_values  # scrubbed with `empty`: only the values' counts are stored


class Sink:
    def __init__(self, strings: dict[str, int]) -> None:
        self.strings = strings  # the string table: each string's id, in order of first use
        self._parts: list[Blob | bytes] = []
        self._pending = bytearray()

    def add(self, *parts: Blob | bytes | None) -> None:
        for part in parts:
            if isinstance(part, bytes):
                self._pending += part
            elif part is not None:
                self._parts += [bytes(self._pending), part]
                self._pending.clear()

    def string_id(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))

    def blob(self) -> Blob:
        return join([*self._parts, bytes(self._pending)])


class Kind(ABC, Generic[T]):
    """How one sort of value is encoded, and what a scrub leaves of it."""

    @abstractmethod
    def read(self, source: Source) -> T: ...

    @abstractmethod
    def write(self, value: T, sink: Sink) -> None: ...

    @abstractmethod
    def scrub(self, value: T, filler: Filler) -> T: ...

    def summary(self, value: T) -> Any:
        """What `show` may print of a value, as JSON. It must give away nothing learned."""
        return None


StandIn = Callable[[Filler], T] | None


class Body(ABC):
    def __init__(self, version: Version, fields: Fields) -> None:
        self.version = version
        self.fields = fields  # the component's, or inside `rows` those of the current row

    @abstractmethod
    def field(self, name: str, kind: Kind[T], stand_in: StandIn[T] = None) -> T:
        """The next field. A scrub uses `stand_in`, if there is one, in place of `kind.scrub`."""

    @abstractmethod
    def entry(self, name: str, kind: Kind[Any], *, optional: bool = False) -> None:
        """A side entry: another file in the component's folder."""

    @abstractmethod
    def has(self, name: str, evidence: Callable[[int], bool]) -> bool:
        """Whether an optional field is there. A reader gives `evidence` the count of bytes left."""

    @abstractmethod
    def _list(self, name: str) -> None:
        """The count before a list of rows."""

    def shown(self, name: str, kind: Kind[T]) -> T:
        """A field that `show` prints: a setting, or the count of something learned."""
        return self.field(name, kind)

    def children(self, *names: str) -> None:  # noqa: B027
        """Name the components that must lie below this one. Only a reader checks them."""

    def fault(self, cause: str) -> None:  # noqa: B027
        """Report damage that leaves the fields readable. Only a reader records it."""

    def rows(self, name: str) -> Iterator[int]:
        """An i32 count, then that many rows. Inside the loop, fields belong to the row."""
        self._list(name)
        return self.rows_again(name)

    def rows_again(self, name: str) -> Iterator[int]:
        """More fields for each row of an earlier list."""
        outer = self.fields
        for index, row in enumerate(outer[name]):
            self.fields = row
            yield index
        self.fields = outer


class Reader(Body):
    def __init__(self, component: Component, version: Version, source: Source) -> None:
        super().__init__(version, {})
        self._component = component
        self._source = source
        self._top = self.fields
        self.faults: list[str] = []
        self.entries_read: list[str] = []
        self.settings: Fields = {}  # the shown fields; for those in rows, a list of their values

    def field(self, name: str, kind: Kind[T], stand_in: StandIn[T] = None) -> T:
        with inside(name.replace("_", " ")):
            value = self.fields[name] = kind.read(self._source)
        return value

    def shown(self, name: str, kind: Kind[T]) -> T:
        value = self.field(name, kind)
        if self.fields is self._top:
            self.settings[name] = kind.summary(value)
        else:
            self.settings.setdefault(name, []).append(kind.summary(value))
        return value

    def entry(self, name: str, kind: Kind[Any], *, optional: bool = False) -> None:
        if name in self._component.entries:
            blob = self._component.entries[name]
            source = Source(blob, self._source.strings, self._source.no_values)
            try:
                self.fields[name] = kind.read(source)
                source.finish()
            except DamagedError as error:
                raise EntryError(name, str(error)) from None
            self.entries_read.append(name)
        elif not optional:
            raise EntryError(name, "it is absent")

    def has(self, name: str, evidence: Callable[[int], bool]) -> bool:
        return evidence(self._source.left)

    def _list(self, name: str) -> None:
        with inside(name):
            count = self._source.count(1, MAX_ROWS)
            charge(count * ITEM_BYTES)
            self.fields[name] = [{} for _ in range(count)]

    def children(self, *names: str) -> None:
        charge(len(names) * ITEM_BYTES)
        for name in names:
            if name not in self._component.children:
                raise DamagedError(f"its child {name!r} is absent")

    def fault(self, cause: str) -> None:
        self.faults.append(cause)


class EntryError(Exception):
    """Damage in a side entry, and not in the `Model.key` that is being read."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(cause)
        self.name = name


class Writer(Body):
    def __init__(self, version: Version, fields: Fields) -> None:
        super().__init__(version, fields)
        self.sink = Sink({})
        self.entries: dict[str, Blob] = {}

    def field(self, name: str, kind: Kind[T], stand_in: StandIn[T] = None) -> T:
        value: T = self.fields[name]
        kind.write(value, self.sink)
        return value

    def entry(self, name: str, kind: Kind[Any], *, optional: bool = False) -> None:
        if name in self.fields or not optional:
            sink = Sink(self.sink.strings)
            kind.write(self.fields[name], sink)
            self.entries[name] = sink.blob()

    def has(self, name: str, evidence: Callable[[int], bool]) -> bool:
        return name in self.fields

    def _list(self, name: str) -> None:
        self.sink.add(i32(len(self.fields[name])))


class Scrubber(Body):
    """Builds new fields. A value gets there only through its kind's rule, or a stand-in."""

    def __init__(self, version: Version, original: Mapping[str, Any], filler: Filler) -> None:
        super().__init__(version, {})
        self._originals = {id(self.fields): original}  # each row, by the id of its new row
        self._filler = filler

    @property
    def _original(self) -> Mapping[str, Any]:
        return self._originals[id(self.fields)]

    def field(self, name: str, kind: Kind[T], stand_in: StandIn[T] = None) -> T:
        filler = self._filler.at(name)
        original: Any = self._original.get(name)  # None if only a stand-in called for the field
        value = stand_in(filler) if stand_in else kind.scrub(original, filler)
        self.fields[name] = value
        return value

    def entry(self, name: str, kind: Kind[Any], *, optional: bool = False) -> None:
        if name in self._original:
            self.field(name, kind)

    def has(self, name: str, evidence: Callable[[int], bool]) -> bool:
        return name in self._original

    def _list(self, name: str) -> None:
        rows: list[Fields] = [{} for _ in self._original[name]]
        self._originals.update(zip(map(id, rows), self._original[name], strict=True))
        self.fields[name] = rows
