"""After one wrong bit, a scrub must fail or leave no weight: in its output, or in its message."""

import io
import re
from functools import partial

import numpy as np
import pytest

from tensorferry import formats
from tensorferry.blob import Memory
from tensorferry.errors import DamagedError, MissingError, RefusedError, SkippedError
from tensorferry.files import File, FileInfo
from tensorferry.formats.mlnet.build import component
from tensorferry.formats.mlnet.values import Values
from tensorferry.formats.onnx.schema import pb
from tensorferry.options import ScrubOptions
from tests.lib.formats.glow import helpers as glow
from tests.lib.formats.mindspore import build
from tests.lib.formats.mlnet import pipelines
from tests.lib.formats.mlnet.support import zipped

FLOATS = build.weights(96)
# Quantized weights near 128. Their bytes have no control characters.
BYTES = np.random.default_rng(0).integers(64, 192, 300).astype(np.uint8)
PAYLOADS = FLOATS.tobytes(), BYTES.tobytes()
PIECES = [each[at : at + 4] for each in PAYLOADS for at in range(0, 300, 4)]
SHAPE = np.array([4, 24], np.int64)


class Folder(dict):
    def open(self, name):
        if name not in self:
            raise MissingError(name)
        return File(FileInfo(name, len(self[name])), Memory(self[name]))


def scrub(name, data, others=(), **options):
    """The files that a scrub writes, end to end. As the job does, it skips the tensors' checks."""
    folder = Folder(others, **{name: data})
    model = formats.checked(formats.locate(folder.open(name), folder), tensors=False)
    if model.damage:
        raise DamagedError(model.damage)
    output = model.contents.scrub(name, ScrubOptions(drop_unknown=True, **options))
    return b"".join(blob.whole() for blob in output.files.values())


def flips(data):
    """The file with each bit outside the payloads flipped in turn."""
    found = re.finditer(b"|".join(map(re.escape, PAYLOADS)), data)
    for at in set(range(len(data))).difference(*(range(*each.span()) for each in found)):
        for bit in range(8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def mindir():
    return build.mindir([build.constant("c", FLOATS)], [build.tensor(BYTES, "g:w")])


def only_parameters():
    return build.mindir([], [build.tensor(FLOATS, "g:w")])


def onnx_layout():
    value = {"name": "value", "type": 4, "t": build.tensor(BYTES)}
    node = {"output": ["c"], "op_type": "Constant", "attribute": [value]}
    return build.onnx_layout([node], [build.tensor(FLOATS, "w")])


def anf(**fields):
    tensor = {"dims": [96], "data_type": 11} | (fields or {"raw_data": FLOATS.tobytes()})
    return build.anf({"c": {"dtype": 24, "tensor_val": tensor}})


def checkpoint():
    """The second entry has 512 bytes, so one bit of the first one's length takes it in."""
    entries = build.array_entry("a", BYTES), build.array_entry("b" * 106, FLOATS)
    assert len(entries[1]) == 512
    return b"".join(entries)


def onnx():
    return glow.model(glow.tensor("w", FLOATS), glow.tensor("q", BYTES)).SerializeToString()


@pytest.mark.parametrize(
    ("name", "make", "fill"),
    [
        ("m.mindir", mindir, "empty"),
        ("m.mindir", only_parameters, "mindspore"),
        ("m.mindir", onnx_layout, "empty"),
        ("m.pb", anf, "empty"),
        ("m.ckpt", checkpoint, "empty"),
        ("m.onnx", onnx, "empty"),
    ],
)
def test_no_wrong_bit_lets_weights_out(name, make, fill):
    assert scrub(name, make(), fill=fill)
    for data in flips(make()):
        written, message = b"", ""
        try:
            written = scrub(name, data, fill=fill)
        except (DamagedError, RefusedError, SkippedError) as error:
            message = str(error)
        assert not any(each in written for each in PIECES)
        assert len(re.findall(r"\\x|\\udc", message)) <= 8


def test_weights_that_damage_turned_into_dimensions_are_refused():
    values = np.abs(FLOATS)  # so that their last byte ends a varint
    field = build.field(3, values.tobytes())
    data = anf(float_data=values).replace(field, build.field(1, values.tobytes()))
    with pytest.raises(DamagedError, match="dimensions"):
        scrub("m.pb", data)


def test_a_numpy_header_that_runs_into_the_values_is_not_quoted():
    file = io.BytesIO()
    np.save(file, np.frombuffer(b"learned " * 40, np.uint8))
    data = bytearray(file.getvalue())
    data[8] ^= 0x80  # in the header's length
    with pytest.raises(DamagedError, match=r"Cannot parse header$"):
        scrub("m.npy", bytes(data))


def external_onnx(offset):
    def external(name, values, at):
        where = [{"key": "location", "value": "data"}, {"key": "offset", "value": str(at)}]
        fields = {"data_location": pb.TensorProto.EXTERNAL, "external_data": where}
        return glow.tensor(name, values, raw_data=None, **fields)

    tensors = external("s", SHAPE, offset), external("t", SHAPE, 0), external("w", FLOATS, 16)
    node = {"op_type": "Reshape", "input": ["w", "s"], "output": ["y"]}
    return glow.model(*tensors, node=[node]).SerializeToString()


def external_mindir(offset):
    places = (SHAPE, "g:s", offset), (SHAPE, "g:t", 0), (FLOATS, "g:w", 16)
    tensors = [build.external(values, name, "data", at) for values, name, at in places]
    return build.mindir([build.node("Reshape", ["g:w", "g:s"], "y")], tensors)


@pytest.mark.parametrize(
    ("name", "make"), [("m.onnx", external_onnx), ("m.mindir", external_mindir)]
)
def test_a_shape_whose_offset_points_into_a_weight_is_refused(name, make):
    run = partial(scrub, name, others={"data": SHAPE.tobytes() + FLOATS.tobytes()})
    assert SHAPE.tobytes() in run(make(0))  # although `t`, which goes, has the same range
    for offset in 8, 32:
        with pytest.raises(RefusedError, match="shares bytes with another tensor"):
            run(make(offset))


def test_a_large_mlnet_component_with_a_wrong_crc_is_damaged():
    size = 150_000
    values = Values.of("float32", np.resize(FLOATS, size))
    fields = {"float_size": 4, "log": 0, "size": size, "means": values, "deviations": values}
    function = component("CdfNormalizeFunction", (1, 1), fields)
    step = pipelines.normalizer("Features", pipelines.typed("float32", size), function)
    data = zipped(pipelines.FEATURES, step)
    assert scrub("m.zip", data)
    with pytest.raises(DamagedError, match="has a wrong CRC"):
        scrub("m.zip", data.replace(FLOATS[:1].tobytes(), bytes(4), 1))
