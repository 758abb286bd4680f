"""Read a revision back, and compare it with its digests and with the original files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from tensorferry.blob import Blob
from tensorferry.errors import RefusedError
from tensorferry.files import File
from tensorferry.limits import KIB, MIB
from tensorferry.store.revision import Revision, Stored
from tensorferry.threads import batched, overlap
from tensorferry_jobs.engine.tasks import Part, part_bytes

_OVERLAPPED_BYTES = 32 * MIB
_OBJECT_BYTES = 16 * KIB  # what one more object costs, counted as bytes

_Check = tuple[Stored, Blob | None]  # an object, and what the source has in its place


def check_parts(revision: Revision, originals: Mapping[str, File]) -> list[Part]:
    """The work of checking every stored object. A part raises at its first fault.

    The arrays tile every file, so a file of the right size whose arrays all match is identical.
    """
    for name, original in originals.items():
        if original.size != revision.files[name].size:
            raise _differs(f"{name}: its size")
    files = revision.manifest.files
    checks: list[_Check] = [(each, None) for each in revision.metadata()]
    for array in revision.manifest.arrays:
        compared = any(files[position].name in originals for position, _, _ in array.ranges)
        content = revision.array_with(array, originals) if compared else None
        if content and array.inline is not None and content.whole() != array.inline:
            raise _differs(f"{revision.name}: {array.key}")
        for stored, chunk in zip(revision.chunks(array), array.layout(), strict=True):
            checks.append((stored, content and content.slice(chunk.offset, chunk.length)))
    remote = revision.storage.remote or any(each.content.remote for each in originals.values())
    return [
        Part(partial(_check_all, batch, remote), sum(map(_cost, batch)))
        for batch in batched(checks, _cost, part_bytes(revision.commit.size))
    ]


def _cost(check: _Check) -> int:
    return _OBJECT_BYTES + (check[0].chunk.length if check[0].chunk else 0)


def _check_all(checks: Sequence[_Check], remote: bool) -> None:
    for batch in batched(checks, _cost, _OVERLAPPED_BYTES):
        if remote:
            overlap(_check, batch)
        else:
            for check in batch:
                _check(check)


def _check(check: _Check) -> None:
    stored, original = check
    data = stored.read()
    if original and original.whole() != data:
        raise _differs(stored.subject)


def _differs(subject: str) -> RefusedError:
    return RefusedError(
        f"{subject} differs between the source and the store; "
        "run migrate again, with --force if that reports it unchanged"
    )
