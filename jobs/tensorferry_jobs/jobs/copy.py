"""Copy the revisions of STORE into TARGET, a second store that may have another layout.

A new TARGET has the layout of STORE, unless an option says otherwise. Nothing is deleted.

Example:
  tensorferry copy models.zarr s3://archive/models.zarr --compact
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Unpack

from tensorferry import formats
from tensorferry.errors import DamagedError, RefusedError
from tensorferry.model import PLAIN, Model
from tensorferry.storage import Location, connect
from tensorferry.store import writer
from tensorferry.store.audit import Audit
from tensorferry.store.cold import keys_to_check
from tensorferry.store.families import is_sketched
from tensorferry.store.lending import Kin
from tensorferry.store.plan import Plan
from tensorferry.store.record.commits import Commit, Committed
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store, is_store
from tensorferry.store.sketch import sketch_of, stored_sketch_of
from tensorferry_jobs.engine.tasks import Outcome, Question, Task
from tensorferry_jobs.inputs.store_visit import StoreVisit
from tensorferry_jobs.outputs.thawing import must_wait
from tensorferry_jobs.report.results import Report, Result, for_commit, merged
from tensorferry_jobs.run import storing
from tensorferry_jobs.run.committing import Committing
from tensorferry_jobs.run.options import (
    Compact,
    Deltas,
    Fsync,
    Option,
    Spelling,
    StorageClass,
    StorageOptions,
    Thaw,
    chosen_layout,
)
from tensorferry_jobs.run.run import Run, Shared


def copy(
    store: Location,
    target: Location,
    *,
    compact: Compact = False,
    deltas: Deltas = False,
    open: Annotated[bool, Option("Make a new store open: an array for each tensor.")] = False,
    current_only: Annotated[bool, Option("Leave out each model's older revisions.")] = False,
    storage_class: StorageClass = None,
    thaw: Thaw = False,
    fsync: Fsync = True,
    store_options: StorageOptions = None,
    target_options: StorageOptions = None,
    **shared: Unpack[Shared],
) -> Report:
    """Store in `target` each revision of `store` that it lacks, with its id, time and origin.

    Every byte is checked against its digest on the way. A plain file that today's readers
    understand gains its arrays. However the run ends, the same call finishes the job.
    """
    layout = chosen_layout({"compact": compact, "deltas": deltas, "open": open})
    with Run(copy, locals()) as run:
        root, destination = (
            connect(store, store_options),
            connect(target, target_options, fsync=fsync),
        )
        run.keep_apart(root, destination)
        visit = StoreVisit(run.selection, Store.open(root))
        run.selection.check_any_of(visit.names())
        if not is_store(destination):
            layout = layout or visit.store.layout
        second = Store.create(destination, layout, storage_class=storage_class, dry_run=run.dry_run)
        run.start(root, written=destination, report_store=second, commits=True)
        committing = Committing(run, Audit(second))
        copying = _Copying(visit.store, second, run.dry_run, thaw)
        outcomes = _outcomes(run, visit, committing.audit, copying, current_only)
        return run.record(visit.reporting(committing.repeats(outcomes)))


def check_together(arguments: Mapping[str, Any], spelled: Spelling) -> None:
    chosen_layout(arguments, spelled)


def _outcomes(
    run: Run, visit: StoreVisit, there: Audit, copying: _Copying, current_only: bool
) -> Iterator[Result | Committed]:
    """Copy the current revisions first, so that no older one is ever current in the target."""
    older: dict[str, list[Commit]] = {}  # by name, the revisions that wait for their current one
    left_out: dict[str, set[int]] = {}  # by key, the numbers that the target is not to have

    def is_wanted(commit: Commit) -> bool:
        lacks = not there.histories.has(commit.key, commit.revision)
        return lacks and not there.is_retired(commit.id._replace(edition=""))

    def task(name: str, commit: Commit) -> Task[Result | Committed]:
        call, result = partial(copying.run, commit), for_commit(name, commit)
        return Task(partial(call, True), [result], commit.size, partial(call, False))

    def copied(work: Iterable[tuple[str, Commit] | Result]) -> Iterator[Result | Committed]:
        """Big plain files go last. One can borrow from a model's data file, but not the reverse."""
        last: list[tuple[str, Commit]] = []

        def first() -> Iterator[Task[Result | Committed] | Result]:
            for each in work:
                if isinstance(each, Result):
                    yield each
                elif _is_big_plain(each[1]):
                    last.append(each)
                else:
                    yield task(*each)

        yield from run.engine.run(first())
        yield from run.engine.run(task(*each) for each in last)

    def currents() -> Iterator[tuple[str, Commit] | Result]:
        for name, (current, *rest) in visit.histories():
            result, wanted = for_commit(name, current), [] if current_only else rest
            if refusal := _refusal(there, current, rest):
                yield result.end("failed", refusal)
                continue
            numbers = visit.audit.numbers(current.key) - {
                each.number for each in (current, *wanted)
            }
            if numbers := numbers - there.numbers(current.key):
                left_out[current.key] = numbers
            if wanted := list(filter(is_wanted, wanted)):
                older[name] = wanted
            if is_wanted(current):
                yield name, current
            elif there.histories.has(current.key, current.revision):
                yield result.end("unchanged")
            else:
                older.pop(name, None)
                yield result.end("skipped", "its current revision was retired in the target")

    unfinished: list[Result] = []
    for outcome in copied(currents()):
        if isinstance(outcome, Result) and outcome.model in older and outcome.status != "failed":
            unfinished.append(outcome)
        else:
            yield outcome
    if not run.dry_run:
        there.ledger.explain_gaps(left_out)
    names = [result.model for result in unfinished]
    for outcome in copied((name, commit) for name in names for commit in older[name]):
        if isinstance(outcome, Result):
            unfinished.append(outcome)
        else:
            yield outcome
    yield from merged(unfinished)


def _is_big_plain(commit: Commit) -> bool:
    return commit.format == PLAIN and is_sketched(commit)


def _refusal(there: Audit, current: Commit, older: list[Commit]) -> str | None:
    """Two unrelated models of one name must not become revisions of each other."""
    head = there.head(current.key).commit
    related = {(each.job, each.source) for each in (current, *older)}
    if head and (head.job, head.source) not in related:
        return "the target has a model of this name from another source; use another store"
    return None


@dataclass(frozen=True)
class _Copying:
    """What runs on the workers."""

    store: Store
    target: Store
    dry_run: bool
    thaw: bool

    def run(
        self, commit: Commit, may_read: bool, result: Result, answer: Kin | None = None
    ) -> Outcome[Result | Committed]:
        """Without `may_read`, no reader runs, since one has killed its worker."""
        revision = None
        if self.thaw and answer is None:
            revision = self.store.revision(commit)
            if must_wait(self.store, keys_to_check(revision), result, dry_run=self.dry_run):
                return [result]
        result.details = {"copied": [commit.revision], "copied_bytes": commit.size}
        if self.dry_run:
            return [result.postpone()]
        revision = revision or self.store.revision(commit)
        model = _read_again(revision) if may_read else None
        options = revision.manifest.origin["options"]
        # A big plain file is planned afresh, so that it can be cut like a lender's data file.
        planned = model or (revision.model() if _is_big_plain(commit) else None)
        plan = Plan(planned, options.get("inline_below", 0)) if planned else revision.plan()
        layout = self.target.layout
        if answer is None and may_read and layout != "open" and is_sketched(commit):
            return Question(
                sketch_of(plan, layout) if model else stored_sketch_of(revision, layout)
            )
        result.format = model.format if model else commit.format
        spread = commit.size > storing.MODEST_BYTES
        draft, pieces = writer.begin_again(
            self.target, revision, plan, answer or Kin(), model=model, commits_in_own_task=spread
        )
        return storing.store_draft(draft, pieces, result)


def _read_again(revision: Revision) -> Model | None:
    """What today's readers make of a plain file, if that is a sound model in that one file."""
    if revision.commit.format != PLAIN or revision.commit.damaged:
        return None
    with suppress(DamagedError, RefusedError, MemoryError):
        model = formats.locate(revision.open(revision.name), revision)
        if model.format != PLAIN and not model.absent and not formats.checked(model).damage:
            return model
    return None
