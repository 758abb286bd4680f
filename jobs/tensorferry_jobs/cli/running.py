"""Run jobs for the command line: one cluster, one report, and a summary of each."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import click

from tensorferry.errors import RunError, UsageError
from tensorferry_jobs import jobs
from tensorferry_jobs.engine.cluster import Cluster
from tensorferry_jobs.report.command import Command
from tensorferry_jobs.report.recorder import Recorder
from tensorferry_jobs.report.results import BAD, Result
from tensorferry_jobs.report.steps import Step
from tensorferry_jobs.report.summary import Summary
from tensorferry_jobs.report.terminal import printable, size_text
from tensorferry_jobs.run.describing import STANDARD_INPUT, step_of
from tensorferry_jobs.run.options import Clustering, Reporting

Call = tuple[str, dict[str, Any]]  # a job's name and its arguments

_KINDS = {"warning": "warnings", "would remove": "plans"}
_CAUSES_SHOWN = 10
_LINES_SHOWN = {"faults": 50, "warnings": 10, "plans": 50}  # of each job; the report has the rest


def run_job(name: str, /, **arguments: Any) -> int:
    shared = [*Clustering.__annotations__, *Reporting.__annotations__, "quiet"]
    settings = {key: arguments.pop(key, None) for key in shared}
    if arguments.get("files_from") == "-":
        arguments["files_from"] = STANDARD_INPUT
    return run_steps([(name, arguments)], settings)


def withdraw_lists(words: Sequence[str]) -> None:
    """Empty the lists of deletable files that a wrong command line or its job file names."""
    from tensorferry_jobs.jobfile import deletable_lists
    from tensorferry_jobs.outputs.deletable import withdraw_list

    split = [
        part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    values = dict(pairwise(split))
    if words[0] == "verify" and "--deletable" in values:
        withdraw_list(values["--deletable"], values.get("--source"))
    for word in split[1:] if words[0] == "run" and "--dry-run" not in words else ():
        for location in deletable_lists(word):
            withdraw_list(location)


def run_steps(
    calls: Sequence[Call],
    settings: dict[str, Any],
    launch: Callable[[], Any] | None = None,
    job_file: Command | None = None,
) -> int:
    quiet = bool(settings.get("quiet"))
    chosen: dict[str, Any] = {"processes": "auto"}
    chosen |= {
        key: settings[key] for key in Clustering.__annotations__ if settings.get(key) is not None
    }
    dashboard = sys.stderr.isatty() and not quiet
    preload = [jobs.module_of(name) for name, _ in calls]
    cluster = Cluster(**chosen, launch=launch, dashboard=dashboard, preload=preload)
    own = {} if job_file else settings  # a job file's settings belong to none of its steps
    steps = [step_of(jobs.function_of(name), arguments | own) for name, arguments in calls]
    summary = Summary(steps, job_file)
    report = _Printer(summary, settings.get("report"), settings.get("html"), quiet)
    with closing(cluster), closing(report):
        for step, (name, arguments) in zip(steps, calls, strict=True):
            job = jobs.function_of(name)
            summary.start(step)
            try:
                job(**{"quiet": quiet} | arguments, client=cluster, report=report)
            except UsageError as error:
                goes_on = step.number > 1 and arguments.get("dry_run")
                summary.end(error, "not planned" if goes_on else "stopped")
                if step.number == 1:
                    raise
                if not goes_on:  # the earlier steps did work, so not exit code 2
                    raise RunError(f"step {step.number} ({name}): {error}") from None
                _say(printable(f"{name}: cannot be planned before the steps above: {error}"))
            except BaseException as error:
                summary.end(error)
                report.summarise(step)
                raise
            else:
                summary.end()
                report.summarise(step)
    report.conclude()
    return 0 if report.ok else 1


class _Printer(Recorder):
    """Prints what went wrong as it happens, and each step's totals at its end."""

    def __init__(
        self, summary: Summary, location: str | None, html: str | None, quiet: bool
    ) -> None:
        super().__init__(summary, location, html)
        self._quiet = quiet
        self._printable: Counter[str] = Counter()  # this step's lines, by kind
        self._skipped: Counter[str] = Counter()  # by cause

    def add(self, result: Result) -> None:
        super().add(result)
        if result.status == "skipped" and not result.pending:
            is_listed = result.error in self._skipped or len(self._skipped) < _CAUSES_SHOWN
            self._skipped[
                str(result.error) if is_listed else "other causes, which --report lists"
            ] += 1
        freed = result.details.get("freed_bytes")
        lines = [("warning", warning) for warning in result.warnings if not self._quiet]
        if result.pending and freed is not None and not self._quiet:
            parts = result.details.get("revisions", [])
            if not parts and "objects" in result.details:
                parts = ["unneeded objects"]
            lines.append(("would remove", ", ".join([*parts, size_text(freed)])))
        if result.status in BAD:
            lines.append((result.status, result.error or ""))
        for label, text in lines:
            kind = _KINDS.get(label, "faults")
            self._printable[kind] += 1
            if self._printable[kind] <= _LINES_SHOWN[kind]:
                cause = text.removeprefix(f"{result.model}: ")
                _say(printable(f"{label}: {result.model}: {cause}"))

    def summarise(self, step: Step) -> None:
        lines, self._printable = self._printable, Counter()
        skipped, self._skipped = self._skipped, Counter()
        tally, finished = step.tally, step.state == "finished"
        if (self._quiet and not lines["faults"]) or not (finished or tally.results):
            return
        if hidden := sum(max(0, lines[kind] - shown) for kind, shown in _LINES_SHOWN.items()):
            _say(f"... and {hidden:,} more, which --report lists")
        for cause, count in () if self._quiet else skipped.most_common():
            _say(printable(f"skipped {count:,}: {cause}"))
        # Workers report a whole batch at once, so a stop loses the results of those under way.
        counts = (
            f"{step.job}: {tally}" if finished else f"{step.job} (unfinished): at least {tally}"
        )
        _say(f"{counts} | {step.amounts} | {step.seconds:.1f} s")
        # On standard error, so that scripts still find the summary on the last line.
        if step.job == "delete-originals" and tally.counts["to do"]:
            _say("  nothing was deleted; that needs --yes, and no --dry-run", err=True)
        if step.job == "forget" and tally.rewritten:
            _say(
                f"  {tally.rewritten:,} of those only shared tensors, and stay in the store",
                err=True,
            )
        if tally.waiting:
            _say("  a `prune` after the grace period (--grace, 7d by default) frees that", err=True)
        for layout, cost in tally.estimates():
            _say(f"  {layout + ':':<8} {cost}", err=True)

    def conclude(self) -> None:
        """Several steps' lines count a model once each. So end with the page's heading."""
        tone, text = self.summary.findings()[0]
        is_news = tone not in ("done", "to do") and not (self._quiet and self.ok)
        if is_news and len(self.summary.steps) > 1:
            _say(f"run: {text}")


def _say(line: str, *, err: bool = False) -> None:
    """Print a line. If standard output is closed or full, the run goes on without it."""
    try:
        click.echo(line, err=err)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
