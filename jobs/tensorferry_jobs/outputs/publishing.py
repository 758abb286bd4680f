"""Put a model's files in a target without displacing anything by accident."""

import posixpath
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tensorferry.blob import same_bytes
from tensorferry.errors import ExistsError, TensorferryError
from tensorferry.files import File, FileInfo
from tensorferry.storage import Storage
from tensorferry_jobs.inputs.unchanged import present
from tensorferry_jobs.report.results import Result


@dataclass(frozen=True)
class Publisher:
    target: Storage
    overwrite: bool
    same: Callable[[File, File], bool] = same_bytes  # it gets our file, and the one there
    links: bool = False  # whether a file that was a link becomes one again

    def _there(self, file: File) -> File | None:
        info = present(self.target, file.name)  # if a link is in the way, writing finds that out
        return self.target.open(info) if info else None

    def _is_there(self, file: File) -> bool:
        there = self._there(file)
        return there is not None and self.same(file, there)

    def still_to_write(
        self, files: Sequence[File], is_ours: Callable[[FileInfo], bool] = lambda _: False
    ) -> list[tuple[File, bool]]:
        """Return the files that are not there yet, each with whether it replaces another.

        Raises ExistsError if a different file is in the way of any of them.
        """
        work = []
        for file in files:
            there = self._there(file)
            if there and self.same(file, there):
                continue
            if there and not (self.overwrite or is_ours(there.info)):
                raise _in_the_way(self.target, file)
            work.append((file, there is not None))
        return work

    def publish(self, work: Sequence[tuple[File, bool]], result: Result) -> None:
        """Write the files, the model's own last. If one fails, those that were new are removed."""
        if any(replaces for _, replaces in work[1:]):
            # What is replaced cannot be put back. So first see that the later files can be read,
            # or an old model would be left beside new weights.
            for file, _ in work[:-1]:
                deque(file.stream(), maxlen=0)
        created: list[str] = []
        written = 0
        warnings: list[str] = []
        try:
            for file, replaces in reversed(work):
                if to := self._linked(file):
                    is_new = self._link(file, to, replaces)
                else:
                    is_new, written = self._write(file, replaces, warnings), written + file.size
                created += [file.name] if is_new else []
        except Exception:
            with suppress(TensorferryError):
                self.target.remove(created)
            raise
        result.written_bytes = written
        result.warnings += dict.fromkeys(warnings)

    def _linked(self, file: File) -> str | None:
        """The file in the target that a link should lead to, if that has the same bytes."""
        if not (self.links and file.info.link):
            return None
        name = posixpath.normpath(posixpath.join(posixpath.dirname(file.name), file.info.link))
        there = present(self.target, name)  # which is None outside the target
        # Only to a real file, so that no link can lead back to itself.
        return (
            name
            if there
            and not there.link
            and name != file.name
            and self.same(file, self.target.open(there))
            else None
        )

    def _link(self, file: File, to: str, replaces: bool) -> bool:
        """Return whether it made a new link."""
        try:
            self.target.link(file.name, to, overwrite=replaces or self.overwrite)
        except ExistsError:  # an overlapping run may have made it
            if not self._is_there(file):
                raise _in_the_way(self.target, file) from None
            return False
        return not replaces

    def _write(self, file: File, replaces: bool, warnings: list[str]) -> bool:
        """Return whether it made a new file."""
        try:
            warnings += self.target.write(file, overwrite=replaces)
        except ExistsError:  # an overlapping run wrote it, or we did and the reply was lost
            if not self._is_there(file):
                if not self.overwrite:
                    raise _in_the_way(self.target, file) from None
                warnings += self.target.write(file, overwrite=True)
            return False
        return not replaces


def _in_the_way(target: Storage, file: File) -> ExistsError:
    return ExistsError(
        f"{target.url}/{file.name} is different, and was kept; pass --overwrite to replace it"
    )
