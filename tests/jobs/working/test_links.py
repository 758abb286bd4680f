"""`restore --links` puts a Hugging Face cache back as it was."""

import os

import pytest
from huggingface_hub import try_to_load_from_cache

import tensorferry_jobs as jobs
from tensorferry.storage.local import LocalStorage
from tests.archives import linear_model, put, put_with_data, tree

REPOSITORY = "models--team--bert"
SNAPSHOT = f"{REPOSITORY}/snapshots/{'a' * 40}"


def links_in(folder):
    found = (path for path in folder.rglob("*") if path.is_symlink())
    return {str(path.relative_to(folder)): os.readlink(path) for path in found}


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "hub"
    put(source / REPOSITORY / "refs/main", b"a" * 40)
    put(source / SNAPSHOT / "config.json", b"{}")
    put_with_data(source / SNAPSHOT / "onnx")
    for number, path in enumerate(sorted((source / SNAPSHOT).rglob("*.*"))):
        blob = put(source / REPOSITORY / f"blobs/{number}", path.read_bytes())
        path.unlink()
        path.symlink_to(os.path.relpath(blob, path.parent))
    return source


@pytest.mark.parametrize("compact", [False, True])
def test_a_cache_comes_back(source, store, target, tmp_path, compact):
    jobs.migrate(source, store, compact=compact)
    assert jobs.restore(store, target, links=True).ok
    assert (links_in(target), tree(target)) == (links_in(source), tree(source))
    assert (
        try_to_load_from_cache("team/bert", "onnx/m.bin", target)
        == f"{target}/{SNAPSHOT}/onnx/m.bin"
    )
    assert set(jobs.restore(store, target, links=True).counts) == {"unchanged"}
    jobs.restore(store, tmp_path / "copies")
    assert (links_in(tmp_path / "copies"), tree(tmp_path / "copies")) == ({}, tree(source))


def test_a_link_whose_file_is_absent_different_or_outside_is_a_copy(
    source, store, target, tmp_path
):
    (source / "out.onnx").symlink_to(put(tmp_path / "elsewhere", linear_model()))
    jobs.migrate(source, store, follow_links=True)
    assert b"elsewhere" not in b"".join(tree(store).values())
    put(target / SNAPSHOT / os.readlink(source / SNAPSHOT / "config.json"), b"[]")
    assert jobs.restore(store, target, links=True, exclude="*/blobs").ok
    assert links_in(target) == {}
    assert (target / SNAPSHOT / "config.json").read_bytes() == b"{}"


def test_deleting_a_cache_leaves_no_broken_link(source, store):
    jobs.migrate(source, store)
    assert jobs.delete_originals(store, source=source, yes=True).counts == {"done": 7}
    assert (links_in(source), tree(source)) == ({}, {})


@pytest.mark.parametrize("links", [False, True])
def test_a_link_in_the_target_is_judged_after_its_file_is_replaced(tmp_path, store, target, links):
    files = tmp_path / "files"
    put(files / "a.txt", b"old")
    put(files / "z.txt", b"newer")
    jobs.migrate(files, store)
    put(target / "z.txt", b"old")
    (target / "a.txt").symlink_to("z.txt")  # as an earlier restore with --links left it
    assert jobs.restore(store, target, links=links, overwrite=True, workers=1).ok
    assert tree(target) == tree(files)


def test_a_cache_can_be_deleted_and_leaves_no_broken_link(source, store):
    jobs.migrate(source, store)
    assert set(jobs.delete_originals(store, source=source, yes=True).counts) == {"done"}
    assert (links_in(source), tree(source)) == ({}, {})


def test_a_link_that_an_overlapping_run_has_just_made_will_do(source, store, target, monkeypatch):
    link = LocalStorage.link
    monkeypatch.setattr(LocalStorage, "link", lambda *a, **k: (link(*a, **k), link(*a, **k)))
    jobs.migrate(source, store)
    assert jobs.restore(store, target, links=True).ok
    assert links_in(target) == links_in(source)
