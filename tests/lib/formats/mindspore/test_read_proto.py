import fsspec
import pytest

from tensorferry import DamagedError, RefusedError, UsageError, mindspore
from tensorferry.mindspore import read_proto
from tests.lib.formats.mindspore import build

W = build.weights(4)
CKPT = build.array_entry("w", W)
FILES = {
    "CKPT": (CKPT, lambda m: m.value[0].tensor.tensor_content),
    "MINDIR": (build.mindir([], [build.tensor(W, "g:w")]), lambda m: m.graph.parameter[0].raw_data),
    "mindir": (
        build.onnx_layout([], [build.tensor(W, "g:w")]),
        lambda m: m.graph.initializer[0].raw_data,
    ),
    "ANF": (
        build.anf({"c": {"tensor_val": {"dims": [4], "data_type": 11, "raw_data": W.tobytes()}}}),
        lambda m: m.graph.const_vals[0].value.tensor_val.raw_data,
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.bin"


def test_the_public_interface():
    assert mindspore.__all__ == ["read_proto"]


@pytest.mark.parametrize("proto_format", FILES)
def test_the_message_comes_with_or_without_its_data(path, proto_format):
    data, payload = FILES[proto_format]
    path.write_bytes(data)
    whole = read_proto(path, proto_format, display_data=True)
    assert (whole.SerializeToString(), payload(whole)) == (data, W.tobytes())
    assert payload(read_proto(path)) == b"\0"


def test_a_url_with_a_crc_trailer(tmp_path):
    url = f"memory://{tmp_path.name}/m.ckpt"
    with fsspec.open(url, "wb") as file:
        file.write(build.with_crc(CKPT))
    assert read_proto(url, display_data=True).SerializeToString() == CKPT


def test_a_split_model_needs_no_data_file(path):
    path.write_bytes(build.mindir([], [build.external(W, "g:w")]))
    assert read_proto(path).graph.parameter[0].external_data.length == W.nbytes


@pytest.mark.parametrize(
    ("data", "proto_format", "error", "cause"),
    [
        (CKPT, "MINDIR", UsageError, "its format is mindspore-ckpt, not mindir"),
        (CKPT, "AIR", UsageError, "not one of MINDIR, ANF, CKPT"),
        (b"words", None, UsageError, "its format is plain"),
        (CKPT[:-1], None, DamagedError, "cut short"),
        (build.with_crc(CKPT, b"x"), None, DamagedError, "wrong CRC"),
        (b"\xd8^:\x7f" + bytes(40), None, RefusedError, "AES-GCM"),
    ],
)
def test_errors_name_their_cause(path, data, proto_format, error, cause):
    path.write_bytes(data)
    with pytest.raises(error, match=cause):
        read_proto(path, proto_format, display_data=True)
