"""`prune`: the only job that deletes from a store."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Unpack

from tensorferry.errors import CorruptError, RunError, SkippedError, UsageError
from tensorferry.files import FileInfo
from tensorferry.formats.base import LFS_POINTER, is_lfs_pointer
from tensorferry.model import PLAIN
from tensorferry.storage import Location, Options, connect
from tensorferry.storage.temporary import TEMPORARY_PREFIX
from tensorferry.store import keys
from tensorferry.store.commits import COMMITS, MODELS, Commit
from tensorferry.store.root import Store
from tensorferry_jobs.checking import check_parts
from tensorferry_jobs.engine.tasks import Task, now_or_split
from tensorferry_jobs.listing import for_commit, selected_commits
from tensorferry_jobs.report import Report, Result
from tensorferry_jobs.runs import Run, Shared

IDLE_FOR = timedelta(days=7)  # well past the time within which a revision may commit


def prune(
    store: Location,
    *,
    keep: int | None = None,
    store_options: Options = None,
    **shared: Unpack[Shared],
) -> Report:
    """Remove what interrupted runs left a week or more ago, and with `keep`, older revisions.

    A model keeps its newest `keep` revisions and the newest one made from an undamaged source.
    Nothing of its history goes unless its current revision passes verification first.
    """
    if keep is not None and keep < 1:
        raise UsageError(f"--keep {keep} would leave no revision; keep at least 1")
    with Run("prune", shared) as run:
        root = connect(store, store_options)
        pruning = _Pruning(Store.open(root), run.dry_run)
        if not root.real(MODELS).startswith(f"{root.url}/"):
            raise UsageError(f"{root.url}/models is a link, and nothing is deleted through one")
        run.start(root, history=pruning.store)
        return run.record(_results(run, pruning, keep))


def _results(run: Run, pruning: _Pruning, keep: int | None) -> Iterator[Result]:
    store = pruning.store
    committed: set[str] = set()
    surplus: dict[str, list[Commit]] = {}

    def currents() -> Iterator[Commit]:
        for history in store.histories():
            committed.update(commit.group for commit in history)
            sound = [commit for commit in history if not commit.damaged]
            # With a suffix that many formats use, a model that has gone bad is a plain file.
            kept = sound[:1] + [commit for commit in sound if commit.format != PLAIN][:1]
            if old := [commit for commit in history[keep or len(history) :] if commit not in kept]:
                surplus[history[0].key] = old
            yield history[0]

    faults: list[Result] = []
    yield from run.engine.run(
        Task(
            partial(pruning.history, commit, surplus.pop(commit.key)),
            [for_commit(name, commit)],
            commit.size,
        )
        if commit.key in surplus
        else for_commit(name, commit).end("unchanged")
        for name, commit in selected_commits(run, store, currents(), faults)
    )
    yield from faults
    yield from run.engine.run(_abandoned(run, pruning, committed))
    if run.selection.everything and not run.dry_run:
        stale = [each for each in store.listing(COMMITS) if _is_temporary(each) and _is_idle(each)]
        store.storage.remove([each.name for each in stale])


def _abandoned(run: Run, pruning: _Pruning, committed: set[str]) -> Iterator[Task]:
    idle: dict[str, bool] = {}
    for info in pruning.store.listing(MODELS):
        key, at, rest = info.name.partition("@")
        group = f"{key}@{rest.partition('/')[0]}"
        if at and "/" in rest and group not in committed:
            idle[group] = idle.get(group, True) and _is_idle(info)
    if any(idle.values()) and not committed and not pruning.store.storage.has_folder("commits"):
        raise RunError(
            f"{pruning.store.storage.url} has arrays but no commits, so nothing was removed; "
            "put commits/ back if it was moved, or finish a migration first"
        )
    for group in (group for group, is_idle in idle.items() if is_idle):
        key, _, revision = group.removeprefix(MODELS).partition("@")
        name = keys.model_name(key) or key
        if name in run.selection:
            yield Task(partial(pruning.uncommitted, group), [Result(name, revision=revision)])


def _is_idle(info: FileInfo) -> bool:
    """An object whose age is not known is never taken for old."""
    cutoff = time.time() - IDLE_FOR.total_seconds()
    return info.mtime_ns is not None and info.mtime_ns / 1e9 < cutoff


def _is_temporary(info: FileInfo) -> bool:
    return info.name.rpartition("/")[2].startswith(TEMPORARY_PREFIX)


@dataclass(frozen=True)
class _Pruning:
    """What runs on the workers."""

    store: Store
    dry_run: bool

    def history(self, current: Commit, old: list[Commit], result: Result) -> Any:
        try:
            revision = self.store.revision(current)
            if current.format == PLAIN and is_lfs_pointer(revision.open(revision.name)):
                raise SkippedError(f"its older revisions were kept, since it is {LFS_POINTER}")
            if self.dry_run:
                result.details = {"revisions": [commit.revision for commit in old]}
                return [result.postpone()]
            return now_or_split(result, check_parts(revision, {}), partial(self._remove, old))
        except CorruptError as error:
            raise CorruptError(f"{error}; its older revisions were kept") from None

    def _remove(self, old: list[Commit], result: Result, _: list[None]) -> list[Result]:
        freed = 0
        for commit in old:
            # The record goes first: if we stop here, the rest is an uncommitted revision.
            self.store.storage.remove([commit.name])
            freed += self._remove_group(commit.group)
        result.details = {"revisions": [commit.revision for commit in old], "freed_bytes": freed}
        return [result]

    def uncommitted(self, group: str, result: Result) -> list[Result]:
        # Asked again, since the listing that found no commit may be old by now.
        if any(self.store.commits(f"{group.removeprefix(MODELS)}.")):
            return []
        result.details = {"revisions": [result.revision], "uncommitted": True}
        if self.dry_run:
            return [result.postpone()]
        result.details["freed_bytes"] = self._remove_group(group)
        return [result]

    def _remove_group(self, group: str) -> int:
        objects = list(self.store.listing(f"{group}/"))
        names = [each.name for each in objects]
        self.store.storage.remove(names)
        self.store.storage.remove_empty_folders(names)
        return sum(each.size for each in objects)
