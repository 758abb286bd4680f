"""Odd layouts and odd mixes of options never put an original, or its only copy, at risk."""

import shutil

import numpy as np
import pytest

import tensorferry
import tensorferry_jobs as jobs
from tensorferry.errors import UsageError
from tensorferry_jobs.cli import execute
from tests.archives import external, linear_model, model_of, put, statuses, tree, weights
from tests.servers import S3Bucket


def test_a_list_names_nothing_beside_a_source_of_one_file(source, store, tmp_path):
    names = put(tmp_path / "names", b"a.onnx\nREADME.md\n")
    report = jobs.migrate(source / "a.onnx", store, files_from=names)
    assert statuses(report) == {"a.onnx": "done", "README.md": "failed"}


def test_a_row_of_a_report_must_name_a_model(source, store, tmp_path):
    rows = put(tmp_path / "rows", b'{"model":5,"status":"failed"}')
    with pytest.raises(UsageError, match="is not one"):
        jobs.migrate(source, store, files_from=rows)


def link_models(store, place):
    shutil.move(store / "models", place)
    (store / "models").symlink_to(place)


def test_a_source_may_not_hold_the_arrays_of_its_store(source, store, tmp_path):
    jobs.migrate(source, store)
    link_models(store, source / "cold")
    with pytest.raises(UsageError, match="overlaps"):
        jobs.migrate(source, store)
    with pytest.raises(UsageError, match="overlaps"):
        jobs.verify(store, source=source, deletable=tmp_path / "safe")


def test_prune_refuses_linked_arrays_before_it_removes_a_record(source, store, tmp_path):
    jobs.migrate(source, store)
    link_models(store, tmp_path / "cold")
    assert jobs.migrate(source, store, force=True).ok
    before = tree(store / "commits")
    with pytest.raises(UsageError, match="is a link"):
        jobs.prune(store, keep=1)
    assert tree(store / "commits") == before


def test_an_original_is_not_overwritten_through_a_link(source, tmp_path):
    before = tree(source)
    (tmp_path / "chosen").mkdir()
    (tmp_path / "chosen/a.onnx").symlink_to(source / "a.onnx")
    report = jobs.scrub(tmp_path / "chosen", source, follow_links=True, overwrite=True)
    assert statuses(report) == {"a.onnx": "failed"}
    assert tree(source) == before


@pytest.mark.parametrize("chain", ["simplecache::file://", "dir::file://"])
def test_a_chained_url_overlaps_what_it_leads_to(source, chain):
    with pytest.raises(UsageError, match="overlaps"):
        jobs.scrub(f"{chain}{source}", source, overwrite=True)


def test_dots_after_a_link_lead_where_the_shell_says(source, store, tmp_path):
    (tmp_path / "link").symlink_to(source / "deep")
    put(tmp_path / "ext/decoy.txt", b"")
    assert statuses(jobs.migrate(f"{tmp_path}/link/../ext", store)) == {"m.onnx": "done"}


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (linear_model().SerializeToString(), b""),
        (b"a pickle", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 8\n"),
    ],
    ids=["emptied", "pointer"],
)
def test_prune_keeps_the_good_copy_of_a_file_that_turned_plain(tmp_path, store, good, bad):
    for content in (good, bad):
        jobs.migrate(put(tmp_path / "in/model.bin", content).parent, store)
    assert jobs.prune(store, keep=1).ok
    opened = tensorferry.open_store(store)
    held = {opened.revision(commit).open("model.bin").whole() for commit in opened.commits()}
    assert held == {good, bad}


def test_the_data_file_of_an_excluded_model_is_not_deletable_whatever_its_suffix(tmp_path, store):
    source, safe = tmp_path / "in", tmp_path / "safe"
    put(source / "model.bin", model_of(external("w", weights(), "w.npy", offset=128)))
    np.save(source / "w.npy", weights())
    assert jobs.migrate(source, store).ok
    assert jobs.verify(store, source=source, exclude="model.bin", deletable=safe).ok
    assert safe.read_bytes() == b""


def test_a_job_file_empties_its_list_before_its_first_step(source, tmp_path):
    steps = b"""
        [[steps]]
        job = "migrate"
        from = "source"
        target = "s.zarr"
        [[steps]]
        job = "verify"
        store = "s.zarr"
        source = "source"
        deletable = "safe"
    """
    command = ["run", str(put(tmp_path / "job.toml", steps))]
    assert execute(command) == 0
    assert b"a.onnx" in (tmp_path / "safe").read_bytes()
    put(source / "a.onnx", linear_model(9))
    assert execute([*command, "--scheduler", "none://127.0.0.1:9"]) == 3
    assert (tmp_path / "safe").read_bytes() == b""


@pytest.mark.parametrize("option", ["report", "html", "deletable"])
@pytest.mark.parametrize("pattern", ["zarr.json", "commits/*.json", "ledger/*", "models/*/*.zip"])
def test_a_run_writes_nothing_about_itself_over_a_store(source, store, tmp_path, option, pattern):
    jobs.migrate(source, store, compact=True, fsync=False)
    (store / "models").rename(tmp_path / "cold")
    (store / "models").symlink_to(tmp_path / "cold")
    before = (path := next(store.glob(pattern))).read_bytes()
    with pytest.raises(UsageError, match="is part of the store"):
        jobs.verify(store, source=source, **{option: path})
    assert path.read_bytes() == before


def test_a_report_may_lie_beside_the_objects_of_a_store(source, store, tmp_path):
    jobs.migrate(source, store, fsync=False)
    for path in store / "night.jsonl", store / "runs/night.jsonl", tmp_path / "models/night.jsonl":
        assert len(jobs.verify(store, report=path)) == len(path.read_text().splitlines()) > 0


def test_no_report_replaces_the_root_of_a_store_in_a_bucket(source, moto_endpoint, monkeypatch):
    bucket = S3Bucket.create("moto", moto_endpoint, "models")  # named like a store's folder
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    store = f"{bucket.url}/s.zarr"
    assert jobs.migrate(source, store, report=f"{bucket.url}/night.jsonl").ok
    with pytest.raises(UsageError, match="is part of the store"):
        jobs.verify(store, report=f"{store}/zarr.json")


def test_restore_does_not_write_into_a_store(source, store, target):
    jobs.migrate(source, store, fsync=False)
    before = tree(shutil.copytree(store, target))
    with pytest.raises(UsageError, match="use `copy`"):
        jobs.restore(store, target)
    assert tree(target) == before
