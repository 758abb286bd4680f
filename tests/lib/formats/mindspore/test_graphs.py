"""Locating the tensors of MINDIR and ANF files."""

import numpy as np
import pytest

from tests.lib.formats.mindspore import build
from tests.lib.formats.mindspore.build import constant, external, field, mindir, tensor, weights

A, B, C = weights(2, 3), weights(4), weights(3)


@pytest.fixture
def read(tmp_path):
    return lambda data, name="m_graph.mindir": build.locate(tmp_path, name, data)


def test_tensors_are_found_at_any_depth_and_type_descriptions_are_not(read):
    described = {"name": "shape", "tensors": [{"dims": [2, 3], "data_type": 1}]}
    model = read(
        mindir(
            [constant("pair", (B, (1, C))), {"op_type": "Add", "attribute": [described]}],
            [tensor(A, "g:layer:w")],
            functions=[build.graph([constant("inner", A)], [tensor(B, "f:p")], name="f")],
            primitives=[{"name": "Op:1", "attribute": [{"name": "table", "t": tensor(C)}]}],
        )
    )
    expected = {"layer:w": A, "pair.0": B, "pair.1.1": C, "inner": A, "p": B, "Op:1.table": C}
    assert build.arrays(model) == {key: each.tolist() for key, each in expected.items()}
    assert [each.name for each in model.tensors.values() if each.name] == ["layer:w", "p"]


def test_typed_fields_are_decoded_and_raw_data_wins(read):
    parameters = [
        {"name": "g:f", "dims": [2], "data_type": 1, "float_data": [1.5, -2]},
        {"name": "g:i", "dims": [2], "data_type": 5, "int32_data": [-3, 4]},
        {"name": "g:s", "dims": [2], "data_type": 8, "string_data": [b"a", b"bc"]},
        {"name": "g:d", "data_type": 17, "double_data": [0.1]},
        tensor(B, "g:raw", float_data=[9] * 4, external_data={"location": "absent"}),
    ]
    model = read(mindir([], parameters))
    expected = {"f": [1.5, -2], "i": [-3, 4], "s": ["a", "bc"], "d": 0.1, "raw": B.tolist()}
    assert (build.arrays(model), model.damage) == (expected, None)


def test_a_compressed_tensor_is_carried_as_bytes(read):
    found = read(mindir([], [tensor(A, "g:w", raw_data=b"stream", compression_type=3)]))
    compressed = found.tensors["w"]
    assert (found.damage, compressed.shape, compressed.read().tobytes()) == (
        None,
        (2, 3),
        b"stream",
    )
    assert compressed.details == {"compression": "FSE", "uncompressed_type": "float32"}


def test_a_big_endian_model_gives_its_real_values(read):
    pairs = np.array([1 + 2j], np.complex64)
    swapped = [
        tensor(e, f"g:{n}", raw_data=e.byteswap().tobytes()) for n, e in enumerate([A, pairs])
    ]
    model = read(mindir([], swapped, little_endian=False))
    assert build.arrays(model) == {"0": A.tolist(), "1": [1 + 2j]}


def test_release_1_5_has_json_where_others_have_a_message(read):
    data = mindir([], [tensor(A, "g:w")], model_version="1.5.0") + field(9, '{"mean": [0.4]}')
    assert build.arrays(read(data)) == {"w": A.tolist()}


def test_a_split_model_takes_its_data_file(read, tmp_path):
    build.write_data_file(tmp_path, A)
    model = read(mindir([], [external(A, "g:w")]))
    assert build.arrays(model) == {"w": A.tolist()}
    assert list(model.files) == ["m_graph.mindir", "m_variables/data_0"]


def test_the_old_split_form_is_found_by_its_name(read, tmp_path):
    model = read(build.old_split(tmp_path, {"a": A, "b": B}))
    assert (build.arrays(model), model.damage) == ({"a": A.tolist(), "b": B.tolist()}, None)
    assert list(model.files)[1:] == ["m_variables/data_0", "m_variables/data_1"]


@pytest.mark.parametrize(("index", "name"), [(0, "a"), (1, "b")])
def test_the_old_split_form_misses_a_lost_data_file(read, tmp_path, index, name):
    data = build.old_split(tmp_path, {"a": A, "b": B})
    (tmp_path / f"m_variables/data_{index}").unlink()
    expected = f"parameter '{name}' is missing: data file 'm_variables/data_{index}' is absent"
    assert read(data).damage == expected


def test_a_graph_that_needs_no_parameters_is_sound_without_data_files(read):
    assert read(mindir([build.node("ReLU", ["g:x"], "y")])).damage is None


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        (external(A, "g:w", "elsewhere"), "'elsewhere' is absent"),
        (external(A, "g:w", "../data_0"), "outside the source"),
        (external(A, "g:w", "/data_0"), "outside the source"),
        (external(A, "g:w", offset=128), "is cut short"),
        (external(A, "g:w", offset=-1), "has no range"),
        (external(B, "g:w") | {"dims": [6]}, "too short"),
        (tensor(A, "g:w", raw_data=None), "does not say that it is scrubbed"),
        (tensor(A, "g:w", data_type=0), "no data type"),
        (tensor(A, "g:w", raw_data=b"", float_data=[1] * 6), "hides the values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_parameter_is_damage_and_spares_the_others(read, tmp_path, parameter, cause):
    build.write_data_file(tmp_path, A)
    model = read(mindir([], [parameter, tensor(B, "g:b")]))
    assert model.damage.startswith("tensor 'w': ")
    assert cause in model.damage
    assert model.tensors["b"].read().tolist() == B.tolist()


def test_a_data_file_of_the_other_byte_order_is_damage(read, tmp_path):
    build.write_data_file(tmp_path, A, order=b"\0")
    assert "another byte order" in read(mindir([], [external(A, "g:w")])).damage


def test_the_onnx_layout_lists_weights_and_constants_but_no_settings(read):
    setting = {
        "name": "group",
        "ref_attr_name": "scalar:value0",
        "tensors": [{"data_type": 6, "int32_data": [1]}],
    }
    nodes = [constant("[ValueNode]8(Tensor(value=[1 2])):2", B), {"attribute": [setting]}]
    model = read(build.onnx_layout(nodes, [tensor(A, "g:w")]))
    assert build.arrays(model) == {"w": A.tolist(), "[ValueNode]8:2": B.tolist()}
    assert (model.format, model.details["layout"]) == ("mindir", "ONNX")


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("anf", {"raw_data": B.tobytes()}),
        ("anf", {"float_data": B}),
        ("anf_debugger", {"tensor_content": B.tobytes(), "node_name": "é"}),
    ],
)
def test_anf_tensors_in_either_dialect(read, dialect, fields, bare):
    values = {"cst1": {"values": [{"tensor_val": dict(dims=[4], data_type=11, **fields)}]}}
    model = read(build.anf(values, dialect, bare=bare), "m.pb")
    assert (model.format, build.arrays(model)) == ("anf", {"cst1.0": B.tolist()})


def test_an_anf_constant_without_data_is_no_damage_but_a_cut_is(read):
    data = build.anf({"cst1": {"tensor_val": {"dims": [4], "data_type": 11}}})
    model = read(data, "m.pb")
    assert (model.damage, model.tensors) == (None, {})
    assert "cut short" in read(data[:-2], "m.pb").damage
