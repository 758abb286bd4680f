"""Run one model through the formats, take zips apart, and compare predictions."""

import io
import zipfile
import zlib

import numpy as np
import onnx
import onnxruntime

from tensorferry import formats
from tensorferry.blob import Memory
from tensorferry.files import File, FileInfo
from tensorferry.formats.exporters import EXPORTERS
from tensorferry.formats.mlnet import build
from tensorferry.options import ExportOptions, ScrubOptions


def zipped(columns, *steps):
    return build.write_model(build.model(columns, build.chain(*steps))).whole()


def locate(data, name="model.zip"):
    return formats.checked(formats.locate(File(FileInfo(name, len(data)), Memory(data)), None))


def sound(data, name="model.zip"):
    model = locate(data, name)
    assert model.damage is None
    return model


def export(data, to, name="model.zip"):
    output = EXPORTERS[to].write(sound(data, name), "out", ExportOptions())
    return b"".join(output.files["out"].stream())


def scrub_output(data, name="model.zip", **options):
    return sound(data, name).contents.scrub(name, ScrubOptions(**options))


def scrub(data, name="model.zip", **options):
    return scrub_output(data, name, **options).files[name].whole()


def unzip(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.replace("\\", "/"): archive.read(name) for name in archive.namelist()}


def rezip(entries, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def arrays(model):
    return {key: tensor.read() for key, tensor in model.tensors.items()}


def found_in(data, secrets):
    """Search every entry, and whatever inflates from any offset of an .idv file."""
    haystacks = [data]
    for name, entry in unzip(data).items():
        haystacks.append(entry)
        for at in range(256, len(entry)) if "Schema" in name or ".idv" in name else ():
            try:
                haystacks.append(zlib.decompressobj(-15).decompress(entry[at : at + 4096]))
            except zlib.error:
                continue
    haystack = b"\xff".join(haystacks)
    return [each for each in secrets if each in haystack]


def learned_bytes(model, most=300):
    """The bytes of some of each tensor's floats, of those that chance would not give."""
    found = set()
    for array in arrays(model).values():
        items = array.ravel()[:most] if array.dtype.kind == "f" else ()
        found |= {each.tobytes() for each in items if len({0, *each.tobytes()}) > 4}
    return found


def session_of(data):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(data, settings)


def run_onnx(data, rows):
    """Check a graph, and score all the rows as one batch. Returns the outputs by name."""
    onnx.checker.check_model(data, full_check=True)
    session = session_of(data)
    feeds = {}
    for each in onnx.load_from_string(data).graph.input:
        tensor = each.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [dim.dim_value or -1 for dim in tensor.shape.dim]
        feeds[each.name] = (
            np.array([row[each.name] for row in rows], object).astype(dtype).reshape(shape)
        )
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_same_predictions(ours, theirs, label=""):
    """`ours` has an array for each column, and `theirs` a dict for each row."""
    assert ours
    for name, actual in ours.items():
        expected = np.array([row[name.removesuffix(".output")] for row in theirs], object)
        actual, expected = (np.reshape(each, (len(theirs), -1)) for each in (actual, expected))
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(
                actual, expected.astype(float), rtol=1e-4, atol=1e-4, err_msg=f"{label} {name}"
            )
        else:
            assert actual.tolist() == expected.tolist(), f"{label} {name}"


def columns_of(rows):
    """Rows from the judge as an array for each column."""
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
