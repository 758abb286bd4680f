"""The list of originals that are safe to delete."""

from __future__ import annotations

import os
from contextlib import suppress

from tensorferry.errors import StorageError
from tensorferry.model import PLAIN
from tensorferry.storage import Location, Storage, connect
from tensorferry_jobs.listing import SourceVisit, is_document
from tensorferry_jobs.report import Result


class Deletable:
    """Gathers what `verify --source` has just compared. With no location, it does nothing."""

    def __init__(self, location: Location | None) -> None:
        self._location = None if location is None else connect(location).parent()
        self._models: list[str] = []
        self._others: set[str] = set()  # data files, and plain files that might be one
        self._unsafe: list[str] = []  # models that are not listed
        self._needed: set[str] = set()  # by those
        self._save([])  # so that a run that breaks off leaves no older list in force

    def note(self, result: Result) -> None:
        if self._location is None or result.status == "skipped":
            return
        compared = result.details.get("compared", []) if result.status == "done" else []
        if compared[:1] != [result.model]:
            self._unsafe.append(result.model)
            self._needed.update(result.files)
            return
        self._others.update(compared[1:])
        if result.format != PLAIN or is_document(result.model):
            self._models.append(result.model)
        else:
            self._others.add(result.model)

    def write(self, visit: SourceVisit, source: Storage, *, whole_source: bool) -> None:
        if self._location is None:
            return
        # A model that is new or changed may need data files of which the store knows nothing.
        infos = []
        for name in self._unsafe:
            with suppress(StorageError):
                infos.append(source.stat(name))
        claims = list(visit.survey(infos))
        self._needed.update(name for each in claims for name in each.names)
        all_known = whole_source and len(claims) == len(self._unsafe)
        names = {*self._models, *self._others} if all_known else set(self._models) - self._others
        root = source.url.rstrip("/")
        self._save([f"{root}/{name}" for name in sorted(names - self._needed)])

    def _save(self, paths: list[str]) -> None:
        if self._location:
            # Whole paths, each ended by NUL: no name can then pass for an option or for two names.
            data = b"".join(os.fsencode(f"{path}\0") for path in paths)
            folder, name = self._location
            folder.save(name, data)
