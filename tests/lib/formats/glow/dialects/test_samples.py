"""Export the files that Glow wrote, and compare with what its Interpreter computed."""

import json
import random
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorferry_jobs
from tests.lib.formats.glow.dialects.mutations import survives_mutation

DIALECTS = {"GlowONNXModelWriter": "custom", "ONNXModelWriter": "plain"}


@pytest.fixture(scope="module")
def files(samples):
    listed = json.loads((samples / "glow" / "expected.json").read_text())["files"]
    return {name: facts for name, facts in listed.items() if facts.get("producer") in DIALECTS}


@pytest.fixture(scope="module")
def export(samples, files, tmp_path_factory):
    def export(names, assume):
        """Returns each model's outcome (right, wrong, runs or refused) and its result."""
        target = tmp_path_factory.mktemp("onnx")
        report = tensorferry_jobs.export(
            samples / "glow",
            target,
            to="onnx",
            keep_suffix=True,
            assume_defaults=assume,
            include=names,
            fsync=False,
        )
        results = {result.model: result for result in report}
        return {name: (outcome(name, results[name], target), results[name]) for name in names}

    def outcome(name, result, target):
        if result.status != "done":
            assert result.status == "failed"
            assert result.error.startswith(("node '", "tensor '", "output '")), result.error
            return "refused"
        path = target / f"{name}.onnx"
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        if not files[name].get("io"):
            return "runs"
        recorded = np.load(samples / "glow" / files[name]["io"])
        return "right" if reproduces(name, session, recorded) else "wrong"

    return export


@pytest.fixture(scope="module")
def strict(export, files):
    return export(list(files), assume=False)


def reproduces(name, session, recorded):
    inputs = {each.name: recorded[f"input.{each.name}"] for each in session.get_inputs()}
    for output, found in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        wanted = recorded[f"output.{output.name}"]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        tolerances = {"float32": (1e-4, 1e-5), "float16": (2e-2, 2e-3), "int8": (0, 1)}
        relative, absolute = tolerances.get(wanted.dtype.name, (0, 0))
        absolute = 5e-3 if name.endswith("fp16.zip") else absolute
        if not np.allclose(found.astype("f8"), wanted, relative, absolute, equal_nan=True):
            return False
    return True


def having(outcomes, files, folder, dialect):
    return {
        name: outcome
        for name, (outcome, _) in outcomes.items()
        if name.startswith(folder) and DIALECTS[files[name]["producer"]] == dialect
    }


def test_nothing_is_wrong_or_assumed_unless_the_user_asks(strict):
    assert [name for name, (outcome, _) in strict.items() if outcome == "wrong"] == []
    assert not any(result.warnings for _, result in strict.values())


def test_custom_operators(strict, files):
    outcomes = having(strict, files, "ops/", "custom")
    others = {name for name, outcome in outcomes.items() if outcome != "right"}
    assert others == {"ops/GaussianFill.custom.onnx", "ops/LookupTable.custom.onnx"}
    assert len(outcomes) == 184


@pytest.mark.parametrize("folder", ["models/", "upstream/"])
def test_every_whole_custom_model_that_has_its_weights(strict, files, folder):
    outcomes = having(strict, files, folder, "custom")
    assert outcomes
    for name, outcome in outcomes.items():
        assert (outcome == "refused") == ("nodata" in name), name


def test_plain_operators_and_models(export, strict, files):
    assert Counter(having(strict, files, "ops/", "plain").values()) == {"right": 142, "refused": 51}
    assert Counter(having(strict, files, "models/", "plain").values()) == {"right": 7, "refused": 7}
    refused = [name for name, (outcome, _) in strict.items() if outcome == "refused"]
    lenient = export([name for name in refused if ".plain" in name], assume=True)
    found = Counter(having(lenient, files, "ops/", "plain").values())
    assert found == {"right": 19, "wrong": 13, "refused": 19}
    assert Counter(having(lenient, files, "models/", "plain").values()) == {
        "right": 2,
        "refused": 5,
    }
    for outcome, result in lenient.values():
        assert outcome == "refused" or "assumed" in result.warnings[0]


def test_changed_samples_are_valid_or_refused(samples, files):
    chance, outcomes = random.Random(0), set()
    for name in files:
        if name.startswith("ops/"):
            source = onnx.load(samples / "glow" / name)
            outcomes |= {survives_mutation(source, chance) for _ in range(3)}
    assert outcomes == {True, False}
