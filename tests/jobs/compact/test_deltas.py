"""In a delta store, a fine-tune costs only its difference."""

import ml_dtypes
import numpy as np
import pytest
import zarr

import tensorferry
import tensorferry_jobs as jobs
from tensorferry.errors import StorageError, UsageError
from tensorferry.storage.local import LocalStorage
from tensorferry.store import signs
from tensorferry_jobs.cli import execute
from tests.archives import by_model, put, statuses, tree, weights
from tests.jobs.compact.models import (
    as_onnx,
    as_safetensors,
    backbone,
    shown,
    size_of,
    spoil,
    transposed,
    tuned,
)
from tests.jobs.compact.test_small_reader import files_of
from tests.lib.formats.pytorch.build import saved, tensor

BASE = backbone()


def add(source, store, name, content, **options):
    """Store one more file. Return what it cost as a share of its size, and its result."""
    before = size_of(store, "models", "commits")
    put(source / name, content if isinstance(content, bytes) else as_safetensors(content))
    report = jobs.migrate(source, store, deltas=True, fsync=False, **options)
    assert report.ok, [each.error for each in report]
    cost = (size_of(store, "models", "commits") - before) / (source / name).stat().st_size
    return cost, by_model(report)[name]


def bases(store, model):
    return {key: each["base"] for key, each in shown(store, model).items() if key in BASE}


def assert_comes_back(source, store, target):
    assert jobs.verify(store, source=source).ok
    assert jobs.restore(store, target, fsync=False).ok
    assert tree(target) == tree(source)


def test_a_fine_tune_in_another_format_with_other_names(source, store, target, any_size, capsys):
    alone, _ = add(source, store, "base", BASE)
    state = {f"model.{n}": tensor(each) for n, each in enumerate(tuned(BASE, 1).values())}
    cost, result = add(source, store, "tuned.pt", saved(state))
    assert cost < 0.7 * alone
    assert result.details["bases"] == ["base"]
    assert result.details["delta_stored_bytes"] < 0.6 * result.details["delta_bytes"]
    embed = shown(store, "tuned.pt")["model.0"]
    assert (embed["array"], embed["pack"], embed["base"]) == (None, None, "base")
    assert execute(["show", str(store), "tuned.pt"]) == 0
    assert "over base\n" in capsys.readouterr().out
    read = tensorferry.open_store(store)["tuned.pt"].tensors["model.0"].read()
    np.testing.assert_equal(read, tuned(BASE, 1)["embed"])
    assert_comes_back(source, store, target)
    assert files_of(store) == tree(source)


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda array: array.T, 0.02),
        (lambda array: array.astype(np.float16), 0.02),
        (lambda array: array.T.astype(ml_dtypes.bfloat16), 0.02),
        (lambda array: array[..., None], 0.02),
        (lambda array: tuned({"": array}, 1)[""].T, 0.6),
    ],
)
def test_transposed_and_cast_twins(source, store, target, any_size, change, most):
    arrays = BASE | {"more": weights(77, (512, 400))}
    add(source, store, "base", arrays)
    cost, _ = add(source, store, "twin.onnx", as_onnx({k: change(v) for k, v in arrays.items()}))
    assert cost < most
    assert_comes_back(source, store, target)
    assert files_of(store) == tree(source)


def test_no_twin_is_sought_past_the_limit(source, store, monkeypatch):
    monkeypatch.setattr(signs, "MAX_TRANSPOSED_BYTES", 500_000)
    add(source, store, "base", BASE)
    add(source, store, "twin.onnx", as_onnx(transposed(BASE), ""))
    assert (bases(store, "twin.onnx")["embed"], bases(store, "twin.onnx")["up"]) == (None, "base")


def test_one_run_with_other_shards_and_a_second_copy(source, store, target, any_size):
    arrays = BASE | {f"{key}2": array for key, array in backbone(1).items()}
    changed, keys = tuned(arrays, 1), list(arrays)
    for number, (own, others) in enumerate([(keys[:5], keys[::2]), (keys[5:], keys[1::2])]):
        put(source / f"base{number}", as_safetensors({key: arrays[key] for key in own}))
        put(source / f"tuned{number}", as_safetensors({key: changed[key] for key in others}))
    assert jobs.migrate(source, store, deltas=True, fsync=False).ok
    assert size_of(store, "models") < 0.75 * sum(map(len, tree(source).values()))
    for name in ("base0", "tuned1"):
        assert add(source, store, f"{name}-copy", (source / name).read_bytes())[0] < 0.01
    assert_comes_back(source, store, target)


@pytest.mark.parametrize("other", [backbone(1), tuned(BASE, 1, 0.4)], ids=["stranger", "drifted"])
def test_a_delta_that_does_not_pay_is_not_kept(source, store, target, any_size, other):
    alone, _ = add(source, store, "base", BASE)
    cost, result = add(source, store, "other", other)
    assert ("bases" in result.details, cost < 1.005 * alone) == (False, True)
    add(source, store, "next", tuned(other, 2))
    assert set(bases(store, "next").values()) == {"other", None}  # the nearest
    assert_comes_back(source, store, target)


@pytest.mark.parametrize(("keep", "base"), [(3, "m@000001"), (1, "m@000004")])
def test_a_base_outlives_its_revision_unless_few_need_it(source, store, target, keep, base):
    arrays = BASE
    for step in range(4):
        add(source, store, "m", arrays := tuned(arrays, step))
    assert jobs.prune(store, keep=keep, grace="0s").ok
    assert max(store.rglob("*.zip"), key=lambda path: path.stat().st_size).parent.name[:8] == base
    assert size_of(store, "models") < (0.3 + 0.65 * keep) * (source / "m").stat().st_size
    assert_comes_back(source, store, target)


def test_forgetting_a_fine_tune_leaves_its_family_as_it_is(source, store):
    add(source, store, "base", BASE)
    add(source, store, "sibling", tuned(BASE, 1))
    before = set(store.rglob("*.zip"))
    add(source, store, "tuned", tuned(BASE, 2))
    assert jobs.forget(store, "tuned", yes=True).ok
    assert jobs.prune(store, grace="0s").ok
    assert set(store.rglob("*.zip")) == before


def test_forgetting_a_base_leaves_its_fine_tunes_and_nothing_of_it(source, store, target, any_size):
    add(source, store, "base", BASE)
    for seed in (1, 2):
        add(source, store, f"tuned{seed}", tuned(BASE, seed) | {"head": weights(seed, (64, 256))})
    old = {name: data for name, data in tree(store).items() if name.startswith("models/")}
    (source / "base").unlink()
    assert jobs.forget(store, "base", yes=True).ok
    assert jobs.prune(store, grace="0s").ok
    # A delta gives its base away to whoever has the fine-tune, so the old ones must go too.
    kept = [data for name, data in old.items() if (store / name).exists()]
    assert sum(map(len, kept)) < 3 * weights(0, (64, 256)).nbytes
    assert not any(b"tensorferry.delta" in data for data in kept)
    leaning = {*bases(store, "tuned1").values(), *bases(store, "tuned2").values()}
    assert leaning in ({None, "tuned1"}, {None, "tuned2"})
    assert_comes_back(source, store, target)


def test_a_corrupt_base_fails_its_dependents_and_can_be_healed(source, store, tmp_path, any_size):
    add(source, store, "base", BASE)
    add(source, store, "stranger", backbone(1))
    for seed in (1, 2):
        add(source, store, "tuned", tuned(BASE, seed))
    spoil(store, "base", "embed")
    report = jobs.verify(store, report=tmp_path / "bad.jsonl")
    assert statuses(report) == {"base": "failed", "stranger": "done", "tuned": "failed"}
    assert "is a delta over a corrupt base: models/base@" in by_model(report)["tuned"].error
    _, result = add(source, store, "later", tuned(BASE, 3))
    assert "stored whole, since a base is unreadable: models/base@" in result.warnings[0]
    assert jobs.migrate(source, store, force=True, include=["base"]).ok
    assert jobs.repair(store).ok
    assert jobs.prune(store, grace="0s").ok
    assert_comes_back(source, store, tmp_path / "back")


def test_a_cold_base_costs_space_and_a_warning(source, store, target, monkeypatch):
    add(source, store, "base", BASE)
    read = LocalStorage.read

    def refuse(self, info, ranges):
        if info.name.startswith("models/base@"):
            raise StorageError(f"{info.name} is in cold storage")
        return read(self, info, ranges)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "read", refuse)
        _, result = add(source, store, "tuned", tuned(BASE, 1))
    assert ("bases" in result.details, "cold storage" in result.warnings[0]) == (False, True)
    assert_comes_back(source, store, target)


def test_copy_goes_to_deltas_and_back_to_stock_readers(source, store, tmp_path, target):
    put(source / "base", as_safetensors(BASE))
    put(source / "tuned", as_safetensors(tuned(BASE, 1)))
    first, last = tmp_path / "first.zarr", tmp_path / "last.zarr"
    jobs.migrate(source, first, compact=True, fsync=False)
    assert jobs.copy(first, store, deltas=True, fsync=False).ok
    assert size_of(store, "models") < 0.85 * size_of(first, "models")
    assert jobs.copy(store, last, compact=True, fsync=False).ok
    for name, arrays in [("base", BASE), ("tuned", tuned(BASE, 1))]:
        for key, facts in shown(last, name).items():
            found = zarr.open_array(f"zip://{facts['array']}::{last / facts['pack']}", mode="r")
            np.testing.assert_equal(found[...], arrays[key])
    assert_comes_back(source, last, target)
    with pytest.raises(UsageError, match="tensorferry copy"):
        jobs.migrate(source, first, deltas=True)


def test_a_scrub_leans_on_nothing(source, store, tmp_path):
    put(tmp_path / "secret/m.safetensors", as_safetensors(BASE))
    jobs.scrub(tmp_path / "secret", tmp_path / "filled", fill="random")
    add(source, store, "equal", (tmp_path / "filled/m.safetensors").read_bytes())
    [result] = jobs.scrub(tmp_path / "secret", store, fill="random")
    assert result.status == "done"
    packs = {each["pack"].partition("@")[0] for each in shown(store, "m.safetensors").values()}
    assert packs == {"models/m.safetensors"}


def test_thin_matrices_have_twins_too(source, store, target):
    """An adapter of low rank has nothing else."""
    shapes = [(32768, 2), (3, 30000), (8192, 8), (8, 9000), (15, 5000), (5000, 15)]
    arrays = {str(number): weights(number, shape) for number, shape in enumerate(shapes)}
    add(source, store, "base", arrays)
    cost, _ = add(source, store, "twin.onnx", as_onnx(transposed(arrays)))
    assert cost < 0.02
    assert_comes_back(source, store, target)


def test_it_works_in_a_bucket(source, cloud, target):
    url, options = f"{cloud.url}/s.zarr", {"store_options": cloud.options}
    put(source / "base", as_safetensors(BASE))
    assert jobs.migrate(source, url, deltas=True, **options).ok
    put(source / "tuned", as_safetensors(tuned(BASE, 1)))
    put(source / "twin.onnx", as_onnx(transposed(BASE)))
    added = by_model(jobs.migrate(source, url, **options))
    assert added["tuned"].details["bases"] == added["twin.onnx"].details["bases"] == ["base"]
    assert jobs.forget(url, "base", yes=True, **options).ok
    assert jobs.prune(url, grace="0s", **options).ok
    assert not cloud.names("s.zarr/models/base@")
    (source / "base").unlink()
    assert jobs.restore(url, target, fsync=False, **options).ok
    assert tree(target) == tree(source)
