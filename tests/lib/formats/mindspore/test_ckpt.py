from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import NoDataError, formats
from tensorferry.blob import Memory
from tensorferry.files import File, FileInfo
from tests.lib.formats.mindspore import build
from tests.lib.formats.mindspore.build import array_entry, entry, field, map_entry, weights

W, B = weights(5, 4), weights(4)
KEYS, STATUS = np.arange(5, dtype=np.int32), np.zeros(5, np.int32)
BODY = array_entry("w", W) + array_entry("b", B)


@pytest.fixture
def read(tmp_path):
    return lambda data: build.locate(tmp_path, "m.ckpt", data)


def slices(tag, array, *cuts):
    data, bounds = array.tobytes(), [0, *cuts, array.nbytes]
    pieces = (data[a:b] for a, b in pairwise(bounds))
    return [entry(tag, array.shape, "Float32", piece) for piece in pieces]


def test_slices_of_any_size_join_into_one_carved_tensor(read):
    model = read(b"".join(slices("w", W, 7, 40)) + array_entry("b", B))
    assert (model.format, model.damage) == ("mindspore-ckpt", None)
    assert build.arrays(model) == {"w": W.tolist(), "b": B.tolist()}
    spans = model.tensors["w"].payload.spans
    assert [(span.blob, span.length) for span in spans] == [
        (model.files["m.ckpt"], length) for length in (7, 33, 40)
    ]


def test_a_tag_that_comes_back_is_another_tensor(read):
    model = read(BODY + array_entry("w", B))
    assert build.arrays(model) == {"w": W.tolist(), "b": B.tolist(), "w#2": B.tolist()}


@pytest.mark.parametrize(
    ("dims", "content", "shape"),
    [([], b"\0\0\x80?", ()), ([0], b"\0\0\x80?", ()), ([0], b"", (0,)), ([0, 3], b"", (0, 3))],
)
def test_content_tells_an_old_scalar_from_an_empty_vector(read, dims, content, shape):
    array = read(entry("t", dims, "Float32", content)).tensors["t"].read()
    assert (array.shape, array.tobytes()) == (shape, content)


@pytest.mark.parametrize("value", ["héllo 世界 \U0001f600", ""])
def test_strings_are_decoded(read, value):
    model = read(entry("note", [0], "str", (value or "\0").encode("utf-32-le")))
    assert build.arrays(model) == {"note": value}


@pytest.mark.parametrize(
    ("name", "element_type"),
    [
        ("Uint8", "uint8"),
        ("Int4", "int8"),
        ("HiFloat8", "mindspore:HiFloat8"),
        ("Posit8", "mindspore:Posit8"),
    ],
)
def test_odd_types_keep_their_bytes(read, name, element_type):
    tensor = read(entry("t", [2, 3], name, b"abcdef")).tensors["t"]
    assert (tensor.element_type, tensor.shape) == (element_type, (2, 3))
    assert tensor.read().tobytes() == b"abcdef"


@pytest.mark.parametrize(
    "entries",
    [
        [(KEYS,), (KEYS, W), (KEYS, W, STATUS)],
        [(KEYS[:2], W[:2], STATUS[:2]), (KEYS[2:], W[2:], STATUS[2:])],
    ],
    ids=["cumulative", "rows"],
)
def test_both_forms_of_a_map_parameter(read, entries):
    model = read(b"".join(map_entry("t", *each) for each in entries))
    expected = {"t.keys": KEYS.tolist(), "t.values": W.tolist(), "t.status": STATUS.tolist()}
    assert (build.arrays(model), model.damage) == (expected, None)


def test_a_right_crc_passes_with_or_without_the_map_entries(read):
    body = BODY + map_entry("t", KEYS, W, STATUS)
    for data in (build.with_crc(BODY), build.with_crc(body), build.with_crc(body, BODY)):
        model = read(data)
        assert (model.damage, model.details["crc"]) == (None, True)
        assert model.tensors["b"].read().tolist() == B.tolist()


def test_a_tensor_that_ends_like_a_trailer_is_no_trailer(read):
    model = read(entry("t", [17], "UInt8", b"crc_num0123456789"))
    assert (model.damage, model.tensors["t"].read().tobytes()) == (None, b"crc_num0123456789")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (BODY[:-3], "cut short"),
        (BODY[:12], "cut short"),
        (BODY[:40], "cut short"),
        (build.with_crc(BODY)[:-2], "not a whole checkpoint"),
        (b"".join(slices("w", W, 32, 64)[:2]), "needs 80 bytes, but the payload is too short"),
        (array_entry("b", B) * 2, "too long"),
        (build.with_crc(BODY, b"other"), "wrong CRC"),
        (entry("w", [4], "Float32", b""), "does not say that it is scrubbed"),
        (entry("w", [-4], "Float32", b"1234"), "negative dimension"),
        (entry("w", [2**62, 4], "Float32", b"1234"), "pass the limit"),
        (entry("w", [2], "Int8", b"a") + entry("w", [2], "Bool", b"a"), "slices disagree"),
        (entry("s", [0], "str", b"\xff\xff\xff\xff"), "not UTF-32"),
        (map_entry("t", KEYS) + map_entry("t", KEYS, W), "lacks its keys, values or status"),
        (BODY + field(1, field(1, "bare")), "'bare' is not one tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_reported_with_its_cause(read, data, cause):
    model = read(data)
    assert model.format == "mindspore-ckpt"
    assert cause in model.damage


def test_the_entries_before_a_cut_are_still_located(read):
    assert build.arrays(read(BODY[:-3])) == {"w": W.tolist()}


def test_the_one_byte_of_read_proto_reads_as_scrubbed(read):
    model = read(entry("w", [4], "Float32", b"\0") * 2 + entry("flag", [], "Bool", b"\0"))
    assert (model.damage, model.details["scrubbed"]) == (None, "mindspore")
    for tensor in model.tensors.values():
        with pytest.raises(NoDataError):
            tensor.read()
    assert build.arrays(read(entry("flag", [], "Bool", b"\0"))) == {"flag": False}


def test_a_file_over_two_gibibytes_is_located_by_seeking(tmp_path):
    size = 3 << 29
    tensor = field(1, 2 * size) + field(2, "UInt8") + b"\x1a" + build.varint(size)
    value = field(1, "big") + b"\x12" + build.varint(len(tensor) + size) + tensor
    with open(tmp_path / "m.ckpt", "wb") as file:
        for last in (b"A", b"Z"):
            file.write(b"\x0a" + build.varint(len(value) + size) + value)
            file.seek(size - 1, 1)
            file.write(last)
        file.write(array_entry("b", B))
    model = build.locate(tmp_path, "m.ckpt")
    payload = model.tensors["big"].payload
    assert (model.damage, payload.size) == (None, 2 * size)
    assert payload.read(size - 1, 2) + payload.read(2 * size - 1, 1) == b"A\0Z"
    assert model.tensors["b"].read().tolist() == B.tolist()


SEEDS = [
    build.with_crc(BODY + map_entry("t", KEYS, W, STATUS) + entry("s", [0], "str", b"a\0\0\0")),
    build.mindir(
        [build.constant("c", (B, 2)), build.node("Reshape", ["g:w", "c"], "y", axis=(1, 2))],
        [build.tensor(B, "g:w")],
    ),
    build.onnx_layout([build.constant("c(1.5):2", B)], [build.tensor(B, "g:w")]),
    build.anf({"c": {"tensor_val": {"data_type": 2, "tensor_content": b"a"}}}, "anf_debugger"),
]


@given(st.sampled_from(SEEDS), st.integers(0, 999), st.integers(0, 255), st.booleans())
def test_no_altered_byte_makes_a_reader_fail(data, position, byte, cut):
    at = position % len(data)
    data = data[:at] + bytes([byte]) + (b"" if cut else data[at + 1 :])
    model = formats.checked(formats.locate(File(FileInfo("m.ckpt", len(data)), Memory(data)), None))
    assert "the reader failed" not in (model.damage or "")
