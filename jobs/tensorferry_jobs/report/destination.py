"""A file that a run writes about itself: its report, its page, its list of deletable files."""

import os
from contextlib import suppress
from typing import BinaryIO

from tensorferry import formats
from tensorferry.errors import RunError, TensorferryError, UsageError
from tensorferry.formats.base import Probe
from tensorferry.storage import Location, Storage, connect
from tensorferry.store.nested import store_that_owns


class Destination:
    def __init__(self, location: Location) -> None:
        self.root = connect(location)
        self._path = os.path.expanduser(location)
        # A pipe or a device, such as /dev/stdout, is written to and never replaced.
        self.is_stream = os.path.exists(self._path) and not os.path.isfile(self._path)
        if os.path.isfile(self._path) and _is_precious(self.root):
            raise UsageError(f"{location} is a model or a job file; name another file to write")
        # A store's folders may be links, so try both a path as it was given and its real one.
        paths = [self._path] if self.root.remote else [os.path.abspath(self._path), self.root.url]
        if store := next(filter(None, map(store_that_owns, paths)), None):
            raise UsageError(
                f"{self.root.url} is part of the store {store}; name another file to write"
            )

    def open(self) -> BinaryIO:
        """Start a local file afresh, to be written bit by bit."""
        try:
            if not self.is_stream:
                self._path = self.root.url
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                # Emptying the file in place would also empty an original that is a hard link to it.
                if os.path.isfile(self._path) and os.stat(self._path).st_nlink > 1:
                    os.unlink(self._path)
            return open(self._path, "wb", buffering=0)
        except OSError as error:
            raise UsageError(f"cannot write {self._path}: {error.strerror}") from None

    def save(self, data: bytes) -> None:
        """Replace the file, whole. Through a link, that is the file that it leads to."""
        if not self.is_stream:
            folder, name = (self.root if self.root.remote else connect(self.root.url)).parent()
            folder.save(name, data)
            return
        try:
            with open(self._path, "wb") as stream:
                stream.write(data)
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}") from None

    def reset(self, data: bytes) -> None:
        """Replace what an earlier run left, in case this one is killed before it calls `save`."""
        if not self.is_stream:
            self.save(data)


def _is_precious(root: Storage) -> bool:
    """Whether the file that is there is clearly not what an earlier run wrote."""
    folder, name = root.parent()
    with suppress(TensorferryError):
        probe = Probe(name, folder.open(name))
        return probe.suffix == ".toml" or formats.recognise(probe) is not None
    return False
