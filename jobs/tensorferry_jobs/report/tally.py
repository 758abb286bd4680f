"""What one step's results add up to. The terminal and the page both read it, so they agree."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorferry_jobs.report.results import BAD, STATUSES, Result
from tensorferry_jobs.report.terminal import counted, size_text

# The statuses, and three more things that a reader looks for, with the worst first.
LABELS = ("failed", "damaged", "known damage", "warning", "to do", "done", "unchanged", "skipped")

_DAMAGE_WARNING = re.compile(r"(?:the original was damaged|its bytes are stored, but [^:]*): ")


def known_damage(result: Result) -> str | None:
    """The cause of damage that leaves the model's status, and so the exit code, alone."""
    if result.status in BAD:
        return None
    if result.status == "unchanged" and result.error:
        return result.error
    for warning in result.warnings:
        if match := _DAMAGE_WARNING.match(warning):
            return warning[match.end() :]
    return None


def other_warnings(result: Result) -> list[str]:
    """The warnings that are not about known damage."""
    return [warning for warning in result.warnings if not _DAMAGE_WARNING.match(warning)]


def labels_of(result: Result) -> tuple[str, ...]:
    """Those of LABELS that apply, in its order."""
    if not (result.error or result.warnings or result.pending):
        return (result.status,)
    applies = {
        result.status: not (result.pending and result.status == "skipped"),
        "known damage": known_damage(result),
        "warning": other_warnings(result),
        "to do": result.pending,
    }
    return tuple(label for label in LABELS if applies.get(label))


@dataclass(slots=True)
class Tally:
    results: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # by label; a result may have several
    damaged_among: Counter[str] = field(default_factory=Counter)  # known damage, by the last label
    files: int = 0
    size: int = 0
    written: int = 0
    freed: int = 0  # in a dry run, what would be
    waiting: int = 0  # the bytes that `prune` left until the grace period has passed
    rewritten: int = 0  # the models that were stored again, and lost no revision
    pending_bytes: int = 0
    estimate: defaultdict[str, Counter[str]] = field(  # of a dry run, by layout
        default_factory=lambda: defaultdict(Counter)
    )

    def add(self, result: Result, labels: tuple[str, ...]) -> None:
        self.results += 1
        for label in labels:
            self.counts[label] += 1
        if "known damage" in labels:
            self.damaged_among[labels[-1]] += 1
        self.files += len(result.files)
        self.size += result.bytes
        self.written += result.written_bytes
        freed = result.details.get("freed_bytes")
        self.freed += freed or 0
        self.waiting += result.details.get("waiting_bytes", 0)
        self.rewritten += "rewritten" in result.details and "revisions" not in result.details
        if result.pending:
            self.pending_bytes += result.bytes if freed is None else freed
        for layout, cost in result.details.get("estimate", {}).items():
            self.estimate[layout].update(cost)

    def estimates(self) -> Iterator[tuple[str, str]]:
        """Each layout, and what the work that a dry run found would cost in it."""
        for layout, cost in self.estimate.items():
            counts = [counted(cost[f"{noun}s"], noun) for noun in ("object", "request")]
            flag = {"compact": " (--compact)", "delta": " (--deltas)"}.get(layout, "")
            yield layout, f"about {size_text(cost['bytes'])}, {', '.join(counts)}{flag}"

    def __str__(self) -> str:
        parts = [self._phrase(label) for label in (*STATUSES, "to do") if self.counts[label]]
        return ", ".join(parts) or "no models found"

    def _phrase(self, label: str) -> str:
        remarks = [size_text(self.pending_bytes)] if label == "to do" else []
        if damaged := self.damaged_among[label]:
            remarks.append(f"{damaged:,} with known damage")
        return f"{self.counts[label]:,} {label}" + (f" ({'; '.join(remarks)})" if remarks else "")
