"""A source: a folder or prefix of original files, or one file and what it refers to."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorferry.errors import UsageError
from tensorferry.files import FileInfo
from tensorferry.storage import Storage, Unlisted

RECEIPTS = ".tensorferry"  # the folder in which a target keeps its receipts


@dataclass(frozen=True)
class Source:
    storage: Storage  # rooted at the folder that names are relative to
    only: str | None = None  # set when the user named one file

    @classmethod
    def at(cls, root: Storage, *, listed: bool = True) -> "Source":
        """Without `listed`, the caller has the names, so a web server need not know the root."""
        kind = root.kind()
        if kind is None and (listed or not root.remote):
            raise UsageError(f"{root.url}: no such file, folder or prefix")
        return cls(*root.parent()) if kind == "file" else cls(root)

    def scan(self) -> Iterator[FileInfo | Unlisted]:
        if self.only is not None:
            yield self.storage.stat(self.only)
            return
        for entry in self.storage.scan():
            if RECEIPTS not in entry.name.split("/")[:-1]:
                yield entry
