"""Store every file of SOURCE in the Zarr store STORE.

Example:
  tensorferry migrate s3://old/models s3://new/models.zarr --report night.jsonl
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Unpack

from tensorferry import formats
from tensorferry.errors import (
    ChangedError,
    CorruptError,
    DamagedError,
    MissingError,
    RefusedError,
    StorageError,
    TensorferryError,
    UsageError,
)
from tensorferry.files import File, FileInfo
from tensorferry.formats.base import LFS_POINTER, Probe, is_lfs_pointer
from tensorferry.limits import MIB
from tensorferry.model import PLAIN, Model
from tensorferry.source import Source
from tensorferry.storage import Location, Storage, connect, redact
from tensorferry.store import lending, writer
from tensorferry.store.audit import Audit
from tensorferry.store.estimate import Estimator, profile_of
from tensorferry.store.history import Head
from tensorferry.store.lending import Kin
from tensorferry.store.origin import Origin
from tensorferry.store.plan import Plan
from tensorferry.store.record.commits import Commit, Committed
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store, is_store
from tensorferry.store.sketch import SKETCHED_ABOVE, sketch_of
from tensorferry.threads import overlap
from tensorferry_jobs.engine.tasks import Outcome, Question, Task, logger
from tensorferry_jobs.inputs.selection import TypeRules, checked_prefix
from tensorferry_jobs.inputs.source_visit import Given, SourceVisit, Unclaimed, holds_store
from tensorferry_jobs.inputs.unchanged import Earlier, is_unchanged, present, state_of
from tensorferry_jobs.report.results import Report, Result, for_commit, for_file
from tensorferry_jobs.report.terminal import parse_size
from tensorferry_jobs.run import storing
from tensorferry_jobs.run.committing import Committing
from tensorferry_jobs.run.options import (
    Compact,
    Deltas,
    FollowLinks,
    Fsync,
    Option,
    StorageClass,
    StorageOptions,
    Types,
    chosen_layout,
)
from tensorferry_jobs.run.run import Run, Shared

_SMALL_BYTES = MIB  # reading all of such a file costs no more than looking at its start
_REREADS_TRIED = 20  # each costs two reads, which a run with nothing new should not be spent on
_KILLS_ITS_WORKER = "reading it kills its worker every time, as when memory runs out"


def migrate(
    source: Location,
    store: Location,
    *,
    compact: Compact = False,
    deltas: Deltas = False,
    force: Annotated[
        bool, Option("Add a revision even if nothing changed. This repairs a corrupt one.")
    ] = False,
    reread: Annotated[
        bool, Option("Store again each unchanged file in which today's readers find more.")
    ] = False,
    prefix: Annotated[
        str, Option("Store the models in this folder.", "NAME", check=checked_prefix)
    ] = "",
    adopt: Annotated[bool, Option("Supersede revisions that came from another source.")] = False,
    inline_below: Annotated[
        int,
        Option(
            "Give tensors smaller than this, such as 64KiB, no array of their own.",
            "SIZE",
            parse=parse_size,
            least=0,
        ),
    ] = 0,
    types: Types = None,
    follow_links: FollowLinks = False,
    storage_class: StorageClass = None,
    fsync: Fsync = True,
    source_options: StorageOptions = None,
    store_options: StorageOptions = None,
    **shared: Unpack[Shared],
) -> Report:
    """Store the models and plain files of `source` in the Zarr store `store`.

    What is unchanged since the last run is not read. However the run ends, each model is in the
    store whole or not at all, and the same call finishes the job.
    """
    with Run(migrate, locals()) as run:
        rules, prefix = TypeRules(types), checked_prefix(prefix)
        root = connect(source, source_options, follow_links=follow_links)
        destination = connect(store, store_options, fsync=fsync)
        run.keep_apart(root, destination)
        files = Source.at(root, listed=run.selection.names is None)
        if files.only is None and run.selection.names is None and holds_store(root):
            raise UsageError(f"{root.url} is a store; give SOURCE and then STORE, or use `restore`")
        run.selection.prefer_names(files.has)
        rules.prefer_names(files.has)
        if not is_store(destination):
            run.selection.check_any_of(entry.name for entry in files.scan())
        layout = chosen_layout({"compact": compact, "deltas": deltas})
        target = Store.create(destination, layout, storage_class=storage_class, dry_run=run.dry_run)
        run.start(root, written=destination, report_store=target, commits=True)
        options = {"inline_below": inline_below} if inline_below else {}
        origin = Origin("migrate", files.storage.origin(), options, prefix)
        run.selection.drop_prefix(origin.folder)
        migration = _Migration(
            files.storage, target, origin, rules, adopt, run.dry_run, reread and not force, force
        )
        only = files.only and origin.folder + files.only
        committing = Committing(run, Audit(target, only), only, may_lend=lambda _: not force)
        outcomes = _Plan(run, files, migration, committing.audit, force or reread).outcomes()
        return run.record(_estimated(committing.results(outcomes, migration.is_in_source)))


def _estimated(results: Iterator[Result]) -> Iterator[Result]:
    """In a dry run, turn the workers' samples into costs. Only the driver sees what is shared."""
    estimator = Estimator()
    for result in results:
        if profile := result.details.get("estimate"):
            costs = estimator.add(profile).items()
            result.details["estimate"] = {layout: cost._asdict() for layout, cost in costs}
        yield result


class _Plan:
    """What runs on the driver."""

    def __init__(
        self, run: Run, source: Source, migration: _Migration, audit: Audit, force: bool
    ) -> None:
        self._selection, self._migration, self._audit = run.selection, migration, audit
        self._visit = SourceVisit(run.engine, run.selection, source, audit)
        self._origin, self._force = migration.origin, force
        self._rereads_to_try = _REREADS_TRIED
        self._settled: set[str] = set()  # the models whose records have shown them unchanged

    def outcomes(self) -> Iterator[Result | Committed]:
        # These go first, so that the data files of unchanged models are known and never opened.
        for result in self._visit.noting(() if self._force else self._record_checks()):
            self._settled.add(result.model)
            yield result
        yield from self._visit.results(self._files, partial(self._task, last=True))

    def _record_checks(self) -> Iterator[Task[Result]]:
        """Tasks for the models whose records must be read, since their names do not say enough."""
        folder = self._origin.folder
        for key in self._audit.histories.with_data_files_or_damage():
            commit, _, lost = self._audit.head(key)
            if commit and not lost and (commit.has_data_files or commit.damaged):
                stored = self._audit.name_of(key) or ""
                name = stored.removeprefix(folder)
                ours = commit.source == self._origin.source_fingerprint
                if ours and stored.startswith(folder) and name in self._selection:
                    yield Task(partial(self._migration.recheck, commit), [for_commit(name, commit)])

    def _head(self, info: FileInfo) -> Head:
        return self._audit.head(self._audit.key_of(self._origin.folder + info.name))

    def _files(self, files: Iterator[FileInfo]) -> Iterator[Task[Given] | Result]:
        for info in (each for each in files if each.name not in self._settled):
            head = self._head(info)
            current, is_stored = head.commit, head.lost or head.commit is not None
            if (
                current
                and not (self._force or current.has_data_files or current.damaged)
                and is_unchanged(Earlier.at(head), self._origin, self._migration.state(info))
            ):
                result = for_commit(info.name, current).end("unchanged")
                result.warnings += _emptiness(info, None) + self._reread_note(info, current)
                yield result
            else:
                # A plain file may turn out to be a data file. Its model's revision supersedes it.
                is_model = is_stored and not (current and current.format == PLAIN)
                if is_model or info.name not in self._visit.claimed:
                    yield self._task(info, last=is_model or formats.is_document(info.name))

    def _reread_note(self, info: FileInfo, current: Commit) -> list[str]:
        """Say once that the store has files which today's readers would give arrays."""
        if not (self._rereads_to_try and current.format == PLAIN and info.size):
            return []
        if not formats.promises_weights(info.name):
            return []
        self._rereads_to_try -= 1
        with suppress(StorageError, CorruptError):
            if self._migration.store.revision(current).may_gain_arrays and formats.recognise(
                Probe(info.name, self._migration.source.open(info))
            ):
                self._rereads_to_try = 0
                return ["`migrate --reread` would give arrays to this file, and to others like it"]
        return []

    def _task(self, info: FileInfo, last: bool) -> Task[Given]:
        head = self._head(info)
        call = partial(self._migration.run, info, head, last)
        fallback = partial(self._migration.store_unread, info, head, _KILLS_ITS_WORKER)
        return Task(call, [for_file(info)], info.size, fallback)


def _emptiness(info: FileInfo, current: Commit | None) -> list[str]:
    """The warning for an empty file that should not be one."""
    if not info.size and current and current.size:
        return [
            f"it is now empty, and revision {current.revision} had {current.size:,} bytes; "
            "`prune` keeps that one"
        ]
    if not info.size and formats.promises_weights(info.name):
        return ["it is empty, though its name is that of a model"]
    return []


@dataclass(frozen=True)
class _Migration:
    """What runs on the workers."""

    source: Storage
    store: Store
    origin: Origin
    rules: TypeRules
    adopt: bool
    dry_run: bool
    reread: bool  # every file is located, and stored only if it has changed or reads differently
    force: bool

    def state(self, info: FileInfo) -> str:
        return state_of(info, self.origin.options, self.rules.of(info.name))

    def recheck(self, commit: Commit, result: Result) -> list[Result]:
        """Give a result if the model is unchanged. Otherwise leave it to the listing."""
        try:
            manifest = self.store.revision(commit).manifest
        except CorruptError:
            return []
        skipped = len(self.origin.folder)
        name, *data_files = result.files = [info.name[skipped:] for info in manifest.files]
        versions: dict[str, str | None] = dict.fromkeys(each[skipped:] for each in manifest.absent)
        versions |= zip(data_files, (info.version for info in manifest.files[1:]), strict=True)
        info, earlier = present(self.source, name), Earlier.of(commit, versions)
        if info and is_unchanged(earlier, self.origin, self.state(info), self._version):
            return [result.end("unchanged", manifest.damage)]
        return []

    def is_in_source(self, commit: Commit) -> bool:
        """Whether the source's files are still at the versions that a revision holds."""
        ours = commit.source == self.origin.source_fingerprint
        return ours and bool(self.recheck(commit, Result(commit.key)))

    def _version(self, name: str) -> str | None:
        info = present(self.source, name)
        return info.version if info else None

    def run(
        self,
        info: FileInfo,
        head: Head,
        last: bool,
        result: Result,
        answer: Kin | None = None,
        found: tuple[Model, Plan] | None = None,
    ) -> Outcome[Given]:
        """Store one model. An unrecognised file waits for its `last` turn: it may be data."""
        try:
            try:
                if found:
                    model, plan = found
                    return self._store(model, self._origin_of(info), head, result, answer, plan)
                return self._read_and_store(info, head, last, result, answer)
            except ChangedError:  # the listing can be hours old, so look again
                info = self.source.stat(info.name)
                return self._read_and_store(info, head, last, result, answer)
        except DamagedError as error:  # found late, as when a tensor is inflated to be stored
            cause = str(error)
        except TensorferryError:
            raise
        except MemoryError:
            cause = "reading it ran out of memory"
        except (Exception, SystemExit) as error:
            logger.debug("a reader failed", exc_info=True)
            cause = redact(f"the reader failed on it: {error!r}")
        # This is outside the handler, whose traceback holds all the memory that the reader took.
        return self.store_unread(info, head, cause, result)

    def store_unread(
        self, info: FileInfo, head: Head, cause: str, result: Result
    ) -> Outcome[Given]:
        """Store a file's bytes as a damaged model, without running any reader."""
        origin = self._origin_of(info)
        return self._store(
            formats.unread(self.source.open(info), cause, result.format),
            origin,
            head,
            result,
            Kin(),
        )

    def _origin_of(self, info: FileInfo) -> Origin:
        origin = self.origin.reading(self.source.site(info.name))
        if (declared := self.rules.of(info.name)) is not None:
            return replace(origin, options=origin.options | {"type": declared})
        return origin

    def _read_and_store(
        self, info: FileInfo, head: Head, last: bool, result: Result, kin: Kin | None
    ) -> Outcome[Given]:
        origin = self._origin_of(info)
        file = self.source.open(info)
        likely_stored = not self.dry_run and (last or formats.has_model_suffix(info.name))
        likely_stored &= kin is not None or self.store.layout == "open"  # else it is only sketched
        if info.size <= (storing.MODEST_BYTES if likely_stored else _SMALL_BYTES):
            file.fetch()
        file.keep_peeks()
        model = formats.locate(file, self.source, self.rules.of(info.name))
        # A data file can have any name, so one that is not what its suffix says must wait too.
        unread = model.damage and not model.tensors and len(model.files) == 1
        if (model.format == PLAIN or unread) and not last:
            return [Unclaimed(info)]
        return self._store(model, origin, head, result, kin)

    def _store(
        self,
        model: Model,
        origin: Origin,
        head: Head,
        result: Result,
        kin: Kin | None,
        plan: Plan | None = None,
    ) -> Outcome[Given]:
        result.describe(model)
        for each in () if plan else model.files.values():  # a planned model has them already
            each.info = replace(each.info, headers=self.source.headers(each.info))
        origin.check_may_supersede(head.commit, adopt=self.adopt)
        file = model.files[model.name]
        result.warnings = [] if model.damage else _emptiness(file.info, head.commit)
        if model.format == PLAIN and is_lfs_pointer(file):
            result.warnings.append(f"it is {LFS_POINTER}")
        if head.lost:
            result.warnings.append("its last record is lost or corrupt, so it is stored again")
        elif head.commit and self._keeps_current(model, origin, head.commit, result):
            result.revision = head.commit.revision
            return [result.end("unchanged", model.damage)]
        if self.dry_run:
            with suppress(DamagedError):  # as when a sample cannot be inflated
                plan = Plan(model, origin.options.get("inline_below", 0))
                result.details["estimate"] = profile_of(plan, model.size)
            return [_with_damage(result.postpone(), model.damage)]
        if kin is None and self.store.layout != "open" and model.size > SKETCHED_ABOVE:
            plan = Plan(model, origin.options.get("inline_below", 0))
            return Question(sketch_of(plan, self.store.layout), (model, plan), plan.memory)
        whole = model.size <= storing.MODEST_BYTES
        if whole:
            overlap(File.fetch, [each for each in model.files.values() if not each.digest])
        model = formats.checked(model) if model.contents else model
        if self.force and head.commit:
            lending.replace(self.store, head.commit)
        state = self.state(file.info)
        draft, pieces = writer.begin(
            self.store,
            model,
            origin,
            state,
            head.number,
            kin or Kin(),
            plan=None if model.damage else plan,  # a checksum may just have failed a tensor
            commits_in_own_task=not whole,
        )
        return storing.store_draft(draft, pieces, _with_damage(result.end("done"), model.damage))

    def _keeps_current(self, model: Model, origin: Origin, commit: Commit, result: Result) -> bool:
        """Whether the current revision is at least as good as the new one would be."""
        try:
            current = self.store.revision(commit)
        except (CorruptError, MissingError):  # then the new revision is the better one
            return False
        for name in model.absent:
            if origin.folder + name in current.files:
                cause = (
                    f"its data file {name!r} has vanished from the source, "
                    f"so revision {commit.revision}, which holds it, stays current"
                )
                if not formats.is_lenient(model.format):
                    raise RefusedError(cause)
                result.warnings.append(cause)
                return True
        if self.reread and _reads_as(model, current) and self.recheck(commit, Result(model.name)):
            return True
        result.warnings += filter(None, [origin.site_warning(current)])
        return False


def _reads_as(model: Model, revision: Revision) -> bool:
    """Whether today's readers make of a file just what its revision has."""
    manifest = revision.manifest
    if (model.format, list(model.tensors)) != (manifest.format, [e.key for e in manifest.entries]):
        return False
    pairs = zip(model.files.values(), manifest.files, strict=False)
    if any(file.info.headers.differences(stored.headers) for file, stored in pairs):
        return False
    # The damage may be a wrong checksum, which only reading the whole file finds again.
    checked = formats.checked(model) if manifest.damage and model.contents else model
    return bool(checked.damage) == bool(manifest.damage)


def _with_damage(result: Result, damage: str | None) -> Result:
    if damage and formats.is_lenient(result.format):
        result.warnings.append(
            f"its bytes are stored, but it is not sound {result.format}: {damage}"
        )
    elif damage:
        result.end("damaged", damage)
    return result
