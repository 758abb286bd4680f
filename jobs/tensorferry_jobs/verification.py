"""`verify`: check a store's current revisions, and optionally compare them with their source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from tensorferry.errors import CorruptError, MissingError, RefusedError, UsageError
from tensorferry.files import File, FileInfo
from tensorferry.source import Source
from tensorferry.storage import Location, Options, Storage, connect
from tensorferry.store import keys
from tensorferry.store.commits import Commit, fingerprint
from tensorferry.store.root import Current, Store
from tensorferry_jobs.checking import check_parts
from tensorferry_jobs.deletable import Deletable, emptied_list
from tensorferry_jobs.engine.tasks import Task, now_or_split
from tensorferry_jobs.listing import (
    Claims,
    SourceVisit,
    Unclaimed,
    for_commit,
    for_file,
    not_selected,
    open_whole,
    selected_commits,
)
from tensorferry_jobs.migration import checked_prefix
from tensorferry_jobs.report import Report, Result
from tensorferry_jobs.runs import Run, Shared


def verify(
    store: Location,
    *,
    source: Location | None = None,
    prefix: str | None = None,
    slice: str | None = None,
    deletable: Location | None = None,
    follow_links: bool = False,
    store_options: Options = None,
    source_options: Options = None,
    **shared: Unpack[Shared],
) -> Report:
    """Read every current revision back and check its digests. The store is not written to.

    With `source`, also compare each file there with the store's bytes, and fail those that the
    store lacks. `deletable` then receives the originals that are safe to delete. `slice`, as
    "K/N", takes the K-th of N parts of the models.
    """
    if source is None and (deletable is not None or prefix is not None):
        raise UsageError("--deletable and --prefix need --source")
    if deletable is not None and shared.get("dry_run"):
        raise UsageError("a dry run compares nothing, so it cannot write --deletable")
    root = connect(store, store_options)
    originals = (
        None if source is None else connect(source, source_options, follow_links=follow_links)
    )
    # First, so that no mistake leaves an older list in force.
    listing = emptied_list(deletable, originals) if originals and deletable is not None else None
    safe = Deletable(listing)
    with Run("verify", shared) as run:
        if slice is not None:
            run.selection.take_slice(slice)
        stored = open_whole(root)
        if originals is None:
            run.start(root)
            verification = _Verification(stored, None, "", run.dry_run)
            return run.record(_alone(run, verification, stored.current().values(), {}))
        run.keep_apart(originals, root, *([listing.root] if listing else []))
        files = Source.at(originals, listed=run.selection.names is None)
        current = stored.current()
        if prefix is None:
            prefix = _prefix_of(stored, current, files.storage)
        lead = f"{checked_prefix(prefix)}/" if prefix else ""
        run.start(root, originals)
        verification = _Verification(stored, files.storage, lead, run.dry_run)
        return run.record(_with_source(run, verification, files, current, safe))


def _prefix_of(store: Store, current: Current, source: Storage) -> str:
    """The prefix with which this source was migrated."""
    wanted = fingerprint(source.origin())
    for commit in current.values():
        if (commit.job, commit.source) == ("migrate", wanted):
            with suppress(CorruptError, RefusedError):
                return str(store.revision(commit).manifest.origin["prefix"])
    return ""


def _alone(
    run: Run, verification: _Verification, commits: Iterable[Commit], left: Mapping[str, list[str]]
) -> Iterator[Result]:
    """Check models that the source lacks. Some have `left` data files there, which are compared."""
    faults: list[Result] = []
    selected = selected_commits(run, verification.store, commits, faults, verification.lead)
    tasks = (verification.task(name, commit, left.get(name, ())) for name, commit in selected)
    yield from run.engine.run(tasks)
    yield from faults


def _with_source(
    run: Run, verification: _Verification, source: Source, current: Current, safe: Deletable
) -> Iterator[Result]:
    visit, lead = SourceVisit(run, source, thorough=safe.wanted), verification.lead
    listed = source.only is None and run.selection.names is None
    seen: set[str] = set()

    def plan(files: Iterator[FileInfo]) -> Iterator[Task | Result | Unclaimed]:
        for info in files:
            key = keys.model_key(lead + info.name)
            if key in current:
                seen.add(key)
                yield verification.task(info.name, current[key], None)
            else:
                yield Unclaimed(info)

    def results() -> Iterator[Result]:
        orphans: dict[str, FileInfo] = {}
        for outcome in visit.results(plan, Unclaimed):
            if isinstance(outcome, Unclaimed):
                orphans[lead + outcome.info.name] = outcome.info
            else:
                yield outcome
        # An orphan may be stored with a model that is deleted, or that was not selected.
        left: dict[str, list[str]] = {}
        holders = (
            c for key, c in current.items() if orphans and c.has_data_files and key not in seen
        )
        tasks = (Task(partial(verification.claims, c), [for_commit(c.key, c)]) for c in holders)
        for claims in (each for each in run.engine.run(tasks) if isinstance(each, Claims)):
            held = [orphans.pop(name) for name in claims.names if name in orphans]
            if listed and claims.model.removeprefix(lead) in run.selection:
                left[claims.model] = [lead + info.name for info in held]
            else:
                yield from (not_selected(info, claims.model) for info in held)
        for info in orphans.values():
            yield for_file(info).end(
                "failed", "it is not in the store; run migrate, or pass the --prefix that it has"
            )
        unseen = (commit for key, commit in current.items() if key not in seen)
        for result in _alone(run, verification, unseen, left) if listed else ():
            result.warnings.append("it is not in this source, so only its digests were checked")
            yield result

    for result in results():
        safe.note(result)
        yield result
    safe.write(visit, source.storage, listed=listed, filtered=not run.selection.everything)


@dataclass(frozen=True)
class _Verification:
    """What runs on the workers."""

    store: Store
    source: Storage | None
    lead: str
    dry_run: bool

    def task(self, name: str, commit: Commit, compare: Sequence[str] | None) -> Task | Result:
        """`compare` has the stored names of the files to compare with the source; None is all."""
        result = for_commit(name, commit)
        if self.dry_run and not commit.has_data_files:
            return result.postpone()
        return Task(partial(self._run, commit, compare), [result], commit.size)

    def claims(self, commit: Commit, _: Result) -> list[Claims]:
        name, *data_files = self.store.revision(commit).files
        return [Claims(name, data_files)]

    def _run(self, commit: Commit, compare: Sequence[str] | None, result: Result) -> Any:
        revision = self.store.revision(commit)
        lead = len(self.lead)
        result.files = [name[lead:] if compare is None else name for name in revision.files]
        if self.dry_run:
            return [result.postpone()]
        if revision.manifest.damage:
            result.warnings.append(f"the original was damaged: {revision.manifest.damage}")
        originals: dict[str, File] = {}
        if self.source:
            for name in revision.files if compare is None else compare:
                try:
                    originals[name] = self.source.open(name[lead:])
                except MissingError:
                    result.warnings.append(f"{name[lead:]} is no longer in the source")
            for name in revision.manifest.absent if compare is None else ():
                if self.source.has(name[lead:]):
                    raise RefusedError(f"it was stored without {name[lead:]}; run migrate again")
        compared = [file.info for file in originals.values()]
        return now_or_split(result, check_parts(revision, originals), partial(self._end, compared))

    def _end(self, compared: list[FileInfo], result: Result, _: list[None]) -> list[Result]:
        if compared and self.source:
            for info in compared:  # a big model's first parts were read a while ago
                if self.source.stat(info.name).version != info.version:
                    raise RefusedError(f"{info.name} changed while it was compared; run again")
            result.details["compared"] = [info.name for info in compared]
        return [result]
