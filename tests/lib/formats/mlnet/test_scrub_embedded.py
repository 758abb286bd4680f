"""Scrub zips that embed an ONNX model, a GraphDef or a SavedModel."""

import struct

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorferry_jobs as jobs
from tensorferry.blob import Memory
from tensorferry.errors import RefusedError
from tensorferry.formats.mlnet.build import component
from tensorferry.formats.mlnet.embedded import Embedded
from tests.lib.formats.mlnet import pipelines as p
from tests.lib.formats.mlnet.support import found_in, scrub, scrub_output, sound, zipped
from tests.lib.formats.tensorflow import graphs as g

WEIGHTS = [each.tobytes() for each in g.W.ravel()]


def with_onnx(model, output="y"):
    return zipped(p.FEATURES, p.onnx_step(model, ["Features"], [output]))


def with_graph(graph):
    fields = {"frozen": 1, "add_batch_dimension": 0, "inputs": ["x"], "outputs": ["y"]}
    fields["TFModel"] = Embedded(Memory(graph))
    return zipped(p.FEATURES, component("TensorFlowTransform", (1, 3), fields))


def with_saved_graph(graph):
    return p.with_saved_model({"saved_model.pb": g.saved_model(graph)})


def onnx_constant(values, output="y"):
    node = helper.make_node("Constant", [], [output], value=numpy_helper.from_array(values))
    return helper.make_model(helper.make_graph([node], "g", [], [])).SerializeToString()


def graph_constant(values):
    return g.const("y", values)


@pytest.mark.parametrize(
    ("wrap", "model"),
    [(with_onnx, onnx_constant), (with_graph, graph_constant), (with_saved_graph, graph_constant)],
)
def test_a_large_model_with_a_wrong_crc_is_damaged(tmp_path, wrap, model):
    values = np.tile(g.W, (30_000, 1))
    (tmp_path / "source").mkdir()
    (tmp_path / "source/m.zip").write_bytes(wrap(model(values)).replace(WEIGHTS[0], bytes(4), 1))
    (result,) = jobs.scrub(tmp_path / "source", tmp_path / "out")
    assert result.status == "damaged"
    assert "has a wrong CRC" in result.error


def retagged(model, field, number):
    """The model with another number on one field, as one wrong bit in its tag would give it."""
    assert model.count(field) == 1
    return model.replace(field, bytes([number << 3 | 2]) + field[1:])


@pytest.mark.parametrize("drop_unknown", [False, True])
@pytest.mark.parametrize(("number", "name"), [(1, "input"), (4, "op_type"), (7, "domain")])
def test_weights_that_damage_turned_into_an_onnx_name_are_refused(number, name, drop_unknown):
    model = onnx_constant(g.W)
    attribute = onnx.load_from_string(model).graph.node[0].attribute[0].SerializeToString()
    data = with_onnx(retagged(model, g.field(5, attribute), number))
    with pytest.raises(RefusedError, match=f"OnnxModel': '{name}' of NodeProto .* binary data"):
        scrub(data, drop_unknown=drop_unknown)


@pytest.mark.parametrize("wrap", [with_graph, with_saved_graph])
def test_weights_that_damage_turned_into_a_tensorflow_name_are_refused(wrap):
    value = g.tensor(g.FLOAT, g.W.shape, g.field(4, g.W.tobytes()))
    entry = g.field(5, g.field(1, "value") + g.field(2, value))
    for field, number, name in (value, 9, "placeholder"), (entry, 1, "name"):
        data = wrap(retagged(g.const("W", g.W), field, number))
        with pytest.raises(RefusedError, match=f"'{name}' of .* binary data") as caught:
            scrub(data, drop_unknown=True)
        assert "\\x" not in str(caught.value)


def test_binary_data_in_text_that_is_removed_does_no_harm():
    model = onnx.load_from_string(onnx_constant(g.W, "a\tb"))
    model.doc_string = "\x08\x01"
    model.metadata_props.add(key="\x08", value="\x01")
    graph = g.op("a\tb", "Relu", more=g.field(4, "\x08\x01"))
    for data in with_onnx(model.SerializeToString()), with_graph(graph):
        assert sound(scrub(data))


@pytest.mark.parametrize("path", ["saved_model.pbtxt", "1/saved_model.pb"])
def test_a_saved_model_whose_graph_is_not_found_fails_closed(path):
    data = p.with_saved_model({path: g.saved_model(g.LINEAR)})
    with pytest.raises(RefusedError, match=r"TFSavedModel', which has no saved_model\.pb"):
        scrub(data)
    assert found_in(scrub(data, drop_unknown=True), WEIGHTS) == []


def test_a_column_whose_name_prints_a_value_is_refused():
    name = "c(Tensor(shape=[1], value=[0.73]))"
    with pytest.raises(RefusedError, match="column 'c' has a value printed in its name"):
        scrub(with_onnx(onnx_constant(g.W, name), name))
    assert sound(scrub(with_onnx(onnx_constant(g.W, "p(y)"), "p(y)")))


def test_the_report_warns_once_that_models_without_their_structure_may_not_load():
    output = scrub_output(p.CASES["two onnx opsets"].data, fill="zeros", drop_structural=True)
    assert output.warnings == ["without its structural constants, the model may not load"]


def test_a_float_goes_from_every_place_that_has_attributes():
    value = g.field(4, 3.21)
    entry = g.field(1, "gain") + g.field(2, value)
    declared = g.field(1, "gain") + g.field(3, value) + g.field(7, value)
    function = g.field(1, g.field(4, declared)) + g.field(5, entry)
    function += g.field(7, g.field(2, g.field(1, entry)))
    call = g.field(1, "f") + g.field(2, entry)
    graph = g.op("n", "Case", f=g.field(10, call), branches=g.field(1, g.field(9, call)))
    graph += g.field(2, g.field(1, function))
    secret = struct.pack("<f", 3.21)
    assert graph.count(secret) == 6
    output = scrub_output(with_graph(graph))
    assert found_in(output.files["model.zip"].whole(), [secret]) == []
    assert "'gain'" in output.warnings[0]


def test_a_weight_with_the_name_of_a_loop_counter_goes():
    table = np.arange(1000, 1008, dtype=np.int32)
    graph = g.const("i", table) + g.const("i", np.array(0, np.int32)) + g.op("e", "Enter", "i")
    assert found_in(scrub(with_graph(graph)), [table.tobytes()]) == []
