"""The rules, one for each kind of Glow node.

A rule is a function from a node and its operands to its results. The annotation of each parameter
says in what form the operand arrives, so no rule quantizes or casts an index.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, TypeAlias, TypeVar, get_type_hints

from tensorferry.formats.glow.dialects.graph import Value
from tensorferry.formats.glow.dialects.operands import Operand


class Role(Enum):
    NUMBER = auto()  # its meaning: float32 or float64 if it is real, and else int32 or int64
    REAL = auto()  # the same, and it must be real
    INDEX = auto()  # int64
    MASK = auto()  # bool
    MOVED = auto()  # as stored, in one type for all of them; the first result is stored like that
    TABLE = auto()  # untouched, so that rows can be chosen before they are dequantized
    STORED = auto()  # untouched, and no guide to the type of the result
    UNUSED = auto()


Number: TypeAlias = Annotated[Value, Role.NUMBER]
Real: TypeAlias = Annotated[Value, Role.REAL]
Index: TypeAlias = Annotated[Value, Role.INDEX]
Mask: TypeAlias = Annotated[Value, Role.MASK]
Moved: TypeAlias = Annotated[Value, Role.MOVED]
Table: TypeAlias = Annotated[Operand, Role.TABLE]
Stored: TypeAlias = Annotated[Operand, Role.STORED]
Unused: TypeAlias = Annotated[None, Role.UNUSED]

Result: TypeAlias = Value | Operand
Lower = TypeVar("Lower", bound=Callable[..., Result | tuple[Result, ...]])


class Sandwich(Enum):
    """What the plain writer does to the Transposes round a channels-last node."""

    MIRRORED = auto()  # removes them, and adds their mirror images where there are none
    REMOVED = auto()  # removes the one before, and any after
    REMOVED_BEFORE = auto()


@dataclass(frozen=True)
class Plain:
    """How the plain writer spells a kind. Attributes match whatever their case and underscores."""

    op_types: tuple[str, ...] = ()  # if not the name of the kind
    when: Callable[[Mapping[str, Any]], bool] | None = None  # where kinds share an op_type
    renamed: Mapping[str, str] = field(default_factory=dict)  # attribute: what it is written as
    omitted: Mapping[str, Any] = field(default_factory=dict)  # attribute: its value if absent
    # What is not written, with the default that may be assumed, or None if there is no such thing.
    lost: Mapping[str, Any] = field(default_factory=dict)
    constants: tuple[str, ...] = ()  # attributes that are written as further operands
    loose: tuple[str, ...] = ()  # attributes that are written as initializers that nothing reads
    broadcasts: bool = False  # a Broadcast before it is removed
    first_results: bool = False  # its operands always name result 0 of their nodes
    sandwich: Sandwich | None = None
    sandwiched: int = 1  # how many of its operands are channels-last


@dataclass(frozen=True)
class Rule:
    kind: str
    lower: Callable[..., Any]
    roles: tuple[Role, ...]
    variadic: bool  # the last role repeats
    results: int
    elementwise: bool  # its operands and its result have one shape
    lists: tuple[str, ...]  # the attributes in which old files name variadic operands
    limits: str  # what is refused, for the manual
    plain: Plain | None  # None if the plain writer cannot write it

    def role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]

    def used_roles(self, count: int) -> list[Role]:
        """The roles of `count` operands, from which the unused ones were left out."""
        used: list[Role] = [role for role in self.roles if role != Role.UNUSED]
        return used + used[-1:] * (count - len(used))


RULES: dict[str, Rule] = {}
REFUSED: dict[str, str] = {}  # kind: why
IGNORED: dict[str, str] = {}  # kind: why it can be left out

_AS_NAMED = Plain()


def rule(
    kind: str,
    *,
    results: int = 1,
    elementwise: bool = False,
    lists: tuple[str, ...] = (),
    limits: str = "",
    plain: Plain | None = _AS_NAMED,
) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        assert kind not in RULES, kind
        hints = get_type_hints(lower, include_extras=True)
        _, *parameters = inspect.signature(lower).parameters.values()
        roles = tuple(hints[each.name].__metadata__[0] for each in parameters)
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        RULES[kind] = Rule(kind, lower, roles, variadic, results, elementwise, lists, limits, plain)
        return lower

    return register
