"""Write a revision: its data first, and its commit record last."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from tensorferry import __version__
from tensorferry.blob import Blob, read_all
from tensorferry.errors import RefusedError, StorageError
from tensorferry.limits import KIB, MIB
from tensorferry.model import Model
from tensorferry.store import keys
from tensorferry.store.arrays import METADATA, Chunk, digest, group_json
from tensorferry.store.commits import Commit, fingerprint, next_revision
from tensorferry.store.layout import DECODED, SKELETON, Layout
from tensorferry.store.manifest import Manifest
from tensorferry.store.root import Store
from tensorferry.threads import batched, prefetch

# `prune` takes an uncommitted revision after a week, so one that is this old must not commit.
COMMIT_WITHIN = timedelta(days=3)

_INLINE_BYTES = 4 * KIB
_READ_BYTES = 8 * MIB  # chunks smaller than this are read and sent together


@dataclass(frozen=True)
class Origin:
    """What makes a revision, apart from the model's own bytes."""

    job: str
    source: str  # the root's URL, without credentials
    options: dict[str, Any] = field(default_factory=dict)  # only those that shape the result
    prefix: str = ""

    @property
    def lead(self) -> str:
        """What a name in the store has before the name in the source."""
        return f"{self.prefix}/" if self.prefix else ""

    @property
    def source_fingerprint(self) -> str:
        return fingerprint(self.source)

    def check_may_supersede(self, current: Commit | None, *, adopt: bool) -> None:
        if current and current.job != self.job:
            raise RefusedError(
                f"the store holds a model of this name that `{current.job}` made, "
                f"and `{self.job}` never replaces it; use another store"
            )
        if current and current.source != self.source_fingerprint and not adopt:
            advice = "--adopt if this one takes over, or keep them apart with --prefix"
            raise RefusedError(
                "the store holds a model of this name from another source; "
                f"pass {advice if self.job == 'migrate' else '--overwrite to supersede it'}"
            )


class Piece(NamedTuple):
    """One chunk that is still to be written."""

    chunk: Chunk
    content: Blob
    carved: bool  # so its content is only an address, and can be sent to another worker


class Written(NamedTuple):
    digests: dict[str, str]  # by chunk key
    size: int  # in the store


@dataclass(eq=False)
class Draft:
    """A revision that is not visible yet. Until `commit`, a failure leaves only unused keys."""

    store: Store
    commit_as: Commit
    manifest: Manifest
    began: datetime
    travels: bool  # to a task of its own, which may run twice
    stored_bytes: int = 0

    def commit(self, written: Iterable[Written]) -> Commit:
        digests: dict[str, str] = {}
        for each in written:
            digests |= each.digests
            self.stored_bytes += each.size
        for array in self.manifest.arrays:
            array.chunks = [digests[chunk.key] for chunk in array.layout()]
        self.manifest.splice_map()
        now = datetime.now(UTC)
        if now - self.began > COMMIT_WITHIN:
            raise StorageError(f"it took over {COMMIT_WITHIN.days} days to store; run again")
        self.manifest.time = now.isoformat()
        record = self.manifest.encode()
        if not (self.travels and self.store.storage.has(self.commit_as.name)):
            self.store.storage.commit(self.commit_as.name, record)
        self.stored_bytes += len(record)
        return self.commit_as


def begin(
    store: Store,
    model: Model,
    origin: Origin,
    state: str,
    current: Commit | None,
    *,
    travels: bool = False,
) -> tuple[Draft, list[Piece]]:
    """Write a new revision's Zarr metadata, and return the chunks that it still needs.

    A draft that `travels` holds none of the model's bytes, so it can pass through the driver.
    """
    layout = Layout(model, origin.options.get("inline_below", 0))
    lead = origin.lead
    commit = Commit(
        key=keys.model_key(lead + model.name),
        revision=next_revision(current),
        job=origin.job,
        source=origin.source_fingerprint,
        state=state,
        format=model.format,
        size=model.size,
        has_data_files=len(model.files) > 1 or bool(model.absent),
        damaged=model.damage is not None,
    )
    manifest = Manifest(
        revision=commit.revision,
        format=model.format,
        origin=vars(origin) | {"tensorferry": __version__},
        files=[file.info.renamed(lead + name) for name, file in model.files.items()],
        digests=[file.digest for file in model.files.values()],
        arrays=[each.array for each in layout.planned],
        entries=layout.entries,
        absent=[lead + name for name in model.absent],
        details=model.details,
        damage=model.damage,
    )
    draft = Draft(store, commit, manifest, datetime.now(UTC), travels)
    metadata: dict[str, bytes] = {}
    pieces = []
    for each in layout.planned:
        array = each.array
        if not travels and array.key in (SKELETON, DECODED) and array.size <= _INLINE_BYTES:
            array.inline = each.content.whole()
            continue
        text = metadata[f"{commit.group}/{array.key}/{METADATA}"] = array.zarr_json(each.attributes)
        array.metadata = digest(text)
        for chunk in array.layout():
            content = each.content.slice(chunk.offset, chunk.length)
            pieces.append(Piece(chunk, content, bool(array.ranges)))
    if metadata:
        metadata[f"{commit.group}/{METADATA}"] = group_json()
        store.make_groups(commit.group)
        store.storage.put(metadata)
        store.storage.flush(metadata)
        draft.stored_bytes = sum(map(len, metadata.values()))
    return draft, pieces


def write_pieces(store: Store, group: str, pieces: Sequence[Piece]) -> Written:
    """Read, hash, encode and write chunks, and make them durable."""

    def write(batch: list[Piece]) -> Written:
        digests, objects = {}, {}
        for piece, data in zip(batch, read_all([piece.content for piece in batch]), strict=True):
            digests[piece.chunk.key] = digest(data)
            objects[f"{group}/{piece.chunk.key}"] = piece.chunk.encode(data)
        store.storage.put(objects)
        return Written(digests, sum(map(len, objects.values())))

    batches = list(batched(pieces, lambda piece: piece.chunk.length, _READ_BYTES))
    overlapped = store.storage.remote and len(batches) > 1
    done = list(prefetch(write, batches, 2) if overlapped else map(write, batches))
    digests = {key: value for each in done for key, value in each.digests.items()}
    store.storage.flush([f"{group}/{key}" for key in digests])
    return Written(digests, sum(each.size for each in done))
