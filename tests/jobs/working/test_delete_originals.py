"""An original goes only while it has the version that the store was compared with."""

import json
import os
import shutil
import signal
import sys
import time

import pytest

import tensorferry_jobs as jobs
from tensorferry import RefusedError, UsageError
from tensorferry.errors import ChangedError
from tensorferry.storage import connect
from tensorferry.storage.local import LocalStorage
from tests.archives import by_model, flip, group_of, put, put_with_data, records_of, statuses, tree


@pytest.fixture
def before(source, store):
    jobs.migrate(source, store)
    return tree(source)


def test_it_needs_yes_and_can_run_again(source, store, before, target, cli):
    for words in ([], ["--yes", "--dry-run"]):
        code, out, _ = cli("delete-originals", store, "--source", source, *words)
        assert (code, "6 to do" in out, tree(source)) == (0, True, before)
    report = list(jobs.delete_originals(store, source=source, yes=True))
    assert ({each.model for each in report}, report[-1].model) == (set(before), "ext/m.bin")
    assert tree(source) == {}
    assert len(jobs.delete_originals(store, source=source, yes=True)) == 0
    assert jobs.restore(store, target).ok
    assert tree(target) == before


def test_what_the_store_lacks_or_has_spoiled_stays(source, store, before):
    put(source / "new.txt", b"new")
    put(source / "README.md", b"changed")
    flip(group_of(store, "ext/m.onnx") / "w/c.0.0", 100)
    assert not jobs.delete_originals(store, source=source, yes=True).ok
    assert set(tree(source)) == {"new.txt", "README.md", "ext/m.onnx", "ext/m.bin"}


def test_a_model_that_changes_at_the_last_moment_stays_with_its_data(
    source, store, before, monkeypatch
):
    remove = LocalStorage.remove_version

    def late(self, info):
        if info.name == "ext/m.onnx":
            put(source / info.name, before[info.name])
        remove(self, info)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "remove_version", late)
        found = statuses(jobs.delete_originals(store, source=source, yes=True))
    assert (found["ext/m.onnx"], found["ext/m.bin"]) == ("failed", "skipped")
    assert set(tree(source)) == {"ext/m.onnx", "ext/m.bin"}


def test_a_data_file_that_a_killed_run_left_goes(source, store, before):
    (source / "ext/m.onnx").unlink()
    assert jobs.delete_originals(store, source=source, yes=True).ok
    assert tree(source) == {}


def test_a_data_file_stays_if_only_some_models_are_selected(source, store):
    put_with_data(source / "ext", "other.onnx")
    jobs.migrate(source, store)
    found = statuses(jobs.delete_originals(store, source=source, yes=True, include="ext/m.onnx"))
    assert found == {"ext/m.onnx": "done", "ext/m.bin": "skipped"}


def test_a_store_that_has_lost_a_record_or_lies_in_the_source_is_refused(source, store, before):
    shutil.copytree(store, source / "mounted")
    with pytest.raises(RefusedError, match="the store itself"):
        jobs.delete_originals(store, source=source, yes=True)
    shutil.rmtree(source / "mounted")
    records_of(store, "a.onnx")[0].unlink()
    with pytest.raises(RefusedError, match="is lost"):
        jobs.delete_originals(store, source=source, yes=True, exclude="a.onnx")
    assert tree(source) == before


def test_it_is_a_step_of_a_job_file(source, store, before, cli, tmp_path):
    text = (
        f"[[steps]]\njob = 'delete-originals'\nstore = '{store}'\nsource = '{source}'\nyes = true"
    )
    assert cli("run", put(tmp_path / "job.toml", text.encode()))[0] == 0
    assert tree(source) == {}


def test_in_a_bucket(source, store, cloud):
    for name, content in tree(source).items():
        cloud.put(f"old/{name}", content)
    url, options = f"{cloud.url}/old", {"source_options": cloud.options}
    jobs.migrate(url, store, compact=True, **options)
    assert jobs.delete_originals(store, source=url, yes=True, **options).counts == {"done": 6}
    assert not cloud.names("old/")
    assert jobs.delete_originals(store, source=url, yes=True, **options).ok
    with pytest.raises(UsageError, match="no such"):
        jobs.delete_originals(store, source=f"{url}typo", yes=True, **options)


def test_a_bucket_deletes_on_condition(make_bucket, monkeypatch):
    bucket = make_bucket("moto")
    bucket.put("a", b"compared")
    storage = connect(bucket.url, bucket.options)
    info = storage.stat("a")
    bucket.put("a", b"written after the last look")
    monkeypatch.setattr(type(storage), "stat", lambda *_: info)
    with pytest.raises(ChangedError):
        storage.remove_version(info)
    assert bucket.get("a") == b"written after the last look"


def test_a_link_to_a_link_goes_before_it(source, store):
    for name, to in [("0", "README.md"), ("1", "0"), ("2", "1")]:
        (source / name).symlink_to(to)
    jobs.migrate(source, store)
    report = jobs.delete_originals(store, source=source, yes=True, workers=1)
    assert set(report.counts) == {"done"}
    assert [path.name for path in source.rglob("*") if not path.is_dir()] == []


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_rewritten_with_its_size_and_time_kept_stays(
    source, store, before, monkeypatch, in_place
):
    remove, path = LocalStorage.remove_version, source / "README.md"
    other = before["README.md"].swapcase()

    def late(self, info):
        if info.name == path.name:
            time.sleep(0.02)  # for the file system's clock to tick
            put(path if in_place else source / "new", other).replace(path)
            os.utime(path, ns=(info.mtime_ns, info.mtime_ns))
        remove(self, info)

    monkeypatch.setattr(LocalStorage, "remove_version", late)
    assert statuses(jobs.delete_originals(store, source=source, yes=True))["README.md"] == "failed"
    assert path.read_bytes() == other


def test_hard_links_all_go(source, store):
    (source / "twin.onnx").hardlink_to(source / "a.onnx")
    jobs.migrate(source, store)
    assert jobs.delete_originals(store, source=source, yes=True, workers=1).ok
    assert tree(source) == {}


def test_it_says_that_a_selection_kept_a_file(source, store, before):
    kept = by_model(jobs.delete_originals(store, source=source, include="ext"))["ext/m.bin"]
    assert "on the whole folder" in kept.error


def test_a_model_that_has_a_link_still_goes_before_its_data(source, store):
    (source / "ext/latest.onnx").symlink_to("m.onnx")
    jobs.migrate(source, store)
    order = [each.model for each in jobs.delete_originals(store, source=source, yes=True)]
    assert order[-2:] == ["ext/m.onnx", "ext/m.bin"]


def test_without_yes_it_says_what_is_missing(source, store, before, cli):
    assert "needs --yes" in cli("delete-originals", store, "--source", source)[2]


@pytest.mark.parametrize(
    "pattern", ["source/ext", "{source}/ext/*", "etx", "etx*", "ext/n.*", "A.onnx", ""]
)
def test_a_mistyped_exclusion_deletes_nothing(source, store, before, pattern):
    with pytest.raises(UsageError, match="matches nothing"):
        jobs.delete_originals(store, source=source, yes=True, exclude=pattern.format(source=source))
    assert tree(source) == before


@pytest.mark.parametrize("pattern", ["ext", "./ext/", "ext/*", "e?t", "*/m.*"])
def test_an_exclusion_keeps_its_files(source, store, before, pattern):
    assert jobs.delete_originals(store, source=source, yes=True, exclude=[pattern, "*.tmp"]).ok
    assert {"ext/m.onnx", "ext/m.bin"} <= set(tree(source)) < set(before)


@pytest.mark.parametrize("left_out", ["latest.onnx", "linked"])
def test_a_link_that_is_left_out_keeps_all_that_it_leads_through(source, store, left_out):
    (source / "v3").mkdir()
    links = {"v3/b.onnx": "../deep/er/b.onnx", "latest.onnx": "v3/b.onnx", "linked": "v3"}
    for name, to in links.items():
        (source / name).symlink_to(to)
    jobs.migrate(source, store)
    wanted = (source / "v3/b.onnx").read_bytes()
    found = statuses(jobs.delete_originals(store, source=source, yes=True, exclude=left_out))
    assert (found["a.onnx"], found["deep/er/b.onnx"]) == ("done", "skipped")
    assert (source / left_out.replace("linked", "linked/b.onnx")).read_bytes() == wanted


def test_a_link_that_may_be_a_data_file_keeps_its_file_for_a_later_run(source, store):
    (source / "notes.dat").symlink_to("README.md")
    jobs.migrate(source, store)
    assert jobs.delete_originals(store, source=source, yes=True, exclude="a.onnx").ok
    assert (source / "notes.dat").exists()
    assert jobs.delete_originals(store, source=source, yes=True).ok
    assert [path.name for path in source.rglob("*") if not path.is_dir()] == []


def test_it_names_what_makes_it_keep_a_file(source, store):
    (source / "linked").symlink_to("deep/er")
    (source / "broken").symlink_to("nowhere")
    jobs.migrate(source, store)
    found = by_model(jobs.delete_originals(store, source=source, yes=True))
    assert "below a linked folder" in found["linked/b.onnx"].error
    assert "since broken cannot be read" in found["ext/m.bin"].error


def test_a_stopped_run_reports_every_file_that_it_deleted(
    source, store, before, tmp_path, monkeypatch
):
    remove = LocalStorage.remove_version

    def interrupted(self, info):
        remove(self, info)
        if info.name == "a.onnx":
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(LocalStorage, "remove_version", interrupted)
    monkeypatch.setattr(sys.modules[jobs.delete_originals.__module__], "_DELETED_AT_ONCE", 3)
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jobs.delete_originals(store, source=source, yes=True, report=tmp_path / "report")
    finally:
        assert signal.signal(signal.SIGINT, inherited) is signal.default_int_handler
    reported = {json.loads(row)["model"] for row in (tmp_path / "report").read_text().splitlines()}
    assert reported == before.keys() - tree(source).keys()
    assert len(reported) == 3
