"""Remove from STORE what nothing has needed for a week, and with --keep, old revisions.

Example:
  tensorferry prune models.zarr --keep 2 --dry-run
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Annotated, Unpack

from tensorferry.errors import (
    CorruptError,
    FullError,
    MissingError,
    RefusedError,
    SkippedError,
    UsageError,
)
from tensorferry.formats.base import LFS_POINTER, is_lfs_pointer
from tensorferry.model import PLAIN
from tensorferry.storage import Location, connect
from tensorferry.store import collect
from tensorferry.store.audit import Audit
from tensorferry.store.check import checks_of, cost, run_checks
from tensorferry.store.collect import Garbage
from tensorferry.store.history import surplus
from tensorferry.store.record.commits import Commit
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store
from tensorferry.store.sweep import Sweep
from tensorferry_jobs.engine.tasks import Outcome, Task, now_or_split, parts_of
from tensorferry_jobs.inputs.store_visit import StoreVisit
from tensorferry_jobs.outputs import sweeping
from tensorferry_jobs.report.results import Report, Result, for_commit, merged
from tensorferry_jobs.report.terminal import parse_duration
from tensorferry_jobs.run.options import Option, StorageOptions
from tensorferry_jobs.run.run import Run, Shared

_MODELS_PER_ROUND = 5_000  # whose retirements go into the ledger together


def prune(
    store: Location,
    *,
    keep: Annotated[
        int | None, Option("Keep only this many revisions of a model.", least=1)
    ] = None,
    grace: Annotated[
        str | timedelta,
        Option(
            "How long an object must have been unneeded. Under 4d is safe only while no other "
            "run is writing to the store. [default: 7d]",
            "TIME",
            check=parse_duration,
        ),
    ] = "7d",
    store_options: StorageOptions = None,
    **shared: Unpack[Shared],
) -> Report:
    """Remove what interrupted runs left a week or more ago, and with `keep`, older revisions.

    A model keeps its newest `keep` revisions and its last good one from each disk or endpoint.
    Nothing of its history goes while one of its records is lost, or before its current revision
    has passed verification.
    """
    if keep is not None and keep < 1:
        raise UsageError(f"--keep {keep} would leave no revision; keep at least 1")
    with Run(prune, locals()) as run:
        root = connect(store, store_options)
        period = parse_duration(grace) if isinstance(grace, str) else grace
        opened = Store.open(root, to_change=True)
        collect.check_sweepable(opened)
        pruning = _Pruning(opened, keep, period, run.dry_run)
        sweep = None if opened.layout == "open" else Sweep(opened, period)
        visit = StoreVisit(
            run.selection, opened, sweep.audit if sweep else Audit(opened, thorough=True)
        )
        run.start(root, report_store=opened, commits=True)
        results = (
            _of_compact(run, visit, pruning, sweep) if sweep else _of_open(run, visit, pruning)
        )
        return run.record(_tidying(run, visit.audit, period, results))


def _tidying(
    run: Run, audit: Audit, grace: timedelta, results: Iterator[Result]
) -> Iterator[Result]:
    yield from results
    if run.selection.everything and not run.dry_run:
        collect.tidy(audit, grace)


@dataclass(frozen=True)
class _Surplus:
    """A note on revisions that may go, since their model's current one has verified."""

    result: Result
    garbage: list[Garbage]


def _of_open(run: Run, visit: StoreVisit, pruning: _Pruning) -> Iterator[Result]:
    audit = visit.audit
    # Sweep first, since that needs no room on a disk that is full.
    yield from run.engine.run(
        Task(
            partial(pruning.sweep, [each]),
            [Result(audit.name_of(each.id.key) or each.id.key, revision=each.id.revision)],
        )
        for each in collect.unmarked(audit, pruning.grace)
        if visit.is_selected(each.id.key)
    )
    waiting = collect.waiting(audit, pruning.grace, visit.is_selected)
    yield from visit.reporting(_noting(waiting, visit, _retirements(run, visit, pruning, [])))


def _of_compact(run: Run, visit: StoreVisit, pruning: _Pruning, sweep: Sweep) -> Iterator[Result]:
    retired: list[Commit] = []
    retirements = _retirements(run, visit, pruning, retired)
    results = [each for each in retirements if each.status != "unchanged" or each.warnings]
    if retired:
        sweep = sweep.again(retired if run.dry_run else ())
    results += sweeping.collect(run, sweep, visit.is_selected)
    changed = {each.model: each for each in merged(results)}

    def every_model() -> Iterator[Result]:
        for name, history in visit.histories():
            result = for_commit(name, history[0]).end("unchanged")
            yield from merged([result, changed.pop(name)]) if name in changed else [result]
        yield from changed.values()

    yield from visit.reporting(_noting(sweep.waiting, visit, every_model()))


def _noting(
    waiting: Counter[str], visit: StoreVisit, results: Iterator[Result]
) -> Iterator[Result]:
    """Say what the grace period keeps of each model, even of one that has no revision left."""
    notes = {
        visit.audit.name_of(key) or key: {"waiting_bytes": size}
        for key, size in waiting.items()
        if size and visit.is_selected(key)
    }
    for result in results:
        result.details |= notes.pop(result.model, {})
        yield result
    for name, note in notes.items():
        yield Result(name, details=note).end("skipped", sweeping.NO_REVISION)


def _retirements(
    run: Run, visit: StoreVisit, pruning: _Pruning, retired: list[Commit]
) -> Iterator[Result]:
    """Retire the revisions that --keep leaves over, and add their records to `retired`."""
    if not run.dry_run:
        with suppress(FullError):  # retiring may make room, and any later run enters the rest
            visit.audit.update_ledger()

    def plan(name: str, history: list[Commit]) -> Task[Result | _Surplus] | Result:
        current, result = history[0], for_commit(name, history[0])
        if (
            pruning.keep
            and visit.audit.may_delete_from(current.key)
            and len({commit.number for commit in history}) > pruning.keep
        ):
            editions = visit.audit.histories.unordered(current.key)
            return Task(partial(pruning.find_surplus, history, editions), [result], current.size)
        return result.end("unchanged")

    steps = (plan(*each) for each in visit.histories())
    while batch := list(islice(steps, _MODELS_PER_ROUND)):
        notes: list[_Surplus] = []
        for outcome in run.engine.run(batch):
            if isinstance(outcome, _Surplus):
                notes.append(outcome)
            else:
                yield outcome
        retired += [each.record for note in notes for each in note.garbage if each.record]
        if notes and not run.dry_run:
            collect.retire(visit.audit, [each for note in notes for each in note.garbage])
        yield from run.engine.run(
            Task(partial(pruning.sweep, note.garbage), [note.result]) for note in notes
        )


def _is_pointer(revision: Revision) -> bool:
    return revision.commit.format == PLAIN and is_lfs_pointer(revision.open(revision.name))


@dataclass(frozen=True)
class _Pruning:
    """What runs on the workers."""

    store: Store
    keep: int | None
    grace: timedelta
    dry_run: bool

    def find_surplus(
        self, history: list[Commit], editions: list[Commit], result: Result
    ) -> Outcome[Result | _Surplus]:
        assert self.keep
        try:
            current = self.store.revision(history[0])
            if _is_pointer(current):
                raise SkippedError(f"its older revisions were kept, since it is {LFS_POINTER}")
            revisions = [current, *self._readable(history[1:], result)]
            old = surplus(revisions, self.keep, _is_pointer)
            kept = (each.commit for each in revisions if each.commit not in old)
            if not history[0].size and (full := next((c for c in kept if c.size), None)):
                result.warnings.append(f"it is empty, so revision {full.revision} was kept")
            if not old:
                return [result.end("unchanged")]
            checks = [] if self.dry_run else checks_of(current, {})
            parts = parts_of(run_checks, checks, cost, current.commit.size)
            going = {commit.revision for commit in old}
            records = sorted(
                (c for c in editions if c.revision in going), key=lambda c: c.order, reverse=True
            )
            return now_or_split(result, parts, partial(_note_surplus, records))
        except CorruptError as error:
            raise CorruptError(f"{error}; its older revisions were kept") from None

    def _readable(self, commits: list[Commit], result: Result) -> Iterator[Revision]:
        for commit in commits:
            try:
                yield self.store.revision(commit)
            except MissingError:  # another `prune` has retired it
                continue
            except (CorruptError, RefusedError) as error:
                result.warnings.append(f"{error}; it was kept, so run `tensorferry repair`")

    def sweep(self, garbage: list[Garbage], result: Result) -> list[Result]:
        freed = [
            collect.sweep(self.store, each, self.grace, dry_run=self.dry_run) for each in garbage
        ]
        if None in freed:
            return []
        revisions = list(dict.fromkeys(each.id.revision for each in garbage))
        result.details = {"revisions": revisions, "freed_bytes": sum(filter(None, freed))}
        if not garbage[0].record:
            result.details["uncommitted"] = True
        return [result.postpone() if self.dry_run else result]


def _note_surplus(commits: list[Commit], result: Result, _: list[None]) -> list[_Surplus]:
    return [_Surplus(result, [Garbage(commit.id, commit) for commit in commits])]
