"""A store is listed while other runs change it."""

import shutil

import pytest

import tensorferry
import tensorferry_jobs as jobs
from tensorferry.errors import RunError
from tests.archives import put


@pytest.fixture
def commits(tmp_path):
    for name in ("a", "b", "folder/c"):
        put(tmp_path / "source" / name, b"content")
    jobs.migrate(tmp_path / "source", tmp_path / "s.zarr", fsync=False)
    return tmp_path / "s.zarr/commits"


def begun(commits):
    listing = tensorferry.open_store(commits.parent).commits()
    assert next(listing).key == "a"
    return listing


def test_what_another_run_renames_or_prunes_stops_no_listing(commits):
    temporary = put(commits / "b.tmp", b"")
    (commits / "emptied").mkdir()
    listing = begun(commits)
    temporary.unlink()
    (commits / "emptied").rmdir()
    next(commits.glob("b@*")).unlink()
    assert [commit.key for commit in listing] == ["b", "folder/c"]


def test_commits_that_are_moved_away_are_not_taken_for_pruned(commits):
    listing = begun(commits)
    shutil.move(commits, commits.with_name("elsewhere"))
    with pytest.raises(RunError, match="No such file"):
        list(listing)
