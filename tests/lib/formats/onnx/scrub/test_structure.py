"""Which constants stay."""

import json

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

from tensorferry.errors import RefusedError
from tests.lib.formats.onnx.scrub.helpers import (
    BOOL,
    FLOAT,
    INT64,
    function,
    graph,
    model,
    node,
    regressions,
    run,
    scrub,
    tensor,
)
from tests.lib.formats.onnx.scrub.markers import REAL, holds_marker

MATRIX = {"y": (FLOAT, ["rows", "columns"])}


def reference(name, to, kind):
    return AttributeProto(name=name, ref_attr_name=to, type=kind)


def test_use_and_not_size_decides():
    nodes = [node("Reshape", "x shape", "a"), node("Add", "a bias", "y")]
    scrubbed = scrub(model(nodes, shape=[6, 2], bias=[REAL, REAL]))
    assert scrubbed.kept == {"shape": "Reshape shape"}
    assert scrubbed.details["kept"] == {"Reshape shape": 1}
    assert scrubbed.array("shape").tolist() == [6, 2]
    assert scrubbed.model.graph.initializer[1] == onnx.TensorProto(
        name="bias", data_type=FLOAT, dims=[2]
    )


def test_the_file_carries_the_mark_and_the_reasons():
    original = model([node("Reshape", "x shape", "y")], shape=[6, 2])
    helper.set_model_props(original, {"author": "someone"})
    notes = {each.key: each.value for each in scrub(original, fill="zeros").model.metadata_props}
    assert json.loads(notes.pop("tensorferry.kept")) == {"Reshape shape": ["shape"]}
    assert notes == {"tensorferry.scrubbed": "zeros"}


def test_an_option_removes_structural_constants_too():
    original = model([node("Reshape", "x shape", "y")], shape=[6, 2])
    scrubbed = scrub(original, drop_structural=True)
    assert scrubbed.kept == {}
    assert not scrubbed.model.graph.initializer[0].HasField("raw_data")


def test_shape_arithmetic_is_followed_in_any_order_of_nodes():
    nodes = [
        node("Shape", "x", "dims"),
        node("Gather", "dims axis", "width"),
        node("Cast", "width", "real", to=FLOAT),
        node("Mul", "real ratio", "scaled"),
        node("Floor", "scaled", "floored"),
        node("Cast", "floored", "whole", to=INT64),
        node("Unsqueeze", "whole axes", "listed"),
        node("Identity", "rest", "same"),
        node("Concat", "listed same", "shape", axis=0),
        node("Reshape", "x shape", "y"),
    ]
    constants = {"axis": 1, "ratio": 0.7, "axes": [0], "rest": [-1]}
    scrubbed = scrub(model(nodes, **constants), fill="random")
    assert set(scrubbed.kept) == set(constants)
    assert run(scrubbed.data)[0].shape == (4, 3)
    assert scrub(model(nodes[::-1], **constants)).kept == scrubbed.kept


def test_a_shape_that_is_also_data_stays_and_the_report_says_so():
    nodes = [
        node("Reshape", "x shape", "a"),
        node("Cast", "shape", "real", to=FLOAT),
        node("Add", "a real", "y"),
    ]
    assert scrub(model(nodes, shape=[6, 2])).kept == {"shape": "Reshape shape, also used as data"}


@pytest.mark.parametrize(
    ("weight", "route"),
    [
        ([2.317, 6.29] * 3, [node("Slice", "w zero two", "picked")]),
        ([2.0, 6.0] * 3, [node("Slice", "w zero two", "picked")]),
        ([2.317] * 6, [node("ReduceSum", "w", "picked")]),
        ([2.317] * 6, [node("Identity", "w", "picked")]),
    ],
)
def test_a_weight_does_not_stay_because_a_shape_is_derived_from_it(weight, route):
    nodes = [
        *route,
        node("Cast", "picked", "shape", to=INT64),
        node("Reshape", "x shape", "z"),
        node("Add", "x w", "y"),
    ]
    scrubbed = scrub(model(nodes, w=weight, zero=[0], two=[2]))
    assert "w" not in scrubbed.kept
    assert scrubbed.warnings == [
        "may be learned, so it was scrubbed although structure depends on it: 'w' (Reshape shape)"
    ]


def test_weights_that_predict_a_length_go():
    nodes = [
        node("MatMulInteger", "q w", "sum"),
        node("Add", "sum integer_bias", "biased"),
        node("Cast", "biased", "real", to=FLOAT),
        node("Add", "real bias", "duration"),
        node("Gather", "table q", "looked_up"),
        node("Mul", "duration looked_up", "product"),
        node("ReduceSum", "product", "total", keepdims=0),
        node("Cast", "total", "length", to=INT64),
        node("Add", "length extra", "limit"),
        node("Range", "zero limit one", "y"),
    ]
    learned = {"w": np.ones((1, 1), np.int8), "integer_bias": np.ones(1, np.int32)}
    learned |= {"bias": [4.0], "table": [1.0, 2.0]}
    original = model(nodes, {"q": (3, [1, 1])}, zero=0, one=1, extra=2, **learned)
    assert set(scrub(original).kept) == {"zero", "one", "extra"}


def test_a_learned_gate_on_a_branch_goes():
    branch = graph([node("Identity", "x", "y")], {})
    nodes = [
        node("Greater", "gate half", "open"),
        node("If", "open", "z", then_branch=branch, else_branch=branch),
    ]
    assert set(scrub(model(nodes, gate=0.7312, half=0.5)).kept) == {"half"}


def test_a_table_of_indices_goes_and_random_fills_it_with_zeros():
    nodes = [node("Slice", "table start end", "some"), node("Gather", "x some", "y", axis=1)]
    scrubbed = scrub(model(nodes, table=[5, 3, 1, 4] * 8, start=[0], end=[3]), fill="random")
    assert set(scrubbed.kept) == {"start", "end"}
    assert not scrubbed.array("table").any()
    assert run(scrubbed.data)[0].shape == (2, 3)


def test_the_arithmetic_of_an_index_stays_in_range():
    nodes = [
        node("Shape", "x", "width", start=1),
        node("Sub", "width one", "last"),
        node("Gather", "x last", "y", axis=1),
    ]
    scrubbed = scrub(model(nodes, one=[1]), fill="zeros")
    assert scrubbed.kept == {"one": "term of an index"}
    assert run(scrubbed.data)[0].shape == (2, 1)


def test_an_operator_of_another_domain_has_no_structural_inputs():
    assert scrub(model([node("Reshape", "x w", "y", domain="com.example")], w=[3, 4])).kept == {}


@pytest.mark.parametrize(
    "spelling",
    [
        {"value": tensor([3, 4])},
        {"value_ints": [3, 4]},
        {"sparse_value": helper.make_sparse_tensor(tensor([3, 4], "v"), tensor([0, 1]), [2])},
    ],
)
def test_every_spelling_of_a_constant_can_be_structural(spelling):
    nodes = [node("Constant", "", "shape", **spelling), node("Reshape", "x shape", "y")]
    scrubbed = scrub(model(nodes))
    assert scrubbed.model.graph.node[0] == nodes[0]
    assert scrubbed.kept == {"shape": "Reshape shape"}


def test_a_subgraph_sees_outer_constants_unless_it_shadows_them():
    outer = graph([node("Reshape", "x shape", "a")], {}, {"a": (FLOAT, None)})
    inner = graph([node("Reshape", "x w", "b")], {}, {"b": (FLOAT, None)}, w=[4, 3])
    nodes = [node("If", "c", "y", then_branch=outer, else_branch=inner)]
    original = model(nodes, {"x": (FLOAT, [2, 6]), "c": (BOOL, [])}, shape=[3, 4], w=[77, 99])
    scrubbed = scrub(original, fill="zeros")
    assert scrubbed.array("w").tolist() == [0, 0]
    for condition, shape in ((True, (3, 4)), (False, (4, 3))):
        (y,) = run(scrubbed.data, x=np.ones((2, 6), "f"), c=np.array(condition))
        assert y.shape == shape


def test_a_shape_is_followed_through_a_loop_and_the_weights_in_it_go():
    body = graph(
        [
            node("Identity", "go", "again"),
            node("Mul", "size growth", "grown"),
            node("Add", "x bias", "step"),
        ],
        {"i": (INT64, []), "go": (BOOL, []), "size": (INT64, [2])},
        {"again": (BOOL, []), "grown": (INT64, [2]), "step": (FLOAT, [2, 6])},
        growth=[2, 1],
        bias=[REAL],
    )
    nodes = [node("Loop", "trips yes first", "last steps", body=body)]
    nodes.append(node("Reshape", "steps last", "y"))
    scrubbed = scrub(model(nodes, trips=2, yes=True, first=[3, 2]), fill="random")
    assert set(scrubbed.kept) == {"trips", "yes", "first", "growth"}
    assert not holds_marker(scrubbed.data)
    assert run(scrubbed.data)[0].shape == (12, 2)


def test_one_function_can_pass_a_shape_at_one_call_and_a_weight_at_another():
    nodes = [
        node("Pass", "scales", "a", domain="local"),
        node("Pass", "bias", "b", domain="local"),
        node("Resize", "x _ a", "resized"),
        node("Add", "resized b", "y"),
    ]
    passing = function("Pass", "in", "out", [node("Identity", "in", "out")])
    original = model(nodes, None, MATRIX, [passing], scales=[2.0, 0.34], bias=[REAL, REAL])
    assert scrub(original).kept == {"scales": "Resize scales"}
    assert regressions(original) == []


@pytest.mark.parametrize("fill", ["empty", "zeros", "random"])
def test_a_functions_arguments_and_defaults_are_decided_by_their_use_in_it(fill):
    body = [
        node("Constant", "", "shape"),
        node("Constant", "", "bias"),
        node("Reshape", "in shape", "a"),
        node("Add", "a bias", "b"),
        node("Transpose", "b", "out"),
    ]
    body[0].attribute.append(reference("value_ints", "dims", AttributeProto.INTS))
    body[1].attribute.append(reference("value_floats", "offsets", AttributeProto.FLOATS))
    body[4].attribute.append(reference("perm", "order", AttributeProto.INTS))
    defaults = {"dims": [6, 2], "offsets": [REAL], "order": [0, 1], "unused": [REAL]}
    protos = [helper.make_attribute(*each) for each in defaults.items()]
    layer = function("Layer", "in", "out", body, attribute_protos=protos)
    call = node("Layer", "x", "y", domain="local", dims=[3, 4], offsets=[REAL] * 4, order=[1, 0])
    scrubbed = scrub(model([call], functions=[layer]), fill=fill)
    assert not holds_marker(scrubbed.data)
    left = {each.name: each.ints for each in scrubbed.model.functions[0].attribute_proto}
    assert (left["dims"], left["order"]) == ([6, 2], [0, 1])
    if fill != "empty":
        assert run(scrubbed.data)[0].shape == (4, 3)


def test_training_graphs_are_scrubbed_and_can_make_a_constant_structural():
    original = model([node("Add", "x w", "y")], w=[REAL], flat=[12])
    steps = [node("Reshape", "y flat", "z"), node("Mul", "w rate", "new")]
    training = original.training_info.add(algorithm=graph(steps, {}, {}, rate=REAL))
    training.update_binding.add(key="w", value="new")
    scrubbed = scrub(original)
    assert set(scrubbed.kept) == {"flat"}
    assert not holds_marker(scrubbed.data)
    assert scrubbed.model.training_info[0].update_binding == training.update_binding


def call_chain(length, calls):
    functions = [function("F0", "a", "b", [node("Identity", "a", "b")])]
    for at in range(1, length + 1):
        body = [node(f"F{at - 1}", "a", "b" * (n + 1), domain="local") for n in range(calls)]
        functions.append(function(f"F{at}", "a", "b", body))
    nodes = [node(f"F{length}", "dims", "shape", domain="local"), node("Reshape", "x shape", "y")]
    return model(nodes, functions=functions, dims=[3, 4])


def test_calls_may_nest_deeper_than_pythons_stack():
    assert set(scrub(call_chain(2000, calls=1)).kept) == {"dims"}


def test_calls_that_multiply_without_bound_are_refused():
    with pytest.raises(RefusedError, match="functions pass the limit of"):
        scrub(call_chain(60, calls=2))


def test_a_function_that_calls_itself_is_refused():
    endless = function("Again", "a", "b", [node("Again", "a", "b", domain="local")])
    with pytest.raises(RefusedError, match="function 'Again' calls itself"):
        scrub(model([], functions=[endless]))


def test_a_long_chain_and_a_cycle_are_followed_to_their_ends():
    nodes = [node("Identity", f"v{at}", f"v{at + 1}") for at in range(5000)]
    nodes += [node("Concat", "v5000 ring", "ring", axis=0), node("Reshape", "x ring", "y")]
    assert set(scrub(model(nodes, v0=[3, 4])).kept) == {"v0"}
