import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

from tensorferry import RefusedError
from tests.lib.formats.glow.helpers import (
    export,
    located,
    model,
    planned,
    scrub,
    sound,
    tensor,
    written,
    zipped,
)

pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format 3.0")

ARRAYS = {
    "layer/w": np.float32([[1234.5, 2], [3, 4321.25]]),
    "columns": np.asfortranarray(np.arange(24).reshape(2, 3, 4)),
    "big_endian": np.arange(3, dtype=">u2"),
    "scalar": np.array(1 + 2j),
    "none": np.zeros((0, 2), bool),
    "words": np.array(["a", "secret"]),
    "records": np.array([(1, 2.5)], [("名", "<i2"), ("b", "<f4")]),
}


def npy(values):
    stream = io.BytesIO()
    np.save(stream, values)
    return stream.getvalue()


def assert_all_equal(found):
    assert list(found) == list(ARRAYS)
    for key, values in ARRAYS.items():
        assert found[key].dtype == values.dtype.newbyteorder("=")
        assert (found[key].shape, found[key].tolist()) == (values.shape, values.tolist())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_it_reads_what_numpy_wrote(tmp_path, save):
    save(tmp_path / "m.npz", **ARRAYS)
    assert_all_equal({key: each.read() for key, each in sound(tmp_path / "m.npz").tensors.items()})


def test_numpy_reads_an_export(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", **ARRAYS)
    export(tmp_path / "m.npz", tmp_path / "out.npz", "npz")
    with np.load(tmp_path / "out.npz") as found:
        assert_all_equal(found)


def test_a_pickle_is_carried_and_never_loaded_or_exported(tmp_path):
    source = written(tmp_path / "m.npy", npy(np.array([{"a": "secret"}])))
    assert source.read_bytes().endswith(sound(source).tensors["m"].read().tobytes())
    with pytest.raises(RefusedError, match="tensor 'm'"):
        planned(source, "npz")
    with pytest.raises(RefusedError, match="tensor 'm'"):
        scrub(source, tmp_path / "out.npy", fill="zeros")
    scrub(source, tmp_path / "out.npy")
    assert not sound(tmp_path / "out.npy").tensors["out"].has_data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"hello", "not a NumPy array"),
        (npy(np.ones(2))[:40], "cut short"),
        (npy(np.ones(2))[:-16], "needs 16 bytes, but the payload has 0"),
        (npy(np.ones(2)) + b"x", "needs 16 bytes, but the payload has 17"),
        (npy(np.ones(2)).replace(b"descr", b"descx"), "not a NumPy array"),
    ],
)
def test_a_bad_array_is_damaged(tmp_path, data, cause):
    assert cause in located(written(tmp_path / "m.npy", data)).damage


def test_a_wrong_crc_is_damage(tmp_path):
    data = zipped(tmp_path / "m.npz", {"w.npy": npy(np.array([b"value"]))}).read_bytes()
    changed = written(tmp_path / "m.npz", data.replace(b"value", b"other"))
    assert located(changed).damage == "zip entry 'w.npy' has a wrong CRC"


def test_an_export_casts_nothing_and_reports_a_lost_scale(tmp_path):
    half = model(tensor("w", np.ones(1, ml_dtypes.bfloat16)))
    with pytest.raises(RefusedError, match="'w' is bfloat16, which npz cannot hold"):
        planned(written(tmp_path / "m.onnx", half), "npz")
    quantized = model(tensor("w", np.int8([1]), "i8:0.5:3"))
    output = planned(written(tmp_path / "m.onnx", quantized), "npz")
    assert "scale and offset" in output.warnings[0]
    assert output.details["quantization"]["w"].items() >= {"scale": 0.5, "offset": 3}.items()


@pytest.mark.parametrize("fill", ["empty", "zeros", "random", "mindspore"])
def test_a_scrub_keeps_types_and_shapes_only(tmp_path, fill):
    entries = {f"{key}.npy": npy(values) for key, values in ARRAYS.items()} | {"notes": b"secret"}
    source = zipped(tmp_path / "m.npz", entries, zipfile.ZIP_DEFLATED)
    output = scrub(source, tmp_path / "out.npz", fill=fill)
    data = (tmp_path / "out.npz").read_bytes()
    secrets = b"secret", "secret".encode("utf-32-le"), np.float32(1234.5).tobytes()
    assert not any(each in data for each in secrets)
    assert "'notes'" in output.warnings[0]
    before, after = sound(source), sound(tmp_path / "out.npz")
    filled = fill in ("zeros", "random")
    assert after.details["scrubbed"] == (fill if filled else "empty")
    assert after.tensors["scalar"].has_data == filled
    for key, found in before.tensors.items():
        assert (after.tensors[key].dtype, after.tensors[key].shape) == (found.dtype, found.shape)
    if filled:
        with np.load(tmp_path / "out.npz") as loaded:
            assert [each.shape for each in loaded.values()] == [a.shape for a in ARRAYS.values()]


def test_arrays_saved_one_after_another_are_all_read(tmp_path):
    source = written(tmp_path / "m.npy", b"".join(map(npy, ARRAYS.values())))
    tensors = sound(source).tensors
    assert list(tensors)[:2] == ["m", "m#2"]
    assert_all_equal({key: each.read() for key, each in zip(ARRAYS, tensors.values(), strict=True)})
    for fill in ("empty", "zeros"):
        scrub(source, tmp_path / "out.npy", fill=fill)
        shapes = [each.shape for each in sound(tmp_path / "out.npy").tensors.values()]
        assert shapes == [each.shape for each in ARRAYS.values()]


@pytest.mark.parametrize(
    "litter",
    ["a/", ".DS_Store", "a/Thumbs.db", "META-INF/MANIFEST.MF", "__MACOSX/a/._w.npy", "a/._w.npy"],
)
def test_what_other_zip_tools_add_makes_no_difference(tmp_path, litter):
    entries = {litter: b"", "a/w.npy": npy([1]), "._own.npy": npy([2])}
    tensors = sound(zipped(tmp_path / "m.zip", entries)).tensors
    assert {key: each.read().tolist() for key, each in tensors.items()} == {
        "a/w": [1],
        "._own": [2],
    }


def test_an_export_says_that_values_are_a_fill(tmp_path):
    scrub(written(tmp_path / "m.npy", npy([1.5])), tmp_path / "out.npy", fill="random")
    assert "scrubbed" in planned(tmp_path / "out.npy", "safetensors").warnings[0]
