"""Mark and sweep for store format 2, where a record may name objects in any revision's group.

No lock is taken. docs/store-format-2.md has the rules that make this safe beside running writers.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import groupby
from typing import NamedTuple

from tensorferry.errors import CorruptError, RunError
from tensorferry.files import FileInfo
from tensorferry.limits import MIB
from tensorferry.store import clock
from tensorferry.store.audit import Audit
from tensorferry.store.lending import barred_unit
from tensorferry.store.objects import unit_of
from tensorferry.store.record import copy
from tensorferry.store.record.commits import COMMITS, MODELS, RETIRED, Commit, RevisionId
from tensorferry.store.retirement import MARKER, find_record
from tensorferry.store.revision import Revision
from tensorferry.store.root import Store
from tensorferry.store.sketch import SKETCHED_ABOVE

_GROUP = re.compile(rf"{MODELS}[^@]+@\d+-[0-9a-f]+(?=/)")
_ALMOST_ONLY = 10  # times as many bytes
_FEW_DELTAS = 2  # revisions that lean on a base whose own revision has gone
_WORTH_REWRITING_BYTES = MIB  # a pack with fewer dead bytes than this is left as it is


class Holding(NamedTuple):
    """What one record keeps alive."""

    commit: Commit
    # By key, each pack with its size and the bytes of each needed array, by that array's number.
    # A folder has neither.
    units: dict[str, tuple[int, dict[int, int]]]
    bases: Collection[str] = ()  # the units that it needs almost only for the bases of its deltas


def holding_of(store: Store, commit: Commit) -> Holding:
    """Read a record, wherever it is by now. Raises CorruptError, or MissingError if it is gone."""
    revision = Revision(store.storage, commit, find_record(store, commit))
    units: dict[str, tuple[int, dict[int, int]]] = {}
    for home in revision.manifest.homes:
        _, needed = units.setdefault(home.unit, (home.objects[0].size if home.region else 0, {}))
        if home.region:
            needed[int(home.path)] = home.region[1]
    leaning: Counter[str] = Counter()
    for array in revision.manifest.arrays:
        if array.delta:
            leaning[array.delta.base.homes[0].unit] += array.size
        elif array.home:
            leaning[array.home.unit] -= _ALMOST_ONLY * array.size
    return Holding(commit, units, set(+leaning))


@dataclass(slots=True)
class _Use:
    """What live records need of a pack or a folder."""

    records: list[str] = field(default_factory=list)  # their names
    pack_bytes: int = 0
    arrays: int = 0  # a bit for each needed array of the pack
    needed_bytes: int = 0
    is_only_a_base: bool = True

    @property
    def is_wasteful(self) -> bool:
        """Whether the store would be much smaller if its users were rewritten."""
        # Then one of them becomes the base, which saves that one's delta.
        if self.is_only_a_base and len(self.records) <= _FEW_DELTAS:
            return True
        return self.pack_bytes - self.needed_bytes > max(self.needed_bytes, _WORTH_REWRITING_BYTES)


class Sweep:
    """Make one, `mark` what each of its roots holds, and then remove its garbage."""

    def __init__(
        self,
        store: Store,
        grace: timedelta,
        retiring: Collection[Commit] = (),
        waiting: Counter[str] | None = None,
    ) -> None:
        """`retiring` has the records that a dry run takes for retired just now.

        `garbage` and `expired` add to `waiting`, by model's key, the bytes that they leave only
        because the grace period has not passed.
        """
        self.waiting: Counter[str] = Counter() if waiting is None else waiting
        began = clock.now()
        self._grace, self._began = grace.total_seconds(), began.timestamp()
        self.audit, self._retired = _list_records(store)
        if clock.is_late(began):  # a record could have passed through `retired/` unseen
            raise RunError(f"listing the store took over {clock.TRUSTED_FOR.days} days; run again")
        self._retiring, self._void = set(retiring), {*self.audit.void, *self._lost_and_retired()}
        # By model's key, how many packs, folders and records with bytes of forgotten models
        # `garbage` and `expired` have left.
        self.condemned_left: Counter[str] = Counter()
        self._marked: set[int] = set()  # hashes of keys: a collision only keeps garbage a while
        self._marked_by_retired: set[int] = set()  # those of them that no live record needs
        self._uses: defaultdict[str, _Use] = defaultdict(_Use)

    def _lost_and_retired(self) -> Iterator[Commit]:
        """The records that only the ledger has retired so far, and of which only a copy is left."""
        taken_out = {each.id.folded for each in self._retired_records()}
        for stray in self.audit.remains:
            if self.audit.is_retired(stray.id) and stray.id.folded not in taken_out:
                with suppress(CorruptError):
                    yield copy.read(self.audit.store.storage, stray.id)[0]

    def again(self, retiring: Collection[Commit] = ()) -> Sweep:
        """Start afresh, after this run has changed the store. The two share `waiting`."""
        return Sweep(self.audit.store, timedelta(seconds=self._grace), retiring, self.waiting)

    @property
    def may_run(self) -> bool:
        """A record that is lost may have borrowed from anywhere, so then no object is garbage."""
        return not self.audit.lost and not self.audit.ledger.corrupt

    def _is_old(self, info: FileInfo | None) -> bool:
        """An object whose age is not known is never taken for old, unless there is no grace."""
        if info is None or not self._grace:
            return info is not None
        return info.mtime_ns is not None and info.mtime_ns / 1e9 < self._began - self._grace

    def _retired_records(self) -> Iterator[Commit]:
        names = (COMMITS + name.removeprefix(RETIRED) for name in self._retired)
        return filter(None, map(Commit.parse, names))

    def unfinished(self) -> list[Commit]:
        """The records whose retirement has begun, and has not ended."""
        begun = (c for c in self._retired_records() if c.retired_name + MARKER not in self._retired)
        return sorted({*self._void, *begun})

    def _has_expired(self, commit: Commit) -> bool:
        marker = self._retired.get(commit.retired_name + MARKER)
        return self._is_old(marker) and not self._is_listed(commit)

    def _is_listed(self, commit: Commit) -> bool:
        """Whether a record has yet to leave `commits/`, or has come back there."""
        return self.audit.histories.has(*commit.id) or commit in self._void

    def roots(self) -> Iterator[Commit]:
        """The records that keep objects alive."""
        histories = self.audit.histories
        for key in histories:
            listed = histories.unordered(key)
            yield from (each for each in listed if self._grace or each not in self._retiring)
        yield from sorted(self._void)
        for commit in self._retired_records():
            if not self._has_expired(commit) and not self._is_listed(commit):
                yield commit

    def is_live(self, commit: Commit) -> bool:
        return self.audit.histories.has(*commit.id) and commit not in self._retiring

    def mark(self, holding: Holding) -> None:
        commit = holding.commit
        marks = set(map(hash, [*holding.units, copy.key_of(commit.id)]))
        if self.is_live(commit):
            self._marked_by_retired -= marks
        else:
            self._marked_by_retired |= marks - self._marked
        self._marked |= marks
        # To save memory, leave out a small model that borrows nothing. It lends nothing either.
        borrows = any(not unit.startswith(commit.group) for unit in holding.units)
        if not self.is_live(commit) or not (borrows or commit.size > SKETCHED_ABOVE):
            return
        for unit, (pack_bytes, arrays) in holding.units.items():
            use = self._uses[unit]
            use.records.append(commit.name)
            use.pack_bytes = pack_bytes
            use.is_only_a_base &= unit in holding.bases
            for number, length in arrays.items():
                if not use.arrays >> number & 1:
                    use.arrays |= 1 << number
                    use.needed_bytes += length

    def to_rewrite(self, *, mostly_dead: bool) -> dict[Commit, set[str]]:
        """The live records that name a condemned object, or a wasteful one, with those."""
        units = {unit for _, objects in self._groups() for unit in self._condemned(objects)}
        for unit, use in self._uses.items() if mostly_dead else ():
            if use.is_wasteful:
                units.add(unit)
        found: defaultdict[Commit, set[str]] = defaultdict(set)
        for unit in sorted(units):
            for commit in self._users(unit):
                found[commit].add(unit)
        return found

    def _users(self, unit: str) -> set[Commit]:
        """The live records that name a pack or a folder."""
        names = self._uses[unit].records if unit in self._uses else ()
        users = set(filter(None, map(Commit.parse, names)))
        for commit in self.audit.histories.unordered(_revision_of(unit).key):
            is_small_owner = commit.size <= SKETCHED_ABOVE and unit.startswith(commit.own_prefix)
            if is_small_owner and self.is_live(commit) and hash(unit) in self._marked:
                users.add(commit)  # which `mark` may have left out
        return users

    def _groups(self) -> Iterator[tuple[RevisionId, list[FileInfo]]]:
        in_groups = (info for info in self.audit.store.listing(MODELS) if _group_of(info))
        for group, objects in groupby(in_groups, _group_of):
            yield _revision_of(group), list(objects)

    def _condemned(self, objects: list[FileInfo]) -> set[str]:
        """The condemned packs, folders and copies among the objects of one group."""
        names = [each.name for each in objects]
        units = {unit_of(name) for name in names if not barred_unit(name)}
        # A run that was under way during `forget` may have added some, which have no marker.
        if self.audit.is_forgotten(_revision_of(names[0])):
            return units
        return units.intersection(barred_unit(n) for n in names if n.endswith(".condemned"))

    def garbage(self, is_selected: Callable[[str], bool]) -> Iterator[tuple[str, list[FileInfo]]]:
        """By model's key and group, the objects that no root names and that have long been idle."""
        for revision, objects in self._groups():
            doubtful = self.audit.doubtful.get(revision.key, ())
            dead = [each for each in objects if self._is_dead(each)]
            if dead and (
                any(each.id.revision == revision.revision for each in doubtful)
                or not is_selected(revision.key)
            ):
                dead = []
            if waiting := sum(each.size for each in objects if self._is_waiting(each)):
                self.waiting[revision.key] += waiting
            going = {each.name for each in dead}
            staying = {unit_of(each.name) for each in objects if each.name not in going}
            if left := staying & self._condemned(objects):
                self.condemned_left[revision.key] += len(left)
            # A marker outlives its object, or what is left of that could be lent again.
            if dead := [each for each in dead if barred_unit(each.name) not in staying]:
                yield revision.key, dead

    def _is_dead(self, info: FileInfo) -> bool:
        return _mark_of(info) not in self._marked and self._is_old(info)

    def _is_waiting(self, info: FileInfo) -> bool:
        mark = _mark_of(info)
        if mark in self._marked:
            return bool(self._grace) and mark in self._marked_by_retired
        return not self._is_old(info)

    def expired(self, *, may_go: bool) -> Iterator[tuple[str, list[FileInfo]]]:
        """By model's key, the retired records whose grace has passed. They go after all else."""
        records = set()
        for commit in self._retired_records():
            if self._grace and not self._has_expired(commit):
                self.waiting[commit.key] += self._retired[commit.retired_name].size
            if may_go and self._has_expired(commit):
                records.add(commit.retired_name)
            elif self.audit.is_forgotten(commit.id):  # a tiny model's bytes are in its record
                self.condemned_left[commit.key] += 1
        found: defaultdict[str, list[FileInfo]] = defaultdict(list)
        for name, info in self._retired.items() if may_go else ():
            record = name.removesuffix(MARKER)
            is_orphan = record not in self._retired and self._is_old(info)
            if record in records or is_orphan:
                found[name.removeprefix(RETIRED).partition("@")[0]].append(info)
        return iter(found.items())


def _list_records(store: Store) -> tuple[Audit, dict[str, FileInfo]]:
    """List `retired/`, `commits/`, and `retired/` again.

    The first listing has a lender that another `prune` sweeps next, when its last borrower has
    committed too late for our listing of `commits/`. The second has a record that is retired
    during that listing, since it is written to `retired/` before it leaves `commits/`.
    """
    before = _list_retired(store)
    audit = Audit(store, thorough=True)
    return audit, before | _list_retired(store)


def _list_retired(store: Store) -> dict[str, FileInfo]:
    return {info.name: info for info in store.listing(RETIRED)}


def _revision_of(key: str) -> RevisionId:
    """The revision in whose group an object lies."""
    model, _, rest = key.removeprefix(MODELS).partition("@")
    return RevisionId(model, rest.partition("/")[0])


def _mark_of(info: FileInfo) -> int:
    return hash(barred_unit(info.name) or unit_of(info.name))


def _group_of(info: FileInfo) -> str:
    match = _GROUP.match(info.name)
    return match[0] if match else ""


def remove(store: Store, objects: list[FileInfo]) -> None:
    """Remove garbage, the markers last."""
    names = {each.name for each in objects}
    markers = {name for name in names if barred_unit(name) or name.endswith(MARKER)}
    store.storage.remove(sorted(names - markers))
    store.storage.remove(sorted(markers))
    for folder in {_group_of(each) or each.name.rpartition("/")[0] for each in objects}:
        if "/" in folder:  # `models/` and `retired/` themselves stay
            store.storage.remove_empty_folders(folder)
