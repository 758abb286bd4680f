import numpy as np
import onnx
import pytest

from tensorferry.errors import RefusedError
from tensorferry.formats.mlnet.build import component
from tensorferry.formats.mlnet.idv import Column
from tensorferry.formats.mlnet.values import Values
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
    zipped,
)


def test_samples_reproduce_the_recorded_predictions_or_are_refused_by_name(recorded):
    converted = 0
    for name, data, facts in recorded:
        if "predictions" not in facts or facts["predictions"] is None:
            continue
        loaders = [each["loader"] for each in facts["components"]]
        if blockers := [each for each in loaders if each[:2] in ("TF", "Ii") or "Flow" in each]:
            with pytest.raises(RefusedError, match=blockers[0]):
                export(data, "onnx")
            continue
        rows, expected = facts["predictions"]["inputs"], facts["predictions"]["outputs"]
        outputs = run_onnx(export(data, "onnx"), rows)
        assert {"Score", "Probability", "PredictedLabel"} & expected[0].keys() <= outputs.keys()
        assert_same_predictions(outputs, expected, name)
        converted += 1
    assert converted >= 30


@pytest.mark.parametrize("name", p.CASES)
def test_the_graph_agrees_with_real_mlnet(judge, name):
    case = p.CASES[name]
    ours = run_onnx(export(case.data, "onnx"), case.rows)
    assert ours.keys() == case.outputs
    names = [each.removesuffix(".output") for each in ours]
    assert_same_predictions(ours, judge.score(case.data, case.rows, names))


def test_a_binary_pipeline_agrees_with_numpy_and_drops_the_label():
    columns = [Column("Label", p.typed("string")), *p.FEATURES]
    predictor = p.binary(p.calibrated(p.linear(3), p.platt()))
    data = zipped(columns, p.to_key("Label", "Label", p.terms(2)), predictor)
    values = {key.rpartition(".")[2]: array for key, array in arrays(sound(data)).items()}
    x = np.array([[1, 2, 3], [-4, 0.5, 0]])
    graph = export(data, "onnx")
    outputs = run_onnx(graph, [{"Features": row} for row in x])
    score = (x @ values["weights"] + values["bias"])[:, None]
    np.testing.assert_allclose(outputs["Score"], score, rtol=1e-5)
    probability = 1 / (1 + np.exp(values["slope"] * score + values["offset"]))
    np.testing.assert_allclose(outputs["Probability"], probability, rtol=1e-5)
    np.testing.assert_array_equal(outputs["PredictedLabel"], score > values["threshold"])
    assert [each.name for each in onnx.load_from_string(graph).graph.input] == ["Features"]


@pytest.mark.parametrize("opset", [8, 12, 13, 18, 22])
def test_our_operators_follow_the_opset_of_an_embedded_model(opset):
    def outputs(embedded):
        data = zipped([Column("x", p.typed("float32", 3))], embedded, *after)
        return run_onnx(export(data, "onnx"), [{"x": [1, 2, 3]}, {"x": [0, -1, 5]}])

    after = [
        p.normalizer("Features", p.typed("float32", 3), p.cdf(3, "float32", 0)),
        p.normalizer("Features", p.typed("float32", 3), p.binning([9, 9, 9], "float32", 1)),
        p.multiclass(p.one_versus_all(1), p.terms(3)),
    ]
    proto = onnx.load_from_string(p.mlp(9, "x", "Features"))
    expected = outputs(p.onnx_step(proto.SerializeToString(), ["x"], ["Features"]))
    proto.opset_import[0].version, proto.ir_version = opset, 10
    actual = outputs(p.onnx_step(proto.SerializeToString(), ["x"], ["Features"]))
    np.testing.assert_allclose(actual["Score"], expected["Score"], rtol=1e-5)


def test_an_embedded_model_keeps_its_subgraphs_when_its_names_clash_with_ours():
    text = """<ir_version: 6, opset_import: ["": 11]>
        g (float[1, 3] Features) => (float[1, 3] y) {
            Score = ReduceSum<keepdims = 0>(Features)  zero = Constant<value = float {0}>()
            constant = Greater(Score, zero)
            y = If(constant) <
                then_branch = a () => (float[1, 3] gemm) { gemm = Mul(Features, weights) },
                else_branch = b () => (float[1, 3] gemm) { gemm = Neg(Features) }> }"""
    weights, last = p.learned(3), p.regression(3)
    step = p.onnx_step(p.onnx_model(text, weights=weights), ["Features"], ["y"])
    data = zipped(p.FEATURES, step, p.concat("y"), last)
    x = np.array([[1, 2, 3], [-1, -2, 1]])
    linear = last.children["Model"]
    expected = np.array([x[0] * weights.array(), -x[1]]) @ linear["weights"].array()
    outputs = run_onnx(export(data, "onnx"), [{"Features": row} for row in x])
    np.testing.assert_allclose(outputs["Score"][:, 0], expected + linear["bias"].array(), rtol=1e-5)


def test_the_types_of_inputs_are_inferred_when_the_zip_has_no_schema():
    case = p.CASES["two onnx opsets"]
    entries = unzip(case.data)
    del entries["Schema"]
    bare = run_onnx(export(rezip(entries), "onnx"), case.rows)
    np.testing.assert_array_equal(
        bare["Score"], run_onnx(export(case.data, "onnx"), case.rows)["Score"]
    )


def test_zip_mode_holds_the_same_graph():
    case = p.CASES["platt"]
    as_zip = export(case.data, "onnx-zip")
    outputs = run_onnx(export(as_zip, "onnx"), case.rows)
    for name, expected in run_onnx(export(case.data, "onnx"), case.rows).items():
        np.testing.assert_array_equal(outputs[name], expected)


def _refusals():
    text = [Column("T", p.typed("string"))]
    cast = p.mapping("ConvertTransform", (1, 4), p.pair("F", "T", kind=9))
    yield "ConvertTransform at .* String to Single", text, [cast]
    narrow = p.mapping("ConvertTransform", (1, 4), p.pair("F", "Features", kind=5))
    yield r"Single\[3\] to Int32", p.FEATURES, [narrow]
    yield "takes 4 Single features", p.FEATURES, [p.regression(4)]
    yield r"is a Single\[\*\]", [Column("Features", p.typed("float32", 0))], [p.regression(3)]
    ranking = p.prediction("RankingPredXfer", p.linear(3, "LinearRegressionExec"), 3)
    yield "RankingPredXfer", p.FEATURES, [ranking]
    flags = {"keep": 0, "keep_hidden": 0, "ignore_missing": 0, "names": ["Features"]}
    drop = component("SelectColumnsTransform", (1, 1), flags)
    yield "drops its input column 'Features'", p.FEATURES, [drop, p.regression(3)]
    zip_map = """<ir_version: 6, opset_import: ["": 11]>
        g (float[1, 3] Features) => (seq(float[1, 3]) y) { y = SequenceConstruct(Features) }"""
    step = p.onnx_step(p.onnx_model(zip_map), ["Features"], ["y"])
    yield "OnnxTransform at .* 'y' is a sequence", p.FEATURES, [step]
    keyed, wide = [Column("K", p.typed("uint32", keys=9)), *p.FEATURES], p.typed("float32", 12)
    mixed = [p.one_hot("K"), p.concat("K", "Features")]
    cdf = p.normalizer("Features", wide, p.cdf(12, "float32", 0))
    yield "is sparse, and it leaves the zeros .* as they are", keyed, [*mixed, cdf]
    norm = p.mapping("GcnTransform", (1, 3), p.pair("Features", centred=1, norm="L2", scale=1.0))
    yield "is sparse, and it leaves the zeros .* out of its norm", keyed, [*mixed, norm]
    zero = p.to_key("K", "Features", Values.of("float32", [-0.0]), as_text=1)
    back = p.mapping("KeyToValueTransform", (1, 1), p.pair("K"))
    yield "print differently", p.FEATURES, [zero, back]
    doubling = [p.concat("Features", "Features") for _ in range(70)]
    yield "no column of ML.NET has 3,221,225,472 slots", p.FEATURES, doubling
    yield "makes no columns", p.FEATURES, []
    copies = [p.mapping("CopyTransform", (1, 1), p.pair("Features")) for _ in range(1000)]
    yield "too many steps", p.FEATURES, copies


@pytest.mark.parametrize(
    ("cause", "columns", "steps"), [pytest.param(*r, id=r[0]) for r in _refusals()]
)
def test_what_cannot_be_converted_is_refused(cause, columns, steps):
    with pytest.raises(RefusedError, match=cause):
        export(zipped(columns, *steps), "onnx")


def test_a_step_that_cannot_be_converted_does_no_harm_if_no_output_needs_it():
    cast = p.mapping("ConvertTransform", (1, 4), p.pair("Label", kind=9))
    data = zipped([Column("Label", p.typed("string")), *p.FEATURES], cast, p.regression(3))
    assert list(run_onnx(export(data, "onnx"), [{"Features": [1, 2, 3]}])) == ["Score"]


@pytest.mark.parametrize(("name", "warns"), [("cdf", True), ("log cdf, double", False)])
def test_a_step_that_treats_a_sparse_input_differently_says_so(name, warns):
    warnings = sound(p.CASES[name].data).contents.to_onnx(None).warnings
    assert any("zeros of a sparse vector" in each for each in warnings) == warns


def test_sparse_weights_on_a_partly_sparse_row_have_a_caveat(judge):
    columns = [Column("K", p.typed("uint32", keys=9)), *p.FEATURES]
    predictor = p.regression(12, weights=p.sparse((12,), [0, 10]))
    data = zipped(columns, p.one_hot("K"), p.concat("K", "Features"), predictor)
    assert judge.score(data, [{"K": 1, "Features": [p.NAN, 1, 1]}], ["Score"]) == [{"Score": "NaN"}]
    (warning,) = sound(data).contents.to_onnx(None).warnings
    assert "may score NaN for a missing value that it has no weight for" in warning


def test_a_model_without_values_is_refused():
    with pytest.raises(RefusedError, match="scrubbed"):
        export(scrub(p.CASES["platt"].data), "onnx")
