"""What only a disk has: links, pipes, times and modes."""

import os

import pytest

from tensorferry.blob import Memory
from tensorferry.errors import OutsideError, StorageError
from tensorferry.files import File, FileInfo
from tensorferry.storage import Unlisted, connect
from tests.archives import put


@pytest.fixture
def root(tmp_path):
    root = put(tmp_path / "root/file", b"inside").parent
    put(tmp_path / "outside/other", b"outside")
    links = {"alias": "file", "away": "../outside", "broken": "absent", "loop": "."}
    for name, destination in links.items():
        (root / name).symlink_to(destination)
    os.mkfifo(root / "pipe")
    return root


def test_everything_in_a_folder_is_a_file_or_is_reported(root):
    listed = {each.name: each for each in connect(root).scan()}
    lost = {name: each.holds_bytes for name, each in listed.items() if isinstance(each, Unlisted)}
    assert lost == {"away": True, "broken": True, "loop": False, "pipe": False}
    assert set(listed) - set(lost) == {"alias", "file"}
    assert "--follow-links" in listed["away"].reason


def test_a_link_that_leaves_is_read_only_on_request_and_never_written_through(root):
    with pytest.raises(OutsideError):
        connect(root).open("away/other")
    storage = connect(root, follow_links=True)
    assert storage.open("away/other").whole() == b"outside"
    with pytest.raises(OutsideError):
        storage.save("away/other", b"new")
    with pytest.raises(OutsideError):
        storage.remove(["away/other"])
    assert (root / "away/other").read_bytes() == b"outside"


def test_a_file_gets_its_time_and_mode_but_never_setuid(tmp_path):
    info = FileInfo("a/m", 1, mtime_ns=1_600_000_000_123_456_789, mode=0o4750)
    connect(tmp_path).write(File(info, Memory(b"m")), overwrite=False)
    status = (tmp_path / "a/m").stat()
    assert (status.st_mtime_ns, status.st_mode & 0o7777) == (info.mtime_ns, 0o750)


@pytest.mark.parametrize("name", ["file/below", "folder"])
def test_a_file_and_a_folder_do_not_displace_each_other(tmp_path, name):
    storage = connect(tmp_path)
    storage.put({"file": b"kept", "folder/file": b"kept"})
    with pytest.raises(StorageError):
        storage.save(name, b"new")
    assert [info.name for info in storage.scan()] == ["file", "folder/file"]
