"""`du`, `diff`, `find` and a dry run's estimate."""

import shutil
import sys

import numpy as np
import pytest
from blake3 import blake3

import tensorferry
import tensorferry_jobs as jobs
from tensorferry import formats
from tensorferry.storage import connect
from tensorferry.storage.local import LocalStorage
from tensorferry.store.estimate import Estimator, profile_of
from tensorferry.store.plan import Plan
from tests.archives import flip, put, records_of, weights
from tests.jobs.compact.models import as_onnx, as_safetensors, backbone, size_of, transposed, tuned


@pytest.fixture
def no_arrays(monkeypatch):
    def guarded(method):
        def call(self, subject, *more):
            assert not getattr(subject, "name", subject).startswith("models/")
            return method(self, subject, *more)

        return call

    for name in ("get", "read"):
        monkeypatch.setattr(LocalStorage, name, guarded(getattr(LocalStorage, name)))


def test_du_adds_up_and_reads_no_array(family, cli, no_arrays):
    source, store = family
    code, found, _ = cli("du", store, "--json")
    total = found["total"]
    assert (code, total["original_bytes"], found["unused_bytes"]) == (0, size_of(source), 0)
    assert total["exclusive_bytes"] == pytest.approx(size_of(store, "models", "commits"), rel=1e-3)
    for kind in ("models", "formats"):
        stored = sum(row["stored_bytes"] for row in found[kind])
        assert stored == pytest.approx(total["stored_bytes"], abs=50)
    [folder] = (row for row in found["folders"] if row["name"] == "llm")
    assert cli("du", store, "llm", "--json")[1]["total"] == folder | {"name": "total"}
    assert " llm/\n" in cli("du", store)[1]
    assert cli("du", store, "lm/base")[0] == 2


def test_du_does_not_call_a_lost_revision_unneeded(family, cli, tmp_path):
    store = shutil.copytree(family[1], tmp_path / "damaged")
    record = min(store.glob("commits/llm/*.json"))
    record.unlink()
    name = f"llm/{record.name.partition('@')[0]}"
    _, out, err = cli("du", store)
    assert (f"lost: {name}:" in err, "no model needs" in out) == (True, False)
    assert cli("du", store, "--json")[1]["lost"] == [name]


@pytest.mark.parametrize(
    "names", [["llm/tuned"], ["llm/tuned@1"], ["llm/base", "llm/export.onnx", "llm/tuned"]]
)
def test_exclusive_bytes_are_what_forget_frees(family, store, names):
    shutil.copytree(family[1], store)
    exclusive = jobs.du(store, names[0] if len(names) == 1 else "llm").total.exclusive_bytes
    before = size_of(store, "models", "commits")
    assert jobs.forget(store, names, yes=True).ok
    assert jobs.prune(store, grace="0s").ok
    assert before - size_of(store, "models", "commits") == pytest.approx(exclusive, rel=0.01)


def test_diff_of_two_revisions(family, cli, monkeypatch):
    code, found, _ = cli("diff", family[1], "llm/tuned@1", "llm/tuned", "--json")
    old, new = (tuned(backbone(), seed, 0.01)["q"].astype(float) for seed in (1, 2))
    [row] = (each for each in found["tensors"] if each["name"] == "q")
    assert (code, row["status"], row["max_abs"]) == (1, "changed", np.abs(new - old).max())
    assert row["relative"] == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "█" * 24 in cli("diff", family[1], "llm/tuned@1", "llm/tuned")[1]


def test_diff_pairs_an_export_by_content(family, cli):
    source, store = family
    expected = {(k, f"onnx::{k}", "transposed" if k in "q up" else "same") for k in backbone()}
    for more in ([], ["--in", source]):
        code, found, _ = cli("diff", store, "llm/base", "llm/export.onnx", "--json", *more)
        assert (code, {tuple(each.values()) for each in found["tensors"]}) == (1, expected)
    assert cli("diff", store, "README.md", "vocab.model")[0] == 2


def test_equal_digests_need_no_read(family, cli, no_arrays):
    assert cli("diff", family[1], "llm/tuned", "llm/tuned@2")[:2] == (0, "5 same\n")


def test_every_kind_of_difference(tmp_path):
    square, odd = weights(1, (20, 20)), np.array([np.nan, np.inf, 3, 4], np.float32)
    first = {"square": square, "odd": odd, "gone": weights(2), "w": weights(3), "grown": odd[2:]}
    first |= {"shuffled": weights(4, (9,)), "cast": odd[2:3]}
    second = {"square": square.T, "odd": odd + np.float32([0, 0, 0, 5]), "model.w": 2 * weights(3)}
    second |= {"grown": odd[1:], "other": weights(4, (9,))[::-1], "cast": np.float16([3])}
    paths = [put(tmp_path / f"{n}.onnx", as_onnx(e, "")) for n, e in enumerate((first, second))]
    found = tensorferry.diff(*map(tensorferry.open_model, paths))
    assert [(each.name, each.other_name, each.status, each.relative) for each in found] == [
        ("square", "square", "transposed", None),
        ("odd", "odd", "changed", 1),
        ("gone", None, "removed", None),
        ("w", "model.w", "changed", 1),
        ("grown", "grown", "changed", None),
        ("shuffled", None, "removed", None),
        ("cast", "cast", "changed", 0),
        (None, "other", "added", None),
    ]


def test_find_by_name_shape_type_and_digest(family, cli, no_arrays):
    source, store = family

    def found(*options):
        code, rows, _ = cli("find", store, "--json", *options)
        assert code == 0
        return [(row["model"], row.get("tensor") or row["file"]) for row in rows]

    assert (
        found("--tensor", "*::u?")
        == found("--shape", "400x256")
        == [("llm/export.onnx", "onnx::up")]
    )
    assert len(found("--shape", "[256, 256]", "--dtype", "F32")) == 8
    assert found("--dtype", "bf16") == []
    digest = blake3(blake3(backbone()["k"].tobytes()).digest()).hexdigest()
    shown = cli("show", store, "llm/*", "--json")[1]
    assert [digest in [t["digest"] for t in each["tensors"]] for each in shown] == [
        True,
        True,
        False,
    ]
    assert found("--digest", digest[:12].upper()) == [
        ("llm/base", "k"),
        ("llm/export.onnx", "onnx::k"),
    ]
    whole = blake3((source / "llm/base").read_bytes()).hexdigest()
    assert shown[0]["digests"] == {"llm/base": whole}
    assert found("--digest", whole) == [("llm/base", "llm/base")]
    code, _, err = cli("find", store, "--tensor", "embd")
    assert (code, "did you mean 'embed'" in err) == (2, True)
    assert cli("find", store)[0] == cli("find", store, "--shape", "big")[0] == 2


def test_relatives_come_nearest_first(family, tmp_path, no_arrays):
    far = put(tmp_path / "m", as_safetensors(tuned(backbone(), 2, 0.01) | {"b": weights(55)}))
    names = [row["model"] for row in jobs.find(family[1], like=far)]
    assert (names[0], set(names[1:])) == ("llm/tuned", {"llm/base", "llm/export.onnx"})


def test_a_corrupt_record_does_not_hide_the_others(source, store, cli):
    jobs.migrate(source, store)
    flip(records_of(store, "a.onnx")[0], 200)
    code, rows, err = cli("find", store, "--tensor", "w", "--json")
    assert (code, len(rows), "a.onnx" in err) == (1, 2, True)


def test_the_estimate_is_near_what_each_layout_takes(tmp_path, cli):
    # The twin has no fine-tune, since the cost of three such relatives depends on their order.
    files = [backbone(), backbone(), tuned(backbone(), 1), backbone(1), transposed(backbone(1))]
    for number, arrays in enumerate(files):
        put(tmp_path / f"in/{number}.onnx", as_onnx(arrays))
    rows = [
        each.details["estimate"]
        for each in jobs.migrate(tmp_path / "in", tmp_path / "s", dry_run=True)
    ]
    assert not (tmp_path / "s").exists()
    for layout, flag in [("open", {}), ("compact", {"compact": True}), ("delta", {"deltas": True})]:
        jobs.migrate(tmp_path / "in", store := tmp_path / layout, fsync=False, **flag)
        objects = [path for path in store.glob("[mc]*/**/*") if path.is_file()]
        assert sum(row[layout]["bytes"] for row in rows) == pytest.approx(size_of(store), rel=0.1)
        assert sum(row[layout]["objects"] for row in rows) == pytest.approx(len(objects), rel=0.15)
    assert "\n  delta:   about " in cli("migrate", tmp_path / "in", tmp_path / "s", "--dry-run")[2]


@pytest.mark.parametrize(
    ("order", "deltas"), [(("base", "tuned", "twin"), 1), (("tuned", "base", "twin"), 2)]
)
def test_the_estimate_knows_that_a_twin_of_a_delta_is_another_delta(tmp_path, store, order, deltas):
    files = {"base": backbone(), "tuned": tuned(backbone(), 1), "twin": transposed(backbone())}
    estimator, estimates = Estimator(), []
    for name in order:
        put(path := tmp_path / f"in/{name}.onnx", as_onnx(files[name]))
        jobs.migrate(path.parent, store, deltas=True, fsync=False)
        source = connect(path.parent)
        model = formats.locate(source.open(source.stat(path.name)), source)
        estimates.append(estimator.add(profile_of(Plan(model, 0), model.size))["delta"].bytes)
    assert sum(estimates) == pytest.approx(size_of(store), rel=0.05)
    assert sum(each > estimates[0] / 4 for each in estimates[1:]) == deltas


def test_a_mistyped_folder_or_type_gets_a_hint(family, cli):
    code, _, err = cli("du", family[1], "lmm")
    assert (code, "did you mean 'llm'" in err) == (2, True)
    code, _, err = cli("find", family[1], "--dtype", "flaot32")
    assert (code, "float32" in err) == (2, True)


def test_forget_says_what_is_wrong_with_a_name(family, cli):
    for name, cause in [("llm", "a folder"), ("llm/*", "a glob"), ("llm/base@7", "no revision 7")]:
        code, _, err = cli("forget", family[1], name)
        assert (code, cause in err) == (2, True)


def test_forget_says_that_the_borrowers_which_it_counts_stay(family, store, cli):
    shutil.copytree(family[1], store)
    _, out, err = cli("forget", store, "llm/base", "--yes")
    borrowers = int(out.partition("forget: ")[2].split()[0]) - 1
    is_open = tensorferry.open_store(store).layout == "open"
    assert (f"{borrowers} of those only shared" in err, borrowers > 0) == (not is_open,) * 2
