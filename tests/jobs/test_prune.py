import os
import shutil
from datetime import UTC, datetime

import pytest

import tensorferry_jobs as jobs
from tensorferry.errors import RunError
from tests.archives import age, by_model, group_of, linear_model, put, tree


def numbers(store, place):
    return sorted(int(path.name.split("@")[1][:6]) for path in (store / place).glob("a.onnx@*"))


def add_revisions(source, store, *contents):
    for content in contents:
        put(source / "a.onnx", content)
        jobs.migrate(source, store, fsync=False)


def test_bare_prune_takes_only_uncommitted_revisions_idle_for_a_week(source, store):
    add_revisions(source, store, linear_model(1), linear_model(2))
    models = store / "models"
    for name in ("old@000001-aa", "stirring@000001-bb"):
        shutil.copytree(group_of(store, "a.onnx"), models / name)
        shutil.rmtree(models / name / "@record")
        (models / name / "zarr.json").unlink()  # these two are written last
    age(store, 8)
    os.utime(models / "stirring@000001-bb/w/c.0.0")
    kept = {name for name in tree(models) if not name.startswith("old@")}
    assert [each.model for each in jobs.prune(store, dry_run=True) if each.pending] == ["old"]
    assert (models / "old@000001-aa").exists()
    assert by_model(jobs.prune(store))["old"].details["freed_bytes"] > 0
    assert set(tree(models)) == kept
    assert not (models / "old@000001-aa").exists()


@pytest.mark.parametrize("split", [False, True])
def test_keep_drops_the_oldest(request, source, store, split):
    if split:
        request.getfixturevalue("tiny_chunks")
    add_revisions(source, store, *map(linear_model, range(4)))
    assert jobs.prune(store, keep=2).counts == {"done": 1, "unchanged": 4}
    assert numbers(store, "commits") == numbers(store, "models") == [3, 4]
    assert jobs.verify(store, source=source).ok


def test_the_newest_undamaged_revision_stays(source, store):
    add_revisions(source, store, linear_model(1), linear_model(2), b"cut", b"cut again")
    jobs.prune(store, keep=1)
    assert numbers(store, "commits") == [2, 4]


def test_history_stays_while_the_current_revision_is_corrupt(source, store):
    add_revisions(source, store, linear_model(1), linear_model(2))
    (group_of(store, "a.onnx") / "w/c.0.0").unlink()
    assert by_model(jobs.prune(store, keep=1))["a.onnx"].status == "failed"
    assert numbers(store, "commits") == numbers(store, "models") == [1, 2]


def test_a_commit_that_cannot_be_understood_protects_its_data(source, store):
    jobs.migrate(source, store)
    (record,) = (store / "commits").glob("a.onnx@*")
    record.rename(record.with_suffix(".new.json"))
    age(store, 8)
    with pytest.raises(RunError, match="not the name of a commit"):
        jobs.prune(store)
    assert numbers(store, "models") == [1]


@pytest.mark.parametrize("linked", [False, True])
def test_commits_that_are_away_are_not_taken_for_none(source, store, linked):
    jobs.migrate(source, store)
    age(store, 8)
    (store / "commits").rename(store.parent / "away")
    if linked:
        (store / "commits").symlink_to(store.parent / "unmounted")
    with pytest.raises(RunError, match="broken link" if linked else "no commits"):
        jobs.prune(store)
    assert numbers(store, "models") == [1]


def test_as_of_warns_where_history_has_a_gap(source, store, target):
    add_revisions(source, store, linear_model(1), b"cut")
    then = datetime.now(UTC)
    add_revisions(source, store, b"cut again")
    jobs.prune(store, keep=1)
    assert "were pruned" in by_model(jobs.restore(store, target, as_of=then))["a.onnx"].warnings[0]


@pytest.mark.parametrize("compact", [False, True])
def test_a_killed_writers_temporary_record_goes_after_the_grace_period(source, store, compact):
    jobs.migrate(source, store, compact=compact, fsync=False)
    left = put(store / "commits/.tensorferry-tmp-0123456789abcdef", b"{")
    assert (jobs.prune(store).ok, left.exists()) == (True, True)
    assert (jobs.prune(store, grace="0s").ok, left.exists()) == (True, False)
