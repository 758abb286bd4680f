"""Put a model's files in a target without displacing anything by accident."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from tensorferry.blob import Blob
from tensorferry.errors import ExistsError, MissingError, TensorferryError
from tensorferry.files import File, FileInfo
from tensorferry.storage import Storage


def same_bytes(one: Blob, other: Blob) -> bool:
    if one.size != other.size:
        return False
    at = 0
    for piece in one.stream():
        if piece != other.read(at, len(piece)):
            return False
        at += len(piece)
    return True


def still_to_write(
    target: Storage,
    files: Sequence[File],
    same: Callable[[File, File], bool],
    replaceable: Callable[[FileInfo], bool],
) -> list[tuple[File, bool]]:
    """Return the files that are not there yet, each with whether it replaces another.

    Raises ExistsError if a different file is in the way of any of them.
    """
    work = []
    for file in files:
        try:
            there = target.open(file.name)
        except MissingError:
            work.append((file, False))
            continue
        if same(file, there):
            continue
        if not replaceable(there.info):
            raise _in_the_way(target, file)
        work.append((file, True))
    return work


def publish(
    target: Storage, work: Sequence[tuple[File, bool]], same: Callable[[File, File], bool]
) -> int:
    """Write the files, the model's own last. If one fails, those that were new are removed."""
    created: list[str] = []
    try:
        for file, replaces in reversed(work):
            try:
                target.write(file, overwrite=replaces)
                created += [] if replaces else [file.name]
            except ExistsError:  # from an overlapping run, or our own write whose reply was lost
                with suppress(MissingError):
                    if same(file, target.open(file.name)):
                        continue
                raise _in_the_way(target, file) from None
    except Exception:
        with suppress(TensorferryError):
            target.remove(created)
        raise
    return sum(file.size for file, _ in work)


def _in_the_way(target: Storage, file: File) -> ExistsError:
    return ExistsError(
        f"{target.url}/{file.name} is different, and was kept; pass --overwrite to replace it"
    )
