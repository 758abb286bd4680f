"""The table's rows, in compressed blocks that the page's script inflates only when it needs them.

A block holds one step's rows that have the same labels, so a filter skips whole blocks. A row is a
line of tab-separated fields. `printable` escapes any separator inside a field.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorferry.limits import KIB
from tensorferry_jobs.report.html.effects import deeds_of
from tensorferry_jobs.report.steps import Step
from tensorferry_jobs.report.summary import Entry
from tensorferry_jobs.report.tally import LABELS
from tensorferry_jobs.report.terminal import counted, printable, size_text

PAGE_ROWS = 50

_BLOCK_CHARACTERS = 512 * KIB  # small enough to inflate and search between two keystrokes
_REVISIONS_NAMED = 10


class Block(NamedTuple):
    step: Step
    labels: tuple[str, ...]
    rows: int
    deflated: bytes

    @property
    def text(self) -> str:
        return base64.b64encode(self.deflated).decode()


@dataclass(slots=True)
class _OpenBlock:
    step: Step
    labels: tuple[str, ...]
    lines: list[str] = field(default_factory=list)
    characters: int = 0

    def compressed(self) -> Block:
        deflated = zlib.compress("\n".join(self.lines).encode())
        return Block(self.step, self.labels, len(self.lines), deflated)


class Row(NamedTuple):
    """What a reader without JavaScript sees of a result."""

    block: Block
    sizes: list[int]
    format: str
    notes: list[str]
    model: str


class Rows:
    page_rows = PAGE_ROWS

    def __init__(self) -> None:
        self._open_blocks: dict[tuple[Step, tuple[str, ...]], _OpenBlock] = {}
        self._blocks: list[Block] = []

    def add(self, entry: Entry, causes: Sequence[int]) -> None:
        result = entry.result
        sizes = result.bytes, result.written_bytes, result.details.get("freed_bytes", 0)
        fields = (
            " ".join(map(str, (*sizes, *causes))),
            printable(result.format or ""),
            _listed([*_notes(entry)]),
            printable(result.model),
            _listed(result.files[1:]),
            _listed(result.outputs),
        )
        key = entry.step, entry.labels
        block = self._open_blocks.get(key) or self._open_blocks.setdefault(key, _OpenBlock(*key))
        block.lines.append("\t".join(fields))
        block.characters += len(block.lines[-1])
        if block.characters >= _BLOCK_CHARACTERS:
            self._blocks.append(self._open_blocks.pop(key).compressed())

    def blocks(self) -> list[Block]:
        """The worst labels first."""
        blocks = self._blocks + [each.compressed() for each in self._open_blocks.values()]
        return sorted(blocks, key=lambda block: (LABELS.index(block.labels[0]), block.step.number))

    @staticmethod
    def first_page(blocks: Sequence[Block]) -> list[Row]:
        rows: list[Row] = []
        for block in blocks:
            if len(rows) == PAGE_ROWS:
                break
            for line in (
                zlib.decompress(block.deflated).decode().split("\n")[: PAGE_ROWS - len(rows)]
            ):
                numbers, format_name, notes, model, *_ = line.split("\t")
                sizes = [int(number) for number in numbers.split()[:3]]
                rows.append(Row(block, sizes, format_name, notes.splitlines(), model))
        return rows


def _notes(entry: Entry) -> Iterator[str]:
    result, step = entry.result, entry.step
    if result.error:
        yield result.error.removeprefix(f"{result.model}: ")
    yield from (f"warning: {warning}" for warning in result.warnings if warning != result.error)
    if waiting := result.details.get("waiting_bytes"):
        yield f"{size_text(waiting)} kept for the grace period"
    # Every row of `verify` would say the same.
    for deed, subjects in deeds_of(step, result) if step.job != "verify" else ():
        note = f"{counted(len(subjects), deed.noun)} {deed.planned if step.dry_run else deed.done}"
        is_named = "object" not in deed.noun and len(subjects) <= _REVISIONS_NAMED
        yield f"{note}: {', '.join(subjects)}" if is_named else note


def _listed(texts: Sequence[str]) -> str:
    return "\v".join(map(printable, texts))
