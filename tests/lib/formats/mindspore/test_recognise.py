import subprocess
import sys

import pytest

from tests.lib.formats.mindspore import build
from tests.lib.formats.mindspore.build import claims, field

W = build.weights(3)
ONNX_NODE = field(1, "x") + field(2, "y") + field(3, "n") + field(4, "Relu")
ONNX = field(1, 4) + field(2, "MindSpore") + field(7, field(1, ONNX_NODE))
TF_NODE = field(1, "add") + field(2, "AddV2") + field(3, "x") + field(4, "/cpu:0")
OWN = {
    "mindspore-ckpt": build.array_entry("w" * 5000, W),
    "mindir": build.mindir([], [build.tensor(W, "g:w")]),
    "anf": build.anf({}),
    "mindspore-encrypted": b"\xd9^:\x7f" + bytes(60),
}
FOREIGN = {
    "empty": b"",
    "readme": b"\n\n1.0 Notes: a model\n" * 9,
    "text": b"\n# Title\n\nSome words.\n" * 9,
    "json": b'\n{"version": "1.0"}\n',
    "onnx with opsets": ONNX + field(8, field(2, 11)),
    "onnx graph": field(1, ONNX_NODE) + field(2, "g"),
    "onnx constant": field(1, field(2, "y") + field(3, "n") + field(4, "Constant")),
    "onnx tensor": field(1, 3) + field(2, 1) + field(4, W.tobytes()),
    "tensorflow graph": field(1, TF_NODE) + field(4, field(1, 27)),
    "tensorflow meta graph": field(1, field(1, "v1") + field(2, field(1, field(1, "Add")))),
    "saved model": field(1, 1) + field(2, field(2, field(1, TF_NODE))),
    "pytorch": b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.",
    "pytorch zip": b"PK\3\4" + bytes(60),
    "sentencepiece": field(1, field(1, "<unk>") + b"\x15\0\0\0\0" + field(3, 2)),
    "parallel strategy": field(1, 0) + field(2, field(1, "node")) + field(3, field(1, "w")),
    "data file": b"\1" + bytes(63) + W.tobytes(),
}


@pytest.mark.parametrize("name", ["m.bin", "m.ckpt", "m.pb"])
@pytest.mark.parametrize("format_name", OWN)
def test_content_decides_whatever_the_suffix(name, format_name):
    assert claims(name, OWN[format_name]) == [format_name]


@pytest.mark.parametrize("kind", FOREIGN)
def test_other_files_are_left_alone(kind):
    assert [claims(name, FOREIGN[kind]) for name in ("m.ckpt", "m.pb", "m.meta")] == [[]] * 3


def test_an_onnx_model_by_mindspore_without_opsets_is_the_old_layout():
    assert claims("m.bin", ONNX) == ["mindir"]


def test_a_bare_graph_may_open_with_a_node_that_has_no_inputs():
    node = field(2, "1") + field(3, "GetNext") + field(4, "Default") + field(6, field(1, 31))
    assert claims("m.pb", field(1, node)) == ["anf"]


@pytest.mark.parametrize(
    ("byte", "mode"), [(b"\xd8", "AES-GCM"), (b"\xd9", "AES-CBC"), (b"\xda", "SM4-CBC")]
)
def test_an_encrypted_file_is_labelled_and_locked(tmp_path, byte, mode):
    model = build.locate(tmp_path, "m.mindir", byte + b"^:\x7f" + bytes(60))
    assert (model.damage, model.details, model.tensors) == (None, {"encryption": mode}, {})
    assert mode in model.contents.locked
    assert "dec_key" in model.contents.locked


@pytest.mark.parametrize("data", [b"", b"not a model", OWN["mindir"][:-5], OWN["mindir"][:12]])
def test_the_mindir_suffix_promises_a_whole_model(tmp_path, data):
    model = build.locate(tmp_path, "m.mindir", data)
    assert model.format == "mindir"
    assert "MINDIR model" in model.damage


def test_locating_imports_nothing_slow(tmp_path):
    for name, data in OWN.items():
        (tmp_path / name).write_bytes(data)
    script = (
        "import sys, tensorferry\n"
        "print(*(tensorferry.open_model(each).format for each in sys.argv[1:]))\n"
        "print({'onnx', 'ml_dtypes'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, *OWN]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == [" ".join(OWN), "set()"]


@pytest.mark.parametrize("inputs", [77, 78, 79, 500])
@pytest.mark.parametrize("bare", [False, True])
def test_an_anf_graph_may_open_with_a_node_of_many_inputs(inputs, bare):
    constants = {f"c{index}": {"dtype": 13} for index in range(inputs)}
    assert claims("m.pb", build.anf(constants, bare=bare)) == ["anf"]
