"""The list of originals that are safe to delete."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain

from tensorferry import formats
from tensorferry.errors import StorageError, TensorferryError
from tensorferry.files import FileInfo
from tensorferry.model import PLAIN
from tensorferry.storage import Location, Storage, connect
from tensorferry.store.audit import Audit
from tensorferry.store.nested import objects_of_stores
from tensorferry.store.record.commits import Commit
from tensorferry.store.root import Store
from tensorferry_jobs.engine.tasks import Task
from tensorferry_jobs.inputs.source_visit import IS_THE_STORE, SourceVisit
from tensorferry_jobs.outputs.clashes import copy_clashes
from tensorferry_jobs.outputs.restore_plan import plan_restore
from tensorferry_jobs.report.destination import Destination
from tensorferry_jobs.report.results import Result, for_commit
from tensorferry_jobs.run.apart import check_apart, check_unlinked
from tensorferry_jobs.run.run import Run

_LISTED = re.compile(rb"/|[\w+.:-]+://")  # how a whole path or a URL starts
_NAME_BYTES = 255
_PATH_BYTES = 4096 - 256  # Linux's limit, less some room for the target's own path
_LINKS_FOLLOWED = 40  # as Linux does
_BELOW_A_LINK = "it lies below a linked folder, so only its real name can be deleted"


def withdraw_list(location: Location, source: Location | None = None) -> None:
    """Empty the list of an earlier run, whatever else is wrong with this run's arguments.

    Those arguments are not checked yet, so a file that is no such list is left alone.
    """
    with suppress(TensorferryError):
        root = connect(location)
        with suppress(TensorferryError):
            if source is not None and connect(source).overlaps(root):
                return
        folder, name = connect(root.url).parent() if not root.remote else root.parent()
        old = folder.open(name)
        if old.size and old.read(old.size - 1, 1) == b"\0" and _LISTED.match(old.peek(0)):
            folder.save(name, b"")


def emptied_list(location: Location, source: Storage) -> Destination:
    destination = Destination(location)
    check_apart(source, [destination.root])
    check_unlinked(source, [destination.root])
    destination.reset(b"")
    return destination


def obstacles(run: Run, audit: Audit) -> dict[str, str]:
    """By revision, why the store cannot yet be trusted to give a model's files back.

    This goes over all the models, selected or not, as a `restore` with no options would.
    """
    store, found = audit.store, {}

    def histories() -> Iterator[tuple[str, list[Commit]]]:
        for key, history in audit.histories.items():
            if not audit.is_entered(history[0]):
                found[history[0].revision] = "the ledger lacks it; run `migrate` or `repair` first"
            if not audit.hides_current(key) and (name := audit.name_of(key)):
                yield name, history

    planned = plan_restore(run.engine, store, histories(), to_disk=True)
    groups = ([each.commit for each in group] for group in planned.groups if len(group) > 1)
    tasks = (
        Task(partial(_displaced, store, commits), [for_commit(c.key, c) for c in commits])
        for commits in groups
    )
    for result in chain(planned.left_out, run.engine.run(tasks)):
        found[str(result.revision)] = f"`restore` would not give it back: {result.error}"
    return found


def _displaced(store: Store, commits: list[Commit], *results: Result) -> list[Result]:
    revisions = [store.revision(commit) for commit in commits]
    causes = copy_clashes(revisions)
    return [
        result.end("failed", str(causes[revision.name]))
        for revision, result in zip(revisions, results, strict=True)
        if revision.name in causes
    ]


def _fits_a_disk(name: str) -> bool:
    encoded = os.fsencode(name)
    parts = encoded.split(b"/")
    return len(encoded) <= _PATH_BYTES and all(0 < len(part) <= _NAME_BYTES for part in parts)


def chain_from(source: Storage, name: str) -> Iterator[str]:
    """The names that a local link leads through, as far as its file."""
    path = f"{source.url}/{name}"
    with suppress(OSError):  # raised at the first name that is no link
        for _ in range(_LINKS_FOLLOWED):
            folder, last = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
            path = os.path.join(os.path.realpath(folder), last)
            yield os.path.relpath(path, source.url)


class Deletable:
    """Gathers what `verify --source` has just compared."""

    def __init__(self, obstacles: Mapping[str, str]) -> None:
        self._obstacles = obstacles
        self.compared: dict[str, FileInfo] = {}  # by name, the version that has passed
        self.kept_because: dict[str, str] = {}  # by name, where there is a particular cause
        self.data_files: set[str] = set()  # those that a model is known to have
        self._models: set[str] = set()
        self._maybe_data: set[str] = set()  # documents, and models that could be data files
        self._data: set[str] = set()  # data files, and plain files that are probably one
        self._unsafe: list[str] = []  # models that are not listed, since they did not pass
        self._needed: set[str] = set()  # the files that those models need

    def note(self, result: Result, compared: Sequence[FileInfo]) -> None:
        if result.status == "skipped" or result.error == IS_THE_STORE:
            return
        obstacle = self._obstacles.get(result.revision or "")
        if not all(map(_fits_a_disk, result.files)):
            obstacle = "a disk may refuse its name, so `restore` might not give it back"
        if "unstored_headers" in result.details:
            obstacle = "the store lacks some of its headers"
        if obstacle and result.details.get("compared"):
            result.warnings.append(f"it is not listed as deletable, since {obstacle}")
            self.kept_because |= dict.fromkeys(result.files, f"it was kept, since {obstacle}")
        for info in compared:
            # Two models may have met two versions of one data file.
            if self.compared.setdefault(info.name, info).version != info.version:
                self._needed.add(info.name)
        self.data_files.update(info.name for info in compared if info.name != result.model)
        if result.status != "done" or (obstacle and result.details.get("compared")):
            self._unsafe.append(result.model)
            self._needed.update(result.files)
        for name in result.details.get("compared", ()):
            if name != result.model or (result.format == PLAIN and not formats.is_document(name)):
                self._data.add(name)
            elif formats.may_be_data_file(result.format or PLAIN):
                self._maybe_data.add(name)
            else:
                self._models.add(name)

    def names(
        self, visit: SourceVisit, source: Storage, *, listed: bool, filtered: bool
    ) -> set[str]:
        """`listed` says that the whole source was listed, and `filtered` that some was left out."""
        # A model that is new, changed or left out may need a file that has passed. So locate those.
        others = list(visit.excluded) if self._maybe_data else []
        unread = {info.name for info in others}.union(self._unsafe)
        for name in self._unsafe:
            with suppress(StorageError):
                others.append(source.stat(name))
        claims = list(visit.survey(others))
        self._needed.update(name for each in claims for name in each.names)
        unread.difference_update(each.model for each in claims)
        all_claims_known = listed and not unread
        if listed and unread:
            cause = (
                f"it was kept, since {min(unread)} cannot be read, and may be a model that needs it"
            )
            self.kept_because = (
                dict.fromkeys(self._maybe_data | self._data, cause) | self.kept_because
            )
        names = set(self._models)
        if all_claims_known and not visit.hides_files:
            names |= self._maybe_data
        if all_claims_known and not filtered:
            names |= self._data
        else:  # a model that this run did not see may need any data file
            names -= self._data
        names -= objects_of_stores(self._models | self._maybe_data | self._data)

        root = source.url.rstrip("/")
        real_folder = cache(lambda folder: source.real(folder) if folder else root)

        def path_of(name: str) -> str:
            """Where a name lies, whatever links lead to its folder."""
            folder, last = posixpath.split(name)
            return f"{real_folder(folder)}/{last}"

        # Deleting a name below a linked folder would delete a file that has another name.
        indirect = {name for name in self.compared if path_of(name) != f"{root}/{name}"}
        self.kept_because |= dict.fromkeys(indirect, _BELOW_A_LINK)
        staying = self._needed | (self.compared.keys() - names - indirect)
        staying.update(info.name for info in visit.excluded)
        # A link that stays would break without any of the names that it leads through.
        for name in () if source.remote else list(staying):
            staying.update(chain_from(source, name))
        needed = {*map(path_of, staying), *map(source.real, staying)}
        return {name for name in names - indirect if path_of(name) not in needed}
