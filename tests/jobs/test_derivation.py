"""What `export` and `scrub` share: inputs, targets, receipts and collisions."""

import numpy as np
import onnx
import pytest

import tensorferry
import tensorferry_jobs as jobs
from tensorferry.errors import UsageError
from tests.archives import by_model, group_of, linear_model, put, statuses, tree, weights

ZIPS = {"a.zip", "deep/er/b.zip", "ext/m.zip"}


def test_a_store_exports_what_its_source_does(source, store, tmp_path):
    jobs.migrate(source, store)
    for name, origin in {"one": source, "two": store}.items():
        report = jobs.export(origin, tmp_path / name, to="onnx-zip")
        assert report.counts == {"done": 3, "skipped": 2}
        assert sorted(name for result in report for name in result.files) == sorted(tree(source))
    assert set(tree(tmp_path / "one")) == ZIPS
    assert tree(tmp_path / "one") == tree(tmp_path / "two")


@pytest.mark.parametrize("place", ["files", "out.zarr"])
@pytest.mark.parametrize("to", ["onnx-zip", "glow-bin"])
def test_a_rerun_redoes_only_what_changed(source, tmp_path, place, to):
    def export():
        return jobs.export(source, tmp_path / place, to=to)

    export()
    report = export()
    assert report.counts == {"unchanged": 3, "skipped": 2}
    assert by_model(report)["a.onnx"].format == "onnx"
    put(source / "a.onnx", linear_model(5))
    put(source / "ext/m.bin", weights(6).tobytes())
    assert {r.model for r in export() if r.status == "done"} == {"a.onnx", "ext/m.onnx"}


def test_a_store_target_holds_the_files_that_a_folder_would(source, store, target, tmp_path):
    for place in (store, target):
        jobs.export(source, place, to="onnx", external_data=True)
    assert np.array_equal(tensorferry.open_store(store)["a.onnx"].tensors["w"].read(), weights(1))
    jobs.restore(store, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(target)


def test_only_our_own_outputs_are_replaced(source, target):
    jobs.export(source, target, to="onnx-zip")
    made = tree(target)
    put(target / "a.zip", b"edited by hand")
    (target / "ext/m.zip").unlink()
    report = jobs.export(source, target, to="onnx-zip")
    assert [statuses(report)[name] for name in ("a.onnx", "ext/m.onnx")] == ["failed", "done"]
    assert tree(target) == made | {"a.zip": b"edited by hand"}
    assert jobs.export(source, target, to="onnx-zip", overwrite=True).ok
    assert tree(target) == made


def test_an_output_whose_receipt_was_lost_is_recognised(source, target):
    jobs.export(source, target, to="npz")
    for receipt in (target / ".tensorferry").rglob("*.json"):
        assert str(source) not in receipt.read_text()
        receipt.unlink()
    assert jobs.export(source, target, to="npz").counts == {"unchanged": 3, "skipped": 2}


def test_outdated_outputs_go_with_their_model(source, target):
    jobs.export(source / "a.onnx", target, to="onnx", external_data=True)
    assert len(tree(target)) == 2
    jobs.export(source / "a.onnx", target, to="onnx")
    assert list(tree(target)) == ["a.onnx"]
    onnx.checker.check_model(target / "a.onnx")


def test_two_models_with_one_output_path_both_fail(source, target):
    put(source / "a.pb", linear_model(4))
    put(source / "a.other.onnx", linear_model(4))
    put(source / "deep/er/b.md", b"no model, so no collision")
    report = jobs.export(source, target, to="onnx-zip")
    assert {r.model for r in report if r.status == "failed"} == {"a.onnx", "a.pb"}
    assert all(word in by_model(report)["a.pb"].error for word in ("a.onnx", "--keep-suffix"))
    assert "a.zip" not in tree(target)
    assert jobs.export(source, target, to="onnx-zip", keep_suffix=True).ok
    assert {"a.onnx.zip", "a.pb.zip"} < set(tree(target))


def test_a_scrub_never_displaces_an_original(source, store):
    jobs.migrate(source, store)
    assert jobs.scrub(source, store, overwrite=True).counts == {"failed": 3, "skipped": 2}
    assert jobs.verify(store, source=source).ok


def test_a_scrubbed_store_says_nothing_of_its_source(source, store):
    jobs.scrub(source, store)
    assert tensorferry.open_store(store)["a.onnx"].details["scrubbed"] == "empty"
    assert not any(word in data for data in tree(store).values() for word in (b"/source", b"vocab"))


def test_damaged_and_corrupt_models_leave_no_output(source, store, target):
    put(source / "cut.onnx", linear_model().SerializeToString()[:999])
    jobs.migrate(source, store)
    (group_of(store, "ext/m.onnx") / "w/c.0.0").unlink()
    found = statuses(jobs.export(store, target, to="onnx-zip"))
    assert (found["cut.onnx"], found["ext/m.onnx"]) == ("damaged", "failed")
    assert set(tree(target)) == ZIPS - {"ext/m.zip"}


def test_receipts_are_no_part_of_a_source(source, target, store):
    jobs.scrub(source, target)
    assert jobs.migrate(target, store).counts == {"done": 3}


def test_a_dry_run_writes_nothing(source, target, store):
    for place in (target, store):
        assert sum(each.pending for each in jobs.scrub(source, place, dry_run=True)) == 3
        assert not place.exists()


def test_an_option_that_the_format_would_ignore_is_refused(source, target):
    with pytest.raises(UsageError, match="--no-weight-data applies to onnx-zip"):
        jobs.export(source, target, to="onnx", weight_data=False)


@pytest.mark.parametrize("place", ["files", "out.zarr"])
def test_a_later_model_does_not_take_an_earlier_ones_path(source, tmp_path, place):
    put(source / "a.pb", linear_model(4))
    assert jobs.export(source, tmp_path / place, to="npz", include="a.onnx").ok
    assert not jobs.export(source, tmp_path / place, to="npz", include="a.pb").ok
    assert jobs.export(source, tmp_path / place, to="npz", include="a.pb", overwrite=True).ok


def test_force_repairs_a_corrupt_output_in_a_store(source, store):
    jobs.export(source, store, to="safetensors")
    (group_of(store, "a.safetensors") / "w/c.0.0").unlink()
    assert jobs.export(source, store, to="safetensors", force=True).counts["done"] == 3
    assert jobs.verify(store).ok


def test_scrubbing_into_a_store_of_real_weights_warns(source, store):
    jobs.migrate(source, store, prefix="real")
    assert "NOT scrubbed" in by_model(jobs.scrub(source, store))["a.onnx"].warnings[0]


@pytest.mark.parametrize("entry", ["float_data: x0.7312345", "dims: -0.7312345", "f: '7312345"])
def test_an_error_in_a_text_model_quotes_no_value(tmp_path, target, entry):
    text = f"ir_version: 7\ngraph {{ initializer {{\n{entry}\n}} }}"
    (result,) = jobs.scrub(put(tmp_path / "in/m.onnxtxt", text.encode()), target)
    assert result.error.startswith("invalid protobuf text at 3:")
    assert "7312" not in result.error


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_a_scrub_that_fails_warns_of_the_earlier_one(source, tmp_path, name):
    jobs.scrub(source, tmp_path / name)
    put(source / "a.onnx", (source / "a.onnx").read_bytes()[:-50])
    result = by_model(jobs.scrub(source, tmp_path / name))["a.onnx"]
    assert (result.status, result.warnings) == (
        "damaged",
        ["an earlier scrub of it is still in the target"],
    )


def test_a_stricter_scrub_warns_that_the_store_keeps_the_looser(source, store):
    assert not by_model(jobs.scrub(source, store, keep_quantization=True))["a.onnx"].warnings
    assert "prune --keep 1" in by_model(jobs.scrub(source, store))["a.onnx"].warnings[0]


def test_an_unchanged_scrub_with_mindspores_fill_still_warns(example, target):
    for _ in range(2):
        (result,) = jobs.scrub(next(example.rglob("*.mindir")), target, fill="mindspore")
    assert result.status == "unchanged"
    assert "leave values in" in result.warnings[0]
