import numpy as np
import pytest

from tensorferry import DamagedError, RefusedError
from tensorferry.formats.mindspore import entries
from tensorferry.formats.mindspore.scrub import mindir as mindir_scrub
from tensorferry.mindspore import read_proto
from tensorferry.options import ScrubOptions
from tensorferry.storage.local import LocalStorage
from tests.lib.formats.mindspore import build
from tests.lib.formats.mindspore.build import FILLS, constant, field, mindir, node, tensor, weights

W, SHAPE = weights(6, 5), np.array([17, 19], np.int64)
KEYS = np.arange(100, 106, dtype=np.int32)
CKPT = (
    build.array_entry("w", W)
    + build.entry("step", [0], "Int64", b"SECRETNO")
    + build.entry("note", [0], "str", "SECRET".encode("utf-32-le"))
    + build.map_entry("t", KEYS, W, KEYS)
)


@pytest.fixture
def scrub(tmp_path):
    """Scrub a file's bytes. Return the model, the output, and the message that was written."""

    def run(data, name="m_graph.mindir", **options):
        model, output = build.scrubbed(
            build.locate(tmp_path, name, data), tmp_path / "o", **options
        )
        return model, output, read_proto(tmp_path / "o" / name, display_data=True)

    return run


def numbers(attribute):
    """The Python values of an attribute, as `build.attribute` took them."""
    if attribute.values:
        return tuple(next(iter([*e.ints, *e.floats, *e.strings])) for e in attribute.values)
    return next(getattr(attribute, name) for name in "ifs" if attribute.HasField(name))


def described(model):
    return [(key, each.element_type, each.shape) for key, each in model.tensors.items()]


@pytest.mark.parametrize("fill", [*FILLS, "mindspore"])
def test_a_checkpoint_keeps_names_types_and_shapes_alone(scrub, tmp_path, fill):
    data = build.with_crc(CKPT + field(2, "SECRET"))
    model, _, _ = scrub(data, "m.ckpt", fill=fill)
    assert described(model) == described(build.locate(tmp_path, "m.ckpt"))
    assert (model.details["scrubbed"], model.details["crc"]) == (fill, False)
    assert {each.has_data for each in model.tensors.values()} == {fill in ("zeros", "random")}
    for secret in (W.tobytes()[:8], KEYS.tobytes()[:8], b"SECRET", "SE".encode("utf-32-le")):
        assert secret not in build.content(model)


def test_a_filled_checkpoint_is_sliced_as_mindspore_slices_it(scrub, monkeypatch):
    monkeypatch.setattr(entries, "SLICE_BYTES", 48)
    model, _, message = scrub(build.array_entry("w", W), "m.ckpt", fill="zeros")
    assert [len(each.tensor.tensor_content) for each in message.value] == [48, 48, 24]
    assert not model.tensors["w"].read().any()


@pytest.mark.parametrize(
    "make", [lambda w: build.array_entry("w", w), lambda w: mindir([constant("c", w)])]
)
def test_noise_depends_on_the_seed_and_not_on_the_weights(scrub, make):
    first, same, other = (
        build.content(scrub(make(array), "m.bin", fill="random", seed=seed)[0])
        for array, seed in [(W, 1), (W + 1, 1), (W, 2)]
    )
    assert first == same != other


@pytest.mark.parametrize("data", [CKPT, mindir([constant("c", W)], [tensor(W, "g:w")])])
def test_an_emptied_model_can_be_filled_later(scrub, data):
    emptied = build.content(scrub(data, "m.bin")[0])
    direct, later = (build.arrays(scrub(e, "m.bin", fill="random")[0]) for e in (data, emptied))
    assert later == direct


RESHAPE = node("Reshape", ["g:x", "s"], "y")
USES = {
    "a shape": ([constant("s", SHAPE), RESHAPE], True),
    "a shape that is also computed with": (
        [constant("s", SHAPE), RESHAPE, node("MatMul", ["g:x", "s"], "z")],
        False,
    ),
    "a shape that is also an output": ([constant("y", SHAPE), node("Ones", ["y"], "z")], False),
    "part of a shape": (
        [
            constant("p", SHAPE),
            node("MakeTuple", ["g:x", "p"], "t"),
            node("Concat", ["t"], "s"),
            RESHAPE,
        ],
        True,
    ),
    "what is reshaped": ([constant("c", SHAPE), node("Reshape", ["c", "g:x"], "y")], False),
    "floats cast to a shape": ([constant("c", W[0]), node("Cast", ["c"], "s"), RESHAPE], False),
    "a table passed as a shape": ([constant("s", np.arange(1, 300)), RESHAPE], False),
    "indices": ([constant("c", SHAPE), node("Gather", ["g:x", "c", "a"], "y")], False),
    "scales": ([constant("c", W[0]), node("UpsampleNearest2D", ["g:x", "n", "c"], "y")], True),
    "a bias of two": ([constant("c", W[0, :2]), node("BiasAdd", ["g:x", "c"], "y")], False),
    "an input of an unknown operator": ([constant("c", SHAPE), node("New", ["c"], "y")], False),
    "nothing": ([constant("c", SHAPE)], False),
}


@pytest.mark.parametrize("use", USES)
def test_use_decides_whether_a_tensor_stays(scrub, use):
    nodes, stays = USES[use]
    payload = nodes[0]["attribute"][0]["tensors"][0]["raw_data"]
    model, output, _ = scrub(mindir(nodes))
    assert (payload in build.content(model), bool(output.details["kept"])) == (stays, stays)
    assert payload not in build.content(scrub(mindir(nodes), drop_structural=True)[0])


def test_what_is_kept_is_counted_and_recorded_in_the_file(scrub):
    model, output, _ = scrub(mindir([constant("s", SHAPE), RESHAPE]))
    assert output.details["kept"] == {"Reshape shape": 1}
    assert model.details["kept"] == output.details["kept_names"] == {"Reshape shape": ["s"]}
    assert build.arrays(model) == {"s": SHAPE.tolist()}


@pytest.mark.parametrize(
    ("operator", "position", "value", "expected"),
    [
        ("Transpose", 1, (2, 0, 1), (2, 0, 1)),
        ("MatMul", 3, 1, 1),
        ("LayerNorm", 5, 0.125, 0.125),
        ("EinsumExt", 0, b"ij->ji", b"ij->ji"),
        ("TupleGetItem", 1, 2, 2),
        ("LayerNorm", 2, (0.5, 0.25), (0, 0)),
        ("Muls", 1, 0.75, 0),
        ("Add", 1, 7, 0),
        ("Gather", 1, (3, 1), (0, 0)),
        ("Print", 0, b"a secret", b""),
    ],
)
def test_use_decides_whether_python_values_stay(scrub, operator, position, value, expected):
    nodes = [constant("c", value), node("REF::Op:1", ["g:x"] * position + ["c"], "y")]
    _, _, message = scrub(mindir(nodes, primitives=[{"name": "Op:1", "op_type": operator}]))
    assert numbers(message.graph.node[0].attribute[0]) == expected


@pytest.mark.parametrize("call", [("REF::f", []), ("Partial", ["f"])])
def test_constants_are_followed_into_functions(scrub, call):
    operator, lead = call
    body = [node("Reshape", ["f:w", "f:s"], "f:y")]
    function = build.graph(body, name="f", inputs=["f:w", "f:s"], outputs=["f:y"])
    nodes = [constant("w", SHAPE + 1), constant("s", SHAPE), node(operator, [*lead, "w", "s"], "y")]
    model, _, _ = scrub(mindir(nodes, functions=[function]))
    assert {key: each.has_data for key, each in model.tensors.items()} == {"w": False, "s": True}


def test_random_gives_indices_zeros(scrub):
    nodes = [constant("i", np.arange(64)), node("Gather", ["g:w", "i", "axis"], "y")]
    model, _, _ = scrub(mindir(nodes, [tensor(W, "g:w")]), fill="random")
    assert (model.tensors["i"].read().any(), model.tensors["w"].read().all()) == (False, True)


def test_settings_stay_and_tables_go(scrub):
    settings = {
        "stride": (2, 3),
        "pad_mode": b"same",
        "group": 4,
        "epsilon": 0.125,
        "novel_switch": 1,
    }
    tables = {
        "anchors": (0.5, 0.25),
        "lookup": (7, 8),
        "blob": b"secret",
        "gain": 0.75,
        "mode": b"\1\2",
    }
    _, output, message = scrub(mindir([node("Op", [], "y", **settings, **tables)]))
    found = {each.name: numbers(each) for each in message.graph.node[0].attribute}
    assert found == settings | {
        "anchors": (0, 0),
        "lookup": (0, 0),
        "blob": b"",
        "gain": 0,
        "mode": b"",
    }
    assert output.details["emptied_attributes"] == sorted(f"Op {name}" for name in tables)
    assert "'Op anchors'" in output.warnings[0]


def test_a_custom_operators_strings_fail_the_model_unless_dropped(scrub):
    data = mindir([node("Custom", [], "y", source=b"secret")])
    with pytest.raises(RefusedError, match="attribute 'source' of Custom"):
        scrub(data)
    assert b"secret" not in build.content(scrub(data, drop_unknown=True)[0])


@pytest.mark.parametrize("keep", [False, True])
def test_quantization_becomes_one_and_zero_unless_kept(scrub, keep):
    recorded = {"scale": (0.5, 0.25), "zero_point": (3, 4), "var_corr": 0.75, "num_bits": 8}
    quantization = {"attribute": [build.attribute(*each) for each in recorded.items()]}
    nodes = [
        node("Quant", ["g:x"], "q", scale=0.5, offset=3.0),
        constant("scale", W[0]),
        constant("offset", W[1]),
        node("AntiQuant", ["q", "scale", "offset"], "y"),
    ]
    data = mindir(nodes, [tensor(W, "g:w", quant_params=[quantization])])
    model, output, message = scrub(data, fill="random", keep_quantization=keep)
    found = {e.name: numbers(e) for e in message.graph.parameter[0].quant_params[0].attribute}
    neutral = {"scale": (1, 1), "zero_point": (0, 0), "var_corr": 0, "num_bits": 8}
    assert found == (recorded if keep else neutral)
    assert [numbers(e) for e in message.graph.node[0].attribute] == ([0.5, 3] if keep else [1, 0])
    inputs = [model.tensors[key].read().tolist() for key in ("scale", "offset")]
    assert inputs == (W[:2].tolist() if keep else [[1] * 5, [0] * 5])
    assert output.details["kept"] == ({"quantization": 7} if keep else {})


@pytest.mark.parametrize("make", [mindir, build.onnx_layout])
def test_values_leave_the_names_and_the_names_still_match(scrub, make):
    names = [f"[ValueNode]8(Tensor(shape=[1], value=\n[ {v}])):2" for v in ("0.731", "0.732")]
    names.append("gain(0.733):3")
    nodes = [*(constant(name, W[0, :1]) for name in names), node("AddN", [*names, "g:f(1)"], "y")]
    model, output, message = scrub(make(nodes, [tensor(W, "g:f(1)")]))
    *constants, user = message.graph.node
    assert [each.output[0] for each in constants] == user.input[:3]
    assert (len(set(user.input)), user.input[3]) == (4, "g:f(1)")
    assert b"0.73" not in build.content(model) + str(output.details).encode()


@pytest.mark.parametrize("fill", [*FILLS, "mindspore"])
def test_the_old_split_form_becomes_one_file(scrub, tmp_path, fill):
    model, output, _ = scrub(build.old_split(tmp_path, {"a": W, "b": W[0]}), fill=fill)
    assert described(model) == [("a", "float32", (6, 5)), ("b", "float32", (5,))]
    assert list(output.files) == ["m_graph.mindir"]
    assert W[0].tobytes() not in build.content(model)


def test_a_large_fill_goes_to_a_data_file(scrub, tmp_path, monkeypatch):
    build.write_data_file(tmp_path, W)
    data = mindir([], [build.external(W, "g:w"), tensor(W[0], "g:b")])
    whole, output, _ = scrub(data, fill="random")
    expected = build.arrays(whole)
    assert list(output.files) == ["m_graph.mindir"]
    monkeypatch.setattr(mindir_scrub, "SPLIT_ABOVE_BYTES", 100)
    split, output, message = scrub(data, fill="random")
    assert build.arrays(split) == expected
    assert [each.external_data.offset for each in message.graph.parameter] == [64, 192]
    assert output.files["m_variables/data_0"].size == 256


def test_a_compressed_tensor_is_filled_uncompressed(scrub):
    data = mindir([], [tensor(W, "g:w", raw_data=b"stream", compression_type=1)])
    assert build.arrays(scrub(data, fill="zeros")[0]) == {"w": np.zeros_like(W).tolist()}


def test_a_big_endian_model_keeps_the_meaning_of_its_shapes(scrub):
    data = mindir([constant("s", SHAPE.byteswap()), RESHAPE], little_endian=False)
    assert build.arrays(scrub(data)[0]) == {"s": SHAPE.tolist()}


def test_the_mindspore_fill_names_what_it_leaves(scrub, tmp_path):
    build.write_data_file(tmp_path, W)
    nodes = [constant("table", W[0]), constant("gain", 0.75)]
    weight = build.external(W, "g:w")
    model, output, _ = scrub(mindir(nodes, [weight]), fill="mindspore")
    assert build.content(model) == mindir(nodes, [weight | {"raw_data": b"\0"}])
    assert list(output.files) == ["m_graph.mindir"]
    assert sorted(output.details["kept_names"].values()) == [["gain"], ["table"]]
    assert "'table', 'gain'" in output.warnings[0]


@pytest.mark.parametrize("fill", ["empty", "mindspore"])
@pytest.mark.parametrize("data", [CKPT, mindir(), build.onnx_layout(), build.anf({})])
def test_an_unknown_field_fails_the_model_unless_dropped(scrub, data, fill):
    data += field(99, "SECRET")
    with pytest.raises(RefusedError, match="unknown field 99"):
        scrub(data, "m.bin", fill=fill)
    model, output, _ = scrub(data, "m.bin", fill=fill, drop_unknown=True)
    assert b"SECRET" not in build.content(model)
    assert "unknown field 99" in output.warnings[0]


def test_scrubbing_leaves_the_located_model_as_it_was(tmp_path):
    model = build.locate(tmp_path, "m.mindir", mindir([constant("s", (2, 3)), RESHAPE]))
    first = model.contents.scrub("m", ScrubOptions()).files["m"].whole()
    model.contents.scrub("m", ScrubOptions(drop_structural=True))
    assert model.contents.scrub("m", ScrubOptions()).files["m"].whole() == first


@pytest.mark.parametrize("make", [build.array_entry, lambda n, w: mindir([], [tensor(w, n)])])
def test_scrubbing_skips_the_weights(tmp_path, monkeypatch, make):
    data, read, counted = make("w", np.ones(1 << 20, np.float32)), LocalStorage.read, []

    def counting(storage, info, ranges):
        counted.extend(length for _, length in ranges)
        return read(storage, info, ranges)

    monkeypatch.setattr(LocalStorage, "read", counting)
    output = build.locate(tmp_path, "m", data).contents.scrub("m", ScrubOptions(fill="random"))
    assert len(output.files["m"].whole()) > len(data)
    assert 0 < sum(counted) < len(data) / 20


@pytest.mark.parametrize(
    ("operator", "value", "warns"),
    [("New", SHAPE, True), ("New", (2, 3), True), ("New", W, False), ("MatMul", SHAPE, False)],
)
def test_what_an_unknown_operator_may_have_needed_is_named(scrub, operator, value, warns):
    _, output, _ = scrub(mindir([constant("c", value), node(operator, ["g:x", "c"], "y")]))
    assert [each.endswith("'c' (New)") for each in output.warnings] == [True] * warns


@pytest.mark.parametrize(
    "path", [b"/home/SECRET/a.so:f", b"../SECRET", b"C:\\SECRET", b"s3://SECRET"]
)
def test_a_path_is_no_setting(scrub, path):
    model, _, _ = scrub(mindir([node("Dump", ["g:x"], "y", file_name=path, name=b"Default/conv")]))
    assert [each in build.content(model) for each in (b"SECRET", b"Default/conv")] == [False, True]
    with pytest.raises(RefusedError, match="'func_name' of Custom"):
        scrub(mindir([node("Custom", ["g:x"], "y", func_name=path)]))


def test_a_python_number_that_cannot_be_parsed_is_damage(tmp_path):
    number = {"name": "axis", "ref_attr_name": "scalar", "t": {"string_data": [b"\x80\x80\x80"]}}
    data = build.onnx_layout([node("Softmax", ["g:x"], "y") | {"attribute": [number]}])
    cut = data.replace(field(6, b"\x80\x80\x80"), field(7, b"\x80\x80\x80"))
    model = build.locate(tmp_path, "m.mindir", cut)
    with pytest.raises(DamagedError, match="int64_data is not a list of numbers"):
        model.contents.scrub(model.name, ScrubOptions())
