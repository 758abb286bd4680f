"""Real MindSpore as the judge. TENSORFERRY_MINDSPORE names a virtual environment that has it."""

import hashlib
import json
import os
import subprocess
from importlib.resources import files
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FieldDescriptor
from safetensors.numpy import save_file

import tensorferry
import tensorferry_jobs
from tensorferry.formats.mindspore import entries
from tensorferry.formats.mindspore.schema import messages
from tensorferry.formats.mindspore.scrub import mindir as mindir_scrub
from tensorferry.mindspore import read_proto
from tests.lib.formats.mindspore import build

pytestmark = pytest.mark.optin

NETWORKS = ("text.mindir", "vision.mindir")
TYPES = ["bool", *(f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32, 64))]
TYPES += ["float16", "float32", "float64", ml_dtypes.bfloat16]
ONLY_HERE = {  # fields of other releases, and of the debugger
    "ckpt": {"Checkpoint.model_type"},
    "mindir": {"ExternalData.checksum"},
    "anf": {"Node.source_address", "NamedValue.full_name", "Graph.root_name"},
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    environment = os.environ.get("TENSORFERRY_MINDSPORE")
    if not environment:
        pytest.skip("TENSORFERRY_MINDSPORE does not name an environment with MindSpore")

    def run(script, *arguments):
        done = subprocess.run(
            [
                Path(environment).absolute() / "bin/python",
                Path(__file__).with_name(script),
                *arguments,
            ],
            cwd=tmp_path_factory.mktemp("mindspore"),
            env=os.environ | {"GLOG_v": "3"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def ask(python):
    return lambda *words: json.loads(python("judge.py", *words).splitlines()[-1])


def describe(array):
    return [list(array.shape), str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()]


def export(source, target, **options):
    results = list(tensorferry_jobs.export(source, target, to="mindspore-ckpt", **options))
    return [each.model for each in results if each.status == "done" and not each.warnings]


def test_mindspore_loads_an_export_byte_for_byte(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "SLICE_BYTES", 1024)
    values = np.abs(build.weights(2, 3)) * 50
    arrays = {str(np.dtype(each)): values.astype(each) for each in TYPES}
    arrays |= {"scalar": np.array(-0.0, np.float32), "层/big": build.weights(37, 23)}
    keys, rows = np.arange(100, dtype=np.int32), build.weights(100, 4)
    source = tmp_path / "source"
    source.mkdir()
    save_file(arrays, source / "a.safetensors")
    note = build.entry("note", [0], "str", "héllo".encode("utf-32-le"))
    (source / "b.ckpt").write_bytes(note + build.map_entry("table", keys, rows, keys))
    assert len(export(source, tmp_path / "out")) == 2
    first, second = ask("load", tmp_path / "out/a.ckpt", tmp_path / "out/b.ckpt")
    assert first == {name: describe(each) for name, each in arrays.items()}
    assert second == {"note": "héllo", "table": [describe(each) for each in (keys, rows, keys)]}


def test_mindspore_loads_the_export_of_every_sample(ask, samples, tmp_path):
    root = samples / "mindspore"
    names = export(root, tmp_path, keep_suffix=True)
    assert {"v2.10.0/split_graph.mindir", "v2.10.0/int4.ckpt", "v1.0.0/lenet.onnx"} <= set(names)
    for name, loaded in zip(
        names, ask("load", *(tmp_path / f"{n}.ckpt" for n in names)), strict=True
    ):
        for key, tensor in tensorferry.open_model(root / name).tensors.items():
            if tensor.element_type == "string":
                assert loaded[key] == tensor.read().item()
                continue
            table = tensor.details.get("map")
            parts = ["keys", "values", "status"]
            found = loaded[table][parts.index(tensor.details["part"])] if table else loaded[key]
            assert found[::2] == describe(tensor.read())[::2], (name, key)


def test_a_scrubbed_graph_runs_and_means_what_it_meant(ask, tmp_path, monkeypatch):
    source, noisy, split, healed = (tmp_path / each for each in ("a", "b", "c", "d"))
    source.mkdir()
    healed.mkdir()
    ask("write", *(source / name for name in NETWORKS))
    for name in NETWORKS:
        model = build.locate(source, name)
        assert build.scrubbed(model, noisy, fill="random")[1].warnings == []
        with monkeypatch.context() as patch:
            patch.setattr(mindir_scrub, "SPLIT_ABOVE_BYTES", 0)
            assert len(build.scrubbed(model, split, fill="random")[1].files) == 2
        # With its tensors put back, nothing else that the scrub took may be missed.
        original, message = (read_proto(each / name, display_data=True) for each in (source, noisy))
        for old, new in zip(original.graph.parameter, message.graph.parameter, strict=True):
            new.raw_data = old.raw_data
        for old, new in zip(original.graph.node, message.graph.node, strict=True):
            if old.op_type == "Constant" and old.attribute[0].tensors:
                new.CopyFrom(old)
        (healed / name).write_bytes(message.SerializeToString())
    paths = [folder / name for name in NETWORKS for folder in (source, noisy, split, healed)]
    results = [np.array(each) for each in ask("run", *paths)]
    for real, noise, from_split, again in (results[:4], results[4:]):
        assert (noise.shape, np.isfinite(noise).all()) == (real.shape, True)
        assert not np.allclose(noise, real)
        np.testing.assert_array_equal(from_split, noise)
        np.testing.assert_array_equal(again, real)


def test_mindspore_loads_a_filled_checkpoint(ask, tmp_path):
    data = build.with_crc(
        build.array_entry("w", build.weights(3, 4)) + build.entry("s", [0], "str", b"a\0\0\0")
    )
    model, _ = build.scrubbed(build.locate(tmp_path, "m.ckpt", data), tmp_path / "o", fill="random")
    assert ask("load", tmp_path / "o/m.ckpt") == [
        {"w": describe(model.tensors["w"].read()), "s": ""}
    ]


def test_the_schemas_have_every_field_of_mindspores(ask):
    for dialect, (file, root) in zip(ONLY_HERE, ask("schema", *ONLY_HERE), strict=True):
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(bytes.fromhex(file))
        ours = messages(dialect)["Checkpoint" if dialect == "ckpt" else "Model"].DESCRIPTOR
        pending, seen, extra = [(ours, pool.FindMessageTypeByName(root))], set(), set()
        while pending:
            mine, theirs = pending.pop()
            seen.add(mine.name)
            extra |= {
                f"{mine.name}.{f.name}"
                for f in mine.fields
                if f.number not in theirs.fields_by_number
            }
            for field in theirs.fields:
                twin = mine.fields_by_number[field.number]
                kind = FieldDescriptor.TYPE_INT32 if field.enum_type else field.type
                assert (twin.name, twin.type, twin.is_repeated, twin.is_packed) == (
                    field.name,
                    kind,
                    field.is_repeated,
                    field.is_packed,
                )
                if field.message_type and twin.message_type.name not in seen:
                    pending.append((twin.message_type, field.message_type))
        assert extra == ONLY_HERE[dialect]


def test_the_operator_signatures_are_mindspores(python):
    kept = files("tensorferry.formats.mindspore.scrub").joinpath("signatures.txt").read_text()
    assert python("print_signatures.py") == kept
