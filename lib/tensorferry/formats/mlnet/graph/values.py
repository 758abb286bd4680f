"""The three forms that a column has in the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tensorferry.formats.mlnet.codecs import CODECS, ColumnType
from tensorferry.formats.mlnet.cursor import LARGEST_I32
from tensorferry.formats.mlnet.graph.builder import UnconvertibleError
from tensorferry.formats.mlnet.values import Values

SINGLE, TEXT, BOOLEAN = (ColumnType(CODECS[each]) for each in ("float32", "string", "bool"))
VARYING = (0,)  # the dimensions of a vector whose length varies


def singles(width: int) -> ColumnType:
    return ColumnType(SINGLE.item, (width,))


@dataclass(frozen=True)
class Value:
    """A tensor of shape [batch, width]. A key is an int64 there."""

    name: str
    type: ColumnType
    key_values: Callable[[], Values | None] = lambda: None
    # Whether ML.NET is known to leave its zeros out. Some steps then skip those slots.
    sparse: Literal["no", "partly", "wholly"] = "no"

    def __post_init__(self) -> None:
        if not 0 <= self.type.width <= LARGEST_I32:
            raise UnconvertibleError(f"no column of ML.NET has {self.type.width:,} slots")

    @property
    def element_type(self) -> str:
        return "int64" if self.type.key_count is not None else str(self.type.element_type)

    @property
    def width(self) -> int:
        if not self.type.width:
            raise UnconvertibleError(f"its input is a {self.type}, whose length varies")
        return self.type.width

    def features(self, count: int) -> str:
        """The tensor, which must have this many Single slots."""
        if (self.element_type, self.width) != ("float32", count):
            raise UnconvertibleError(f"it takes {count:,} Single features, not a {self.type}")
        return self.name


@dataclass(frozen=True)
class Keys:
    """A list of keys for each row."""

    items: str
    rows: str  # the row of each key
    type: ColumnType
    # Why the lists may have more keys of 0 than ML.NET's. Only steps that ignore those can go on.
    extra_zeros: str | None = None


@dataclass(frozen=True)
class Texts:
    """A list of texts for each row, taken apart into UTF-16 units."""

    units: str
    owners: str  # the text of each unit
    rows: str  # the row of each text
    type: ColumnType
    # Why the lists may have more texts than ML.NET's. No vocabulary has those texts.
    extra_words: str | None = None


Form = Value | Keys | Texts
