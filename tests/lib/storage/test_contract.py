"""What every kind of storage that can be written must do."""

import pickle
import random
import secrets

import pytest

from tensorferry.blob import Blob, Memory
from tensorferry.errors import ChangedError, CorruptError, ExistsError, MissingError, OutsideError
from tensorferry.files import File, FileInfo
from tensorferry.limits import MIB
from tensorferry.storage import connect
from tests.servers import CLOUD_SERVERS

DATA = random.Random(0).randbytes(400_000)
AWKWARD = [
    "w[1].bin",
    "w1.bin",
    "star*",
    "a b+c%20d#e&f=g.bin",
    "q?versionId=1",
    "q?versionid=2",
    "colons::here",
    "{braces}",
    "größe/模型.onnx",
]


@pytest.fixture(params=["local", "memory", *CLOUD_SERVERS])
def server(request):
    return request.param


@pytest.fixture
def at(server, make_bucket, tmp_path):
    """A function that gives the storage at a path below one empty place."""
    if server in CLOUD_SERVERS:
        bucket = make_bucket(server)
        return lambda path: connect(f"{bucket.url}/{path}", bucket.options)
    top = tmp_path if server == "local" else f"memory://{secrets.token_hex(4)}"
    return lambda path: connect(f"{top}/{path}", fsync=False)


@pytest.fixture
def storage(at):
    return at("root")


def file_of(name, content):
    content = Memory(content) if isinstance(content, bytes) else content
    return File(FileInfo(name, content.size), content)


def names(storage, prefix=""):
    return [entry.name for entry in storage.scan(prefix)]


class FailsAtItsEnd(Blob):
    """As a restored file does whose digest is wrong: all its bytes come first."""

    def __init__(self, size):
        self.size = size

    def read(self, offset, length):
        raise AssertionError("a write streams")

    def stream(self):
        yield bytes(self.size)
        raise CorruptError("the digest is wrong")


def test_a_root_is_a_folder_a_file_or_nothing(at):
    at("root").put({"a/m.bin": b"m"})
    kinds = [at(path).kind() for path in ("root", "root/a/", "root/a/m.bin", "roo", "root/a/m")]
    assert kinds == ["folder", "folder", "file", None, None]
    folder, name = at("root/a/m.bin").parent()
    assert (folder.url, folder.get(name)) == (at("root/a").url, b"m")


def test_a_listing_has_each_folders_files_in_order_and_nothing_from_beside_the_root(at, storage):
    at("root2").put({"other": b"x"})
    assert names(storage) == []
    written = ["b", "a.txt", "a/z", "a/B", "a/c/d", "ab", "empty"]
    storage.put({name: b"" if name == "empty" else name.encode() for name in written})
    listed = list(storage.scan())
    assert sorted(info.name for info in listed) == sorted(written)
    assert [info.name for info in listed if "/" not in info.name] == ["a.txt", "ab", "b", "empty"]
    assert listed == [storage.stat(info.name) for info in listed]
    assert sorted(names(storage, "a/")) == ["a/B", "a/c/d", "a/z"]
    assert names(storage, "a/c") == ["a/c/d"]
    assert names(storage, "nothing/") == []
    assert storage.get("empty") == storage.open("empty").whole() == b""


def test_nothing_is_cached(storage):
    storage.put({"a": b"one"})
    assert names(storage) == ["a"]
    assert not storage.has("b")
    storage.put({"a": b"three", "b": b""})
    assert (names(storage), storage.stat("a").size, storage.has("b")) == (["a", "b"], 5, True)


def test_ranges_come_back_exactly_in_the_order_asked(storage):
    storage.put({"m": DATA})
    ranges = [(399_999, 1), (0, 0), (10, 5), (0, 12), (12, 0), (200_000, 1000), (400_000, 0)]
    sent = pickle.loads(pickle.dumps(storage.open("m")))
    assert sent.read_many(ranges) == [DATA[at : at + length] for at, length in ranges]


@pytest.mark.parametrize("replacement", [DATA[::-1], b"short"], ids=["same size", "shorter"])
def test_a_read_is_pinned_to_its_version(storage, replacement):
    storage.put({"m": DATA})
    file = storage.open("m")
    while storage.stat("m").version == file.info.version:  # a clock may not have ticked yet
        storage.put({"m": replacement})
    with pytest.raises(ChangedError, match="root/m"):
        file.read(1000, 10)


def test_a_missing_file_is_named(storage):
    storage.put({"m": DATA, "folder/file": b"x"})
    file = storage.open("m")
    storage.remove(["m", "never there"])
    for request in (storage.stat, storage.get):
        with pytest.raises(MissingError, match="root/m"):
            request("m")
    with pytest.raises((MissingError, ChangedError), match="root/m"):
        file.read(0, 1)
    assert not storage.has("folder")


def test_names_are_literal(storage):
    for name in AWKWARD:
        storage.write(file_of(name, name.encode()), overwrite=False)
    assert {info.name: storage.open(info).whole().decode() for info in storage.scan()} == {
        name: name for name in AWKWARD
    }
    removed = ["w[1].bin", "star*", "q?versionId=1"]
    storage.remove(removed)
    assert set(names(storage)) == set(AWKWARD) - set(removed)


@pytest.mark.parametrize("name", ["../out", "/out", "a/../../out"])
def test_no_name_leads_out_of_the_root(at, storage, name):
    at("").put({"out": b"kept"})
    for request in (
        storage.stat,
        storage.get,
        lambda name: storage.put({name: b"x"}),
        lambda name: storage.write(file_of(name, b"x"), overwrite=True),
        lambda name: storage.remove([name]),
    ):
        with pytest.raises(OutsideError):
            request(name)
    assert at("").get("out") == b"kept"


@pytest.mark.parametrize("size", [0, 10, 17 * MIB])
def test_a_file_is_replaced_only_when_that_is_asked(storage, server, size):
    data = random.Random(1).randbytes(size)
    storage.write(file_of("m", data), overwrite=False)
    if server != "gcs":  # its emulator ignores the condition; test_buckets.py sees that it is sent
        with pytest.raises(ExistsError, match="root/m"):
            storage.write(file_of("m", bytes(size)), overwrite=False)
    assert storage.get("m") == data
    storage.write(file_of("m", b"new"), overwrite=True)
    assert (storage.get("m"), names(storage)) == (b"new", ["m"])


@pytest.mark.parametrize("size", [10, 32 * MIB], ids=["one request", "whole parts"])
def test_a_write_that_fails_leaves_what_was_there(storage, size):
    storage.put({"old": b"old"})
    with pytest.raises(CorruptError):
        storage.write(file_of("old", FailsAtItsEnd(size)), overwrite=True)
    with pytest.raises(CorruptError):
        storage.write(file_of("new", FailsAtItsEnd(10)), overwrite=False)
    assert (names(storage), storage.get("old")) == (["old"], b"old")
