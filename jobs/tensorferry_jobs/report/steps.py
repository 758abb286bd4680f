"""A step of a run: what it was asked to do, and how far it got. A plain command is one step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tensorferry_jobs.report.command import Command, Word
from tensorferry_jobs.report.tally import Tally
from tensorferry_jobs.report.terminal import counted, size_text

# A step of a dry run is "not planned" if it needs what an earlier step would have written.
State = Literal["not run", "running", "finished", "stopped", "not planned"]

SELECTING = ("--include", "--exclude", "--files-from")


@dataclass(frozen=True)
class Place:
    """A source, a store or a target. It holds no credential, and two spellings of it are equal."""

    address: str  # with links resolved
    settings: tuple[str, ...]  # its harmless storage options, which may name another endpoint
    shown: str = field(compare=False)
    word: Word = field(compare=False)  # how a command names it
    options: tuple[Word, ...] = field(compare=False)  # all its storage options, for a command


@dataclass(eq=False)
class Step:
    command: Command
    places: Mapping[str, Place]  # by role: "source", "store" or "target"
    dry_run: bool = False  # also true of a job that waits for --yes
    prefix: str = ""  # the folder, with its slash, that stored names have and reported names lack
    source_is_store: bool = False  # `export` and `scrub` read either, and say which
    number: int = 1
    state: State = "not run"
    cause: str = ""  # why it stopped, or could not be planned
    seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)

    @property
    def job(self) -> str:
        return self.command.name

    @property
    def has_selection(self) -> bool:
        return any(flag in self.command.options for flag in (*SELECTING, "--slice"))

    @property
    def is_quick(self) -> bool:
        return "--quick" in self.command.options

    @property
    def amounts(self) -> str:
        tally = self.tally
        subjects, models = counted(tally.files, "file"), counted(tally.results, "model")
        if self.job == "prune":  # it touches no file of a source
            subjects = models
        elif tally.files > tally.results and self.job != "delete-originals":
            subjects = f"{models} in {subjects}"
        parts = [subjects, size_text(tally.size)]
        if tally.written:
            parts.append(f"{size_text(tally.written)} written")
        if tally.freed:
            parts.append(f"{size_text(tally.freed)} {'to be freed' if self.dry_run else 'freed'}")
        if tally.waiting:
            parts.append(f"{size_text(tally.waiting)} kept for the grace period")
        return ", ".join(parts)

    @property
    def found_nothing(self) -> bool:
        return self.state == "finished" and not self.tally.results
