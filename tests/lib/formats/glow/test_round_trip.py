"""Zip mode through the real jobs."""

import io

import numpy as np

import tensorferry
import tensorferry_jobs
from tensorferry import glow
from tensorferry.limits import MIB
from tests.lib.formats.glow.helpers import CUSTOM, model, tensor, unzipped, written

TABLE = np.random.default_rng(0).integers(-128, 128, (20, MIB), np.int8)  # several chunks


def statuses(report):
    return [result.status for result in report]


def test_a_model_goes_from_a_store_to_a_zip_on_s3_and_back(tmp_path, make_bucket):
    annotation = "$elemKind:i8$qScale:0.5$qOffset:3$layout:*"
    proto = model(tensor("table", TABLE, annotation), tensor("b", np.float32([1])), producer=CUSTOM)
    source = written(tmp_path / "source/a/m.onnx", proto)
    store, bucket = tmp_path / "store.zarr", make_bucket("moto")
    assert statuses(tensorferry_jobs.migrate(tmp_path / "source", store, fsync=False)) == ["done"]
    stored = tensorferry.open_store(store)["a/m.onnx"].tensors["table"]
    assert stored.quantization == tensorferry.Quantization(0.5, 3)

    for status in ("done", "unchanged"):
        report = tensorferry_jobs.export(
            store, f"{bucket.url}/zips", to="onnx-zip", target_options=bucket.options
        )
        assert statuses(report) == [status]
    assert unzipped(io.BytesIO(bucket.get("zips/a/m.zip"))) == proto

    options = {"to": "onnx", "keep_dialect": True, "source_options": bucket.options, "fsync": False}
    report = tensorferry_jobs.export(f"{bucket.url}/zips", tmp_path / "back", **options)
    assert statuses(report) == ["done"]
    assert (tmp_path / "back/a/m.onnx").read_bytes() == source.read_bytes()


def test_a_tensor_file_is_written_and_read_at_a_url(make_bucket):
    bucket = make_bucket("moto")
    url, options = f"{bucket.url}/t.txt", {"storage_options": bucket.options}
    glow.write_tensor(url, np.float32([1.5, 2]), text=True, **options)
    assert bucket.get("t.txt") == b"float<2>\n1.5, 2, "
    assert glow.read_tensor(url, **options).read().tolist() == [1.5, 2]
