"""The whole job, on every container, with everything that it wrote searched afterwards."""

import io
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import zarr
from google.protobuf import text_format

import tensorferry
import tensorferry_jobs
from tests.lib.formats.onnx.scrub import markers
from tests.lib.formats.onnx.scrub.helpers import FLOAT, model, node, run, tensor
from tests.lib.formats.onnx.scrub.markers import REAL, TEXT, holds_marker

SECRET = np.full((6, 300), REAL, np.float32)


def layer():
    nodes = [node("MatMul", "x w", "a", doc_string=TEXT), node("Reshape", "a shape", "y")]
    return model(nodes, None, {"y": (FLOAT, [600])}, w=SECRET, shape=[-1])


def write_zip(path, records):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = TEXT.encode()
        for name, content in records.items():
            archive.writestr(f"net/{name}", content)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    onnx.save(markers.marked_model(("", "Constant"), 1), folder / "every_field.onnx")
    onnx.save(layer(), folder / "binary.onnx")
    (folder / "text.onnxtxt").write_text(f"# {TEXT}\n{text_format.MessageToString(layer())}")
    onnx.save(layer(), folder / "split.onnx", save_as_external_data=True, location="split.bin")
    with (folder / "split.bin").open("ab") as data_file:
        data_file.write(TEXT.encode())
    (folder / "tensor.pb").write_bytes(tensor(SECRET, "w").SerializeToString())
    bare = layer()
    records = {f"weight_{n}": t.SerializeToString() for n, t in enumerate(bare.graph.initializer)}
    bare.graph.ClearField("initializer")
    records |= {"weights": "2\n", "model": bare.SerializeToString(), "notes": TEXT}
    write_zip(folder / "glow.zip", records)
    safetensors.numpy.save_file({"w": SECRET}, folder / "w.safetensors", {"note": TEXT})
    np.save(folder / "w.npy", SECRET)
    np.save(folder / "words.npy", np.array([TEXT.encode()]))
    np.savez_compressed(folder / "w.npz", w=SECRET)
    (folder / "README.md").write_text(TEXT)
    return folder


def inflated(data):
    yield data
    if data.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield from (archive.read(name) for name in archive.namelist())


def everything_in(target):
    """Files, zip entries, a store's arrays as zarr decodes them, and every tensor as we do."""
    files = [path for path in target.rglob("*") if path.is_file()]
    for path in files:
        yield from inflated(path.read_bytes())
    if target.suffix == ".zarr":
        for _, member in zarr.open_group(target / "models", mode="r").members(max_depth=None):
            if isinstance(member, zarr.Array):
                yield np.asarray(member[...]).tobytes()
        models = list(tensorferry.open_store(target).values())
    else:
        models = [tensorferry.open_model(p) for p in files if ".tensorferry" not in p.parts]
    for each in models:
        for file in each.files.values():
            yield from inflated(file.whole())
        yield from (t.payload.whole() for t in each.tensors.values() if t.has_data)


def unfinished(report):
    return {each.model: (each.status, each.error) for each in report if each.status != "done"}


@pytest.fixture(scope="module")
def store(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "originals.zarr"
    assert tensorferry_jobs.migrate(source, path).ok
    return path


def test_the_search_finds_markers_in_the_originals(store):
    assert sum(map(holds_marker, everything_in(store))) > 30


@pytest.mark.parametrize(
    ("name", "fill"), [("files", "zeros"), ("files", "mindspore"), ("store.zarr", "random")]
)
def test_no_marker_is_left_in_any_container(source, tmp_path, name, fill):
    report = tensorferry_jobs.scrub(source, tmp_path / name, fill=fill)
    assert {model: status for model, (status, _) in unfinished(report).items()} == {
        "README.md": "skipped"
    }
    assert not any(map(holds_marker, everything_in(tmp_path / name)))


def test_a_store_is_scrubbed_and_then_scrubbed_again(store, tmp_path):
    assert tensorferry_jobs.scrub(store, tmp_path / "empty").ok
    assert not any(map(holds_marker, everything_in(tmp_path / "empty")))
    assert not tensorferry.open_model(tmp_path / "empty/binary.onnx").tensors["w"].has_data
    report = tensorferry_jobs.scrub(tmp_path / "empty", tmp_path / "random", fill="random")
    assert unfinished(report) == {}
    assert not any(map(holds_marker, everything_in(tmp_path / "random")))
    for name in ("binary.onnx", "split.onnx"):
        assert run(tmp_path / "random" / name)[0].shape == (600,)


def test_a_refused_model_fails_by_name_and_leaves_no_output(tmp_path):
    (tmp_path / "source").mkdir()
    custom = model([node("Encode", "x", "y", domain="com.example", table=[REAL])])
    onnx.save(custom, tmp_path / "source/m.onnx")
    (result,) = tensorferry_jobs.scrub(tmp_path / "source", tmp_path / "out")
    assert result.status == "failed"
    assert "attribute 'table' of node 'y' (com.example.Encode)" in result.error
    assert not (tmp_path / "out/m.onnx").exists()
    (result,) = tensorferry_jobs.scrub(tmp_path / "source", tmp_path / "out", drop_unknown=True)
    assert (result.status, len(result.details["dropped"])) == ("done", 1)


def distinctive_weights(path, kept):
    """The start of each payload that could not turn up by chance, and each scale as it is spelt."""
    for each in tensorferry.open_model(path).tensors.values():
        if each.has_data and (each.name or each.alias) not in kept:
            start = each.payload.whole()[:16]
            if len(set(start)) > 6:
                yield start
        if each.quantization and each.quantization.scale not in (0, 1):
            yield f"{each.quantization.scale:.30f}".encode()


@pytest.mark.parametrize(("part", "fill"), [("models", "random"), ("upstream", "empty")])
def test_no_weight_of_a_glow_sample_is_left(samples, tmp_path, part, fill):
    source = samples / "glow" / part
    report = tensorferry_jobs.scrub(source, tmp_path / "out", fill=fill)
    assert set(unfinished(report)) <= {"LICENSE"}
    written = b"".join(everything_in(tmp_path / "out"))
    weights = set()
    for each in report:
        if each.status == "done":
            kept = {name for names in each.details["kept_names"].values() for name in names}
            weights.update(distinctive_weights(source / each.model, kept))
    assert len(weights) >= 3
    assert [each for each in weights if each in written] == []
