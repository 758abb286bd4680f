"""Files that MindSpore wrote, against what MindSpore read from them."""

import hashlib
import json
import re
import shutil

import pytest

import tensorferry
import tensorferry_jobs
from tensorferry.mindspore import read_proto
from tests.lib.formats.mindspore import build
from tests.lib.formats.mindspore.build import tree

FORMATS = {
    "ckpt": "mindspore-ckpt",
    "mindir": "mindir",
    "mindir-onnx-layout": "mindir",
    "anf": "anf",
    "anf-debugger": "anf",
    "anf-debugger-graph": "anf",
    "encrypted": "mindspore-encrypted",
}
ELEMENT_TYPES = {"qint4x2": "int8", "hifloat8": "mindspore:HiFloat8", "str": "string"}


@pytest.fixture(scope="module")
def root(samples):
    return samples / "mindspore"


@pytest.fixture(scope="module")
def expected(root):
    files = json.loads((root / "expected.json").read_text())["files"]
    return {name: each for name, each in files.items() if each["kind"] in FORMATS}


@pytest.fixture(scope="module")
def models(root, expected):
    return {name: build.locate(root, name) for name in expected}


@pytest.fixture(scope="module")
def source(root, models, tmp_path_factory):
    """MindSpore's own formats, without its ONNX and safetensors files."""
    folder = tmp_path_factory.mktemp("source")
    for name in {name for model in models.values() for name in model.files}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def store(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "models.zarr"
    assert {each.status for each in tensorferry_jobs.migrate(source, path, fsync=False)} == {"done"}
    return path


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def found(tensor):
    array = tensor.read()
    value = array.item() if tensor.element_type == "string" else sha256(array.tobytes())
    return tensor.element_type, list(tensor.shape), value


def recorded(entry):
    element_type = ELEMENT_TYPES.get(entry["dtype"], entry["dtype"])
    return element_type, entry.get("shape", []), entry.get("sha256", entry.get("value"))


def check_tensors(model, entry):
    named = [*entry.get("tensors", ()), *entry.get("map_parameters", ())]
    assert {each.name: found(each) for each in model.tensors.values() if each.name} == {
        ".".join(filter(None, [each["name"], each.get("part")])): recorded(each) for each in named
    }
    if "constants" in entry:
        constants = [found(each) for each in model.tensors.values() if not each.name]
        assert constants == [recorded(each) for each in entry["constants"]]


def test_every_sample_gives_its_recorded_tensors(models, expected):
    for name, entry in expected.items():
        model = models[name]
        assert (model.format, model.damage) == (FORMATS[entry["kind"]], None), name
        check_tensors(model, entry)
        if "node_count" in entry:
            assert model.details["nodes"] == entry["node_count"]
            assert model.details["parameters"] == entry["parameter_names"]
        assert model.details.get("encryption") == entry.get("mode")
    assert len(models["public/lenet_debugger_graph.pb"].tensors) == 11


def test_no_other_sample_is_taken_for_mindspores(samples, expected):
    names = [str(path.relative_to(samples)) for path in samples.rglob("*") if path.is_file()]
    taken = {name for name in names if build.claims(name, (samples / name).read_bytes())}
    assert taken == {f"mindspore/{name}" for name in expected}


def test_the_mindspore_fill_gives_the_bytes_of_read_proto(root, models, expected, tmp_path):
    exact = {
        n: e["read_proto_sha256"] for n, e in expected.items() if e["kind"] in ("ckpt", "mindir")
    }
    exact["v2.10.0/crc.ckpt"] = exact["v2.10.0/lenet.ckpt"]  # the same, less its trailer
    for name, digest in exact.items():
        model, output = build.scrubbed(models[name], tmp_path, fill="mindspore")
        assert (sha256(build.content(model)), list(output.files)) == (digest, [name]), name
        assert sha256(read_proto(root / name).SerializeToString()) == digest


def test_read_proto_with_data_gives_the_file(root, models):
    for name, model in models.items():
        if not model.contents.locked and not model.details.get("crc"):
            message = read_proto(root / name, display_data=True)
            assert message.SerializeToString() == build.content(model), name


@pytest.mark.parametrize("fill", build.FILLS)
def test_a_scrub_keeps_the_structure_and_no_weight(models, tmp_path, fill):
    for name, model in models.items():
        if model.contents.locked:
            continue
        again, output = build.scrubbed(model, tmp_path, fill=fill)
        written = build.content(again)
        assert (output.warnings, again.details["scrubbed"]) == ([], fill), name
        assert not re.search(rb"\d\.\d{6}e-0|In file", written), name
        assert list(again.tensors) == list(model.tensors)
        for key, tensor in model.tensors.items():
            twin, data = again.tensors[key], tensor.payload.whole()
            assert (twin.element_type, twin.shape) == (tensor.element_type, tensor.shape)
            pieces = [data[at : at + 8] for at in range(0, min(len(data), 256), 8)]
            assert not any(each in written for each in pieces if len(set(each)) > 3), (name, key)


def test_a_scrub_changes_no_operator_and_no_setting(root, models, tmp_path):
    for name in ("v2.10.0/lenet.mindir", "v1.0.0/lenet.mindir", "public/lstm_1.6.1.mindir"):
        build.scrubbed(models[name], tmp_path)
        before, after = (
            read_proto(folder / name, display_data=True) for folder in (root, tmp_path)
        )
        for old, new in zip(before.graph.node, after.graph.node, strict=True):
            assert (new.op_type, new.attribute) == (old.op_type, old.attribute)
        assert getattr(after, "primitives", None) == getattr(before, "primitives", None)


def test_every_sample_is_stored_and_restores_exactly(source, store, expected, tmp_path):
    stored = tensorferry.open_store(store)
    assert set(stored) == set(expected)
    for name, entry in expected.items():
        check_tensors(stored[name], entry)
    assert {each.status for each in tensorferry_jobs.verify(store)} == {"done"}
    assert {each.status for each in tensorferry_jobs.restore(store, tmp_path, fsync=False)} == {
        "done"
    }
    assert tree(tmp_path) == tree(source)


def test_a_store_scrubs_as_its_source_does(source, store, expected, tmp_path):
    for origin, target in [(source, tmp_path / "a"), (store, tmp_path / "b")]:
        for result in tensorferry_jobs.scrub(origin, target, fill="random", fsync=False):
            if mode := expected[result.model].get("mode"):
                assert (result.status, mode in result.error) == ("failed", True)
            else:
                assert result.status == "done"
        shutil.rmtree(target / ".tensorferry")
    assert tree(tmp_path / "a") == tree(tmp_path / "b")


def test_every_sample_with_tensors_exports_as_a_checkpoint(store, models, tmp_path):
    report = tensorferry_jobs.export(
        store, tmp_path, to="mindspore-ckpt", keep_suffix=True, fsync=False
    )
    for result in report:
        model = models[result.model]
        status = "failed" if model.contents.locked else "done" if model.tensors else "skipped"
        assert result.status == status, result
        if status == "done":
            exported = tensorferry.open_model(tmp_path / f"{result.model}.ckpt").tensors
            assert {k: found(t) for k, t in exported.items()} == {
                k: found(t) for k, t in model.tensors.items()
            }
