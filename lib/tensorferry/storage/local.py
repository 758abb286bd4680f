"""The local disk, through `os`: fsspec hides links and unreadable folders, and never syncs."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tensorferry.blob import Range
from tensorferry.errors import (
    ChangedError,
    DeniedError,
    ExistsError,
    FullError,
    MissingError,
    OutsideError,
    RunError,
    StorageError,
    TensorferryError,
)
from tensorferry.files import File, FileInfo, Inode
from tensorferry.limits import KIB
from tensorferry.storage.base import Checksums, Storage, Unlisted, check_name
from tensorferry.storage.folders import names_in
from tensorferry.storage.redact import bare_urls
from tensorferry.storage.temporary import TEMPORARY_PREFIX, Temporary
from tensorferry.threads import batched, overlap

_DISK_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS}
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG}
# How SMB shares, FAT and bucket mounts refuse `chmod` and `utime`.
_NOT_SETTABLE = {errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL}
_JOINED_BYTES = 64 * KIB  # copying this much costs less than another system call
_PERMISSIONS = 0o777  # no setuid or setgid, since owners are not restored


class LocalStorage(Storage):
    remote = False

    def __init__(self, path: str, *, follow_links: bool, fsync: bool) -> None:
        # Not `abspath`, which takes `link/..` for the link's own folder.
        folder, name = os.path.split(os.path.expanduser(path).rstrip("/") or path)
        self._given_path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
        self._named_by_user: str | None = None  # this file is read wherever its link leads
        self._follow_links = follow_links
        self._outputs: tuple[str, ...] = ()
        self._remembers_folders = False
        self.url = os.path.realpath(self._given_path)
        self.fsync = fsync

    def _path(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{check_name(name)}"

    def _is_inside(self, real: str) -> bool:
        return f"{real}/".startswith(f"{self.url.rstrip('/')}/")

    def _path_to_change(self, name: str) -> str:
        path = self._path(name)
        if not self._is_inside(os.path.realpath(os.path.dirname(path))):
            raise OutsideError(f"{name}: a link on its way leaves {self.url}")
        return path

    def remember_folders(self) -> None:
        self._remembers_folders = True

    def refuse_links_into(self, outputs: Sequence[Storage]) -> None:
        self._outputs = tuple(f"{each.place().rstrip('/')}/" for each in outputs)

    def _link_refusal(self, real: str) -> str | None:
        """Why a link to this real path must not be followed, or None if it may be."""
        if not (self._follow_links or self._is_inside(real)):
            return f"it is a link to {real}, outside the source; pass --follow-links to read it"
        if f"{real}/".startswith(self._outputs):
            return f"it is a link to {real}, where this run writes; put the output elsewhere"
        return None

    def site(self, name: str) -> str | None:
        path = self._path(name)
        with _translated(path):
            if identity := os.statvfs(path).f_fsid:
                return f"file system {identity:x}"
            return _mounted_from(os.stat(path).st_dev)

    def real(self, name: str) -> str:
        return os.path.realpath(os.path.join(self.url, name))

    def has_folder(self, name: str) -> bool:
        return os.path.isdir(self._path(name))

    def kind(self) -> str | None:
        try:
            with _translated(self.url):
                return "folder" if stat.S_ISDIR(os.stat(self.url).st_mode) else "file"
        except MissingError:
            return None

    def parent(self) -> tuple[Storage, str]:
        folder, name = os.path.split(self._given_path)
        parent = LocalStorage(folder, follow_links=self._follow_links, fsync=self.fsync)
        parent._named_by_user, parent._outputs = name, self._outputs
        return parent, name

    def scan(self, prefix: str = "") -> Iterator[FileInfo | Unlisted]:
        folder, _, start = prefix.rpartition("/")
        top = self._path(folder) if folder else self.url
        # For each folder to list: the prefix of its files' names, its path, how a wanted entry
        # starts, and the real paths down to it. A link back to one of those would loop for ever.
        pending: list[tuple[str, str, str, tuple[str, ...]]]
        pending = [(f"{folder}/" if folder else "", top, start, (os.path.realpath(top),))]
        while pending:
            folder_prefix, path, start, above = pending.pop()
            try:
                names = names_in(path, start, may_remember=self._remembers_folders)
            except OSError as error:
                if path != top:
                    cause = f"the folder cannot be listed: {_translate(path, error)}"
                    vanished = error.errno == errno.ENOENT
                    yield Unlisted(folder_prefix[:-1], cause, folder=True, vanished=vanished)
                elif error.errno not in _ABSENT:
                    raise _translate(path, error) from None
                elif os.path.islink(first := f"{self.url}/{folder.partition('/')[0]}") and (
                    not os.path.exists(first)
                ):
                    raise StorageError(f"{first} is a broken link; is its disk mounted?") from None
                continue
            folders = []
            for name in names:
                entry = self._entry(folder_prefix + name, f"{path}/{name}", above)
                if isinstance(entry, str):
                    folders.append(
                        (f"{folder_prefix}{name}/", f"{path}/{name}", "", (*above, entry))
                    )
                else:
                    yield entry
            pending += reversed(folders)

    def _entry(self, name: str, path: str, above: tuple[str, ...]) -> FileInfo | Unlisted | str:
        """Describe one name in a folder. A folder comes back as its real path."""
        real = f"{above[-1]}/{os.path.basename(path)}"
        link = None
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                real = os.path.realpath(path)
                if not os.path.exists(real):
                    return Unlisted(name, f"it is a broken link to {os.readlink(path)}")
                if refusal := self._link_refusal(real):
                    return Unlisted(name, refusal, folder=os.path.isdir(real))
                status, link = os.stat(path), self._way(path, real)
        except OSError as error:
            return Unlisted(name, str(error.strerror), vanished=error.errno == errno.ENOENT)
        if stat.S_ISREG(status.st_mode):
            return _info(name, status, link)
        if not stat.S_ISDIR(status.st_mode):
            return Unlisted(name, "it is a pipe, socket or device", holds_bytes=False)
        if real in above:
            return Unlisted(name, "it is a link to a folder above it", holds_bytes=False)
        return real

    def stat(self, name: str) -> FileInfo:
        path = self._path(name)
        real = os.path.realpath(path)
        if name != self._named_by_user and (refusal := self._link_refusal(real)):
            raise OutsideError(f"{name}: {refusal}")
        with _translated(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{path}: not a regular file")
        link = self._way(path, real) if os.path.islink(path) else None
        return _info(name, status, link, Inode(status.st_ino, status.st_nlink, status.st_ctime_ns))

    def _way(self, path: str, real: str) -> str | None:
        """From a link to its file. A way out of the root would name local folders, so is None."""
        return os.path.relpath(real, os.path.dirname(path)) if self._is_inside(real) else None

    def read(self, info: FileInfo, ranges: Sequence[Range]) -> list[bytes]:
        path = self._path(info.name)
        with _translated(path):
            # Non-blocking, in case a pipe has taken the file's place since it was listed.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                pieces = [_read_range(descriptor, *each) for each in ranges]
                version = _version(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        if info.version not in ("", version) or list(map(len, pieces)) != [
            each[1] for each in ranges
        ]:
            raise ChangedError(f"{path} changed while it was read; run again")
        return pieces

    def get(self, name: str) -> bytes:
        path = self._path(name)
        with _translated(path), open(path, "rb", buffering=0) as stream:
            return stream.readall()

    def put(self, objects: Mapping[str, bytes]) -> Mapping[str, Checksums]:
        for name, data in objects.items():
            self._replace(self._path(name), [data], sync=False)
        return {}

    def put_joined(self, name: str, pieces: Iterable[bytes | memoryview]) -> Checksums:
        groups = batched(pieces, len, _JOINED_BYTES)
        joined = (each[0] if len(each) == 1 else b"".join(each) for each in groups)
        self._replace(self._path(name), joined, sync=False)
        return ()

    def commit(self, name: str, data: bytes) -> None:
        self._replace(self._path(name), [data], sync=self.fsync)
        self._sync(_folders_above([name]))

    def _replace(self, path: str, pieces: Iterable[bytes | memoryview], *, sync: bool) -> None:
        try:
            with Temporary(path) as temporary:
                for piece in pieces:
                    temporary.write(piece)
                if sync:
                    os.fsync(temporary.descriptor)
                temporary.rename()
        except OSError as error:  # `_translated` would make a small write a tenth slower
            raise _translate(path, error) from None

    def flush(self, names: Collection[str]) -> None:
        if self.fsync:
            self._sync([*names, *_folders_above(names)])

    def _sync(self, names: Collection[str]) -> None:
        if self.fsync:
            overlap(_fsync, [os.path.join(self.url, name) for name in names])

    def write(self, file: File, *, overwrite: bool) -> list[str]:
        path = self._path_to_change(file.name)
        with _translated(path), Temporary(path, unnamed=True) as temporary:
            for piece in file.stream():
                temporary.write(piece)
            warnings = list(_give_attributes(temporary.descriptor, file.info))
            if self.fsync:
                os.fsync(temporary.descriptor)
            (temporary.rename if overwrite else temporary.link)()
        self._sync(_folders_above([file.name]))
        return warnings

    def link(self, name: str, to: str, *, overwrite: bool) -> None:
        path = self._path_to_change(name)
        with _translated(path):
            os.makedirs(folder := os.path.realpath(os.path.dirname(path)), exist_ok=True)
            way = os.path.relpath(self._path_to_change(to), folder)
            made = f"{folder}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}" if overwrite else path
            os.symlink(way, made)
            if overwrite:
                os.replace(made, path)
        self._sync(_folders_above([name]))

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            path = self._path_to_change(name)
            with suppress(MissingError), _translated(path):
                os.unlink(path)
        # Sync the first name's folder, or a power cut could bring back a record without its data.
        with suppress(MissingError):
            self._sync({name.rpartition("/")[0] for name in names[:1]})

    def remove_empty_folders(self, folder: str) -> None:
        path = self._path(folder)
        if not self._is_inside(os.path.realpath(path)):
            return
        below = [each for each, _, _ in os.walk(path, topdown=False)]
        above = sorted((each for each in _folders_above([folder]) if "/" in each), reverse=True)
        for each in (*below, *map(self._path, above)):
            with suppress(OSError):
                os.rmdir(each)

    def make_root(self) -> None:
        super().make_root()
        with _translated(self.url):
            os.makedirs(self.url, exist_ok=True)


def _give_attributes(descriptor: int, info: FileInfo) -> Iterator[str]:
    """Give a file its mode and time, and yield a warning for what the disk cannot keep."""
    settings: dict[str, Callable[[], None]] = {}
    if info.mode is not None:
        settings["mode"] = partial(os.fchmod, descriptor, info.mode & _PERMISSIONS)
    if info.mtime_ns is not None:
        settings["time"] = partial(os.utime, descriptor, ns=(info.mtime_ns, info.mtime_ns))
    for attribute, set_it in settings.items():
        try:
            set_it()
        except OSError as error:
            # Any other error may be that of an earlier write, which a mount reports late.
            if error.errno not in _NOT_SETTABLE:
                raise
            yield f"the target does not let a file's {attribute} be set: {error.strerror}"
    if encoding := dict(info.headers.standard).get("Content-Encoding"):
        yield f"Content-Encoding was {encoding} in its bucket, and {info.name} is still so encoded"


@contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _translate(path, error) from None


def _translate(path: str, error: OSError) -> TensorferryError:
    if isinstance(error, FileExistsError):
        return ExistsError(f"{path} already exists")
    message = f"{path}: {error.strerror or error}"
    if error.errno in _DISK_FAULTS:
        return RunError(message) if error.errno == errno.EROFS else FullError(message)
    if isinstance(error, PermissionError):
        return DeniedError(message)
    return MissingError(message) if error.errno in _ABSENT else StorageError(message)


def _mounted_from(device: int) -> str | None:
    """Name a mount by its source, such as an NFS export. Device numbers differ between workers."""
    wanted = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == wanted:
                kind, source = line.partition(" - ")[2].split()[:2]
                return f"{kind} {bare_urls(source)}"
    return None


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _info(
    name: str, status: os.stat_result, link: str | None, inode: Inode | None = None
) -> FileInfo:
    mode = status.st_mode & _PERMISSIONS
    return FileInfo(name, status.st_size, _version(status), status.st_mtime_ns, mode, link, inode)


def _read_range(descriptor: int, offset: int, length: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    # One call may return less than was asked, as Linux always does at 2 GiB.
    while len(data) < length and (
        more := os.pread(descriptor, length - len(data), offset + len(data))
    ):
        data += more
    return data


def _folders_above(names: Collection[str]) -> set[str]:
    """The folders whose entries lead to these names. The root is the empty name."""
    folders = set()
    for name in names:
        while name and (name := name.rpartition("/")[0]) not in folders:
            folders.add(name)
    return folders


def _fsync(path: str) -> None:
    with _translated(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network mounts cannot sync a folder
                raise
        finally:
            os.close(descriptor)
