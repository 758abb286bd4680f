"""Decide where each array of a new revision goes. Nothing else makes that decision.

An array lives in the record, in the revision's group, in a pack, or wherever an equal one does.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zlib_ng import zlib_ng

from tensorferry.blob import Blob
from tensorferry.limits import KIB
from tensorferry.storage import Receipt
from tensorferry.store import packs
from tensorferry.store.objects import METADATA, Array, Chunk, Delta, Home, Identity, Object, digest
from tensorferry.store.plan import DECODED, SKELETON, Plan, Planned
from tensorferry.store.record.commits import Commit

_INLINE_BYTES = 4 * KIB
# In a compact store, a model that has a pack anyway keeps all but a tiny array there. Each copy of
# the model then borrows it, and does not pay for it in its own record.
_INLINE_BESIDE_PACK_BYTES = 256


class Piece(NamedTuple):
    """Work for a part: an array for a pack, or one chunk that becomes an object of its own."""

    array: Array  # without its ranges, which a part does not need
    chunks: Sequence[Chunk]
    content: Blob  # of those chunks
    movable: bool  # whether another worker may write it
    folder: str | None = None  # the key of the array's folder, unless it goes in a pack
    may_skip: bool = False  # it is not written if a lender may have it
    twin: bool = False  # it is only hashed, since an earlier array of the model seems equal

    def size(self) -> int:
        return self.content.size


@dataclass
class Written:
    """What became of some pieces."""

    digests: dict[str, str] = field(default_factory=dict)  # of every chunk, by its key
    objects: dict[str, Object] = field(default_factory=dict)  # in folders; a chunk by its own key
    homes: dict[str, Home] = field(default_factory=dict)  # of an array in a pack, by its key
    size: int = 0  # in the store
    # By key, the arrays that must be whole after all: with a cause if their base is unreadable.
    declined: dict[str, str | None] = field(default_factory=dict)

    def add(self, other: Written) -> None:
        self.digests |= other.digests
        self.objects |= other.objects
        self.homes |= other.homes
        self.size += other.size
        self.declined |= other.declined


def mark_of(array: Array, chunk_digest: str) -> int:
    """A short stand-in for a chunk, by which a part knows it without the lender's record."""
    return int(chunk_digest[:15], 16) ^ zlib_ng.crc32(repr(array.identity[:3]).encode())


def base_unit(array: Array) -> str:
    """The pack or folder that a delta's base lies in. A whole array has none."""
    return array.delta.base.homes[0].unit if array.delta else ""


def new_key(commit: Commit) -> str:
    """A name that no other attempt will take, so that none can overwrite what others borrow."""
    return f"{commit.own_prefix}{secrets.token_hex(4)}"


def _pieces(planned: Planned, folder: str | None, **how: bool) -> list[Piece]:
    array, content, movable = planned
    bare = replace(array, ranges=[], digests=[], signs=None)
    if folder is None:
        return [Piece(bare, array.chunks(), content, movable, None, **how)]
    return [
        Piece(bare, [chunk], content.slice(chunk.offset, chunk.length), movable, folder, **how)
        for chunk in array.chunks()
    ]


def _inline(plan: Plan, most_bytes: int) -> list[Planned]:
    """Put the small arrays that are no tensor's own in the record. Return the others."""
    for array, content, _ in plan.arrays:
        if array.key in (SKELETON, DECODED) and array.size <= most_bytes and not array.home:
            array.inline = content.whole()
    return [each for each in plan.arrays if each.array.inline is None and not each.array.home]


class InGroup:
    """An open store's placement: each array is a folder in the revision's group."""

    marks: frozenset[int] = frozenset()
    borrowed: Sequence[Array] = ()

    def __init__(self, plan: Plan, commit: Commit, *, may_inline: bool) -> None:
        planned = _inline(plan, _INLINE_BYTES if may_inline else -1)
        self._arrays = [each.array for each in planned]
        self._group, self._written = commit.group, Written()
        self.metadata: dict[str, bytes] = {}  # by key; the writer takes them
        self.pieces: list[Piece] = []
        for each in planned:
            folder, text = (
                f"{commit.group}/{each.array.key}",
                each.array.zarr_json(plan.attributes(each.array)),
            )
            self.metadata[f"{folder}/{METADATA}"], each.array.metadata = text, digest(text)
            self.pieces += _pieces(each, folder)

    def settle(self, written: Written) -> list[Piece]:
        """Take note of what was written, and return what must be written after all."""
        self._written.add(written)
        for array in self._arrays:
            chunks = array.chunks()
            digests = [self._written.digests.get(chunk.key, "") for chunk in chunks]
            array.digests = digests if all(digests) else []
            keys = [f"{self._group}/{array.key}/{METADATA}", *(each.key for each in chunks)]
            objects = [self._written.objects.get(key) for key in keys]
            array.receipts = [Receipt(each.size, each.checksums) for each in objects if each]
        return []


class InPacks:
    """A compact store's placement: an array that is there already is borrowed.

    Whether it is there shows only once it is hashed, and reading it twice would be slow. So a part
    skips what seems to be there, and the few arrays for which that was wrong are written later.
    """

    def __init__(
        self,
        plan: Plan,
        commit: Commit,
        lent: Iterable[Array],
        twins: Iterable[str],
        delta_for: Callable[[Planned], Delta | None],
        *,
        may_inline: bool,
    ) -> None:
        """`twins` has the keys of the arrays that seem equal to an earlier one of the model."""
        most = _INLINE_BYTES if len(plan.arrays) == 1 else _INLINE_BESIDE_PACK_BYTES
        planned = _inline(plan, most if may_inline else -1)
        self._commit, self._written = commit, Written()
        self._equal: dict[Identity, Array] = {array.identity: array for array in lent}
        self.marks = frozenset(mark_of(a, each) for a in self._equal.values() for each in a.digests)
        self.borrowed = [each.array for each in plan.arrays if each.array.home]
        self.metadata: dict[str, bytes] = {}
        self._homeless = {each.array.key: each for each in planned}
        self._folders = {
            key: new_key(commit)
            for key, each in self._homeless.items()
            if each.array.size > packs.PACK_BYTES
        }
        self._borrow(each for each in planned if not each.array.size)
        likely = set(twins)
        for each in self._homeless.values():
            each.array.delta = delta_for(each)
        self.pieces = [
            piece
            # Each base's pack gets a pack of deltas, so the parts should not split those up.
            for key, each in sorted(
                self._homeless.items(), key=lambda item: base_unit(item[1].array)
            )
            for piece in _pieces(
                each, self._folders.get(key), may_skip=True, twin=key in likely and each.movable
            )
        ]

    def settle(self, written: Written) -> list[Piece]:
        self._written.add(written)
        for key in written.declined:
            self._make_whole(self._homeless[key].array)
        hashed = []
        for key, each in list(self._homeless.items()):
            digests = [self._written.digests.get(chunk.key, "") for chunk in each.array.chunks()]
            if not all(digests):  # its pieces are with other workers
                continue
            each.array.digests = digests
            if home := self._written.homes.get(key) or self._folder_home(each.array):
                each.array.home = home
                self._equal.setdefault(each.array.identity, each.array)
                del self._homeless[key]
            else:
                hashed.append(each)
        self._borrow(hashed)
        return [
            piece
            for each in hashed
            if each.array.key in self._homeless
            for piece in _pieces(each, self._folders.get(each.array.key))
            if piece.folder is None or piece.chunks[0].key not in self._written.objects
        ]

    def _make_whole(self, array: Array) -> None:
        array.delta = None
        if array.key in self._folders:  # whatever chunks it has there are left for `prune`
            self._folders[array.key] = new_key(self._commit)
            for chunk in array.chunks():
                self._written.objects.pop(chunk.key, None)

    def _folder_home(self, array: Array) -> Home | None:
        objects = [self._written.objects.get(chunk.key) for chunk in array.chunks()]
        if array.key not in self._folders or not all(objects):
            return None
        folder, text = self._folders[array.key], array.zarr_json({})
        self.metadata[f"{folder}/{METADATA}"] = text
        metadata = Object(f"{folder}/{METADATA}", len(text), digest(text))
        return Home(folder, (metadata, *filter(None, objects)))

    def _borrow(self, planned: Iterable[Planned]) -> None:
        for array, _, _ in planned:
            if (equal := self._equal.get(array.identity)) and equal.home:
                array.home, array.delta = equal.home, equal.delta
                array.chunk_shape = equal.chunk_shape
                del self._homeless[array.key]
                if not equal.home.unit.startswith(self._commit.own_prefix):
                    self.borrowed.append(array)
