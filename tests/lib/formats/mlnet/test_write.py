import hashlib

import numpy as np
import onnx
import pytest

from tensorferry import UsageError, mlnet, open_model
from tensorferry.errors import DamagedError, ExistsError, RefusedError, SkippedError
from tests.lib.formats.mlnet import pipelines as p
from tests.lib.formats.mlnet.support import (
    arrays,
    assert_same_predictions,
    export,
    rezip,
    run_onnx,
    scrub,
    sound,
    unzip,
)
from tests.lib.formats.tensorflow import graphs as g

X = np.array([[1, -2, 3, 0.5], [0, 4, -1, 2]], np.float32)
ROWS = [{"x": row} for row in X.tolist()]
DENSE = np.array([[0.5, 0, -1, 0], [0, 0, 0, 0], [0, 2, 0.25, -3]], np.float32)
CSR = mlnet.Csr([0.5, -1, 2, 0.25, -3], [0, 2, 1, 2, 3], [0, 2, 2, 5], (3, 4))
BIASES = np.array([0.1, 0.2, -0.3], np.float32)
SAVED_MODEL = {"saved_model.pb": g.saved_model(g.LINEAR), "assets/notes.txt": b"a"}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "model.zip"


def scores(rows, name):
    return np.array([row[name] for row in rows], np.float32)


def test_the_public_names():
    assert mlnet.__all__ == [
        *("Csr", "Statistics", "extract_saved_model", "save_multiclass", "save_onnx"),
        *("save_optional_columns", "save_tensorflow"),
    ]


def test_an_onnx_file_is_embedded_byte_for_byte():
    original = p.mlp(rows="N")
    wrapped = export(original, "mlnet", "m.onnx")
    assert unzip(wrapped)["TransformerChain/OnnxModel"][4:] == original
    assert sound(wrapped).details["text"] == [
        "input Features: Single[3]",
        "TransformerChain: OnnxTransform 1.2",
        "  | Features -> y",
    ]


def test_real_mlnet_scores_an_exported_onnx_model_as_onnxruntime_does(judge):
    original, rows = p.mlp(), [{"Features": [1, 2, -3]}]
    theirs = judge.score(export(original, "mlnet", "m.onnx"), rows, ["y"])
    assert_same_predictions(run_onnx(original, rows), theirs)


def test_real_mlnet_scores_every_sample_that_is_written_again(judge, recorded):
    for name, data, facts in recorded:
        fields = [each for each in facts["components"] if "unknown" in each]
        if facts["loads_in_1_5"] and facts.get("predictions") and not fields:
            rows, expected = facts["predictions"]["inputs"], facts["predictions"]["outputs"]
            column = list(expected[0])[-1]
            theirs = judge.score(export(data, "mlnet"), rows, [column])
            assert_same_predictions({column: scores(theirs, column)}, expected, name)


def test_external_data_is_folded_into_the_embedded_model(tmp_path, target):
    proto = onnx.load_from_string(p.mlp())
    expected = onnx.numpy_helper.to_array(proto.graph.initializer[0])
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    mlnet.save_onnx(target, tmp_path / "m.onnx")
    embedded = onnx.load_from_string(unzip(target.read_bytes())["TransformerChain/OnnxModel"][4:])
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(embedded.graph.initializer[0]), expected
    )


_OPEN = """<ir_version: 4, opset_import: ["": 9]>
    g (float[N, M] x) => (float[N, M] y, float[N, M] z) { y = Softmax(x)  z = Neg(x) }"""


def test_real_mlnet_follows_custom_shapes_and_chosen_outputs(judge, target):
    mlnet.save_onnx(target, p.onnx_model(_OPEN), outputs=["y"], shapes={"x": [2, 2], "y": [2, 2]})
    data = target.read_bytes()
    powers = np.exp(X.reshape(2, 2, 2))
    expected = powers / powers.sum(2, keepdims=True)
    np.testing.assert_allclose(
        scores(judge.score(data, ROWS, ["y"]), "y"), expected.reshape(2, 4), 1e-5
    )
    np.testing.assert_allclose(run_onnx(export(data, "onnx"), ROWS)["y"], expected, 1e-5)
    assert "error" in judge.ask(data, ROWS, ["z"])


def test_open_dimensions_draw_a_warning_and_a_recursion_limit_needs_the_newer_layout(target):
    with pytest.warns(UserWarning, match="'x' has open dimensions"):
        mlnet.save_onnx(target, onnx.parser.parse_model(_OPEN), recursion_limit=77)
    (step,) = open_model(target).details["components"]
    assert (step["version"], step["recursion_limit"]) == ("1.3", 77)


def test_real_mlnet_scores_an_exported_graphdef_and_its_scrub(judge):
    data = export(g.LINEAR, "mlnet", "frozen.pb")
    assert unzip(data)["TransformerChain/TFModel"][4:] == g.LINEAR
    np.testing.assert_allclose(scores(judge.score(data, ROWS, ["y"]), "y"), X @ g.W + g.B, 1e-5)
    zeros = scores(judge.score(scrub(data, fill="zeros"), ROWS, ["y"]), "y")
    np.testing.assert_array_equal(zeros, np.zeros((2, 3)))


def test_real_mlnet_scores_a_saved_model_that_was_extracted_and_saved_again(
    judge, samples, recorded, tmp_path, target
):
    name = "generated/tf_savedmodel_5.0.zip"  # of a layout that this release cannot load
    (facts,) = (facts for each, _, facts in recorded if each == name)
    mlnet.extract_saved_model(samples / "mlnet" / name, tmp_path / "out")
    for path, file in facts["components"][0]["fields"]["files"].items():
        assert hashlib.sha256((tmp_path / "out" / path).read_bytes()).hexdigest() == file["sha256"]
    mlnet.save_tensorflow(target, tmp_path / "out", outputs=["y"])
    theirs = judge.score(target.read_bytes(), facts["predictions"]["inputs"], ["y"])
    assert_same_predictions({"y": scores(theirs, "y")}, facts["predictions"]["outputs"])


def test_real_mlnet_scores_a_saved_model_from_bytes(judge, target):
    mlnet.save_tensorflow(target, SAVED_MODEL, outputs=["product"])
    theirs = judge.score(target.read_bytes(), ROWS, ["product"])
    np.testing.assert_allclose(scores(theirs, "product"), X @ g.W, 1e-5)
    theirs = judge.score(scrub(target.read_bytes(), fill="zeros"), ROWS, ["product"])
    np.testing.assert_array_equal(scores(theirs, "product"), np.zeros((2, 3)))


def test_variables_are_listed_read_and_extracted_but_not_scrubbed(tmp_path, target):
    files = SAVED_MODEL | g.variable_files(kernel=g.W, step=np.array(7))
    spelled = {path.replace("/", "\\"): data for path, data in files.items()}
    mlnet.save_tensorflow(target, spelled, outputs=["y"], output_is_batched=False)
    model = open_model(target)
    (step,) = model.details["components"]
    assert (step["version"], step["files"]) == ("1.4", {k: len(v) for k, v in files.items()})
    np.testing.assert_equal([arrays(model)[key] for key in ("kernel", "step", "B")], [g.W, 7, g.B])
    assert mlnet.extract_saved_model(model, tmp_path / "out") == list(files)
    assert {path: (tmp_path / "out" / path).read_bytes() for path in files} == files
    with pytest.raises(ExistsError):
        mlnet.extract_saved_model(target, tmp_path / "out")
    with pytest.raises(RefusedError, match="SavedModel"):
        scrub(target.read_bytes())
    assert "kernel" not in sound(scrub(target.read_bytes(), drop_unknown=True)).tensors


def test_nothing_is_extracted_from_a_zip_with_a_path_that_leaves(tmp_path, target):
    mlnet.save_tensorflow(target, SAVED_MODEL, outputs=["y"])
    entries = unzip(target.read_bytes())
    target.write_bytes(rezip({k: v.replace(b"assets/", b"../abc/") for k, v in entries.items()}))
    with pytest.raises(DamagedError, match=r"\.\./abc/notes\.txt"):
        mlnet.extract_saved_model(target, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [target]


def test_real_mlnet_fills_optional_columns(judge, target):
    optional = {"Label": str, "Weights": ("float32", [2]), "Count": np.int64}
    mlnet.save_optional_columns(target, optional, required={"x": (np.float32, 4)})
    data, given = target.read_bytes(), {"Label": "a", "Weights": [1, 2], "Count": 3}
    assert judge.score(data, [ROWS[0] | given], list(given)) == [given]
    filled = judge.score(data, ROWS[:1], ["x", *given], absent=list(given))
    assert filled == [ROWS[0] | {"Label": "", "Weights": [0, 0], "Count": 0}]
    assert judge.score(scrub(data, fill="zeros"), [given], list(given)) == [given]


@pytest.mark.parametrize("weights", [DENSE, CSR], ids=["dense", "csr"])
@pytest.mark.parametrize("labels", [None, ["alder", "cèdre 🌲", "birch"], [13, -7, 3]], ids=str)
@pytest.mark.parametrize(
    "statistics", [None, mlnet.Statistics(150, 79.5, 328.25)], ids=["", "stats"]
)
def test_real_mlnet_scores_a_saved_multiclass_model(judge, target, weights, labels, statistics):
    settings = {"label_names": labels, "statistics": statistics, "softmax": bool(statistics)}
    mlnet.save_multiclass(target, weights, BIASES, feature_column="x", **settings)
    raw = X @ DENSE.T + BIASES
    expected = {
        "Score": np.exp(raw) / np.exp(raw).sum(1, keepdims=True) if statistics else raw,
        "PredictedLabel": np.array(labels or [1, 2, 3])[raw.argmax(1)],
    }
    theirs = judge.score(target.read_bytes(), ROWS, list(expected))
    assert_same_predictions(expected, theirs)
    assert_same_predictions(run_onnx(export(target.read_bytes(), "onnx"), ROWS), theirs)


def test_a_saved_multiclass_model_reads_back_from_a_url():
    url, statistics = "memory://mlnet-test/model.zip", mlnet.Statistics(150, 79.5, 328.25)
    settings = {"label_names": list("abc"), "statistics": statistics, "overwrite": True}
    mlnet.save_multiclass(url, CSR, BIASES, **settings)
    values = {key.rpartition(".")[2]: each for key, each in arrays(open_model(url)).items()}
    expected = {"weights": DENSE, "biases": BIASES, "LabelNames": list("abc")}
    expected |= {"class_values": list("abc"), "training_rows": 150}
    np.testing.assert_equal(values, expected | {"deviance": 79.5, "null_deviance": 328.25})


def test_a_file_that_is_there_is_kept(target):
    target.write_bytes(b"mine")
    with pytest.raises(ExistsError):
        mlnet.save_multiclass(target, DENSE, BIASES)
    assert target.read_bytes() == b"mine"


_WRONG = {
    "need \\[3\\]": lambda t: mlnet.save_multiclass(t, DENSE, [1, 2]),
    "classes by features": lambda t: mlnet.save_multiclass(t, BIASES, BIASES),
    "not all finite": lambda t: mlnet.save_multiclass(t, np.full((3, 4), 1e60), BIASES),
    "distinct label": lambda t: mlnet.save_multiclass(t, DENSE, BIASES, label_names=list("aab")),
    "out of range": lambda t: mlnet.save_multiclass(t, CSR._replace(shape=(3, 3)), BIASES),
    "row starts": lambda t: mlnet.save_multiclass(t, CSR._replace(indptr=[0, 5]), BIASES),
    "list of integers": lambda t: mlnet.save_multiclass(t, CSR._replace(indptr=[0.5]), BIASES),
    "no output 'nope'": lambda t: mlnet.save_onnx(t, p.mlp(), outputs=["nope"]),
    "no input or output 'q'": lambda t: mlnet.save_onnx(t, p.mlp(), shapes={"q": [1]}),
    "name the outputs": lambda t: mlnet.save_tensorflow(t, SAVED_MODEL),
    "needs a saved_model.pb": lambda t: mlnet.save_tensorflow(t, {"a": b""}),
    "relative path": lambda t: mlnet.save_tensorflow(t, SAVED_MODEL | {"../a": b""}, outputs=["y"]),
    "no type for float16": lambda t: mlnet.save_optional_columns(t, {"a": "float16"}),
    "at least one": lambda t: mlnet.save_optional_columns(t, {}),
}


@pytest.mark.parametrize("cause", _WRONG)
def test_wrong_arguments_write_nothing(target, cause):
    with pytest.raises(UsageError, match=cause):
        _WRONG[cause](target)
    assert not target.exists()


def test_export_refuses_what_mlnet_could_not_load():
    unfrozen = g.placeholder("x", 4) + g.op("v", "VariableV2") + g.op("y", "Add", "x", "v")
    with pytest.raises(RefusedError, match="not frozen: node 'v'"):
        export(unfrozen, "mlnet", "g.pb")
    with pytest.raises(RefusedError, match="'W' has no data"):
        export(scrub(p.mlp(), "m.onnx"), "mlnet", "m.onnx")
    with pytest.raises(RefusedError, match="'x' is a float16"):
        export(p.onnx_model(_OPEN.replace("float", "float16")), "mlnet", "m.onnx")
    with pytest.raises(SkippedError):
        export(b"a README", "mlnet", "README")
