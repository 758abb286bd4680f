"""Hash, encode and write the pieces of a revision. This is what a big model's parts run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from tensorferry.blob import Blob, BlockCache, read_all
from tensorferry.errors import CorruptError, StorageError, TensorferryError
from tensorferry.limits import MIB
from tensorferry.store import clock, deltas, packs
from tensorferry.store.frames import Frame
from tensorferry.store.homes import base_content
from tensorferry.store.objects import Array, Chunk, Object, digest
from tensorferry.store.place import Piece, Written, base_unit, mark_of, new_key
from tensorferry.store.record import copy
from tensorferry.store.record.commits import Commit
from tensorferry.store.root import Store
from tensorferry.threads import batched, prefetch

_READ_BYTES = 8 * MIB  # chunks smaller than this are read and sent together


@dataclass(frozen=True)
class Outlet:
    """Where a draft's bytes go. Unlike the draft it is small, so every part can carry it."""

    store: Store
    commit: Commit
    began: datetime  # before the draft's first write, and before it read any lender's record
    marks: frozenset[int] = frozenset()  # of the chunks that the lenders have
    is_sole_writer: bool = True  # false if another run may write the same keys, so none is removed

    def write(self, pieces: Sequence[Piece]) -> Written:
        """Write pieces durably, but for those that seem to be in the store already."""
        storage, written = self.store.storage, Written()
        # All the deltas in a pack have their bases in one unit. If that unit is condemned, nothing
        # keeps the pack alive, whose deltas would give a forgotten model's weights away.
        by_base: defaultdict[str, list[Piece]] = defaultdict(list)
        for piece in (each for each in pieces if not each.folder):
            by_base[base_unit(piece.array)].append(piece)
        for group in by_base.values():
            written.add(self._pack(group))
        batches = list(batched((p for p in pieces if p.folder), Piece.size, _READ_BYTES))
        overlapped = storage.remote and len(batches) > 1
        for each in (
            prefetch(self._scatter, batches, 2) if overlapped else map(self._scatter, batches)
        ):
            written.add(each)
        units = {home.unit for home in written.homes.values()}
        storage.flush([*units, *(each.key for each in written.objects.values())])
        return written

    def _seems_stored(self, piece: Piece, chunk_digest: str) -> bool:
        if not piece.may_skip:
            return False
        return piece.twin or (bool(self.marks) and mark_of(piece.array, chunk_digest) in self.marks)

    def _encode(self, piece: Piece, chunk: Chunk, data: bytes, written: Written) -> Frame:
        """A chunk's frame. It is empty if a delta is declined, which `written` then says."""
        array = piece.array
        if array.delta is None:
            return chunk.encode(data)
        if array.key in written.declined:
            return b""
        try:
            reference = reference_to(self.store, array, chunk)
        except (CorruptError, StorageError) as error:
            written.declined[array.key] = str(error)
            return b""
        # An array in a folder was judged before its chunks went to different parts.
        if not (piece.folder or chunk.offset or deltas.pays(data, reference, array)):
            written.declined[array.key] = None
            return b""
        frame = deltas.encode(data, reference, array.data_type)
        if deltas.decode(frame, reference, array.data_type) != data:
            raise CorruptError(f"the delta of {array.key} does not give its bytes back")
        return frame

    def _scatter(self, pieces: list[Piece]) -> Written:
        """Write each chunk as an object of its own."""
        written, frames = Written(), {}
        for piece, data in zip(pieces, read_all([each.content for each in pieces]), strict=True):
            (chunk,) = piece.chunks
            written.digests[chunk.key] = found = digest(data)
            if self._seems_stored(piece, found):
                continue
            if frame := self._encode(piece, chunk, data, written):
                key = f"{piece.folder}/{chunk.key.rpartition('/')[2]}"
                frames[key] = bytes(frame)
                checksum = digest(frame) if self.commit.edition else ""  # format 1 records none
                written.objects[chunk.key] = Object(key, len(frame), checksum)
                written.size += len(frame)
        checksums = self.store.storage.put(frames)
        for name, each in written.objects.items():
            written.objects[name] = each._replace(checksums=checksums.get(each.key, ()))
        return written

    def _pack(self, pieces: list[Piece]) -> Written:
        written = Written()
        arrays = self._encoded(pieces, written)
        for first in arrays:  # each pack takes as many more as it has room for
            key = new_key(self.commit) + packs.PACK_SUFFIX
            stored, homes = packs.put(self.store.storage, key, chain([first], arrays))
            written.add(Written(homes=homes, size=stored.size))
        return written

    def _encoded(self, pieces: list[Piece], written: Written) -> Iterator[packs.Encoded]:
        """The arrays that must be written, each only once. `written` gets the digests of all."""
        packed = set()
        contents = _read([p.content.slice(c.offset, c.length) for p in pieces for c in p.chunks])
        for piece in pieces:
            frames: list[Frame] = []
            held: list[bytes] = []  # not encoded, for as long as the array seems to be stored
            for chunk in piece.chunks:
                held.append(data := next(contents))
                written.digests[chunk.key] = found = digest(data)
                if frames or not self._seems_stored(piece, found):
                    waiting = zip(piece.chunks[len(frames) :], held, strict=False)
                    frames += [self._encode(piece, each, raw, written) for each, raw in waiting]
                    held = []
            identity = (*piece.array.identity[:3], *(written.digests[c.key] for c in piece.chunks))
            if not held and all(frames) and identity not in packed:
                packed.add(identity)
                yield piece.array, frames

    def put(self, objects: Mapping[str, bytes]) -> Written:
        """Write small objects durably."""
        checksums, written = self.store.storage.put(objects), Written()
        self.store.storage.flush(objects)
        for key, data in objects.items():
            written.objects[key] = Object(key, len(data), "", checksums=checksums.get(key, ()))
            written.size += len(data)
        return written

    def discard(self) -> None:
        """Remove what was written, once no task will commit it, so that a full disk recovers.

        What cannot be removed, as with credentials that may not delete, is left for `prune`.
        """
        with suppress(TensorferryError):
            if self.is_sole_writer and not self._may_have_committed():
                self.store.storage.remove([copy.key_of(self.commit.id)])
                self.store.remove_below(self.commit.own_prefix)

    def _may_have_committed(self) -> bool:
        storage, commit = self.store.storage, self.commit
        # A request to write the record may still reach a server after it has failed for us.
        # So there, go by the copy, which is written just before the record.
        if storage.has(copy.key_of(commit.id) if storage.remote else commit.name):
            return True
        # Others may have borrowed from a record that has been retired since. Once the draft is
        # late, `prune` may also have swept every trace of that record.
        return bool(commit.edition) and (
            storage.has(commit.retired_name) or clock.is_late(self.began)
        )

    @contextmanager
    def discarded_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.discard()
            raise


def reference_to(store: Store, array: Array, chunk: Chunk) -> bytes:
    assert array.delta
    base = base_content(store.storage, array.delta.base, BlockCache())
    return deltas.reference_of(array, base).read(chunk.offset, chunk.length)


def _read(blobs: list[Blob]) -> Iterator[bytes]:
    """Read blobs in order, small ones together, and ahead of their use if that means waiting."""
    batches = list(batched(blobs, lambda blob: blob.size, _READ_BYTES))
    waits = len(batches) > 1 and any(span.blob.remote for span in blobs[0].cuts(0, blobs[0].size))
    return chain.from_iterable(prefetch(read_all, batches, 2) if waits else map(read_all, batches))
