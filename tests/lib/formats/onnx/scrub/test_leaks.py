import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

from tensorferry.errors import RefusedError
from tensorferry.formats.onnx.scrub import fields
from tensorferry.proto import wire
from tensorferry.proto.walker import reachable_types
from tests.lib.formats.onnx.scrub import markers
from tests.lib.formats.onnx.scrub.helpers import function, model, node, run, scrub, tensor
from tests.lib.formats.onnx.scrub.markers import INTEGER, REAL, TEXT, holds_marker

FILLS = ("empty", "zeros", "random", "mindspore")
SETTING = ("onnx.AttributeProto.i",)  # on most operators, one integer is a setting


def test_every_field_of_the_schema_is_classified():
    types = reachable_types(onnx.ModelProto.DESCRIPTOR).values()
    assert {field.full_name for each in types for field in each.fields} <= set(fields.FATES)


@pytest.mark.parametrize(
    ("operator", "graphs", "skip", "fill"),
    [
        *((("", "Constant"), 1, (), fill) for fill in FILLS),
        (("ai.onnx.ml", "Scaler"), 2, (), "random"),
        (("com.microsoft", "EPContext"), 1, SETTING, "zeros"),
        (("", "Glow_Splat"), 1, SETTING, "empty"),
    ],
)
def test_no_marker_survives_in_any_field_at_any_depth(operator, graphs, skip, fill):
    marked = markers.marked_model(operator, graphs, skip)
    assert len(set(markers.leaks(marked))) > 1000
    scrubbed = scrub(marked, fill=fill)
    assert list(markers.leaks(scrubbed.model)) == []
    assert not holds_marker(scrubbed.data)
    assert not holds_marker(repr(scrubbed).encode())


@pytest.mark.parametrize("operator", [("com.example", "Thing"), ("", "Relu"), ("", "Thing")])
def test_markers_on_an_unknown_attribute_fail_the_model_or_are_dropped(operator):
    marked = markers.marked_model(operator, 1, SETTING)
    with pytest.raises(RefusedError, match=f"attribute 'value' of node 'out' .*{operator[1]}"):
        scrub(marked)
    assert not holds_marker(scrub(marked, drop_unknown=True).data)


def test_a_field_that_the_schema_gains_fails_the_model(monkeypatch):
    monkeypatch.delitem(fields.FATES, "onnx.NodeProto.overload")
    newer = model([node("Relu", "x", "y", overload=TEXT)])
    with pytest.raises(RefusedError, match=r"field 'overload' of NodeProto at graph.node\[0\]"):
        scrub(newer)
    assert not holds_marker(scrub(newer, drop_unknown=True).data)


def test_an_unknown_field_in_any_message_fails_the_model_by_name():
    holders = {}
    for path in markers.paths(1):
        for depth, field in enumerate(path[:-1], 1):
            holders.setdefault(field.full_name, path[:depth])
    assert len(holders) > 35
    for path in holders.values():
        original = message = model([])
        for field in path:
            held = getattr(message, field.name)
            message = held.add() if field.is_repeated else held
        message.MergeFromString(wire.header(999, len(TEXT)) + TEXT.encode())
        for each in original.functions:
            each.name = "F"  # or its nameless nodes would call it
        with pytest.raises(RefusedError, match=f"unknown field 999 of {message.DESCRIPTOR.name}"):
            scrub(original)
        dropped = scrub(original, drop_unknown=True)
        assert not holds_marker(dropped.data)
        assert "unknown field 999" in dropped.warnings[0]


def test_an_unknown_field_is_dropped_from_deeper_than_protobuf_looks():
    original = model([])
    inner = original.graph.value_info.add().type
    for _ in range(40):
        inner = inner.sequence_type.elem_type
    inner.MergeFromString(wire.header(999, len(TEXT)) + TEXT.encode())
    assert not holds_marker(scrub(original, drop_unknown=True).data)


def test_values_shadowed_inside_a_structural_constant_go():
    shape = tensor([3, 4], "shape")
    shape.int64_data.extend([INTEGER, INTEGER])
    shape.float_data.append(REAL)
    twice = TensorProto(raw_data=TEXT.encode()).SerializeToString() + shape.SerializeToString()
    in_graph = wire.header(5, len(twice)) + twice
    original = model([node("Reshape", "x shape", "y")]).SerializeToString()
    scrubbed = scrub(original + wire.header(7, len(in_graph)) + in_graph)
    assert not holds_marker(scrubbed.data)
    assert scrubbed.array("shape").tolist() == [3, 4]


def test_values_shadowed_inside_a_setting_go():
    transpose = node("Transpose", "x", "y", perm=[1, 0])
    hidden = AttributeProto(floats=[REAL], s=TEXT.encode(), i=INTEGER, t=tensor([REAL]))
    transpose.attribute[0].MergeFrom(hidden)
    scrubbed = scrub(model([transpose]))
    assert not holds_marker(scrubbed.data)
    assert run(scrubbed.data)[0].shape == (6, 2)


@pytest.mark.parametrize("attribute", [{"perm": [INTEGER] * 500}, {"perm": [REAL]}])
def test_a_table_does_not_pass_under_the_name_of_a_setting(attribute):
    with pytest.raises(RefusedError, match="attribute 'perm' of node 'y'"):
        scrub(model([node("Transpose", "x", "y", **attribute)]))


def test_a_blob_passed_through_a_function_to_an_unknown_operator_is_refused():
    inner = node("Thing", "a", "b", domain="com.example")
    inner.attribute.append(helper.make_attribute_ref("blob", AttributeProto.STRING))
    inner.attribute[0].ref_attr_name = "blob"
    wrapper = function("Wrap", "a", "b", [inner], attributes=["blob"])
    original = model([node("Wrap", "x", "y", domain="local", blob=TEXT)], functions=[wrapper])
    with pytest.raises(RefusedError, match=r"'blob' of node 'b' \(com.example.Thing\)"):
        scrub(original)
    assert not holds_marker(scrub(original, drop_unknown=True).data)


def test_an_unknown_operator_keeps_integers_and_loses_floats_and_tensors():
    custom = node("Thing", "x", "y", domain="com.example", axis=3, gain=REAL, table=tensor([REAL]))
    scrubbed = scrub(model([custom]), fill="zeros")
    assert not holds_marker(scrubbed.data)
    assert scrubbed.model.graph.node[0].attribute[0].i == 3
    assert scrubbed.details["kept"] == {"integer setting of an unknown operator": 1}
    assert "attribute 'gain'" in scrubbed.warnings[0]


def test_onnxruntimes_operators_keep_their_settings_and_lose_their_blobs():
    settings = {"activation": "LeakyRelu", "activation_params": [0.25], "strides": [2, 2]}
    nodes = [
        node("FusedConv", "x w", "a", domain="com.microsoft", **settings),
        node("EPContext", "a", "y", domain="com.microsoft", ep_cache_context=TEXT, notes=TEXT),
    ]
    scrubbed = scrub(model(nodes))
    assert scrubbed.model.graph.node[0] == nodes[0]
    assert not holds_marker(scrubbed.data)


@pytest.mark.parametrize("fill", FILLS)
def test_a_tensor_of_an_unknown_type_loses_its_bytes(fill):
    original = model([])
    original.graph.initializer.add(name="raw", data_type=99, dims=[6], raw_data=TEXT.encode())
    original.graph.initializer.add(name="typed", data_type=99, dims=[1], int32_data=[INTEGER])
    assert not holds_marker(scrub(original, fill=fill).data)


def test_names_that_are_not_utf8_are_carried():
    original = model([node("Reshape", "x NAME", "y")], NAME=[3, 4]).SerializeToString()
    scrubbed = scrub(original.replace(b"NAME", b"\xff\xfeME"), fill="random")
    assert scrubbed.kept == {"\udcff\udcfeME": "Reshape shape"}
    assert scrubbed.data.count(b"\xff\xfeME") == 2


def test_the_one_byte_fill_means_empty_mark_and_all():
    biased = model([node("Add", "x b", "y")], b=[0.3, 0.7])
    assert scrub(biased, fill="mindspore") == scrub(biased, fill="empty")


def test_a_value_that_is_printed_in_a_name_goes():
    one, two = (f"c(Tensor(shape=[1],value=[0.73{digit}]))" for digit in (1, 2))
    nodes = [node("Add", f"x {one}", "f(x)", name=one), node("Add", f"f(x) {two}", "y")]
    scrubbed = scrub(model(nodes, **{one: [0.3], two: [0.7]}), fill="zeros")
    assert b"0.73" not in scrubbed.data
    assert [each.input for each in scrubbed.model.graph.node] == [["x", "c"], ["f(x)", "c_1"]]
    assert [each.name for each in scrubbed.model.graph.initializer] == ["c", "c_1"]
