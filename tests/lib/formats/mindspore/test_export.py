import numpy as np
import pytest

from tensorferry import Model, Quantization, RefusedError, Tensor
from tensorferry.blob import Memory
from tensorferry.dtypes import string_offsets
from tensorferry.errors import SkippedError
from tensorferry.formats.exporters import EXPORTERS
from tensorferry.formats.mindspore import entries
from tensorferry.model import keyed
from tensorferry.options import ExportOptions
from tests.lib.formats.mindspore import build

W, KEYS = build.weights(6, 5), np.arange(6, dtype=np.int32)


def export(model):
    output = EXPORTERS["mindspore-ckpt"].write(model, "m.ckpt", ExportOptions())
    return output.files["m.ckpt"].whole(), output.warnings


def model_of(*tensors, **details):
    return Model("m", "any", {}, keyed(tensors), details)


def strings(name, shape, *values):
    return Tensor(
        name, "string", shape, Memory(string_offsets([*map(len, values)]) + b"".join(values))
    )


def test_a_checkpoint_exports_to_its_own_bytes(tmp_path):
    data = (
        build.array_entry("w", W)
        + build.entry("old", [0], "Int8", b"a")
        + build.entry("new", [], "Int8", b"b")
        + build.entry("q", [2], "Int4", b"cd")
        + build.entry("note", [0], "str", "世界".encode("utf-32-le"))
        + build.entry("blank", [0], "str", bytes(4))
        + build.map_entry("t", KEYS, W, KEYS)
    )
    assert export(build.locate(tmp_path, "m.ckpt", build.with_crc(data))) == (data, [])


def test_a_mindir_gives_its_parameters_under_their_tags(tmp_path):
    data = build.mindir([build.constant("c", KEYS)], [build.tensor(W, "g:fc.weight")])
    expected = build.array_entry("fc.weight", W) + build.array_entry("c", KEYS)
    assert export(build.locate(tmp_path, "m.mindir", data)) == (expected, [])


def test_large_tensors_and_maps_are_sliced(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "SLICE_BYTES", 64)
    model = build.locate(
        tmp_path, "a", build.array_entry("w", W) + build.map_entry("t", KEYS, W, KEYS)
    )
    rows = [slice(0, 2), slice(2, 4), slice(4, 6)]
    expected = [
        *(build.entry("w", W.shape, "Float32", W.tobytes()[at : at + 64]) for at in (0, 64)),
        *(build.map_entry("t", KEYS[each], W[each], KEYS[each]) for each in rows),
    ]
    assert export(model)[0] == b"".join(expected)


def test_twins_do_not_become_slices_of_one_tensor():
    data, warnings = export(model_of(*[Tensor("w", "int8", (1,), Memory(b"a")) for _ in "12"]))
    assert data == build.entry("w", [1], "Int8", b"a") + build.entry("w#2", [1], "Int8", b"a")
    assert "'w#2'" in warnings[0]


def test_safetensors_metadata_brings_int4_back():
    model = model_of(Tensor("q", "int8", (1,), Memory(b"a")), metadata={"q": "Int4"})
    assert export(model)[0] == build.entry("q", [1], "Int4", b"a")


@pytest.mark.parametrize(
    ("tensor", "warning"),
    [
        (Tensor("t", "complex64", (), Memory(bytes(8))), "cannot load it"),
        (Tensor("t", "float32", (0,), Memory(b"")), "misreads an empty vector"),
        (Tensor("t", "int8", (), Memory(b"a"), Quantization(0.5, 1)), "scale and offset"),
    ],
)
def test_what_mindspore_will_get_wrong_is_a_warning(tensor, warning):
    (line,) = export(model_of(tensor))[1]
    assert warning in line
    assert "'t'" in line


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (Tensor("t", "int4", (2,), Memory(b"a")), "int4, which a checkpoint cannot hold"),
        (Tensor("t", "float32", (2,)), "has no data"),
        (Tensor("t\udcff", "int8", (), Memory(b"a")), "not UTF-8"),
        (strings("t", (2,), b"a", b"b"), "not arrays"),
        (strings("t", (), b"\xff"), "binary"),
        (strings("t", (), b"a\0"), "binary"),
    ],
)
def test_what_a_checkpoint_cannot_hold_fails_the_model(tensor, cause):
    with pytest.raises(RefusedError, match=cause):
        export(model_of(tensor))


def test_a_model_without_tensors_is_skipped():
    with pytest.raises(SkippedError):
        export(model_of())
