"""The list of originals that are safe to delete."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from functools import cache

from tensorferry.errors import StorageError
from tensorferry.model import PLAIN
from tensorferry.storage import Location, Storage
from tensorferry_jobs.destination import Destination
from tensorferry_jobs.listing import SourceVisit, is_document
from tensorferry_jobs.report import Result
from tensorferry_jobs.runs import check_apart

# Another model may use a file of one of these formats as its data file.
_MAY_BE_DATA = (PLAIN, "npy", "npz", "safetensors", "glow-bin", "onnx-tensor")


def emptied_list(location: Location, source: Storage) -> Destination:
    destination = Destination(location)
    check_apart(source, [destination.root])
    destination.reset(b"")
    return destination


class Deletable:
    """Gathers what `verify --source` has just compared. With no destination, it does nothing."""

    def __init__(self, destination: Destination | None) -> None:
        self._destination = destination
        self.wanted = destination is not None
        self._models: set[str] = set()
        self._doubtful: set[str] = set()  # models that might be a data file too
        self._data: set[str] = set()  # data files, and plain files that are probably one
        self._unsafe: list[str] = []  # models that are not listed
        self._needed: set[str] = set()  # by those

    def note(self, result: Result) -> None:
        if self._destination is None or result.status == "skipped":
            return
        if result.status != "done":
            self._unsafe.append(result.model)
            self._needed.update(result.files)
        for name in result.details.get("compared", ()):
            if name != result.model or (result.format == PLAIN and not is_document(name)):
                self._data.add(name)
            else:
                (self._doubtful if result.format in _MAY_BE_DATA else self._models).add(name)

    def write(self, visit: SourceVisit, source: Storage, *, listed: bool, filtered: bool) -> None:
        """`listed`: the whole source was listed. `filtered`: some of it was then left out."""
        if self._destination is None:
            return
        # A model that is new, changed or left out may need files of which we know nothing yet.
        others = list(visit.excluded) if self._doubtful else []
        count = len(others) + len(self._unsafe)
        for name in self._unsafe:
            with suppress(StorageError):
                others.append(source.stat(name))
        claims = list(visit.survey(others))
        self._needed.update(name for each in claims for name in each.names)
        names = set(self._models)
        if listed and len(claims) == count and not visit.passed_by:
            names |= self._doubtful
        whole = listed and len(claims) == count and not filtered
        names = names | self._data if whole else names - self._data

        root = source.url.rstrip("/")
        needed = {f"{root}/{name}" for name in self._needed} | set(map(source.real, self._needed))
        # Deleting a name below a linked folder would delete a file that has another name.
        is_direct = cache(lambda folder: not folder or source.real(folder) == f"{root}/{folder}")
        paths = (f"{root}/{name}" for name in sorted(names) if is_direct(posixpath.dirname(name)))
        # Whole paths, each ended by NUL: no name can then pass for an option or for two names.
        self._destination.save(b"".join(os.fsencode(f"{p}\0") for p in paths if p not in needed))
