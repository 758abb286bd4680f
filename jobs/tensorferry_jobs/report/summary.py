"""A whole run: its steps, and the few findings that say how it went."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tensorferry.errors import TensorferryError
from tensorferry_jobs.report.census import TROUBLES, Census
from tensorferry_jobs.report.command import Command, Word
from tensorferry_jobs.report.results import BAD, Result
from tensorferry_jobs.report.steps import State, Step
from tensorferry_jobs.report.tally import labels_of

# A reader takes these jobs to cover every model. For the others, a skip is an everyday thing.
_MEANT_FOR_ALL = ("migrate", "verify", "restore", "copy")


class Finding(NamedTuple):
    tone: Literal["failed", "damaged", "warning", "to do", "done"]  # the label whose colour it has
    text: str


class Entry(NamedTuple):
    """A result, and where it stands in its run."""

    result: Result
    step: Step
    labels: tuple[str, ...]
    model: int | None  # its number in the census, if it is in trouble


class Summary:
    def __init__(self, steps: Sequence[Step], job_file: Command | None = None) -> None:
        """`job_file` is the `run` command that has these steps, if they are those of a job file."""
        self.steps, self.job_file = steps, job_file
        for number, step in enumerate(steps, start=1):
            step.number = number
        self.step = steps[0]  # the one that is running, or ran last
        self.census = Census()
        self.is_piped = False  # whether the JSON Lines cannot be read again
        self._step_began = 0.0

    def start(self, step: Step) -> None:
        self.step, step.state, self._step_began = step, "running", time.monotonic()

    def add(self, result: Result) -> Entry:
        step, labels = self.step, labels_of(result)
        step.tally.add(result, labels)
        model = self.census.add(step, result, labels[0]) if labels[0] in TROUBLES else None
        return Entry(result, step, labels, model)

    def end(self, error: BaseException | None = None, state: State = "stopped") -> None:
        """End the step that is running, if one is. `state` is the step's if it ends in an error."""
        step = self.step
        if step.state == "running":
            step.state = state if error else "finished"
            step.seconds = time.monotonic() - self._step_began
            step.cause = _cause_of(error) if error else ""

    @property
    def is_finished(self) -> bool:
        return all(step.state in ("finished", "not planned") for step in self.steps)

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def report(self) -> Word | None:
        """The run's JSON Lines, unless they went down a pipe or were not asked for."""
        command = self.job_file or self.step.command
        return None if self.is_piped else next(iter(command.options.get("--report", ())), None)

    def title_of(self, step: Step) -> str:
        return f"Step {step.number} ({step.job})" if len(self.steps) > 1 else step.job

    def findings(self) -> list[Finding]:
        """The gravest first. Only a run with no other finding is called good."""
        found = [*self._faults(), *self._gaps()]
        if known := self.census.counts["known damage"]:
            found.append(Finding("damaged", _remark(known, "known damage", found)))
        found += self._plans()
        if warned := sum(step.tally.counts["warning"] for step in self.steps):
            found.append(Finding("warning", _remark(warned, "a warning", found)))
        return found or [Finding("done", self._good_news())]

    def _good_news(self) -> str:
        """It claims no more than the run looked at. Only `verify` reads all that was stored."""
        steps = self.steps
        checks = [step for step in steps if step.job == "verify"]
        has_read = any(not step.is_quick for step in checks)
        news = "Nothing is damaged or failed" if has_read else "Nothing failed"
        if any(step.has_selection for step in steps):
            news += " among the selected models"
        if any(step.is_quick for step in checks):
            news += "; a quick check reads no data"
        skipped = sum(step.tally.counts["skipped"] for step in steps if step.job in _MEANT_FOR_ALL)
        return f"{news}; {skipped:,} skipped" if skipped else news

    def _faults(self) -> Iterator[Finding]:
        if self.step.state == "running":
            yield Finding("failed", "The run is still going, or was killed")
        elif not self.is_finished:
            yield Finding("failed", "The run did not finish")
        counts = self.census.counts
        if bad := [status for status in reversed(BAD) if counts[status]]:
            text = ", ".join(f"{counts[status]:,} {status}" for status in bad)
            yield Finding("failed" if counts["failed"] else "damaged", text)

    def _gaps(self) -> Iterator[Finding]:
        """What leaves the exit code at 0, and still is not what the user hopes for."""
        for step in self.steps:
            tally, title = step.tally, self.title_of(step)
            if step.found_nothing:
                yield Finding("warning", f"{title} found no models")
            elif step.state == "finished" and tally.counts["skipped"] == tally.results:
                yield Finding("warning", f"{title} skipped every model")

    def _plans(self) -> Iterator[Finding]:
        if all(step.dry_run for step in self.steps):
            to_do = sum(step.tally.counts["to do"] for step in self.steps)
            is_whole = all(step.state == "finished" for step in self.steps)
            amount = f"{to_do:,} to do" if to_do else "nothing to do"
            yield Finding("to do", f"A dry run, with {amount}{'' if is_whole else ' so far'}")
            return
        for step in self.steps:
            title, to_do = self.title_of(step), step.tally.counts["to do"]
            if step.dry_run and step.state == "finished":
                amount = f"{to_do:,}" if to_do else "nothing"
                yield Finding("to do", f"{title} was a dry run, with {amount} to do")
            elif to_do:
                yield Finding("to do", f"{title} left {to_do:,} to do")


def _remark(count: int, what: str, graver: list[Finding]) -> str:
    return f"{count:,} with {what}" if graver else f"Nothing failed; {count:,} with {what}"


def _cause_of(error: BaseException) -> str:
    """Only our own messages are known to be free of credentials."""
    if isinstance(error, TensorferryError):
        return str(error)
    if isinstance(error, Exception):
        return f"an unexpected {type(error).__name__} ended it"
    return "it was interrupted or terminated"
