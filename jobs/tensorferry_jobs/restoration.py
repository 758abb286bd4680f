"""`restore`: give a store's files back, byte for byte."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Unpack

from tensorferry.errors import RefusedError, SkippedError, UsageError
from tensorferry.storage import Location, Options, Storage, connect
from tensorferry.store.commits import Commit
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store
from tensorferry_jobs.engine.tasks import Task, guarded
from tensorferry_jobs.listing import for_commit, open_whole, selected_commits
from tensorferry_jobs.publishing import Publisher
from tensorferry_jobs.report import Report, Result
from tensorferry_jobs.runs import Run, Shared


def restore(
    store: Location,
    target: Location,
    *,
    as_of: datetime | str | None = None,
    overwrite: bool = False,
    fsync: bool = True,
    store_options: Options = None,
    target_options: Options = None,
    **shared: Unpack[Shared],
) -> Report:
    """Write the files of every model in `store` below `target`, with their times and modes.

    `as_of` picks the revisions that were current at that time. A file appears whole or not at
    all, and a different one that is already there is kept unless `overwrite` is set.
    """
    with Run("restore", shared) as run:
        moment = None if as_of is None else parse_time(as_of)
        root = connect(store, store_options)
        destination = connect(target, target_options, fsync=fsync)
        run.keep_apart(root, destination)
        restoration = _Restoration(open_whole(root), destination, overwrite, run.dry_run)
        if not run.dry_run:
            destination.make_root()
        run.start(root, written=destination)
        return run.record(_results(run, restoration, moment))


def parse_time(value: datetime | str) -> datetime:
    """A time without a zone is local, as it is for `date` and `find`."""
    try:
        moment = datetime.fromisoformat(value.strip().upper()) if isinstance(value, str) else value
        return moment.astimezone()
    except (ValueError, OverflowError):
        raise UsageError(f"{value!r} is not a time like 2026-03-01 or 2026-03-01T14:30Z") from None


@dataclass(slots=True)
class _Choice:
    """A note on the revision that a model is restored from."""

    commit: Commit
    names: list[str]  # of its files
    warnings: Sequence[str] = ()


def _results(run: Run, restoration: _Restoration, moment: datetime | None) -> Iterator[Result]:
    store = restoration.store
    faults: list[Result] = []
    histories = {each[0].key: each for each in store.histories()} if moment else {}
    current = [each[0] for each in histories.values()] if moment else store.current().values()
    simple: list[str] = []  # commits' names, which are smaller than commits

    def choices() -> Iterator[Task]:
        for name, commit in selected_commits(run, store, current, faults):
            if moment or commit.has_data_files:
                call = partial(restoration.choose, histories.get(commit.key, [commit]), moment)
                yield Task(call, [for_commit(name, commit)])
            else:
                simple.append(commit.name)

    chosen: list[_Choice] = []
    too_new: list[Result] = []
    for outcome in run.engine.run(choices()):
        if isinstance(outcome, _Choice):
            chosen.append(outcome)
        else:
            (too_new if outcome.status == "skipped" else faults).append(outcome)
    if too_new and not (chosen or faults):
        raise UsageError(f"no revision is from {moment} or before; `ls --history` gives the times")
    yield from too_new
    yield from faults
    yield from run.engine.run(_tasks(restoration, chosen, simple))


def _tasks(restoration: _Restoration, chosen: list[_Choice], simple: list[str]) -> Iterator[Task]:
    def task(group: Sequence[_Choice]) -> Task:
        commits = [each.commit for each in group]
        results = [for_commit(each.names[0], each.commit) for each in group]
        for result, each in zip(results, group, strict=True):
            result.warnings += each.warnings
        return Task(partial(restoration.run, commits), results, sum(c.size for c in commits))

    data_files = {name for each in chosen for name in each.names[1:]}
    for commit in filter(None, map(Commit.parse, simple)):
        choice = _Choice(commit, [restoration.store.name_of(commit)])
        if choice.names[0] in data_files:
            chosen.append(choice)
        else:
            yield task([choice])
    yield from map(task, _sharing_groups(chosen))


def _sharing_groups(chosen: list[_Choice]) -> Iterator[list[_Choice]]:
    """Group the models that share files, directly or not, so that each file has one writer."""
    users: defaultdict[str, list[_Choice]] = defaultdict(list)
    for choice in chosen:
        for name in choice.names:
            users[name].append(choice)
    grouped: set[str] = set()
    for first in chosen:
        group = [] if first.commit.key in grouped else [first]
        grouped.add(first.commit.key)
        for member in group:
            for other in (user for name in member.names for user in users.pop(name, ())):
                if other.commit.key not in grouped:
                    grouped.add(other.commit.key)
                    group.append(other)
        if group:
            yield group


@dataclass(frozen=True)
class _Restoration:
    """What runs on the workers."""

    store: Store
    target: Storage
    overwrite: bool
    dry_run: bool

    def choose(self, history: list[Commit], moment: datetime | None, _: Result) -> list[_Choice]:
        for commit, later in zip(history, [None, *history], strict=False):
            manifest = self.store.revision(commit).manifest
            if moment is None or datetime.fromisoformat(manifest.time) <= moment:
                pruned = later is not None and later.order[0] > commit.order[0] + 1
                warning = "the revisions after this one were pruned; one may have been current then"
                return [_Choice(commit, [info.name for info in manifest.files], [warning] * pruned)]
        raise SkippedError(f"the store has no revision of it from {moment} or before")

    def run(self, commits: list[Commit], *results: Result) -> Any:
        opened: list[tuple[Revision, Result]] = []
        for commit, result in zip(commits, results, strict=True):
            with guarded(result):
                revision = self.store.revision(commit)
                result.files = list(revision.files)
                opened.append((revision, result))
        conflicts = _conflicts([revision for revision, _ in opened])
        present: set[str] = set()
        for revision, result in opened:
            with guarded(result):
                if revision.name in conflicts:
                    raise RefusedError(conflicts[revision.name])
                self._restore(revision, present, result)
                present.update(revision.files)
        return list(results)

    def _restore(self, revision: Revision, present: set[str], result: Result) -> None:
        publisher = Publisher(
            self.target, self.overwrite, lambda file, there: revision.holds(file.name, there)
        )
        files = [file for name, file in revision.files.items() if name not in present]
        work = publisher.still_to_write(files)
        if revision.manifest.damage:
            result.warnings.append(f"the original was damaged: {revision.manifest.damage}")
        if not work:
            result.end("unchanged", revision.manifest.damage)
        elif self.dry_run:
            result.postpone()
        else:
            result.written_bytes = publisher.publish(work)


def _conflicts(revisions: list[Revision]) -> dict[str, str]:
    """The models that hold different copies of one file, with the cause."""
    holders: defaultdict[str, list[Revision]] = defaultdict(list)
    for revision in revisions:
        for name in revision.files:
            holders[name].append(revision)
    conflicts: dict[str, str] = {}
    for name, (first, *others) in holders.items():
        if not all(first.has_same(name, other) for other in others):
            models = [each.name for each in (first, *others)]
            cause = (
                f"{' and '.join(models)} hold different copies of {name}; "
                "restore them to separate targets with --include"
            )
            conflicts |= dict.fromkeys(models, cause)
    return conflicts
