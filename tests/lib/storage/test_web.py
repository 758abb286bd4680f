import random

import pytest

from tensorferry.errors import (
    ChangedError,
    DeniedError,
    MissingError,
    RunError,
    StorageError,
    UsageError,
)
from tensorferry.storage import connect
from tests.lib.storage.sites import Site
from tests.proxy import Proxy, cut_body, refuse
from tests.servers import free_port

DATA = b"\1" + random.Random(0).randbytes(400_000)
NAME = "a b/100%+#?[1].bin"
SERVERS = [
    {},
    {"validator": "Last-Modified"},
    {"validator": None},
    {"ranges": False},
    {"head": False},
]


@pytest.fixture
def proxy():
    with Site({"files/m.bin": DATA, "files/n.bin": b"n"}) as site, Proxy(site.endpoint) as proxy:
        yield proxy


@pytest.mark.parametrize("server", SERVERS, ids=str)
def test_any_server_gives_exact_ranges_and_shows_a_change(server):
    with Site({f"files/{NAME}": DATA, "files/empty": b""}, **server) as site:
        storage = connect(f"{site.endpoint}/files")
        file = storage.open(NAME)
        assert file.read_many([(399_000, 1001), (0, 0), (5, 2)]) == [DATA[399_000:], b"", DATA[5:7]]
        assert (storage.stat(NAME), storage.open("empty").whole()) == (file.info, b"")
        site.files[f"files/{NAME}"] = b"\2" + DATA[1:]
        assert storage.stat(NAME).version != file.info.version
        with pytest.raises(ChangedError):
            file.whole()
        with pytest.raises(MissingError, match="files/absent"):
            storage.stat("absent")


def test_a_url_may_name_one_file_and_its_query_goes_with_every_request(proxy):
    root = connect(f"{proxy.endpoint}/files/m.bin?sig=a%2Fb")
    folder, name = root.parent()
    assert (root.kind(), folder.open(name).whole(), folder.get("n.bin")) == ("file", DATA, b"n")
    assert {request.target.partition("?")[2] for request in proxy.requests} == {"sig=a%2Fb"}


def test_a_server_is_never_taken_for_empty_or_written_to(proxy):
    storage = connect(f"{proxy.endpoint}/files/")
    with pytest.raises(UsageError, match="--files-from"):
        list(storage.scan())
    with pytest.raises(StorageError, match="cannot be listed"):
        list(storage.scan("commits/"))
    with pytest.raises(UsageError, match="can only be read"):
        storage.save("x", b"x")


@pytest.mark.parametrize("fault", [refuse(503), cut_body])
def test_a_passing_fault_is_retried(proxy, fault):
    rule = proxy.on(fault, "GET", times=2)
    assert connect(f"{proxy.endpoint}/files").open("m.bin").whole() == DATA
    assert rule.fired == 2


def test_a_refused_file_is_not_a_missing_one_and_a_refused_server_stops_the_run(proxy):
    storage = connect(f"{proxy.endpoint}/files?sig=hidden")
    assert storage.has("n.bin")
    proxy.on(refuse(403), "", "m.bin")
    with pytest.raises(DeniedError, match=r"files/m\.bin: the server answered 403"):
        storage.has("m.bin")
    proxy.on(refuse(403))
    with pytest.raises(RunError) as raised:
        storage.stat("m.bin")
    assert "hidden" not in str(raised.value)


def test_a_server_that_cannot_be_reached_stops_the_run():
    with pytest.raises(RunError, match=r"files/m\.bin"):
        connect(f"http://127.0.0.1:{free_port()}/files/", {"retry_seconds": 0}).stat("m.bin")


def test_headers_and_a_password_reach_the_server(proxy):
    url = f"{proxy.endpoint}/files".replace("//", "//me:word@")
    assert connect(url, {"headers": {"X-Api-Key": "k"}}).get("n.bin") == b"n"
    headers = proxy.requests[0].headers
    assert (headers["Authorization"], headers["X-Api-Key"]) == ("Basic bWU6d29yZA==", "k")
