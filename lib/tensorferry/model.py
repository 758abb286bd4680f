"""A located model: one file, the data files that it refers to, and the tensors in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorferry.files import File
from tensorferry.tensor import Tensor

if TYPE_CHECKING:
    from tensorferry.formats.base import Contents

PLAIN = "plain"  # the format of a file that no reader recognises


@dataclass(eq=False)
class Model:
    name: str
    format: str
    files: Mapping[str, File] = field(repr=False)  # the model's own file comes first
    tensors: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    details: dict[str, Any] = field(default_factory=dict, repr=False)  # JSON
    damage: str | None = None  # why the source could not be read, in whole or in part
    absent: Sequence[str] = field(default=(), repr=False)  # data files that were not there
    contents: Contents | None = field(default=None, repr=False)  # if a reader located it just now

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def keyed(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Key tensors by name, or by alias. Repeats get `#2`, `#3`, never displacing a real name."""
    names = {tensor.name for tensor in tensors}
    repeats: Counter[str] = Counter()
    result: dict[str, Tensor] = {}
    for tensor in tensors:
        key = base = tensor.name or tensor.alias or "unnamed"
        while key in result or (key != tensor.name and key in names):
            repeats[base] += 1
            key = f"{base}#{repeats[base] + 1}"
        result[key] = tensor
    return result
