"""ML.NET zips and GraphDefs through the jobs, as a user runs them."""

import numpy as np
import pytest
import zarr

import tensorferry
import tensorferry_jobs as jobs
from tensorferry import mlnet
from tests.lib.formats.mlnet import pipelines as p
from tests.lib.formats.mlnet.support import arrays, locate, rezip, run_onnx, sound, unzip
from tests.lib.formats.tensorflow import graphs as g


def statuses(report):
    return {result.model: result.status for result in report}


def files_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    entries = unzip(p.CASES["platt"].data)
    key = "TransformerChain/Transform_000/Model/Predictor/Model.key"
    files = {
        "stored.zip": p.CASES["two onnx opsets"].data,
        "deflated.zip": rezip(unzip(p.CASES["csr, float labels"].data)),
        "tree.zip": rezip(entries | {key: entries[key].replace(b"Linear2CExec", b"FastTreeExec")}),
        "cut.zip": rezip(entries | {key: entries[key][:-1]}),
        "frozen.pb": g.LINEAR,
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def test_every_sample_migrates_and_restores_exactly(samples, recorded, tmp_path):
    store = tmp_path / "store.zarr"
    report = statuses(jobs.migrate(samples / "mlnet", store, fsync=False))
    bad = {name: status for name, status in report.items() if status != "done"}
    assert bad == {"generated/tf_savedmodel_nopayload_1.5.zip": "damaged"}
    jobs.restore(store, tmp_path / "back", fsync=False)
    assert files_in(tmp_path / "back") == files_in(samples / "mlnet")
    models = tensorferry.open_store(store)
    for name, data, _ in recorded:
        np.testing.assert_equal(arrays(models[name]), arrays(locate(data)), name)


def test_a_store_holds_the_arrays_and_gives_back_even_a_damaged_zip(source, tmp_path):
    store = tmp_path / "store.zarr"
    report = statuses(jobs.migrate(source, store, fsync=False))
    assert report == dict.fromkeys(files_in(source), "done") | {"cut.zip": "damaged"}
    jobs.restore(store, tmp_path / "back", fsync=False)
    assert files_in(tmp_path / "back") == files_in(source)
    name = "TransformerChain.Transform_000.Transform_000.Model.weights"
    (path,) = store.glob(f"models/deflated.zip@*/{name}")
    expected = sound((source / "deflated.zip").read_bytes()).tensors[name].read()
    np.testing.assert_array_equal(zarr.open_array(path, mode="r")[...], expected)


@pytest.mark.parametrize("from_store", [False, True])
def test_export_and_scrub_leave_no_output_for_what_they_refuse(source, tmp_path, from_store):
    if from_store:
        jobs.migrate(source, source := tmp_path / "store.zarr", fsync=False)
    results = {each.model: each for each in jobs.export(source, tmp_path / "onnx", to="onnx")}
    assert results["tree.zip"].status == results["frozen.pb"].status == "failed"
    assert "FastTreeExec" in results["tree.zip"].error
    written = {path.name for path in (tmp_path / "onnx").glob("*.onnx")}
    assert written == {"stored.onnx", "deflated.onnx"}
    outputs = run_onnx((tmp_path / "onnx/stored.onnx").read_bytes(), [{"x": [1, 2, 3]}] * 5)
    assert outputs["Score"].shape == (5, 1)

    report = statuses(jobs.scrub(source, tmp_path / "scrubbed", fill="zeros"))
    assert (report["tree.zip"], report["cut.zip"]) == ("failed", "damaged")
    written = {path.name for path in (tmp_path / "scrubbed").glob("[a-z]*")}
    assert written == {"stored.zip", "deflated.zip", "frozen.pb"}

    jobs.export(source, tmp_path / "zips", to="mlnet")
    assert {path.stem for path in (tmp_path / "zips").glob("*.zip")} == {
        *("stored", "deflated", "tree", "frozen")
    }


def test_a_scrub_into_a_store_holds_no_learned_value(source, tmp_path):
    jobs.scrub(source, tmp_path / "out.zarr")
    stored = b"".join(files_in(tmp_path / "out.zarr").values())
    assert not [each for each in p.SECRETS if each in stored]
    tensors = tensorferry.open_store(tmp_path / "out.zarr")["deflated.zip"].tensors
    assert {each.has_data for each in tensors.values()} == {False}


def test_a_saved_model_is_extracted_from_a_store(tmp_path):
    files = {"saved_model.pb": g.saved_model(g.LINEAR)} | g.variable_files(kernel=g.W)
    mlnet.save_tensorflow(tmp_path / "source/m.zip", files, outputs=["y"])
    jobs.migrate(tmp_path / "source", tmp_path / "store.zarr", fsync=False)
    model = tensorferry.open_store(tmp_path / "store.zarr")["m.zip"]
    mlnet.extract_saved_model(model, tmp_path / "out")
    assert files_in(tmp_path / "out") == files
