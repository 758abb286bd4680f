"""Check revisions against their digests, and compare them with the files of a source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensorferry.errors import CorruptError, MissingError, RefusedError
from tensorferry.files import NO_HEADERS, File, FileInfo
from tensorferry.limits import PARSED_GROWTH
from tensorferry.model import PLAIN
from tensorferry.source import Source
from tensorferry.storage import Storage
from tensorferry.store.audit import Audit
from tensorferry.store.check import DIFFERS, Places, checks_of, cost, places_of, run_checks
from tensorferry.store.cold import check_quickly, keys_to_check
from tensorferry.store.families import is_sketched
from tensorferry.store.record.commits import Commit, fingerprint
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store
from tensorferry_jobs.engine.tasks import Outcome, Question, Task, now_or_split, parts_of
from tensorferry_jobs.inputs.selection import checked_prefix
from tensorferry_jobs.inputs.source_visit import (
    Claims,
    SourceVisit,
    Unclaimed,
    not_selected,
)
from tensorferry_jobs.inputs.store_visit import StoreVisit
from tensorferry_jobs.outputs.deletable import Deletable, obstacles
from tensorferry_jobs.outputs.restore_plan import damage_warnings
from tensorferry_jobs.outputs.thawing import must_wait
from tensorferry_jobs.report.results import Result, for_commit, for_file
from tensorferry_jobs.run.gates import CheckGate
from tensorferry_jobs.run.run import Run

_INFOS = "infos"  # in a result's details until it is reported: the versions that were compared


def _prefix_of(audit: Audit, source: Storage) -> str:
    """The prefix with which this source was migrated."""
    wanted = fingerprint(source.origin())
    for commit, *_ in audit.histories.values():
        if (commit.job, commit.source) == ("migrate", wanted):
            with suppress(CorruptError, RefusedError):
                return str(audit.store.revision(commit).manifest.origin["prefix"])
    return ""


def _unstored_headers(revision: Revision, originals: Mapping[str, File]) -> list[str]:
    """Headers can change while an object keeps its version, and release 0.1 stored none."""
    pairs = (
        (file.info.headers, revision.files[name].info.headers)
        for name, file in originals.items()
        if file.info.headers != NO_HEADERS  # a copy of the source on a disk has none to lose
    )
    return sorted({name for theirs, ours in pairs for name in theirs.differences(ours)})


class Comparison:
    """Compares the selected files of a source with a store."""

    def __init__(
        self,
        run: Run,
        stored: StoreVisit,
        source: Source,
        prefix: str | None,
        *,
        whole_store: bool = True,
    ) -> None:
        """With `whole_store`, the models that the source lacks are checked too."""
        self._run, self._stored, self._source, self._whole_store = run, stored, source, whole_store
        prefix = _prefix_of(stored.audit, source.storage) if prefix is None else prefix
        run.step.prefix = stored.folder = f"{checked_prefix(prefix)}/" if prefix else ""
        run.selection.prefer_names(lambda name: source.has(name) or stored.has(name))
        self._listed = source.only is None and run.selection.names is None
        self.sees_all = self._listed and run.selection.everything

    def deletable(self) -> Deletable:
        return Deletable(obstacles(self._run, self._stored.audit))

    def results(self, safe: Deletable | None = None) -> Iterator[Result]:
        run, stored, source = self._run, self._stored, self._source
        run.engine.gate = CheckGate()
        thorough = safe is not None
        self._visit = SourceVisit(
            run.engine, run.selection, source, stored.audit, thorough=thorough
        )
        verification = Verification(stored.store, source.storage, stored.folder, run.dry_run)
        found = _with_source(
            run, verification, self._visit, stored, self._listed, self._whole_store
        )
        for result in stored.reporting(found):
            compared = result.details.pop(_INFOS, ())
            if safe:
                safe.note(result, compared)
            yield result

    def safe_names(self, safe: Deletable) -> set[str]:
        """Once `results` has ended."""
        filtered = not self._run.selection.everything
        return safe.names(self._visit, self._source.storage, listed=self._listed, filtered=filtered)


def _with_source(
    run: Run,
    verification: Verification,
    visit: SourceVisit,
    stored: StoreVisit,
    listed: bool,
    whole_store: bool,
) -> Iterator[Result]:
    audit, folder = stored.audit, verification.folder
    seen: set[str] = set()

    def plan(files: Iterator[FileInfo]) -> Iterator[Task[Result] | Result | Unclaimed]:
        for info in files:
            key = audit.key_of(folder + info.name)
            if audit.hides_current(key):
                yield stored.result_for(key, info.name)
            elif key in audit.histories:
                seen.add(key)
                yield verification.task(info.name, audit.histories[key][0], None)
            else:
                yield Unclaimed(info)

    orphans: dict[str, FileInfo] = {}
    outcomes = visit.results(plan, lambda info: orphans.update({folder + info.name: info}))
    outdated: list[Result] = []
    for result in (each for each in outcomes if isinstance(each, Result)):
        if result.format == PLAIN and DIFFERS in (result.error or ""):
            outdated.append(result)
        else:
            yield result
    for result in outdated:
        if result.model in visit.claimed:
            result.end("skipped", "it is now a data file, and was compared with its model")
        yield result
    # An orphan has no revision, but may be a data file of a deleted or unselected model.
    left: dict[str, list[str]] = {}
    unseen = [key for key in audit.histories if key not in seen and not audit.hides_current(key)]
    holders = (audit.histories[key][0] for key in unseen if orphans)
    tasks = (
        Task(partial(verification.claims, commit), [for_commit(commit.key, commit)])
        for commit in holders
        if commit.has_data_files
    )
    for claims in (each for each in run.engine.run(tasks) if isinstance(each, Claims)):
        held = [orphans.pop(name) for name in claims.names if name in orphans]
        if listed and claims.model.removeprefix(folder) in run.selection:
            left[claims.model] = [folder + info.name for info in held]
        else:
            yield from (not_selected(info, claims.model) for info in held)
    for info in orphans.values():
        yield for_file(info).end(
            "failed", "it is not in the store; run migrate, or pass the --prefix that it has"
        )
    # The models that the source lacks. Data files that some have left there are compared.
    wanted = unseen if whole_store else map(audit.key_of, filter(left.get, left))
    alone = stored.histories(wanted) if listed else ()
    checks = (verification.task(name, each[0], left.get(name, ())) for name, each in alone)
    for result in run.engine.run(checks):
        result.warnings.append("it is not in this source, so only its digests were checked")
        yield result


@dataclass(frozen=True)
class Verification:
    """What runs on the workers."""

    store: Store
    source: Storage | None
    folder: str  # the prefix, with its slash
    dry_run: bool
    quick: bool = False
    thaw: bool = False

    def task(
        self, name: str, commit: Commit, compare: Sequence[str] | None
    ) -> Task[Result] | Result:
        """`compare` has the stored names of the files to compare with the source; None is all."""
        result = for_commit(name, commit)
        if self.dry_run and not (commit.has_data_files or self.thaw):
            return result.postpone()
        if self.quick and not self.dry_run:
            return Task(partial(self._look, commit), [result])
        return Task(partial(self._run, commit, compare), [result], commit.size)

    def claims(self, commit: Commit, _: Result) -> list[Claims]:
        name, *data_files = self.store.revision(commit).files
        return [Claims(name, data_files)]

    def _look(self, commit: Commit, result: Result) -> list[Result]:
        revision = self.store.revision(commit)
        result.files = [info.name for info in revision.manifest.files]
        result.warnings += damage_warnings(revision)
        if depth := check_quickly(revision):
            result.details["checked"] = depth
        if depth == "presence":
            result.warnings.append("release 0.1 stored it, with no sizes that could be compared")
        elif depth == "size" and self.store.storage.remote:
            result.warnings.append("only sizes were compared, for lack of the service's checksums")
        return [result]

    def _run(
        self,
        commit: Commit,
        compare: Sequence[str] | None,
        result: Result,
        answer: Places | None = None,
        found: Revision | None = None,
    ) -> Outcome[Result]:
        revision = found or self.store.revision(commit)
        if answer is None and self.thaw:
            keys = keys_to_check(revision)
            if must_wait(self.store, keys, result, dry_run=self.dry_run):
                return [result]
        if answer is None and commit.edition and is_sketched(commit) and not self.dry_run:
            return Question(places_of(revision), revision, PARSED_GROWTH * len(revision.record))
        skipped = len(self.folder)
        names = [info.name for info in revision.manifest.files]
        result.files = [name[skipped:] if compare is None else name for name in names]
        if self.dry_run:
            return [result.postpone()]
        result.warnings += damage_warnings(revision)
        originals: dict[str, File] = {}
        if self.source:
            for name in names if compare is None else compare:
                try:
                    originals[name] = self.source.open(name[skipped:])
                except MissingError:
                    result.warnings.append(f"{name[skipped:]} is no longer in the source")
            for name in revision.manifest.absent if compare is None else ():
                if self.source.has(name[skipped:]):
                    raise RefusedError(f"it was stored without {name[skipped:]}; run migrate again")
        compared = [file.info for file in originals.values()]
        if unstored := _unstored_headers(revision, originals):
            result.details["unstored_headers"] = unstored
            result.warnings.append(
                f"its {', '.join(unstored)} in the source is not in the store; run migrate --reread"
            )
        parts = parts_of(run_checks, checks_of(revision, originals, answer), cost, commit.size)
        revision.check_copy()
        return now_or_split(result, parts, partial(self._end, compared))

    def _end(self, compared: list[FileInfo], result: Result, _: list[None]) -> list[Result]:
        if compared and self.source:
            for info in compared:  # look again, since a big model's first parts were read long ago
                if self.source.stat(info.name).version != info.version:
                    raise RefusedError(f"{info.name} changed while it was compared; run again")
            result.details["compared"] = [info.name for info in compared]
            result.details[_INFOS] = compared
        return [result]
