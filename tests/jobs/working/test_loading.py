"""Files and tensors are read from a store without restoring it."""

import os
import pickle
import subprocess
import sys

import fsspec
import ml_dtypes
import numpy as np
import pytest

import tensorferry
import tensorferry_jobs as jobs
from tensorferry import CorruptError, grid
from tensorferry.storage import folders
from tensorferry.store.objects import Chunk
from tests.archives import flip, put, put_with_data, tree, weights
from tests.jobs.compact.models import as_safetensors, backbone, tuned


def test_the_file_system_has_the_sources_tree(family):
    source, store = family
    fs = pickle.loads(pickle.dumps(fsspec.filesystem("tensorferry", fo=store)))
    assert {name: fs.cat_file(name) for name in fs.find("")} == tree(source)
    assert fs.glob("**/*.bin") == ["ext/m.bin"]
    assert fs.ls("/ext/", detail=False) == ["ext/m.bin", "ext/m.onnx"]
    assert (fs.isdir("deep/er"), fs.exists("dee"), fs.isfile("ext/m.bin")) == (True, False, True)
    assert fs.cat_file("llm/tuned", -900, -100) == (source / "llm/tuned").read_bytes()[-900:-100]
    with fsspec.open(f"tensorferry://llm/tuned::{store}") as stream:
        stream.seek(700_000)
        assert stream.read(500_000) == (source / "llm/tuned").read_bytes()[700_000:1_200_000]
    for change in (lambda: fs.open("new", "wb"), lambda: fs.rm("a.onnx"), lambda: fs.mkdir("d")):
        with pytest.raises(OSError, match="read-only"):
            change()
    with pytest.raises(FileNotFoundError):
        fs.open("llm/none")


def test_a_store_is_the_source_of_a_job(family, store, target):
    url = f"tensorferry://::{family[1]}"
    assert jobs.migrate(url, store, fsync=False).ok
    assert set(jobs.migrate(url, store, fsync=False).counts) == {"unchanged"}
    assert jobs.verify(store, source=family[0]).ok
    assert jobs.export(f"tensorferry://ext::{family[1]}", target, to="npz").counts == {"done": 1}
    with pytest.raises(tensorferry.UsageError, match="overlaps"):
        jobs.delete_originals(family[1], source=url, yes=True)


def test_it_reads_a_bucket(source, make_bucket):
    bucket = make_bucket("minio")
    jobs.migrate(source, f"{bucket.url}/s.zarr", compact=True, store_options=bucket.options)
    url = f"tensorferry://ext/m.bin::{bucket.url}/s.zarr"
    with fsspec.open(url, s3=bucket.options) as stream:
        assert stream.read() == (source / "ext/m.bin").read_bytes()


def test_cat_gives_the_latest_copy_and_checks_it(tmp_path, store, capsysbinary):
    from tensorferry_jobs.cli import execute

    put(tmp_path / "in/m.bin", bytes(4800))
    jobs.migrate(tmp_path / "in", store)
    put_with_data(tmp_path / "in")
    jobs.migrate(tmp_path / "in", store)
    for name, content in [("m.bin", weights().tobytes()), ("m.bin@1", bytes(4800))]:
        assert execute(["cat", str(store), name]) == 0
        assert capsysbinary.readouterr().out == content
    assert execute(["cat", str(store), "m.onx"]) == 2
    assert b"did you mean 'm.onnx'" in capsysbinary.readouterr().err
    flip(next(store.glob("models/m.onnx@*/w/c.0.0")), 100)
    assert execute(["cat", str(store), "m.bin"]) == 1
    with pytest.raises(CorruptError):
        fsspec.filesystem("tensorferry", fo=store).cat_file("m.bin")


def test_an_older_revision_by_its_name_or_its_time(family, cli, target):
    store, old = family[1], tuned(backbone(), 1, 0.01)
    _, [row], totals = cli("ls", store, "llm/tuned@1", "--json")
    assert totals == "1 revision, 1.8 MB\n"
    models, then = tensorferry.open_store(store), tensorferry.open_store(store, as_of=row["time"])
    for model in (models["llm/tuned@1"], models[f"llm/tuned@{row['revision']}"], then["llm/tuned"]):
        np.testing.assert_equal(model.tensors["q"].read(), old["q"])
    assert ("llm/export.onnx" in then, "llm/tuned@3" in models) == (False, False)
    assert len(then) == len(list(then)) < len(models)
    assert jobs.restore(store, target, include="llm/tuned@1").ok
    assert tree(target) == {"llm/tuned": as_safetensors(old)}
    assert cli("show", store, "llm/tuned@1", "--json")[1]["revision"] == row["revision"]
    assert cli("show", store, "llm/tuned@3")[::2] == (
        2,
        "error: llm/tuned has no revision 3; its revisions are 1, 2\n",
    )


def test_a_name_with_an_at_sign_is_itself(tmp_path, store):
    put(tmp_path / "in/m", b"first")
    put(tmp_path / "in/m@1", b"another")
    jobs.migrate(tmp_path / "in", store)
    assert tensorferry.open_store(store)["m@1"].size == len(b"another")


def test_a_look_up_reads_an_unchanged_folder_once(source, store, monkeypatch):
    jobs.migrate(source, store)
    monkeypatch.setattr(folders, "_TICK_NS", 0)
    models, scandir, listed = tensorferry.open_store(store), os.scandir, []
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        assert [name in models for name in ("a.onnx", "README.md", "new")] == [True, True, False]
    assert len(listed) == 1
    put(source / "new", b"")
    jobs.migrate(source, store)
    assert "new" in models


INDEXES = [
    *(
        3,
        -1,
        (2, 5),
        (1, 2, 3),
        (),
        ...,
        None,
        True,
        slice(4, 9),
        slice(5, 5),
        slice(None, None, -7),
    ),
    *((slice(2, 30, 9), 1), (0, slice(None), [1, 2]), [5, -1, 5], (..., 2), np.array([[1], [0]])),
]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("skipped", [1, 10**6])
def test_a_tensor_is_indexed_as_numpy_would(tmp_path, dtype, skipped, monkeypatch):
    from tests.jobs.compact.models import as_onnx

    monkeypatch.setattr("tensorferry.tensor._ELEMENTS_WORTH_SKIPPING", skipped)
    array = (3 * weights(0, (40, 7, 5))).clip(-7, 7).round().astype(dtype)
    tensor = tensorferry.open_model(put(tmp_path / "m.onnx", as_onnx({"w": array}, ""))).tensors[
        "w"
    ]
    for index in INDEXES:
        found, expected = np.asarray(tensor[index]), np.asarray(array[index])
        assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes()), index
    for index in (40, [40], (0, 0, 0, 0)):
        with pytest.raises(IndexError):
            tensor[index]


def test_a_slice_decodes_only_its_chunks(tmp_path, store, monkeypatch):
    monkeypatch.setattr(grid, "MAX_CHUNK_BYTES", 1200)
    put(tmp_path / "in/m", as_safetensors({"w": weights(0, (100, 30))}))
    jobs.migrate(tmp_path / "in", store)
    tensor, checked, decoded = tensorferry.open_store(store)["m"].tensors["w"], Chunk.checked, []
    monkeypatch.setattr(Chunk, "checked", lambda c, *a: decoded.append(c.offset) or checked(c, *a))
    np.testing.assert_equal(tensor[15:25], weights(0, (100, 30))[15:25])
    assert decoded == [1200, 2400]
    np.testing.assert_equal(np.from_dlpack(tensor), weights(0, (100, 30)))


TORCH = """
import pathlib, re, sys, torch, transformers, tensorferry, tensorferry_jobs
config = transformers.BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1)
first = transformers.BertModel(config).to(torch.bfloat16).eval()
first.save_pretrained("models/bert")
assert tensorferry_jobs.migrate("models", "models.zarr", deltas=True).ok
for code in re.findall(r"```py\\n(.*?)```", pathlib.Path(sys.argv[1]).read_text(), re.S):
    exec(code)
tokens = torch.tensor([[1, 2, 3]])
assert torch.equal(bert.eval()(tokens)[0], first(tokens)[0])
"""


@pytest.mark.optin
def test_the_manuals_recipes_for_torch(tmp_path, request):
    if "TENSORFERRY_TORCH" not in os.environ:
        pytest.skip("TENSORFERRY_TORCH does not name an environment with torch")
    interpreter = os.path.abspath(os.environ["TENSORFERRY_TORCH"]) + "/bin/python"
    # That environment's own packages come first, and then ours.
    script = f"import site, sys\nfor each in {sys.path!r}: site.addsitedir(each)\n{TORCH}"
    page = request.config.rootpath / "docs/python.md"
    subprocess.run([interpreter, "-c", script, page], cwd=tmp_path, check=True)
