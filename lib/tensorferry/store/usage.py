"""What the models of a store take, alone and together. No array is read."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorferry.store.audit import Audit
from tensorferry.store.objects import unit_of
from tensorferry.store.record import copy
from tensorferry.store.record.commits import COMMITS, MODELS, Commit
from tensorferry.store.sweep import Holding, holding_of
from tensorferry.threads import REQUESTS_IN_FLIGHT, prefetch


@dataclass(slots=True)
class Row:
    name: str
    models: int = 0
    original_bytes: int = 0  # of the current revisions
    stored_bytes: int = 0  # of all revisions. Models that share an array each have an equal part
    exclusive_bytes: int = 0  # what forgetting all these models would free


@dataclass
class Usage:
    total: Row = field(default_factory=lambda: Row("total"))
    folders: dict[str, Row] = field(default_factory=dict)
    formats: dict[str, Row] = field(default_factory=dict)
    models: dict[str, Row] = field(default_factory=dict)
    unused_bytes: int = 0  # in the whole store: of retired revisions, and of broken runs
    lost: list[str] = field(default_factory=list)  # models whose lost revisions count as unused


class _Share(NamedTuple):
    users: Sequence[str]  # the models' keys
    size: int


def usage(audit: Audit, is_selected: Callable[[Commit], bool]) -> Usage:
    """A revision that is not selected counts as another model."""
    found = Usage(lost=[audit.name_of(key) or key for key in sorted(audit.lost)])
    rows: dict[str, list[Row]] = {}  # by key, those that a model counts in
    for key in sorted(audit.histories):
        if current := next(filter(is_selected, audit.histories[key]), None):
            rows[key] = _rows_of(found, audit.name_of(key) or key, current.format)
            for row in rows[key]:
                row.models += 1
                row.original_bytes += current.size
    for users, size in _shares(
        audit, lambda commit: commit.key if is_selected(commit) else f"{commit.key}@"
    ):
        found.unused_bytes += 0 if users else size
        counted = {id(row): row for key in users for row in rows.get(key, ())}
        for identity, count in Counter(id(r) for key in users for r in rows.get(key, ())).items():
            counted[identity].stored_bytes += size * count // len(users)
            counted[identity].exclusive_bytes += size if count == len(users) else 0
    return found


def _rows_of(found: Usage, name: str, format_name: str) -> list[Row]:
    rows = [found.total, found.formats.setdefault(format_name, Row(format_name))]
    rows.append(found.models.setdefault(name, Row(name)))
    while name := posixpath.dirname(name):
        rows.append(found.folders.setdefault(name, Row(name)))
    return rows


def _shares(audit: Audit, user_of: Callable[[Commit], str]) -> Iterator[_Share]:
    """All the bytes in `commits/` and `models/`, each with the models that need them."""
    store, histories = audit.store, audit.histories
    for info in store.listing(COMMITS):
        commit = Commit.parse(info.name)
        yield _Share([user_of(commit)] if commit and histories.has(*commit.id) else [], info.size)
    commits = [commit for key in histories for commit in histories.unordered(key)]
    if store.layout == "open":
        owners = {commit.group: user_of(commit) for commit in commits}
        for info in store.listing(MODELS):
            if "@" in info.name:  # or it is the metadata of a folder
                owner = owners.get(unit_of(info.name).rpartition("/")[0])
                yield _Share([owner] if owner else [], info.size)
        return
    # By unit: for each user, a bit for each array that it needs; and those arrays' sizes.
    needs: defaultdict[str, dict[str, int]] = defaultdict(dict)
    sizes: defaultdict[str, dict[int, int]] = defaultdict(dict)
    holdings: Iterator[Holding] = prefetch(
        lambda c: holding_of(store, c), commits, REQUESTS_IN_FLIGHT
    )
    for commit, units, _ in holdings:
        user = user_of(commit)
        needs[copy.key_of(commit.id)][user] = 0
        for unit, (_, arrays) in units.items():
            needs[unit][user] = needs[unit].get(user, 0) | sum(1 << each for each in arrays)
            sizes[unit].update(arrays)
    for info in store.listing(MODELS):
        users, arrays = needs.get(unit_of(info.name), {}), sizes.get(unit_of(info.name), {})
        by_users: Counter[tuple[str, ...]] = Counter()
        for number, size in arrays.items():
            by_users[tuple(user for user, bits in users.items() if bits >> number & 1)] += size
        by_users[tuple(users)] += info.size - by_users.total()  # a directory, and dead arrays
        yield from (_Share(*each) for each in by_users.items())
