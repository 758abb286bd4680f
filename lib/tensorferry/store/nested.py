"""Recognise a store that lies inside a source by what it holds, and not by its path.

A bind mount or a second endpoint gives a store another path. Its objects must never be taken for
originals, which would be listed as safe to delete.
"""

from __future__ import annotations

import re
from contextlib import suppress

from tensorferry.errors import StorageError, TensorferryError
from tensorferry.storage import Storage, connect
from tensorferry.store.audit import Audit
from tensorferry.store.ledger import BATCH_NAME
from tensorferry.store.objects import METADATA
from tensorferry.store.root import RUNS, is_store
from tensorferry.store.run_reports import REPORT_NAME

# Where a store's root could end, in a name.
_AFTER_ROOT = re.compile(
    r"(?:^|(?<=/))(?=(?:commits|ledger|models|retired|runs|sketches)/|zarr\.json\Z)"
)
# A record, or an object in a revision's group.
_OF_REVISION = re.compile(
    r"@\d{6,}-[0-9a-f]{12}(?:/|(?:\+\d+-[0-9a-f]+)?\.\w+\.[0-9a-f]{20}\.[0-9a-f]{20}\.)"
)
_OF_SKETCHES = re.compile(r"sketches/\d+/[0-9a-f]{16}\.json\Z")


class NestedStores:
    def __init__(self, source: Storage, audit: Audit) -> None:
        self._source = source
        self._store = audit.store.storage
        # The mark is an object that only this store has, or a recent copy of it.
        records = (each.name for key in audit.histories for each in audit.histories.unordered(key))
        self._mark = max(audit.ledger.known, default=None) or next(records, None)
        self._is_ours: dict[str, bool] = {}

    def own_root(self, name: str) -> str | None:
        """If a file of the source is in the run's own store, that store's folder with its slash."""
        for match in _AFTER_ROOT.finditer(name) if self._mark else ():
            root = name[: match.start()]
            if root not in self._is_ours:
                self._is_ours[root] = self._holds_mark(root)
            if self._is_ours[root]:
                return root
        return None

    def _holds_mark(self, root: str) -> bool:
        assert self._mark
        with suppress(StorageError):
            return self._source.get(root + self._mark) == self._store.get(self._mark)
        return False


def store_that_owns(location: str) -> str | None:
    """The store in which a path or a URL names the root's metadata, or lies among its objects.

    A store's `runs/` is left out, since users may keep reports of their own there.
    """
    for match in _AFTER_ROOT.finditer(location):
        root, rest = location[: match.start()], location[match.start() :]
        with suppress(TensorferryError):
            if not rest.startswith(RUNS) and is_store(storage := connect(root or ".")):
                return storage.url
    return None


def objects_of_stores(names: set[str]) -> set[str]:
    """Which of these files are some store's objects, even if only one of its folders is in view."""
    found = {
        name
        for name in names
        if _OF_REVISION.search(name)
        or BATCH_NAME.search(name)
        or REPORT_NAME.search(name)
        or _OF_SKETCHES.search(name)
    }
    folders = {name[: at + 1] for name in found for at, char in enumerate(name) if char == "/"}
    return found | (names & {folder + METADATA for folder in ("", *folders) if found})
