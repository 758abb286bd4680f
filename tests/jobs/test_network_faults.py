"""Whatever the network does, the promises hold, and the same command finishes the job."""

import json
import os
from dataclasses import replace
from itertools import cycle

import pytest

from tensorferry_jobs import migrate, restore, verify
from tensorferry_jobs.cli import execute
from tensorferry_jobs.engine.cluster import Cluster
from tests.archives import linear_model, put, statuses, tree
from tests.lib.storage.sites import Site
from tests.proxy import (
    Proxy,
    cut_body,
    first,
    garble_and_renew_checksum,
    hang_up,
    lose_reply,
    pretend,
    refuse,
)
from tests.servers import AZURE_KEY, SECRET, free_port
from tests.services import RateLimit, until

WRITES = "PUT POST"
MANY = 160


class Scene:
    """A bucket behind a proxy, with an archive in old/, and the commands that use it."""

    def __init__(self, bucket, proxy, files, folder):
        self.bucket, self.proxy, self.files, self.folder = bucket, proxy, files, folder
        self.old, self.store, self.back = (f"{bucket.url}/{each}" for each in ("old", "z", "back"))
        self.retry_seconds = 0.3
        self.add(files)

    def add(self, files):
        self.files = self.files | files
        for name, data in files.items():
            self.bucket.put(f"old/{name}", data)

    def run(self, job, sides, *arguments):
        """Return the exit code, and keep the report's rows."""
        options = self.bucket.options | {"retry_seconds": self.retry_seconds}
        flags = [f"--{side}-option={key}={options[key]}" for side in sides for key in options]
        report = put(self.folder / "report.jsonl", b"")
        code = execute([job, *arguments, *flags, "--workers=1", f"--report={report}"])
        self.rows = {row["model"]: row for row in map(json.loads, report.read_text().splitlines())}
        return code

    def migrate(self):
        return self.run("migrate", ["source", "store"], self.old, self.store)

    def restore(self):
        return self.run("restore", ["store", "target"], self.store, self.back)

    def failed(self):
        return {name: row["error"] for name, row in self.rows.items() if row["status"] == "failed"}

    def stored(self):
        """The files that the store gives back, each checked against its digests."""
        target = self.folder / f"restored-{len(list(self.folder.iterdir()))}"
        report = restore(self.store, target, store_options=self.bucket.options)
        assert set(statuses(report).values()) <= {"done"}
        return tree(target)

    def restored(self):
        return {key[len("back/") :]: self.bucket.get(key) for key in self.bucket.names("back/")}

    def finishes(self):
        self.proxy.heal()
        self.retry_seconds = 15
        assert self.migrate() == 0
        assert self.stored() == self.files


@pytest.fixture
def stage(proxied, source, tmp_path):
    return lambda bucket: Scene(*proxied(bucket), tree(source), tmp_path)


@pytest.fixture
def scene(stage, make_bucket):
    """For faults that the proxy alone decides, on the quickest S3 at hand."""
    return stage(make_bucket("minio" if os.environ.get("TENSORFERRY_MINIO") else "moto"))


def test_passing_faults_of_every_kind_go_unnoticed(stage, cloud):
    faults = [refuse(503, "SlowDown"), refuse(500), cut_body, hang_up, lose_reply]
    scene = stage(cloud)
    scene.retry_seconds = 60
    turns = cycle([each for fault in faults for each in (fault, *[lambda forward: forward()] * 6)])
    rule = scene.proxy.on(lambda forward: next(turns)(forward))
    assert (scene.migrate(), scene.restore()) == (0, 0)
    assert scene.restored() == scene.files
    assert rule.fired > 7 * len(faults)


@pytest.mark.filterwarnings("ignore:.* asks for fewer requests")
@pytest.mark.parametrize("throttling", ["a low rate", "two minutes"])
def test_a_backfill_outlasts_throttling(scene, clock, throttling):
    scene.add({f"notes/{index}.txt": b"%d" % index for index in range(30)})
    scene.retry_seconds = 15

    def begin():
        refusal = until(clock, 120, refuse(503, "SlowDown"))
        scene.proxy.on(refusal if throttling == "two minutes" else RateLimit(clock, rate=1))

    scene.proxy.on(first(begin), WRITES, "z/models/", times=1)
    assert scene.migrate() == 0
    assert clock.now > 60
    assert scene.stored() == scene.files


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(refuse(403, "AccessDenied"), "403"), (refuse(502), "502"), (cut_body, "payload")],
)
def test_a_lasting_fault_on_one_file_fails_that_model_alone(scene, fault, cause):
    scene.proxy.on(fault, "GET", "old/a.onnx")
    assert scene.migrate() == 1
    assert list(scene.failed()) == ["a.onnx"]
    assert f"{scene.old}/a.onnx: " in scene.failed()["a.onnx"]
    assert cause in scene.failed()["a.onnx"]
    assert set(scene.stored()) == set(scene.files) - {"a.onnx"}
    scene.finishes()


def test_a_refused_data_file_is_not_taken_for_an_absent_one(scene):
    scene.proxy.on(refuse(403), "", "old/ext/m.bin")
    assert scene.migrate() == 1
    assert "403" in scene.failed()["ext/m.onnx"]
    assert "ext/m.onnx" not in scene.stored()
    scene.finishes()


@pytest.mark.parametrize("prefix", ["old/", "z/commits/"])
def test_a_refused_listing_stops_the_run(scene, prefix, capsys):
    scene.proxy.on(refuse(403), "GET", f"prefix={prefix}&max-keys=1000")
    assert scene.migrate() == 3
    assert "403" in capsys.readouterr().err
    scene.finishes()


def test_a_refused_chunk_is_not_called_corrupt_and_prune_keeps_the_history(scene):
    assert scene.migrate() == 0
    scene.add({"a.onnx": linear_model(7).SerializeToString()})
    assert scene.migrate() == 0
    held = scene.bucket.names("z/models/")
    scene.proxy.on(refuse(403, "InvalidObjectState"), "GET", "/z/models/a.onnx@")
    assert scene.run("prune", ["store"], scene.store, "--keep=1") == 1
    assert "InvalidObjectState" in scene.failed()["a.onnx"]
    assert scene.bucket.names("z/models/") == held


@pytest.mark.parametrize("status", [403, 502])
def test_a_store_that_refuses_all_writes_stops_the_run(scene, status):
    scene.proxy.on(refuse(status), WRITES, after=1)  # the first makes the store
    assert scene.migrate() == 3
    assert scene.stored() == {}
    scene.finishes()


def test_a_refused_write_of_one_model_fails_it_alone_and_commits_nothing_of_it(scene):
    scene.proxy.on(refuse(403), WRITES, "z/models/a.onnx@")
    assert scene.migrate() == 1
    assert list(scene.failed()) == ["a.onnx"]
    assert "a.onnx" not in scene.stored()
    assert not scene.bucket.names("z/.tensorferry")
    scene.finishes()


@pytest.mark.parametrize("server", ["moto", "gcs"])  # which let a proxy change a checksum
@pytest.mark.parametrize("lie", [pretend, garble_and_renew_checksum])
@pytest.mark.parametrize("folder", ["models", "commits"])
def test_a_lying_reply_fails_its_model_and_the_next_run_stores_it(
    stage, make_bucket, server, lie, folder
):
    scene = stage(make_bucket(server))
    scene.proxy.on(lie, WRITES, f"z/{folder}/a.onnx")
    assert scene.migrate() == 1
    assert list(scene.failed()) == ["a.onnx"]
    scene.finishes()


@pytest.mark.parametrize("lie", [pretend, garble_and_renew_checksum])
def test_a_lying_target_fails_the_model_and_holds_no_wrong_file(stage, make_bucket, lie):
    scene = stage(make_bucket("moto"))
    assert scene.migrate() == 0
    scene.proxy.on(lie, WRITES, "back/a.onnx")
    assert scene.restore() == 1
    assert list(scene.failed()) == ["a.onnx"]
    assert scene.restored().items() < scene.files.items()


def test_a_spoiled_create_whose_reply_is_lost_is_not_done(stage, make_bucket):
    def spoil(forward):
        garble_and_renew_checksum(forward)

    scene = stage(make_bucket("moto"))
    assert scene.migrate() == 0
    scene.proxy.on(spoil, WRITES, "back/a.onnx", times=1)
    assert scene.restore() == 1
    assert "is different" in scene.failed()["a.onnx"]


def test_a_target_that_refuses_all_writes_stops_the_run(scene):
    assert scene.migrate() == 0
    scene.proxy.on(refuse(403), WRITES)
    assert scene.restore() == 3
    scene.proxy.heal()
    assert scene.restore() == 0
    assert scene.restored() == scene.files


@pytest.mark.parametrize(
    ("server", "fault"),
    [
        ("moto", refuse(400, "ExpiredToken")),
        ("minio", refuse(403, "AccessDenied")),
        ("azurite", refuse(403, "AuthenticationFailed")),
        ("gcs", refuse(401)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_credentials_that_expire_stop_the_run(stage, make_bucket, server, fault, capsys):
    scene = stage(make_bucket(server))
    scene.proxy.on(first(lambda: scene.proxy.on(fault)), WRITES, "models/a.onnx@", times=1)
    assert scene.migrate() == 3
    assert "the server answered 40" in capsys.readouterr().err
    scene.proxy.heal()
    assert scene.stored().items() <= scene.files.items()
    scene.finishes()


@pytest.mark.parametrize("status", [403, 502])
def test_an_outage_stops_the_run_before_most_files_are_tried(scene, status):
    scene.add({f"notes/{index}.txt": b"%d" % index for index in range(MANY)})
    scene.proxy.on(first(lambda: scene.proxy.on(refuse(status))), "GET", "/old/", times=1)
    assert scene.migrate() == 3
    assert len({each.path for each in scene.proxy.requests if "/notes/" in each.path}) < MANY / 2


@pytest.mark.parametrize("server", ["moto", "minio", "azurite"])
def test_a_lost_reply_to_a_create_is_not_a_conflict(stage, make_bucket, server):
    scene = stage(make_bucket(server))
    commit = scene.proxy.on(lose_reply, WRITES, "commits/a.onnx", times=1)
    create = scene.proxy.on(lose_reply, WRITES, "back/a.onnx", times=1)
    assert (scene.migrate(), scene.restore(), commit.fired, create.fired) == (0, 0, 1, 1)
    assert scene.restored() == scene.files


def test_a_file_that_appears_in_the_target_meanwhile_is_kept(scene):
    assert scene.migrate() == 0
    scene.proxy.on(first(lambda: scene.bucket.put("back/a.onnx", b"theirs")), WRITES, "back/a.onnx")
    assert scene.restore() == 1
    assert "--overwrite" in scene.failed()["a.onnx"]
    assert scene.restored() == scene.files | {"a.onnx": b"theirs"}


def test_an_object_that_is_replaced_while_it_is_read_is_never_mixed(stage, cloud, tiny_chunks):
    scene = stage(cloud)
    old, new = scene.files["a.onnx"], linear_model(7).SerializeToString()
    scene.old += "/a.onnx"
    scene.files = {"a.onnx": new}
    text = "download/storage/v1/b/{}/o/old" if cloud.server == "gcs" else "{}/old/a.onnx"
    replaced = first(lambda: cloud.put("old/a.onnx", new))
    rule = scene.proxy.on(replaced, "GET", text.format(cloud.name), after=3, times=1)
    assert (len(old), scene.migrate() in (0, 1), rule.fired) == (len(new), True, 1)
    assert all("changed while it was read" in error for error in scene.failed().values())
    assert scene.stored() == ({} if scene.failed() else scene.files)
    scene.finishes()


def test_an_object_that_is_deleted_while_it_is_read_fails_alone(scene):
    scene.proxy.on(first(lambda: scene.bucket.delete("old/a.onnx")), "GET", "old/a.onnx")
    assert scene.migrate() == 1
    assert scene.failed() == {"a.onnx": f"{scene.old}/a.onnx: no such file"}
    del scene.files["a.onnx"]
    scene.finishes()


def test_an_endpoint_that_cannot_be_reached_stops_the_run(cloud, tmp_path, capsys):
    scene = Scene(cloud.through(f"http://127.0.0.1:{free_port()}"), None, {}, tmp_path)
    assert scene.migrate() == 3
    assert scene.old in capsys.readouterr().err


@pytest.mark.parametrize("side", ["old", "store"])
def test_a_missing_bucket_is_a_mistake_and_is_not_created(cloud, tmp_path, side, capsys):
    scene = Scene(cloud, None, {"README.md": b"text"}, tmp_path)
    setattr(scene, side, f"{replace(cloud, name='absent').url}/x")
    assert (scene.migrate(), scene.migrate()) == (2, 2)
    assert capsys.readouterr().err.count("absent/x") == 2
    assert cloud.names() == ["old/README.md"]


def test_a_mistyped_prefix_is_a_mistake(cloud, tmp_path, capsys):
    scene = Scene(cloud, None, {"README.md": b"text"}, tmp_path)
    scene.old = scene.old[:-1]
    assert scene.migrate() == 2
    assert "no such file, folder or prefix" in capsys.readouterr().err


@pytest.mark.parametrize("server", ["moto", "azurite"])
def test_no_credential_is_written_anywhere(stage, make_bucket, server, capfd, caplog, monkeypatch):
    scene = stage(make_bucket(server))
    secret = AZURE_KEY if server == "azurite" else SECRET
    keys, submit = [], Cluster.submit
    monkeypatch.setattr(
        Cluster,
        "submit",
        lambda self, *given: keys.append(repr(given)) or submit(self, *given),
    )
    tattle = refuse(403, f"Wrong {secret}", f"{secret} at https://h/p?X-Amz-Signature=signed")
    scene.proxy.on(tattle, "GET", "old/a.onnx")
    assert scene.migrate() == 1
    assert "***" in scene.failed()["a.onnx"]
    written = [json.dumps(scene.rows), *keys]
    written += [scene.bucket.get(key).decode("latin-1") for key in scene.bucket.names("z/")]
    scene.proxy.on(tattle)
    assert scene.migrate() == 3
    everything = " ".join([*written, *capfd.readouterr(), caplog.text])
    assert keys
    assert secret not in everything
    assert "signed" not in everything


def test_a_signed_web_address_is_not_recorded(source, store, tmp_path, capfd):
    names = put(tmp_path / "names.txt", b"a.onnx\nREADME.md\nabsent")
    with Site(tree(source)) as site, Proxy(site.endpoint) as proxy:
        proxy.on(cut_body, "GET", "README.md")
        url = f"{proxy.endpoint}/?sig=hidden".replace("//", "//me:hidden@")
        options = {"source_options": {"retry_seconds": 0}, "files_from": names}
        report = migrate(url, store, **options)
        assert statuses(report) == {"a.onnx": "done", "README.md": "failed", "absent": "failed"}
        told = [*report, *verify(store, source=url, **options), *capfd.readouterr()]
    assert "hidden" not in repr([told, tree(store)])
