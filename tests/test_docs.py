"""The manual's examples run, its links lead somewhere, and its limits are the code's."""

import importlib
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from safetensors.numpy import save

import tensorferry
import tensorferry_jobs as jobs
from tensorferry import Quantization, glow
from tensorferry_jobs.cli import execute
from tests.archives import group_of, linear_model, model_of, put, tree, weights

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# The other pages' commands need a cluster or a cloud: the tests of configs/ run those.
RUNNABLE = ["migrating", "commands", "export", "scrub", "python", "store", "glow", "mindspore"]


def blocks(page, languages="sh|python"):
    text = (ROOT / f"docs/{page}.md").read_text()
    found = re.findall(rf"^ *```({languages})\n(.*?)^ *```", text, re.M | re.S)
    return [(language, textwrap.dedent(code)) for language, code in found]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the examples name. A bucket is a folder in `s3`."""
    monkeypatch.chdir(tmp_path)
    resnet = model_of(numpy_helper.from_array(weights(), "conv1.weight"))
    for root in ("models", "s3/legacy/models"):
        put(tmp_path / root / "vision/resnet.onnx", resnet)
        put(tmp_path / root / "bert/model.onnx", linear_model())
        put(tmp_path / root / "bert/config.json", b"{}")
        put(tmp_path / root / "bert/weights.safetensors", save({"embed": weights()}))
    for store in ("models.zarr", "archive.zarr", "s3/archive/models.zarr"):
        layout = {"compact": "archive" in store, "fsync": False}
        jobs.migrate("s3/legacy/models" if "/" in store else "models", store, **layout)

    quantized = numpy_helper.from_array(np.ones((2, 3), np.int8), "fc_w")
    quantized.doc_string = "$elemKind:i8$qScale:0.0125$qOffset:-3$layout:*"
    net = model_of(quantized)
    net.producer_name = "GlowONNXModelWriter"
    jobs.export(put(tmp_path / "glow/net.onnx", net), "zipped", to="onnx-zip")
    jobs.export(put(tmp_path / "glow/lenet.onnx", resnet), "zipped", to="mindspore-ckpt")
    for name, content in tree(tmp_path / "zipped").items():
        put(tmp_path / name, content)
    put(tmp_path / "s3/dumps/w.raw", bytes(6))
    put(tmp_path / "dumps/scores.raw", bytes(4000))
    put(tmp_path / "w.txt", b"float<2>\n1, 2, ")
    for name in "ab":
        glow.write_blob(f"{name}.blob", weights(shape=(1, 2, 3, 4)), "NCHW")
        np.save(name, weights(shape=(1, 2, 3, 4)))
    return tmp_path


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_examples_run(desk, page, example):
    names = {"tensorferry": tensorferry, "tensorferry_jobs": jobs, "np": np}
    names |= {"array": weights(), "int8_array": np.ones(3, np.int8), "Quantization": Quantization}
    if page == "mindspore":
        put(desk / "s3/models/lenet.mindir", next(example.rglob("*.mindir")).read_bytes())
    revision = group_of(desk / "models.zarr", "vision/resnet.onnx").name
    ran = 0
    for language, code in blocks(page):
        code = re.sub(r"resnet\.onnx@\d+-\w+", revision, code.replace("s3://", "s3/"))
        if language == "python":
            exec(code, names)
            ran += 1
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            if line.startswith("tensorferry ") and "--scheduler" not in line:
                words = shlex.split(line.partition("&&")[0], comments=True)
                assert execute(words[1:]) == 0, line
                ran += 1
    assert ran


def test_a_format_is_added_by_one_module_and_one_registration(tmp_path):
    (_, registration), (_, module) = blocks("architecture", "toml|python")
    group, entry = registration.splitlines()
    put(tmp_path / "site/my_package.py", module.encode())
    put(tmp_path / "site/ramp-1.dist-info/METADATA", b"Name: ramp\nVersion: 1\n")
    points = f"[{group.split('points.')[1]}\n{entry}\n".replace('"', "")
    put(tmp_path / "site/ramp-1.dist-info/entry_points.txt", points.encode())
    put(tmp_path / "in/r.bin", b"RAMP" + bytes(range(200)))
    command = [sys.executable, "-m", "tensorferry_jobs", "migrate", "../in", "../s.zarr"]
    subprocess.run(command, cwd=tmp_path / "site", check=True, capture_output=True)
    model = tensorferry.open_store(tmp_path / "s.zarr")["r.bin"]  # where it is not installed
    assert (model.format, model.tensors["ramp"].read().tolist()) == ("ramp", list(range(200)))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_limit_is_on_the_page_with_its_value():
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
    rows = re.findall(
        r"^\| `(MAX_\w+)` \| (\S+) ?(\w*) \|", (ROOT / "docs/limits.md").read_text(), re.M
    )
    listed = {
        (name, (2 ** int(n[2:]) if n.startswith("2^") else int(n.replace(",", ""))) * units[unit])
        for name, n, unit in rows
    }
    coded = set()
    for path in [*(ROOT / "lib").rglob("*.py"), *(ROOT / "jobs").rglob("*.py")]:
        for name in re.findall(r"^(MAX_\w+) =", path.read_text(), re.M):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts[1:])
            coded.add((name, getattr(importlib.import_module(module), name)))
    assert listed == coded
