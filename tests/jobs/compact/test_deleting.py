"""`prune` and `forget` free what nothing needs, and never what something does."""

import pytest

import tensorferry
import tensorferry_jobs as jobs
from tensorferry.errors import UsageError
from tensorferry.store.ledger import Ledger
from tensorferry.store.root import Store
from tensorferry_jobs.cli import execute
from tests.archives import age, by_model, flip, put, records_of, statuses, tree
from tests.jobs.compact.models import (
    as_safetensors,
    backbone,
    checkpoint,
    holds,
    noise,
    shown,
    size_of,
)


def store_file(source, store, name, arrays, compact=True):
    put(source / name, as_safetensors(arrays))
    assert jobs.migrate(source, store, compact=compact, fsync=False).ok


def restored(store, target):
    assert jobs.verify(store).ok
    assert jobs.restore(store, target, fsync=False, overwrite=True).ok
    return tree(target)


def test_a_retired_revision_keeps_its_objects_for_the_grace(source, store, target, any_size):
    for seed in (1, 2):
        store_file(source, store, "m", backbone() | {"own": noise(seed, 5_000_000 // seed)})
    age(store, 400)
    assert by_model(jobs.prune(store, keep=1))["m"].details["revisions"][0].startswith("000001")
    assert (len(records_of(store, "m")), holds(store, noise(1))) == (1, True)
    age(store / "retired", 6)
    jobs.prune(store)
    assert holds(store, noise(1))
    age(store, 8)
    assert jobs.prune(store).ok
    assert (holds(store, noise(1)), tree(store / "retired")) == (False, {})
    assert size_of(store) < len(tree(source)["m"])
    assert restored(store, target) == tree(source)


@pytest.mark.parametrize("compact", [False, True])
def test_a_dry_run_says_what_would_be_freed(source, store, capsys, compact):
    for seed in (1, 2):
        store_file(source, store, "m", backbone(seed), compact)
    before = tree(store)
    (planned,) = jobs.prune(store, keep=1, grace="0s", dry_run=True)
    assert execute(["prune", str(store), "--keep=1", "--grace=0s", "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert "would remove: m: 000001-" in out
    assert "1.5 MB to be freed" in out
    assert tree(store) == before
    (done,) = jobs.prune(store, keep=1, grace="0s")
    freed = size_of_models(before) - size_of_models(tree(store))
    assert planned.details["freed_bytes"] == freed <= done.details["freed_bytes"]


def size_of_models(objects):
    return sum(len(data) for name, data in objects.items() if name.startswith("models/"))


def test_a_mostly_dead_pack_is_rewritten_once_for_all_that_need_it(source, store, target):
    store_file(source, store, "a", backbone() | {"own": noise(1, 4_000_000)})
    for name in "abc":
        store_file(source, store, name, checkpoint(ord(name)))
    times = {name: each.manifest.time for name, each in current_revisions(store).items()}
    report = jobs.prune(store, keep=1, grace="0s")
    assert all(each.details["rewritten"] for each in report)
    assert not holds(store, noise(1))
    assert size_of(store) < 1.05 * len(tree(source)["a"])
    assert {name: each.manifest.time for name, each in current_revisions(store).items()} == times
    assert restored(store, target) == tree(source)
    assert (
        jobs.prune(store, grace="0s").counts
        == jobs.migrate(source, store).counts
        == {"unchanged": 3}
    )


def current_revisions(store):
    models = tensorferry.open_store(store)
    return {name: models.revision(models.history(name)[0]) for name in models}


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("forgotten", ["first", "later"])
def test_no_byte_of_a_forgotten_model_stays(source, store, target, any_size, compact, forgotten):
    own = {"first": [1, 2], "later": [3, 4], "other": [5], "another": [6]}
    for name, seeds in own.items():
        for seed in seeds:
            store_file(source, store, name, backbone() | {"own": noise(seed)}, compact)
    before = tree(store)
    assert [each.pending for each in jobs.forget(store, [forgotten])] == [True]
    assert tree(store) == before
    result = by_model(jobs.forget(store, forgotten, yes=True))[forgotten]
    assert "next `migrate` stores it again" in result.warnings[0]
    assert forgotten not in tensorferry.open_store(store)
    report = by_model(jobs.prune(store))
    assert report.keys() <= own.keys()
    assert ("still have bytes" in warnings_of(report.values())) == compact
    assert not compact or (report[forgotten].status, len(report[forgotten].warnings)) == (
        "skipped",
        1,
    )
    assert not any(each.warnings for each in jobs.prune(store, grace="0s"))
    assert not any(holds(store, noise(seed)) for seed in own.pop(forgotten))
    assert all(holds(store, noise(seed)) for seeds in own.values() for seed in seeds)
    assert not [name for name in tree(store) if forgotten in name]
    assert not compact or size_of(store) < 1.2 * len(tree(source)["other"])
    assert restored(store, target) == {name: tree(source)[name] for name in own}
    assert jobs.forget(store, forgotten, yes=True).counts == {"unchanged": 1}
    assert by_model(jobs.migrate(source, store))[forgotten].revision.startswith("000003")


def test_one_revision_can_be_forgotten(source, store):
    for seed in (1, 2):
        store_file(source, store, "m", backbone() | {"own": noise(seed)})
    assert execute(["forget", str(store), "m@1", "--yes"]) == 0
    jobs.prune(store, grace="0s")
    assert (holds(store, noise(1)), holds(store, noise(2))) == (False, True)
    assert jobs.verify(store, source=source).ok
    for name, hint in [("m@7", "no revision 7"), ("M", "did you mean 'm'")]:
        with pytest.raises(UsageError, match=hint):
            jobs.forget(store, ["m", name], yes=True)
    assert "m" in tensorferry.open_store(store)


def test_nothing_borrows_from_a_forgotten_model(source, store):
    store_file(source, store, "a", backbone() | {"own": noise(1)})
    (source / "a").unlink()
    jobs.forget(store, "a", yes=True)
    store_file(source, store, "b", backbone())
    jobs.prune(store, grace="0s")
    assert not holds(store, noise(1))
    assert jobs.verify(store).ok


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: flip(path, 300)])
def test_a_lost_or_corrupt_record_stops_the_whole_sweep(source, store, target, harm):
    store_file(source, store, "lender", backbone())
    store_file(source, store, "borrower", checkpoint(1))
    store_file(source, store, "lender", backbone(2))
    harm(records_of(store, "borrower")[0])
    packs = set(store.rglob("*.zip"))
    assert statuses(jobs.prune(store, keep=1, grace="0s"))["borrower"] == "failed"
    assert set(store.rglob("*.zip")) == packs
    assert jobs.repair(store).ok
    assert jobs.prune(store, grace="0s").ok
    assert restored(store, target) == tree(source)


def test_a_written_off_record_holds_the_sweep_for_the_grace(source, store):
    for name in ("a", "b"):
        store_file(source, store, name, backbone(ord(name)))
    for path in (*records_of(store, "a"), *store.glob("models/a@*/@record*")):
        path.unlink()
    age(store, 400)
    assert jobs.repair(store, accept_losses=True).ok
    assert "nothing is swept until" in by_model(jobs.prune(store))["a"].warnings[0]
    assert list(store.glob("models/a@*"))
    age(store, 8)
    assert jobs.prune(store).ok
    assert not [name for name in tree(store) if "/a@" in name]


def test_a_retirement_with_no_marker_keeps_its_objects_and_is_finished(source, store):
    for seed in (1, 2):
        store_file(source, store, "m", {"own": noise(seed)})
    jobs.prune(store, keep=1)
    next(store.glob("retired/*.out")).unlink()
    age(store, 400)
    jobs.prune(store)
    assert (holds(store, noise(1)), len(tree(store / "retired"))) == (True, 2)


def test_what_a_killed_run_left_goes_after_the_grace(source, store):
    store_file(source, store, "m", backbone())
    remains = put(store / "models/gone@000001-aa/0123.zip", b"half a run")
    jobs.prune(store)
    assert remains.exists()
    age(store, 8)
    assert by_model(jobs.prune(store))["gone"].details["freed_bytes"] == 10
    assert not remains.parent.exists()


def warnings_of(report):
    return " ".join(warning for each in report for warning in each.warnings)


@pytest.mark.parametrize("size", [100, 100_000], ids=["in its record", "in a pack"])
def test_prune_says_that_bytes_are_left_until_they_are_gone(source, store, size):
    for name in ("a", "b"):
        put(source / name, noise(ord(name), size).tobytes())
    jobs.migrate(source, store, compact=True, fsync=False)
    jobs.forget(store, "a", yes=True)
    assert "still have bytes" in warnings_of(jobs.prune(store))
    assert "still have bytes" in warnings_of(jobs.prune(store, grace="0s", include=["b"]))
    assert warnings_of(jobs.prune(store, grace="0s")) == ""
    assert not [name for name in tree(store) if "/a@" in name]


def test_a_small_model_outlives_a_forget_that_only_condemned_it(source, store, target, monkeypatch):
    store_file(source, store, "a", {"own": noise(1)})
    with monkeypatch.context() as killed:
        killed.setattr(Ledger, "retire", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            jobs.forget(store, "a", yes=True)
    assert warnings_of(jobs.prune(store, grace="0s")) == ""
    assert not list(store.rglob("*.condemned"))
    assert restored(store, target) == tree(source)


def test_repair_stores_again_a_borrower_that_was_killed_before_its_commit(source, store, target):
    store_file(source, store, "lender", backbone())
    batches = set(store.glob("ledger/*"))
    store_file(source, store, "borrower", checkpoint(1))
    for path in {*records_of(store, "borrower"), *store.glob("ledger/*"), *store.glob("runs/*")}:
        if path not in batches:
            path.unlink()
    assert by_model(jobs.repair(store))["borrower"].details["recommitted"]
    assert all("/borrower@" in each["pack"] for each in shown(store, "borrower").values())
    assert warnings_of(jobs.prune(store, grace="0s")) == ""
    assert restored(store, target) == tree(source)


def test_a_second_forget_removes_what_a_killed_one_left_in_an_open_store(
    source, store, monkeypatch
):
    store_file(source, store, "a", {"own": noise(1)}, compact=False)
    with monkeypatch.context() as killed:
        killed.setattr(Store, "remove_below", lambda *_: 1 / 0)
        assert not jobs.forget(store, "a", yes=True).ok
    assert holds(store, noise(1))
    assert jobs.forget(store, "a", yes=True).ok
    assert not holds(store, noise(1))
