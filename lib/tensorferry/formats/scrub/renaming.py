"""Take the values out of the names in which old releases of MindSpore printed them."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from tensorferry.proto.tables import text

REFERENCE = "REF::"  # opens an `op_type` that names a primitive, a function or another node
# Up to release 1.4 a constant's name holds its value in brackets, as in
# `[ValueNode]10(Tensor(shape=[2], dtype=Float32, value= [0.25 0.28])):4`.
_PRINTED = re.compile(r"\((?:.*\)|.*)", re.S)
_PRINTS_VALUE = re.compile(r"\[ValueNode\]|ValueNode_?\d*\(|Tensor\(|value ?=")

Site = tuple[Any, Any]  # a message, and the descriptor of one of its fields


def read(site: Site) -> list[Any]:
    message, descriptor = site
    held = getattr(message, descriptor.name)
    return list(held) if descriptor.is_repeated else [held]


def write(site: Site, items: list[Any]) -> None:
    message, descriptor = site
    if descriptor.is_repeated:
        getattr(message, descriptor.name)[:] = items
    else:
        setattr(message, descriptor.name, items[0])


def prints_value(name: str) -> bool:
    return "(" in name and bool(_PRINTS_VALUE.search(name))


def without_value(name: str | bytes) -> str:
    return _PRINTED.sub("", text(name), count=1)


def rename(names: Iterable[Site], constants: Collection[str] = ()) -> dict[str, str]:
    """Strip printed values from names, keeping them distinct. Return the new names by the old."""
    sites = [(site, [text(each) for each in read(site)]) for site in names]
    present = dict.fromkeys(name.removeprefix(REFERENCE) for _, held in sites for name in held)
    taken = set(present)
    new: dict[str, str] = {}
    for old in present:
        if prints_value(old) or ("(" in old and old in constants):
            name = without_value(old)
            while not name or name in taken:
                name += f"_{len(new)}"
            taken.add(name)
            new[old] = name
    if new:
        both = new | {REFERENCE + old: REFERENCE + name for old, name in new.items()}
        for site, held in sites:
            if not both.keys().isdisjoint(held):
                # The protobuf library reads a name that is not UTF-8, but refuses to be given one.
                renamed = (both.get(name, name) for name in held)
                write(site, [name.encode(errors="backslashreplace").decode() for name in renamed])
    return new
