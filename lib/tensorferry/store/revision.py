"""Read a revision. Every byte that comes out has passed its digest."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from blake3 import blake3

from tensorferry.blob import Blob, BlockCache, Memory, join
from tensorferry.errors import CorruptError, MissingError, RefusedError
from tensorferry.files import File
from tensorferry.model import PLAIN, Model
from tensorferry.storage import Storage
from tensorferry.store import deltas, homes
from tensorferry.store.homes import PackBlob, Packed
from tensorferry.store.objects import (
    METADATA,
    Array,
    Chunk,
    Decode,
    FileRange,
    Identity,
    Object,
    Stored,
    digest,
)
from tensorferry.store.plan import DECODED, Plan, Planned
from tensorferry.store.record import copy as record_copy
from tensorferry.store.record import keys
from tensorferry.store.record.commits import Commit, RevisionId
from tensorferry.store.record.manifest import Entry, Manifest, writer_of
from tensorferry.strided import Strided

_RELEASE_1 = "0.1.0"  # it wrote no copies of records, and knew fewer formats


class Address(NamedTuple):
    pack: str | None  # its key in the store
    array: str | None  # its path in the pack, or else in the store
    base: str | None = None  # if it is a delta, and so has neither: the model that wrote its base


class Revision:
    """A stored model. Like a source, it is a set of files that can be read by range."""

    def __init__(self, storage: Storage, commit: Commit, record: bytes | None = None) -> None:
        """`record` stands in for the one in `commits/`, as when that is lost."""
        self.commit = commit
        self.storage = storage
        self._cache = BlockCache()
        self._sound_bases: Mapping[Identity, Blob] = {}
        try:
            self.record = storage.get(commit.name) if record is None else record
            self.manifest = manifest = Manifest.decode(self.record)
            named = RevisionId(keys.model_key(manifest.model), manifest.revision, manifest.edition)
            if named.folded != commit.id.folded:
                raise CorruptError("its manifest is that of another revision")
            self._splice_map = self.manifest.splice_map()
        except (CorruptError, RefusedError) as error:
            raise type(error)(f"{commit.name}: {error}") from None
        self.name = self.manifest.model

    @cached_property
    def _arrays(self) -> list[Blob]:
        """The content of each array."""
        packed: defaultdict[Object, list[Packed]] = defaultdict(list)
        starts: dict[tuple[Object, str], int] = {}  # of each array among its pack's, once decoded
        sizes: Counter[Object] = Counter()
        for array in self.manifest.arrays:
            if (home := array.home) and home.region and (home.objects[0], home.path) not in starts:
                pack = home.objects[0]
                starts[pack, home.path] = sizes[pack]
                sizes[pack] += array.size
                packed[pack] += homes.in_pack(array, self.subject(array), self.decoder(array))
        packs = {
            pack: PackBlob(self.storage, pack, each, self._cache) for pack, each in packed.items()
        }

        def content(array: Array) -> Blob:
            if array.inline is not None:
                return Memory(array.inline)
            if (home := array.home) and home.region:
                return packs[home.objects[0]].slice(starts[home.objects[0], home.path], array.size)
            return homes.joined(self.chunks(array), self._cache, remote=self.storage.remote)

        return [content(array) for array in self.manifest.arrays]

    def decoder(self, array: Array) -> Decode:
        if array.delta is None:
            return Chunk.decode
        base = array.delta.base
        content = self._sound_bases.get(base.identity)
        content = content or homes.base_content(self.storage, base, self._cache)
        return deltas.Decoder(deltas.reference_of(array, content), array.data_type)

    def over(self, sound_bases: Mapping[Identity, Blob]) -> Revision:
        """The same revision, with equal arrays from elsewhere in place of some corrupt bases."""
        revision = Revision(self.storage, self.commit, self.record)
        revision._sound_bases = sound_bases
        return revision

    def plan(self) -> Plan:
        """The plan for storing this revision's arrays again."""
        arrays = [
            Planned(each.homeless(), content, movable=each.inline is None)
            for each, content in zip(self.manifest.arrays, self._arrays, strict=True)
        ]
        return Plan.of_arrays(arrays, self.manifest.entries, list(self.files.values()))

    def subject(self, array: Array) -> str:
        return self._subjects[array.key]

    @cached_property
    def _subjects(self) -> dict[str, str]:
        """What an error message calls each array, by its key."""
        arrays = self.manifest.arrays
        subjects = {array.key: f"{self.name}: {array.key}" for array in arrays}
        return subjects | {
            arrays[position].key: f"{self.name}: tensor {entry.key!r}"
            for entry in self.manifest.entries
            for position, _, _ in entry.parts or ()
            if arrays[position].key != DECODED
        }

    def chunks(self, array: Array) -> list[Stored]:
        """The chunks of an array that is in no pack."""
        subject, group = self.subject(array), self.commit.group
        if array.home:
            return homes.in_folder(self.storage, array, subject, self.decoder(array))
        facts = zip(array.chunks(), array.digests, strict=True)
        return [Stored(self.storage, f"{group}/{c.key}", subject, d, c) for c, d in facts]

    def metadata(self, array: Array) -> Stored:
        """The Zarr metadata of an array that is in no pack. Only stock readers need it."""
        own = Object(f"{self.commit.group}/{array.key}/{METADATA}", 0, array.metadata or "")
        key, _, expected, *_ = array.home.objects[0] if array.home else own
        return Stored(self.storage, key, self.subject(array), expected)

    def address(self, entry: Entry) -> Address:
        """Where a stock reader finds a tensor, if it has an array of its own."""
        array = None if entry.array is None else self.manifest.arrays[entry.array]
        if array is None or array.key == DECODED:
            return Address(None, None)
        if array.delta:
            return Address(None, None, writer_of(array.delta.base))
        if array.home is None:
            return Address(None, f"{self.commit.group}/{array.key}")
        return Address(array.home.unit if array.home.region else None, array.home.path)

    @property
    def may_gain_arrays(self) -> bool:
        """Whether today's readers may find tensors in what release 0.1 could not read."""
        unread = self.commit.format == PLAIN or self.commit.damaged
        return unread and self.manifest.origin["tensorferry"] == _RELEASE_1

    @property
    def has_copy(self) -> bool:
        """Whether a copy of its record was written."""
        is_recent = self.commit.edition or self.manifest.origin["tensorferry"] != _RELEASE_1
        return bool(is_recent and self.manifest.has_group)

    def check_copy(self) -> None:
        """Raise CorruptError if the copy of its record could not stand in for the record."""
        if self.has_copy:
            try:
                record_copy.read(self.storage, self.commit.id)
            except CorruptError as error:
                raise CorruptError(f"{error}; run `tensorferry repair`") from None

    @cached_property
    def files(self) -> dict[str, File]:
        return {
            info.name: File(info, join(self._arrays[at].slice(*span) for at, *span in tiles))
            for info, tiles in zip(self.manifest.files, self._splice_map, strict=True)
        }

    def arrays_in_files(self) -> list[Array]:
        """The arrays that reading its files reads."""
        positions = {position for tiles in self._splice_map for position, _, _ in tiles}
        return [self.manifest.arrays[position] for position in sorted(positions)]

    def open(self, name: str) -> File:
        if name not in self.files:
            raise MissingError(f"{self.name} was stored without {name}")
        return self.files[name]

    def model(self) -> Model:
        manifest = self.manifest
        files = list(self.files.values())

        def from_files(ranges: list[FileRange]) -> Blob:
            # Slice the content: a tensor that held its file would send all of it to a worker.
            return join(files[at].content.slice(*span) for at, *span in ranges)

        tensors = {}
        for entry in manifest.entries:
            payload: Blob | None = None
            if gather := entry.gather:
                base = from_files(gather.ranges)
                payload = Strided(base, entry.tensor.shape, gather.strides, gather.item_size)
            elif entry.parts is not None:
                payload = join(self._arrays[at].slice(*span) for at, *span in entry.parts)
            elif entry.ranges is not None:
                payload = from_files(entry.ranges)
            tensors[entry.key] = replace(
                entry.tensor, payload=payload, digest=manifest.digest_of(entry)
            )
        facts = manifest.details, manifest.damage, manifest.absent
        return Model(self.name, manifest.format, self.files, tensors, *facts)

    @cached_property
    def _digests(self) -> dict[str, str | None]:
        return dict(zip(self.files, self.manifest.digests, strict=True))

    @cached_property
    def _arrays_of(self) -> dict[str, list[Array]]:
        arrays: dict[str, list[Array]] = {name: [] for name in self.files}
        for array in self.manifest.arrays:
            for position in {file for file, _, _ in array.ranges}:
                arrays[self.manifest.files[position].name].append(array)
        return arrays

    def has_same_versions(self, other: Revision) -> bool:
        """Whether another revision of the model was made in the same way from the same files."""
        same_facts = self.commit.facts == other.commit.facts
        return same_facts and self.manifest.files == other.manifest.files

    def has_same(self, name: str, other: Revision) -> bool:
        """Whether another revision has the same copy of a file."""
        mine, theirs = self._digests[name], other._digests[name]
        return mine == theirs if mine and theirs else self.holds(name, other.open(name))

    def holds(self, name: str, other: Blob) -> bool:
        """Whether `other` has the bytes of one of the files, going by digests."""
        if other.size != self.files[name].size:
            return False
        if whole := self._digests[name]:
            hasher = blake3()
            for piece in other.stream():
                hasher.update(piece)
            return hasher.hexdigest() == whole
        arrays = self._arrays_of[name]
        return all(_matches(array, self.array_with(array, {name: other})) for array in arrays)

    def array_with(self, array: Array, others: Mapping[str, Blob]) -> Blob:
        """What a carved array would hold if `others` took the place of the files of those names."""
        names = ((self.manifest.files[position].name, span) for position, *span in array.ranges)
        return join(others.get(name, self.files[name]).slice(*span) for name, span in names)


def _matches(array: Array, content: Blob) -> bool:
    if array.inline is not None:
        return content.whole() == array.inline
    return all(
        digest(content.read(chunk.offset, chunk.length)) == expected
        for chunk, expected in zip(array.chunks(), array.digests, strict=True)
    )
