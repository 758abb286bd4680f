"""Write the files in STORE below TARGET, byte for byte.

Example:
  tensorferry restore models.zarr restored/ --include 'vision/*'
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Unpack

from tensorferry.errors import UsageError
from tensorferry.files import FileInfo
from tensorferry.storage import Location, Storage, connect
from tensorferry.store.cold import keys_to_restore
from tensorferry.store.record.commits import Commit
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store
from tensorferry.times import parse_time
from tensorferry_jobs.engine.tasks import Task, guarded
from tensorferry_jobs.inputs.source_visit import holds_store
from tensorferry_jobs.inputs.store_visit import StoreVisit
from tensorferry_jobs.outputs import clashes
from tensorferry_jobs.outputs.publishing import Publisher
from tensorferry_jobs.outputs.restore_plan import (
    damage_warnings,
    give_way,
    plan_restore,
    result_for,
)
from tensorferry_jobs.outputs.thawing import must_wait
from tensorferry_jobs.report.results import Report, Result, for_commit
from tensorferry_jobs.run.options import Fsync, Option, Overwrite, StorageOptions, Thaw
from tensorferry_jobs.run.run import Run, Shared


def restore(
    store: Location,
    target: Location,
    *,
    as_of: Annotated[
        datetime | str | None,
        Option("The store as it was then, as 2026-03-01T14:30Z.", "TIME", check=parse_time),
    ] = None,
    links: Annotated[
        bool, Option("Make a file that was a link a link again, if that stays inside TARGET.")
    ] = False,
    thaw: Thaw = False,
    overwrite: Overwrite = False,
    fsync: Fsync = True,
    store_options: StorageOptions = None,
    target_options: StorageOptions = None,
    **shared: Unpack[Shared],
) -> Report:
    """Write the files of every model in `store` below `target`, with their times and modes.

    `as_of` picks the revisions that were current at that time. A file appears whole or not at
    all, and a different one that is already there is kept unless `overwrite` is set.
    With `thaw`, a model that needs cold objects is `failed` until the service has thawed them.
    """
    with Run(restore, locals()) as run:
        moment = None if as_of is None else parse_time(as_of)
        root = connect(store, store_options)
        destination = connect(target, target_options, fsync=fsync)
        if links and destination.remote:
            raise UsageError(f"--links needs a local folder, and {destination.url} is none")
        run.keep_apart(root, destination)
        visit = StoreVisit(run.selection, Store.open(root), pins=True)
        if holds_store(destination):
            raise UsageError(
                f"{destination.url} is a store; name a folder for files, or use `copy`"
            )
        run.selection.check_any_of(visit.names())
        restoration = _Restoration(visit.store, destination, overwrite, run.dry_run, links, thaw)
        if not run.dry_run:
            destination.make_root()
        run.start(root, written=destination)
        return run.record(visit.reporting(_results(run, visit, restoration, moment)))


def _results(
    run: Run, visit: StoreVisit, restoration: _Restoration, moment: datetime | None
) -> Iterator[Result]:
    store = visit.store
    histories = visit.histories(even_if_lost=moment is not None)
    to_disk = not restoration.target.remote
    planned = plan_restore(
        run.engine, store, histories, to_disk=to_disk, moment=moment, lost=visit.audit.lost
    )
    yield from planned.left_out

    def task(
        commits: Sequence[Commit], results: Sequence[Result], last: bool = False
    ) -> Task[_Given]:
        call = partial(restoration.run, commits, last)
        return Task(call, results, 0 if last else sum(each.size for each in commits))

    def tasks() -> Iterator[Task[_Given]]:
        for commit in planned.alone:
            yield task([commit], [for_commit(store.name_of(commit), commit)])
        for group in planned.groups:
            yield task([each.commit for each in group], [*map(result_for, group)])

    later: list[Task[_Given]] = []
    for plan in (tasks(), later):
        for outcome in run.engine.run(plan):
            if isinstance(outcome, _HasLinks):
                later.append(task(outcome.commits, outcome.results, last=True))
            else:
                yield outcome


@dataclass
class _HasLinks:
    """A note on some models that wait until the files that they link to are there."""

    commits: Sequence[Commit]
    results: Sequence[Result]


_Given = Result | _HasLinks


@dataclass(frozen=True)
class _Restoration:
    """What runs on the workers."""

    store: Store
    target: Storage
    overwrite: bool
    dry_run: bool
    links: bool
    thaw: bool

    def run(self, commits: Sequence[Commit], last: bool, *results: Result) -> list[_Given]:
        opened: list[tuple[Revision, Result]] = []
        for commit, result in zip(commits, results, strict=True):
            with guarded(result):
                opened.append((self.store.revision(commit), result))
        infos = (info for revision, _ in opened for info in revision.manifest.files)
        if not last and any(map(self._waits, infos)):
            return [_HasLinks(commits, results)]
        if self.thaw and opened and self._is_thawing(opened):
            return list(results)
        displaced = clashes.copy_clashes([revision for revision, _ in opened])
        present: set[str] = set()
        for revision, result in opened:
            if revision.name in displaced:
                give_way(result, displaced[revision.name])
                continue
            with guarded(result):
                self._restore(revision, present, result)
                present.update(revision.files)
        return list(results)

    def _is_thawing(self, opened: Sequence[tuple[Revision, Result]]) -> bool:
        """Models that share files wait together, since their copies may have to be compared."""
        (first, _), *others = opened
        if not (others or self._publisher(first).still_to_write(list(first.files.values()))):
            return False
        keys = (key for revision, _ in opened for key in keys_to_restore(revision))
        return must_wait(self.store, keys, *(each for _, each in opened), dry_run=self.dry_run)

    def _waits(self, info: FileInfo) -> bool:
        if self.links and info.link:
            return True
        # A link that is in the target may have the right bytes only until its file is replaced.
        may_change = self.overwrite and not self.target.remote
        return may_change and os.path.islink(f"{self.target.url}/{info.name}")

    def _publisher(self, revision: Revision) -> Publisher:
        return Publisher(
            self.target,
            self.overwrite,
            lambda file, there: revision.holds(file.name, there),
            self.links,
        )

    def _restore(self, revision: Revision, present: set[str], result: Result) -> None:
        publisher = self._publisher(revision)
        files = [file for name, file in revision.files.items() if name not in present]
        work = publisher.still_to_write(files)
        result.warnings += damage_warnings(revision)
        if not work:
            result.end("unchanged", revision.manifest.damage)
        elif self.dry_run:
            result.postpone()
        else:
            publisher.publish(work, result)
