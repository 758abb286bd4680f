"""The kinds of field that hold nothing learned, and that a scrub therefore keeps."""

import math
import struct
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorferry.errors import DamagedError
from tensorferry.formats.mlnet import codecs
from tensorferry.formats.mlnet.body import Kind, Sink, Source
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.cursor import MAX_ROWS, i32, str7
from tensorferry.formats.mlnet.values import Filler

T = TypeVar("T")


class Setting(Kind[T]):
    def scrub(self, value: T, filler: Filler) -> T:
        return value

    def summary(self, value: T) -> Any:
        return value


@dataclass(frozen=True)
class Number(Setting[Any]):
    code: str  # as in the `struct` module
    least: int | None = None
    choices: tuple[int, ...] = ()
    most: int | None = None

    def read(self, source: Source) -> Any:
        value = source.number(self.code)
        if self.least is not None and value < self.least:
            raise DamagedError(f"{value:,} is less than {self.least}")
        if self.most is not None and value > self.most:
            raise DamagedError(f"{value:,} is more than {self.most:,}")
        if self.choices and value not in self.choices:
            raise DamagedError(f"{value:,} is not {' or '.join(map(str, self.choices))}")
        return value

    def write(self, value: Any, sink: Sink) -> None:
        sink.add(struct.pack(f"<{self.code}", value))

    def summary(self, value: Any) -> Any:
        if isinstance(value, float):
            return float(f"{value:.7g}") if math.isfinite(value) else str(value)
        return bool(value) if self.choices == (0, 1) else value


@dataclass(frozen=True)
class Choice(Setting[str]):
    """A number that stands for a word."""

    code: str
    words: tuple[str, ...]  # in the order of their numbers, from 0

    def read(self, source: Source) -> str:
        return self.words[int(Number(self.code, least=0, most=len(self.words) - 1).read(source))]

    def write(self, value: str, sink: Sink) -> None:
        Number(self.code).write(self.words.index(value), sink)


class _String(Setting[str]):
    """A string that is spelled out, and is not in the string table."""

    def read(self, source: Source) -> str:
        return source.text()

    def write(self, value: str, sink: Sink) -> None:
        sink.add(str7(value))


@dataclass(frozen=True)
class Name(Setting[Any]):
    """An index into the string table."""

    nullable: bool = False

    def read(self, source: Source) -> str | None:
        index = source.number("i")
        if index == -1 and self.nullable:
            return None
        if not 0 <= index < len(source.strings):
            raise bad_string_id(index, source)
        return str(source.strings[index])

    def write(self, value: str | None, sink: Sink) -> None:
        sink.add(i32(-1 if value is None else sink.string_id(value)))


def bad_string_id(index: int, source: Source) -> DamagedError:
    return DamagedError(f"bad string id {index:,}: the table has {len(source.strings):,} strings")


@dataclass(frozen=True)
class Many(Setting[list[Any]]):
    item: Setting[Any]
    least: int = 0

    def read(self, source: Source) -> list[Any]:
        count = source.count(1, MAX_ROWS)
        if count < self.least:
            raise DamagedError("the list is empty")
        return [self.item.read(source) for _ in range(count)]

    def write(self, value: list[Any], sink: Sink) -> None:
        sink.add(i32(len(value)))
        for each in value:
            self.item.write(each, sink)

    def scrub(self, value: list[Any], filler: Filler) -> list[Any]:
        return [self.item.scrub(each, filler) for each in value]

    def summary(self, value: list[Any]) -> list[Any]:
        return [self.item.summary(each) for each in value]


class _Aliases(Setting[dict[int, str]]):
    """Names by position, until a position of -1."""

    def read(self, source: Source) -> dict[int, str]:
        return {at: str(NAME.read(source)) for at in iter(lambda: source.number("i"), -1)}

    def write(self, value: dict[int, str], sink: Sink) -> None:
        for position, alias in value.items():
            sink.add(i32(position, sink.string_id(alias)))
        sink.add(i32(-1))


class _Character(Setting[bytes]):
    """One character in UTF-8."""

    def read(self, source: Source) -> bytes:
        first = source.read(1)
        # From each of these first bytes on, one more byte follows.
        return first + source.read(bisect_right((0xC0, 0xE0, 0xF0), first[0]))

    def write(self, value: bytes, sink: Sink) -> None:
        sink.add(value)


class _Type(Setting[ColumnType]):
    def read(self, source: Source) -> ColumnType:
        return codecs.read_type(source)

    def write(self, value: ColumnType, sink: Sink) -> None:
        sink.add(codecs.write_type(value))

    def scrub(self, value: ColumnType, filler: Filler) -> ColumnType:
        return value.scrubbed()


U8, U16, U32, U64 = Number("B"), Number("H"), Number("I"), Number("Q")
I32, I64, F32, F64 = Number("i"), Number("q"), Number("f"), Number("d")
COUNT, POSITIVE = Number("i", least=0), Number("i", least=1)
FLAG = Number("B", choices=(0, 1))
FLOAT_SIZE = Number("i", choices=(4,))
NAME, NAME_OR_NONE = Name(), Name(nullable=True)
NAMES = Many(NAME, least=1)
ALIASES = _Aliases()
CHARACTER = _Character()
STRING = _String()
TYPE = _Type()
