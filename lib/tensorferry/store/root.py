"""A store as a whole: its root group, and the commits that say what it holds."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from itertools import islice
from typing import Any

from tensorferry.errors import MissingError, RunError, UsageError
from tensorferry.files import FileInfo
from tensorferry.model import Model
from tensorferry.storage import Storage, Unlisted
from tensorferry.storage.temporary import TEMPORARY_PREFIX
from tensorferry.store import keys
from tensorferry.store.arrays import METADATA, group_json
from tensorferry.store.commits import COMMITS, Commit
from tensorferry.store.revision import Revision

FORMAT_VERSION = 1
RUNS = "runs/"


def is_store(storage: Storage) -> bool:
    """Whether the root is a store. Raises UsageError if it is one that this release cannot use."""
    try:
        version = json.loads(storage.get(METADATA))["attributes"]["tensorferry"]["store_format"]
    except (MissingError, ValueError, LookupError, TypeError):
        return False
    if version != FORMAT_VERSION:
        raise UsageError(f"{storage.url} has store format {version}; upgrade tensorferry to use it")
    return True


class Store(Mapping[str, Model]):
    """The current revision of every model, by name. Each look-up asks the storage afresh."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._groups: set[str] = set()  # known to exist
        self._lock = threading.Lock()

    @classmethod
    def open(cls, storage: Storage) -> Store:
        if not is_store(storage):
            cause = "it is not a tensorferry store" if storage.kind() else "there is nothing there"
            raise UsageError(f"{storage.url}: {cause}; name a store that `migrate` has made")
        return cls(storage)

    @classmethod
    def create(cls, storage: Storage, *, dry_run: bool = False) -> Store:
        """Open a store, or make one where there is nothing yet."""
        if not is_store(storage):
            found = ["the root"] if storage.kind() == "file" else _others(storage)
            # Asked again, since an overlapping run may have made it just now.
            if found and not is_store(storage):
                raise UsageError(
                    f"{storage.url} is neither empty nor a tensorferry store; name a new folder"
                )
            if not dry_run:
                root = group_json({"tensorferry": {"store_format": FORMAT_VERSION}})
                storage.commit(METADATA, root)
        return cls(storage)

    def __repr__(self) -> str:
        return f"<store at {self.storage.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.storage,)

    def __getitem__(self, name: str) -> Model:
        commits = list(self.commits(f"{keys.model_key(name)}@"))
        if not commits:
            raise KeyError(name)
        return self.revision(max(commits, key=lambda commit: commit.order)).model()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and any(self.commits(f"{keys.model_key(name)}@"))

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.name_of(commit) for commit in self.current().values()))

    def __len__(self) -> int:
        return len(self.current())

    def items(self) -> ItemsView[str, Model]:
        return _Snapshot(self).items()

    def values(self) -> ValuesView[Model]:
        return _Snapshot(self).values()

    def revision(self, commit: Commit) -> Revision:
        return Revision(self.storage, commit)

    def name_of(self, commit: Commit) -> str:
        return keys.model_name(commit.key) or self.revision(commit).name

    def listing(self, prefix: str) -> Iterator[FileInfo]:
        """The objects below a prefix: all of them, or an error."""
        return (entry for entry in self._scan(prefix) if isinstance(entry, FileInfo))

    def _scan(self, prefix: str) -> Iterator[FileInfo | Unlisted]:
        """Names vanish in the ordinary way: other runs rename temporary files, and prune."""
        top = prefix.partition("/")[0]  # which no run removes
        for entry in self.storage.scan(prefix):
            if isinstance(entry, Unlisted) and not (
                entry.vanished and self.storage.has_folder(top)
            ):
                raise RunError(f"{self.storage.url}/{entry.name}: {entry.reason}")
            yield entry

    def commits(self, key_prefix: str = "") -> Iterator[Commit]:
        # One that has just been pruned counts, or a model whose successor we missed would be lost.
        for entry in self._scan(COMMITS + key_prefix):
            if commit := Commit.parse(entry.name):
                yield commit
            elif "@" in entry.name and entry.name.endswith(".json"):
                # Ignoring it would hide a revision, and let `prune` take its data.
                raise RunError(f"{self.storage.url}/{entry.name} is not the name of a commit")

    def current(self, key_prefix: str = "") -> Current:
        return Current(self.commits(key_prefix))

    def histories(self, key_prefix: str = "") -> Iterator[list[Commit]]:
        """Each model's commits, the current one first."""
        names: defaultdict[str, list[str]] = defaultdict(list)
        for commit in self.commits(key_prefix):
            names[commit.key].append(commit.name)
        for key in sorted(names):
            commits = filter(None, map(Commit.parse, names.pop(key)))
            yield sorted(commits, key=lambda commit: commit.order, reverse=True)

    def make_groups(self, below: str) -> None:
        """Make each folder above a revision a Zarr group, unless it is one."""
        with self._lock:  # or every thread of a batch would ask about the same folders
            missing = []
            while (below := below.rpartition("/")[0]) and below not in self._groups:
                missing.append(below)
            # Asked first, since a cloud limits how often one object may be written.
            names = [f"{folder}/{METADATA}" for folder in missing]
            absent = {name: group_json() for name in names if not self.storage.has(name)}
            self.storage.put(absent)
            self.storage.flush(absent)
            self._groups.update(missing)


class _Snapshot(Mapping[str, Model]):
    """The models of one listing, for a walk over all of them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._commits = {store.name_of(commit): commit for commit in store.current().values()}

    def __getitem__(self, name: str) -> Model:
        return self._store.revision(self._commits[name]).model()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._commits))

    def __len__(self) -> int:
        return len(self._commits)


class Current(Mapping[str, Commit]):
    """The current commits by model key. Only their names are kept, since there can be millions."""

    def __init__(self, commits: Iterator[Commit]) -> None:
        self._tails: dict[str, str] = {}
        for commit in commits:
            if commit.key not in self._tails or commit.order > self[commit.key].order:
                self._tails[commit.key] = commit.name.rpartition("@")[2]

    def __getitem__(self, key: str) -> Commit:
        commit = Commit.parse(f"{COMMITS}{key}@{self._tails[key]}")
        assert commit
        return commit

    def __iter__(self) -> Iterator[str]:
        return iter(self._tails)

    def __len__(self) -> int:
        return len(self._tails)


def _others(storage: Storage) -> list[str]:
    names = (entry.name for entry in storage.scan())
    return list(islice((name for name in names if not name.startswith(TEMPORARY_PREFIX)), 1))
