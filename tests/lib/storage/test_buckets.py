"""What S3, GCS and Azure each get wrong unless they are asked with care."""

import gzip
import pickle
import random
import subprocess
import sys

import pytest
from botocore.utils import parse_timestamp
from hypothesis import given
from hypothesis import strategies as st

from tensorferry.blob import Memory
from tensorferry.errors import (
    ChangedError,
    DeniedError,
    ExistsError,
    RunError,
    StorageError,
    UsageError,
)
from tensorferry.files import File, FileInfo
from tensorferry.limits import GIB, MIB
from tensorferry.storage import Unlisted, connect
from tensorferry.storage.bucket import part_bytes
from tensorferry.storage.markers import without_markers
from tensorferry.storage.s3_tuning import parse_time
from tests.proxy import Proxy, Reply, cut_body, hang_up, lose_reply, refuse
from tests.servers import free_port
from tests.services import drops_dots

BIG = random.Random(0).randbytes(17 * MIB)


def at(bucket, path="root", **options):
    return connect(f"{bucket.url}/{path}", bucket.options | options)


def file_of(name, data):
    return File(FileInfo(name, len(data)), Memory(data))


@pytest.mark.parametrize("server", ["moto", "minio", "azurite"])
def test_a_listing_is_streamed_and_a_refused_page_does_not_end_it_quietly(
    server, make_bucket, proxied, monkeypatch
):
    monkeypatch.setattr("tensorferry.storage.bucket._PAGE_KEYS", 2)
    bucket, proxy = proxied(make_bucket(server))
    for name in "abcde":
        bucket.put(f"root/{name}", b"x")
    assert [info.name for info in at(bucket).scan()] == list("abcde")
    listing = at(bucket).scan()
    assert next(listing).name == "a"
    proxy.on(refuse(403), times=1)
    with pytest.raises(DeniedError, match="403"):
        list(listing)


def test_gcs_is_asked_for_each_further_page(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("gcs"))  # whose emulator has no pages
    bucket.put("root/a", b"x")
    page = b'{"kind": "storage#objects", "nextPageToken": "second"}'
    proxy.on(lambda _: Reply(200, {}, page), times=1)
    assert [info.name for info in at(bucket).scan()] == ["a"]
    assert proxy.count("GET", "pageToken=second") == 1


def test_a_web_page_is_not_an_empty_listing(cloud, proxied):
    bucket, proxy = proxied(cloud)
    proxy.on(lambda _: Reply(200, {"Content-Type": "text/html"}, b"<html><p>Log in</p></html>"))
    with pytest.raises(RunError):
        list(at(bucket, retry_seconds=0).scan())


def test_folder_markers_are_left_out_unless_they_hold_bytes(make_bucket):
    bucket = make_bucket("moto")
    for key, data in {"root/": b"", "root/a/": b"", "root/b/": b"bytes", "root/c": b""}.items():
        bucket.put(key, data)
    odd, plain = at(bucket).scan()
    assert (type(odd), odd.name, odd.holds_bytes, plain.name) == (Unlisted, "b/", True, "c")


@given(st.dictionaries(st.text("a./0", min_size=1, max_size=4), st.integers(0, 1)))
def test_an_empty_object_marks_a_folder_just_if_it_is_named_like_one(sizes):
    listing = [FileInfo(name, size) for name, size in sorted(sizes.items())]
    files = [
        name
        for name, size in sorted(sizes.items())
        if size or not (name.endswith("/") or any(key.startswith(f"{name}/") for key in sizes))
    ]
    assert sorted(info.name for info in without_markers(listing)) == files


def test_azure_is_not_given_a_name_whose_dot_it_would_drop(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("azurite"))
    bucket.put("root/m", b"another file")
    proxy.on(drops_dots)
    assert not at(bucket).has("m.")
    for root, name in [("root", "m."), ("root", "v1./m"), ("root.", "m")]:
        with pytest.raises((StorageError, RunError), match="drop the dot"):
            at(bucket, root).write(file_of(name, b"ours"), overwrite=True)
    assert (bucket.names(), bucket.get("root/m")) == (["root/m"], b"another file")


def test_a_pack_goes_to_azure_in_one_request_and_is_not_read_back(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("azurite"))
    at(bucket).put({"pack": bytes(65 * MIB)})
    assert [each.method for each in proxy.requests] == ["PUT"]


def test_a_key_that_could_not_be_restored_is_reported(make_bucket):
    bucket = make_bucket("azurite")
    bucket.put("root//m", b"")
    assert [(type(each), each.name) for each in at(bucket).scan()] == [(Unlisted, "/m")]


def test_azures_folders_are_not_files(make_bucket):
    bucket = make_bucket("azurite")
    bucket.client.upload_blob("root/a", b"", metadata={"hdi_isfolder": "True"})
    bucket.put("root/b/m", b"x")
    assert [info.name for info in at(bucket).scan()] == ["b/m"]
    assert not at(bucket).has("a")


def test_an_object_that_is_labelled_gzip_is_read_as_it_is_stored(cloud, proxied):
    def label(forward):
        reply = forward()
        reply.headers["Content-Encoding"] = "gzip"
        return reply

    bucket, proxy = proxied(cloud)
    packed = gzip.compress(bytes(1000))
    bucket.put("root/m", packed)
    proxy.on(label, "GET", "download" if cloud.server == "gcs" else "")
    assert at(bucket).open("m").whole() == at(bucket).get("m") == packed


def test_gcs_is_sent_the_conditions_that_its_emulator_ignores(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("gcs"))
    storage = at(bucket)
    storage.write(file_of("m", b"data"), overwrite=False)
    file = storage.open("m")
    assert file.whole() == b"data"
    assert proxy.count("GET", f"generation={file.info.version}") == 1
    proxy.on(refuse(412), "POST", "ifGenerationMatch=0")
    for data in (b"", b"other", BIG):
        with pytest.raises(ExistsError):
            storage.write(file_of("m", data), overwrite=False)
    bucket.put("root/m", b"next")
    proxy.on(refuse(404), "GET", f"generation={file.info.version}")
    with pytest.raises(ChangedError):
        file.whole()


@pytest.mark.parametrize("fault", [refuse(503), refuse(429), cut_body, hang_up])
def test_a_passing_fault_is_retried(cloud, proxied, fault):
    bucket, proxy = proxied(cloud)
    bucket.put("root/m", b"0123456789")
    storage = at(bucket)
    file = storage.open("m")
    for request, expected in [
        (file.whole, b"0123456789"),
        (lambda: list(storage.scan()), [file.info]),
        (lambda: list(storage.put({"n": b"new"})), ["n"]),
    ]:
        rule = proxy.on(fault, times=1)
        assert (request(), rule.fired) == (expected, 1)
    assert bucket.get("root/n") == b"new"


def test_retries_do_not_multiply(cloud, proxied):
    bucket, proxy = proxied(cloud)
    bucket.put("root/m", b"data")
    storage = at(bucket, retry_seconds=0)
    file = storage.open("m")
    rule = proxy.on(refuse(503), "GET", "root/m")
    with pytest.raises(StorageError, match=r"root/m: the server answered 503") as raised:
        file.whole()
    assert rule.fired == 1
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_an_upload_in_parts_survives_lost_replies(cloud, proxied):
    def through_the_proxy(forward):
        reply = forward()
        reply.headers["Location"] = reply.headers["Location"].replace(
            cloud.endpoint, proxy.endpoint
        )
        return reply

    bucket, proxy = proxied(cloud)
    if cloud.server == "gcs":
        proxy.on(through_the_proxy, "POST")
    rule = proxy.on(lose_reply, "PUT", times=2)
    at(bucket).write(file_of("m", BIG), overwrite=False)
    assert (rule.fired, bucket.get("root/m") == BIG) == (2, True)


def test_a_small_object_costs_one_round_trip_to_s3(bucket, proxied):
    bucket, proxy = proxied(bucket)
    at(bucket).put({"m": b"small"})
    assert [(each.method, each.headers["Expect"]) for each in proxy.requests] == [("PUT", None)]
    assert bucket.get("root/m") == b"small"


def test_an_outage_is_waited_for_once(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("moto"))
    storage = at(bucket, retry_seconds=0.3)
    in_a_task = pickle.loads(pickle.dumps(storage))
    outage = proxy.on(refuse(502))
    with pytest.raises(RunError):
        in_a_task.get("m")
    waited = outage.fired
    with pytest.raises(RunError):
        storage.get("m")
    assert outage.fired - waited == 2 < waited  # the request, and its probe
    proxy.heal()
    storage.put({"m": b"back"})
    proxy.on(refuse(503), times=1)
    assert storage.get("m") == b"back"


def test_a_failed_upload_to_s3_is_aborted(bucket, proxied):
    bucket, proxy = proxied(bucket)
    proxy.on(refuse(403), "PUT", "partNumber=2")
    with pytest.raises(DeniedError):
        at(bucket).write(file_of("m", BIG), overwrite=True)
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name).get("Uploads")
    assert bucket.names() == []


def test_an_s3_without_conditions_still_keeps_what_is_there(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("moto"))
    proxy.on(refuse(501, "NotImplemented"), "PUT", times=1)
    at(bucket).write(file_of("m", b"first"), overwrite=False)
    proxy.on(refuse(501, "NotImplemented"), "PUT", times=1)
    with pytest.raises(ExistsError):
        at(bucket).write(file_of("m", b"second"), overwrite=False)
    assert bucket.get("root/m") == b"first"


@pytest.mark.parametrize("size", [17 * MIB, 160 * GIB, 5000 * GIB + 1])
def test_parts_fit_every_services_limits(size):
    part = part_bytes(size)
    assert 5 * MIB <= part <= 4000 * MIB
    assert part % MIB == 0
    assert part * 10_000 >= size


def test_a_refused_name_is_a_file_only_if_it_is_listed(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("moto"))
    bucket.put("root/m", b"x")
    proxy.on(refuse(403), "HEAD")
    assert (at(bucket, "root/m").kind(), at(bucket, "root/new").kind()) == ("file", None)


def test_one_file_can_be_read_without_the_right_to_list(make_bucket, proxied):
    bucket, proxy = proxied(make_bucket("moto"))
    bucket.put("root/m", b"x")
    proxy.on(refuse(403), "GET", "list-type")
    assert at(bucket, "root/m").kind() == "file"
    with pytest.raises(DeniedError):
        at(bucket).kind()


@pytest.mark.parametrize(
    ("given", "canonical"),
    [
        ("S3A://b/p/", "s3://b/p"),
        ("gcs://b/p", "gs://b/p"),
        ("abfs://c/p", "az://c/p"),
        ("abfss://c@account.dfs.core.windows.net/p", "az://c/p"),
        ("hf://models/o/n@main/p", "hf://o/n/p"),
        ("hf://datasets/o/n@refs/pr/1/p", "hf://datasets/o/n@refs%2Fpr%2F1/p"),
        ("https://me:word@Host.test/a b/?sig=s", "https://host.test/a%20b"),
        ("memory:///p", "memory://p"),
    ],
)
def test_one_place_has_one_url(given, canonical):
    assert connect(given).url == canonical


@pytest.mark.parametrize(
    "url", ["s3://key:hid/den@b/p", "az://c/p?sv=1&sig=hid", "https://me:hid/den@host/p", "gs://"]
)
def test_a_url_that_is_refused_is_not_repeated(url):
    with pytest.raises(UsageError) as raised:
        connect(url)
    assert "hid" not in str(raised.value)


def test_buckets_of_one_name_overlap_unless_they_are_seen_to_differ(make_bucket):
    one = make_bucket("moto")
    other = type(one).create("minio", make_bucket("minio").endpoint, one.name)
    assert at(one).overlaps(at(other, "root/store"))  # empty, so nothing tells them apart
    one.put("root/m", b"x")
    assert not at(one).overlaps(at(other, "root/store"))
    assert not at(other, "root/store").overlaps(at(one))
    with Proxy(one.endpoint) as proxy:
        assert at(one).overlaps(at(one.through(proxy.endpoint), "root/store"))
    assert not at(one).overlaps(at(one, "root2"))


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [
        ("s3://b/p", "s3fs", "s3"),
        ("gs://b/p", "gcsfs.core", "gcs"),
        ("az://c/p", "adlfs", "azure"),
        ("http://127.0.0.1:9/p", "fsspec.implementations.http", "http"),
        ("hf://o/n", "huggingface_hub", "hf"),
    ],
)
def test_a_missing_client_names_its_extra(url, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install 'tensorferry\[{extra}\]'"):
        connect(url).kind()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"profle": "x"}, "profle"),
        ({"profile": "absent"}, "absent"),
        ({"retry_seconds": "x"}, "'x'"),
    ],
)
def test_a_wrong_option_is_the_users_mistake(options, cause):
    with pytest.raises(UsageError, match=cause):
        connect("s3://b/p", options | {"endpoint_url": f"http://127.0.0.1:{free_port()}"}).kind()


def test_a_local_folder_needs_no_client(tmp_path):
    script = (
        "import sys; from tensorferry.storage import connect; "
        "list(connect(sys.argv[1]).scan()); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert "tensorferry.storage.local" in modules
    assert not {"fsspec", "aiohttp", "botocore"} & set(modules)


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-01T14:30:05.000Z",
        "2026-03-01T15:30:05.123456789+01:00",
        "Sun, 01 Mar 2026 14:30:05 GMT",
        "Sun, 01 Mar 2026 15:30:05 +0100",
        "2026-03-01 14:30:05 GMT",
        "1772375405",
    ],
)
def test_times_are_read_as_botocore_reads_them(text):
    assert parse_time(text).timestamp() == parse_timestamp(text).timestamp()
