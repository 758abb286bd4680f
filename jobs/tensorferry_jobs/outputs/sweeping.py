"""What `prune` does to a compact store, once it has retired the revisions that are to go."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from tensorferry.files import FileInfo
from tensorferry.store import editions
from tensorferry.store import sweep as sweeps
from tensorferry.store.audit import Audit
from tensorferry.store.editions import Rewrite
from tensorferry.store.root import Store
from tensorferry.store.sweep import Sweep
from tensorferry_jobs.engine.tasks import Task
from tensorferry_jobs.outputs import rewriting
from tensorferry_jobs.report.results import Result
from tensorferry_jobs.run.run import Run

IsSelected = Callable[[str], bool]  # by a model's key

NO_REVISION = "it has no revision, and what is left of it stays for the grace period"


def collect(run: Run, sweep: Sweep, is_selected: IsSelected) -> Iterator[Result]:
    """Finish retirements, rewrite what keeps dead bytes alive, and sweep."""
    if not run.dry_run and (unfinished := sweep.unfinished()):
        yield from rewriting.take_all_out(run, sweep.audit, unfinished)
        sweep = sweep.again()
    if not sweep.may_run:
        return
    faults = rewriting.mark(run, sweep)
    work = {
        commit: Rewrite(units)
        for commit, units in sweep.to_rewrite(mostly_dead=True).items()
        if is_selected(commit.key)
    }
    yield from rewriting.rewrite(run, sweep.audit, work) if work else ()
    if not run.dry_run and (work or any(editions.outdated(sweep.audit))):
        yield from rewriting.retire_lower_editions(run, Audit(sweep.audit.store), is_selected)
        sweep = sweep.again()
        faults = rewriting.mark(run, sweep)
    yield from faults
    if sweep.may_run and not faults:
        yield from _sweep(run, sweep, is_selected)


def _sweep(run: Run, sweep: Sweep, is_selected: IsSelected) -> Iterator[Result]:
    audit = sweep.audit

    def task(key: str, objects: list[FileInfo]) -> Task[Result]:
        call = partial(_remove, audit.store, objects, run.dry_run)
        return Task(call, [Result(audit.name_of(key) or key)])

    is_complete = True
    garbage = (task(key, objects) for key, objects in sweep.garbage(is_selected))
    for result in run.engine.run(garbage):
        is_complete &= result.status != "failed"
        yield result
    expired = sweep.expired(may_go=is_complete and run.selection.everything)
    yield from run.engine.run(task(key, objects) for key, objects in expired)
    for key, left in sweep.condemned_left.items():
        warning = (
            f"forgotten models still have bytes in {left:,} of its objects; "
            "run `prune` again once the grace period has passed"
        )
        result = Result(audit.name_of(key) or key, warnings=[warning])
        yield (
            result.end("unchanged")
            if key in audit.histories
            else result.end("skipped", NO_REVISION)
        )


def _remove(store: Store, objects: list[FileInfo], dry_run: bool, result: Result) -> list[Result]:
    result.details = {
        "objects": [each.name for each in objects],
        "freed_bytes": sum(each.size for each in objects),
    }
    if dry_run:
        return [result.postpone()]
    sweeps.remove(store, objects)
    return [result]
