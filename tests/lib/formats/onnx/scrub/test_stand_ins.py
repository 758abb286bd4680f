"""What takes the place of the values that go."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorferry.errors import RefusedError
from tests.lib.formats.onnx.scrub.helpers import (
    FLOAT,
    INT64,
    model,
    node,
    regressions,
    run,
    scrub,
    session,
    tensor,
)
from tests.lib.formats.onnx.scrub.markers import INTEGER, REAL, TEXT, holds_marker

MATRIX = {"y": (FLOAT, ["rows", "columns"])}
STRING = TensorProto.STRING


def layer(seed):
    generator = np.random.default_rng(seed)
    weights = {name: generator.normal(size=(6, 6)).astype("f") for name in ("v", "w")}
    return model([node("MatMul", "x v", "a"), node("MatMul", "a w", "y")], **weights)


def test_random_depends_on_the_seed_and_not_on_the_weights():
    first = scrub(layer(1), fill="random")
    assert first.data == scrub(layer(2), fill="random").data
    assert first.data != scrub(layer(1), fill="random", seed=1).data
    assert not np.intersect1d(first.array("v"), first.array("w")).size


@pytest.mark.parametrize("before", ["empty", "zeros", "random"])
@pytest.mark.parametrize("after", ["empty", "zeros", "random"])
def test_scrubbing_a_scrubbed_model_is_as_scrubbing_the_original(before, after):
    nodes = [node("Reshape", "x shape", "a"), node("Add", "a bias", "y")]
    original = model(nodes, shape=[6, 2], bias=[REAL, REAL])
    once = scrub(original, fill=before).data
    assert scrub(once, fill=after) == scrub(original, fill=after)


@pytest.mark.parametrize("fill", ["zeros", "random"])
def test_every_element_type_gets_a_payload_that_onnx_reads(fill):
    original = model([])
    for name, code in TensorProto.DataType.items()[1:]:
        original.graph.initializer.add(name=name, data_type=code, dims=[3, 7])
    for each in scrub(original, fill=fill).model.graph.initializer:
        array = numpy_helper.to_array(each)
        assert array.shape == (3, 7)
        if each.data_type not in (STRING, TensorProto.FLOAT8E8M0):  # the latter has no zero
            assert np.isfinite(array.astype(np.complex128)).all()
            assert array.astype(np.complex128).any() == (fill == "random")


def test_an_empty_constant_list_keeps_its_type_and_shape():
    nodes = [node("Constant", "", "y", value_floats=[REAL] * 3)]
    (attribute,) = scrub(model(nodes)).model.graph.node[0].attribute
    assert (attribute.name, attribute.t) == ("value", TensorProto(data_type=FLOAT, dims=[3]))


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Div", "a b", "c"), node("Cast", "c", "y", to=FLOAT)], {"a": [[8]], "b": [4] * 20}),
        ([node("Cast", "a", "y", to=FLOAT)], {"a": np.array([["1.5"]], object)}),
    ],
)
def test_constants_that_a_runtime_folds_still_fold(nodes, constants):
    original = model(nodes, {}, MATRIX, **constants)
    session(original.SerializeToString())
    assert regressions(original) == []


@pytest.mark.parametrize("fill", ["zeros", "random"])
def test_a_mask_selects_as_many_as_it_did_and_not_the_same_ones(fill):
    nodes = [
        node("NonZero", "mask", "found"),
        node("Squeeze", "found axes", "columns"),
        node("Gather", "x columns", "some", axis=1),
        node("MatMul", "some w", "y"),
    ]
    mask = [False, True, False, False, False, True]
    original = model(nodes, None, MATRIX, mask=mask, axes=[0], w=np.ones((2, 3), "f"))
    scrubbed = scrub(original, fill=fill)
    assert scrubbed.array("mask").tolist() == sorted(mask, reverse=True)
    assert run(scrubbed.data)[0].shape == (2, 3)


def test_random_keeps_a_normalisation_finite():
    nodes = [
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "squared"),
        node("Sqrt", "squared", "spread"),
        node("Div", "centred spread", "y"),
    ]
    scrubbed = scrub(model(nodes, mean=[0.3], two=2.0), fill="random")
    assert np.isfinite(run(scrubbed.data, x=-np.ones((2, 6), "f"))[0]).all()


@pytest.mark.parametrize("indices", [[1, 4, 7, 8, 11], [[0, 1], [1, 0], [1, 2], [2, 1], [3, 2]]])
@pytest.mark.parametrize("fill", ["zeros", "random"])
def test_sparse_indices_become_the_first_positions(indices, fill):
    original = model([node("Identity", "w", "y")], {}, MATRIX)
    sparse = helper.make_sparse_tensor(tensor([REAL] * 5, "w"), tensor(indices), [4, 3])
    original.graph.sparse_initializer.append(sparse)
    scrubbed = scrub(original, fill=fill)
    (sparse,) = scrubbed.model.graph.sparse_initializer
    onnx.checker.check_sparse_tensor(sparse)
    first = np.arange(5) if np.ndim(indices) == 1 else np.argwhere(np.ones((4, 3)))[:5]
    assert np.array_equal(numpy_helper.to_array(sparse.indices), first)
    assert not holds_marker(scrubbed.data)


def quantized():
    nodes = [
        node("DynamicQuantizeLinear", "x", "q x_scale x_zero"),
        node("MatMulInteger", "q w x_zero w_zero", "sum"),
        node("Cast", "sum", "real", to=FLOAT),
        node("Mul", "x_scale w_scale", "both"),
        node("Mul", "real both", "product"),
        node("DequantizeLinear", "b b_scale b_zero", "bias"),
        node("Add", "product bias", "y"),
    ]
    weights = {"w": np.full((6, 3), 9, np.int8), "b": np.full(3, 9, np.int8)}
    zeros = {"w_zero": np.int8(5), "b_zero": np.int8(5)}
    return model(nodes, None, MATRIX, w_scale=REAL, b_scale=REAL, **zeros, **weights)


@pytest.mark.parametrize("fill", ["zeros", "random"])
def test_scales_become_one_and_offsets_zero(fill):
    scrubbed = scrub(quantized(), fill=fill)
    assert [scrubbed.array(n) for n in ("w_scale", "b_scale", "w_zero", "b_zero")] == [1, 1, 0, 0]
    assert run(scrubbed.data)[0].shape == (2, 3)


def test_an_option_keeps_scales_and_offsets_and_nothing_else():
    scrubbed = scrub(quantized(), keep_quantization=True)
    assert scrubbed.details["kept"] == {"quantization offset": 2, "quantization scale": 2}
    assert (scrubbed.array("w_scale"), scrubbed.array("b_zero")) == (REAL, 5)
    with_data = {t.name for t in scrubbed.model.graph.initializer if t.HasField("raw_data")}
    assert with_data == set(scrubbed.kept)


def test_an_annotation_makes_a_tensor_a_scale():
    original = model([], s=REAL)
    annotation = original.graph.quantization_annotation.add(tensor_name="x")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="s")
    scrubbed = scrub(original, fill="random")
    assert scrubbed.array("s") == 1
    assert scrubbed.model.graph.quantization_annotation[0] == annotation


def forest(prefix, depth):
    """One tree that leans to the left, so its depth shows in the length of every list."""
    count, leaves = 2 * depth + 1, [*range(1, 2 * depth, 2), 2 * depth]
    branches = [at not in leaves for at in range(count)]
    return {
        "nodes_treeids": [0] * count,
        "nodes_nodeids": list(range(count)),
        "nodes_featureids": [5] * count,
        "nodes_modes": ["BRANCH_LT" if branch else "LEAF" for branch in branches],
        "nodes_values": [REAL] * count,
        "nodes_hitrates": [REAL] * count,
        "nodes_truenodeids": [(at + 2) * branch for at, branch in enumerate(branches)],
        "nodes_falsenodeids": [(at + 1) * branch for at, branch in enumerate(branches)],
        f"{prefix}_treeids": [0] * len(leaves),
        f"{prefix}_nodeids": leaves,
        f"{prefix}_ids": [at % 3 for at in range(len(leaves))],
        f"{prefix}_weights": [REAL] * len(leaves),
        "base_values": [REAL] * 3,
    }


LABELS = [f"{TEXT}{at}" for at in range(3)]
CLASSES = {"label": (STRING, [2]), "y": (FLOAT, [2, 3])}


def learner(op_type, outputs=MATRIX, inputs=None, **attributes):
    domain = "" if op_type == "TfIdfVectorizer" else "ai.onnx.ml"
    nodes = [node(op_type, "x", " ".join(outputs), domain=domain, **attributes)]
    return model(nodes, inputs, outputs)


def svm(counts):
    return learner(
        "SVMClassifier",
        CLASSES,
        classlabels_strings=LABELS,
        vectors_per_class=counts,
        support_vectors=[REAL] * 6 * 7,
        coefficients=[REAL] * 2 * 7,
        kernel_type="RBF",
        kernel_params=[REAL, 0.0, 3.0],
        **{name: [REAL] * 3 for name in ("rho", "prob_a", "prob_b")},
    )


WORDS = {"x": (STRING, [2, 6])}
LEARNERS = [
    learner("TreeEnsembleRegressor", n_targets=3, **forest("target", 4)),
    learner("TreeEnsembleClassifier", CLASSES, classlabels_strings=LABELS, **forest("class", 4)),
    learner("LinearRegressor", targets=2, coefficients=[REAL] * 12, intercepts=[REAL] * 2),
    learner(
        "LinearClassifier",
        CLASSES,
        classlabels_strings=LABELS,
        coefficients=[REAL] * 18,
        intercepts=[REAL] * 3,
        post_transform="SOFTMAX",
    ),
    svm([1, 1, 5]),
    learner(
        "SVMRegressor",
        n_supports=2,
        support_vectors=[REAL] * 12,
        coefficients=[REAL] * 2,
        rho=[REAL],
        kernel_params=[REAL] * 3,
    ),
    learner("Scaler", offset=[REAL] * 6, scale=[REAL] * 6),
    learner("Binarizer", threshold=REAL),
    learner("Imputer", imputed_value_floats=[REAL], replaced_value_float=REAL),
    learner("OneHotEncoder", {"y": (FLOAT, [2, 6, 3])}, WORDS, cats_strings=LABELS),
    learner(
        "LabelEncoder",
        {"y": (INT64, [2, 6])},
        WORDS,
        keys_strings=LABELS,
        values_int64s=[INTEGER] * 3,
        default_int64=INTEGER,
    ),
    learner(
        "TfIdfVectorizer",
        MATRIX,
        WORDS,
        pool_strings=[*LABELS, *LABELS[:2]],
        ngram_counts=[0, 3],
        ngram_indexes=[6, 0, 2, 1],
        weights=[REAL] * 4,
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=0,
    ),
]


@pytest.mark.parametrize("original", LEARNERS, ids=lambda each: each.graph.node[0].op_type)
def test_a_model_held_in_attributes_goes_and_its_stand_in_runs(original):
    words = original.graph.input[0].type.tensor_type.elem_type == STRING
    x = np.full((2, 6), "word", object) if words else np.ones((2, 6), "f")
    shapes = [each.shape for each in run(original.SerializeToString(), x=x)]
    assert regressions(original) == []
    assert not holds_marker(scrub(original).data)
    for fill in ("zeros", "random"):
        scrubbed = scrub(original, fill=fill)
        assert not holds_marker(scrubbed.data)
        assert [each.shape for each in run(scrubbed.data, x=x)] == shapes


@pytest.mark.parametrize("fill", ["empty", "zeros", "random"])
def test_the_branches_of_a_tree_and_the_counts_of_an_svm_leave_no_trace(fill):
    trees = [learner("TreeEnsembleRegressor", n_targets=3, **forest("target", n)) for n in (3, 9)]
    for one, other in (trees, (svm([1, 1, 5]), svm([3, 3, 1]))):
        assert scrub(one, fill=fill) == scrub(other, fill=fill)


@pytest.mark.parametrize(("data_type", "noun"), [(FLOAT, "bytes"), (STRING, "strings")])
def test_a_small_file_cannot_ask_for_an_endless_fill(data_type, noun):
    original = model([])
    original.graph.initializer.add(name="w", data_type=data_type, dims=[1 << 25, 1 << 25])
    with pytest.raises(RefusedError, match=f"{noun} to fill pass the limit"):
        scrub(original, fill="zeros")
