"""`migrate`: store every model of a source as a revision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from tensorferry import formats
from tensorferry.errors import (
    ChangedError,
    CorruptError,
    MissingError,
    OutsideError,
    RefusedError,
    UsageError,
)
from tensorferry.files import File, FileInfo
from tensorferry.formats.base import LFS_POINTER, is_lfs_pointer
from tensorferry.limits import MIB
from tensorferry.model import PLAIN, Model
from tensorferry.source import Source
from tensorferry.storage import Location, Options, Storage, check_name, connect
from tensorferry.store import keys, writer
from tensorferry.store.commits import Commit, fingerprint
from tensorferry.store.root import Store
from tensorferry.store.writer import Draft, Origin, Written
from tensorferry.threads import batched, overlap
from tensorferry_jobs.engine.tasks import Part, Task, now_or_split, part_bytes
from tensorferry_jobs.listing import (
    SourceVisit,
    Unclaimed,
    describe,
    for_commit,
    for_file,
    holds_store,
    is_document,
    key_prefix,
)
from tensorferry_jobs.report import Report, Result
from tensorferry_jobs.runs import Run, Shared
from tensorferry_jobs.selection import TypeRules

_SMALL_BYTES = MIB  # one read of the whole costs no more than a look at its head
_MODEST_BYTES = 64 * MIB  # one task fetches such a model once; a bigger one is split


def migrate(
    source: Location,
    store: Location,
    *,
    force: bool = False,
    prefix: str = "",
    adopt: bool = False,
    inline_below: int = 0,
    types: Mapping[str, str] | None = None,
    follow_links: bool = False,
    fsync: bool = True,
    source_options: Options = None,
    store_options: Options = None,
    **shared: Unpack[Shared],
) -> Report:
    """Store the models and plain files of `source` in the Zarr store `store`.

    What is unchanged since the last run is not read. However the run ends, each model is in the
    store whole or not at all, and the same call finishes the job.
    """
    with Run("migrate", shared) as run:
        rules, prefix = TypeRules(types), checked_prefix(prefix)
        root = connect(source, source_options, follow_links=follow_links)
        destination = connect(store, store_options, fsync=fsync)
        run.keep_apart(root, destination)
        files = Source.at(root, listed=run.selection.names is None)
        if files.only is None and run.selection.names is None and holds_store(root):
            raise UsageError(f"{root.url} is a store; give SOURCE and then STORE, or use `restore`")
        target = Store.create(destination, dry_run=run.dry_run)
        run.start(root, written=destination, history=target)
        options = {"inline_below": inline_below} if inline_below else {}
        origin = Origin("migrate", files.storage.origin(), options, prefix)
        run.selection.drop_lead(origin.lead)
        migration = _Migration(files.storage, target, origin, adopt, run.dry_run)
        return run.record(_Plan(run, files, migration, rules, force).results())


def checked_prefix(prefix: str) -> str:
    try:
        return prefix and check_name(prefix.strip("/"))
    except OutsideError:
        raise UsageError(f"prefix {prefix!r} is not a relative path") from None


class _Plan:
    def __init__(
        self, run: Run, source: Source, migration: _Migration, rules: TypeRules, force: bool
    ) -> None:
        self._run, self._migration, self._rules, self._force = run, migration, rules, force
        self._visit = SourceVisit(run, source)
        self._origin = migration.origin
        self._source = self._origin.source_fingerprint
        self._current = migration.store.current(key_prefix(source, self._origin.lead))
        self._settled: set[str] = set()

    def results(self) -> Iterator[Result]:
        # First, so that the data files of unchanged models are known and never opened.
        for result in self._visit.noting(() if self._force else self._record_checks()):
            self._settled.add(result.model)
            yield result
        yield from self._visit.results(self._files, partial(self._task, current=None, last=True))

    def _record_checks(self) -> Iterator[Task]:
        """Tasks for the models whose commit's name does not say enough."""
        lead = self._origin.lead
        for commit in self._current.values():
            if (commit.has_data_files or commit.damaged) and self._is_ours(commit):
                with suppress(CorruptError):
                    stored = self._migration.store.name_of(commit)
                    name = stored.removeprefix(lead)
                    if stored.startswith(lead) and name in self._run.selection:
                        call = partial(self._migration.recheck, commit, self._rules.of(name))
                        yield Task(call, [for_commit(name, commit)])

    def _is_ours(self, commit: Commit) -> bool:
        return commit.source == self._source and commit.job == self._origin.job

    def _files(self, files: Iterator[FileInfo]) -> Iterator[Any]:
        for info in files:
            if info.name in self._settled:
                continue
            current = self._current.get(keys.model_key(self._origin.lead + info.name))
            if current is None and info.name in self._visit.claimed:
                continue
            if current and self._is_unchanged(info, current):
                yield for_commit(info.name, current).end("unchanged")
            else:
                # A file that has a revision of its own is kept up to date, claimed or not.
                yield self._task(info, current, last=bool(current) or is_document(info.name))

    def _is_unchanged(self, info: FileInfo, current: Commit) -> bool:
        return (
            not (self._force or current.has_data_files or current.damaged)
            and self._is_ours(current)
            and current.state == self._migration.state(info, self._rules.of(info.name))
        )

    def _task(self, info: FileInfo, current: Commit | None, last: bool) -> Task:
        call = partial(self._migration.run, info, current, self._rules.of(info.name), last)
        return Task(call, [for_file(info)], info.size)


@dataclass(frozen=True)
class _Migration:
    """What runs on the workers."""

    source: Storage
    store: Store
    origin: Origin
    adopt: bool
    dry_run: bool

    def state(self, info: FileInfo, declared: str | None) -> str:
        return fingerprint(info.version, self.origin.options, declared)

    def recheck(self, commit: Commit, declared: str | None, result: Result) -> list[Result]:
        """Give a result if the model is unchanged. Otherwise leave it to the listing."""
        try:
            manifest = self.store.revision(commit).manifest
        except CorruptError:
            return []
        lead = len(self.origin.lead)
        names = [info.name[lead:] for info in manifest.files]
        now = overlap(self._present, names + [name[lead:] for name in manifest.absent])
        then = [info.version for info in manifest.files] + [None] * len(manifest.absent)
        if [info and info.version for info in now] != then or not now[0]:
            return []
        result.files = names
        unchanged = commit.state == self.state(now[0], declared)
        return [result.end("unchanged", manifest.damage)] if unchanged else []

    def _present(self, name: str) -> FileInfo | None:
        try:
            return self.source.stat(name)
        except (MissingError, OutsideError):
            return None

    def run(
        self,
        info: FileInfo,
        current: Commit | None,
        declared: str | None,
        last: bool,
        result: Result,
    ) -> Any:
        """Store one model. Before its `last` turn, an unrecognised file only gets a note."""
        try:
            return self._store(info, current, declared, last, result)
        except ChangedError:  # the listing can be hours old
            return self._store(self.source.stat(info.name), current, declared, last, result)

    def _store(
        self,
        info: FileInfo,
        current: Commit | None,
        declared: str | None,
        last: bool,
        result: Result,
    ) -> Any:
        file = self.source.open(info)
        likely = not self.dry_run and (last or formats.has_model_suffix(info.name))
        if info.size <= (_MODEST_BYTES if likely else _SMALL_BYTES):
            file.fetch()
        model = formats.locate(file, self.source, declared)
        # A data file can have any name, so a file that belies its suffix may be one too.
        unread = model.damage and not model.tensors and len(model.files) == 1
        if (model.format == PLAIN or unread) and not last:
            return [Unclaimed(info)]
        describe(result, model)
        self.origin.check_may_supersede(current, adopt=self.adopt)
        self._check_nothing_vanished(model, current)
        if model.format == PLAIN and is_lfs_pointer(file):
            result.warnings.append(f"it is {LFS_POINTER}")
        if self.dry_run:
            result.postpone()
            return [result.end("damaged", model.damage) if model.damage else result]
        whole = model.size <= _MODEST_BYTES
        if whole:
            overlap(File.fetch, [each for each in model.files.values() if not each.digest])
        origin = self.origin
        if declared is not None:
            origin = replace(origin, options=origin.options | {"type": declared})
        state = self.state(info, declared)
        draft, pieces = writer.begin(
            self.store, formats.checked(model), origin, state, current, travels=not whole
        )
        write = partial(writer.write_pieces, self.store, draft.commit_as.group)
        # Only addresses leave this worker, so what had to be decoded is written here.
        here = write([piece for piece in pieces if whole or not piece.carved])
        carved = [] if whole else [piece for piece in pieces if piece.carved]
        parts = [
            Part(partial(write, batch), sum(piece.chunk.length for piece in batch))
            for batch in batched(carved, lambda piece: piece.chunk.length, part_bytes(model.size))
        ]
        return now_or_split(result, parts, partial(_commit, draft, here))

    def _check_nothing_vanished(self, model: Model, current: Commit | None) -> None:
        if not (model.absent and current and current.has_data_files):
            return
        with suppress(CorruptError):  # then the new revision is the better one
            held = self.store.revision(current).files
            for name in model.absent:
                if self.origin.lead + name in held:
                    raise RefusedError(
                        f"its data file {name!r} has vanished from the source, "
                        f"so revision {current.revision}, which holds it, stays current"
                    )


def _commit(draft: Draft, first: Written, result: Result, rest: list[Written]) -> list[Result]:
    result.revision = draft.commit([first, *rest]).revision
    result.written_bytes = draft.stored_bytes
    damage = draft.manifest.damage
    return [result.end("damaged" if damage else "done", damage)]
