"""Small MindSpore files. Checkpoints are spelled out by field number, apart from the schemas."""

import zlib

import numpy as np

from tensorferry import formats
from tensorferry.blob import Memory
from tensorferry.formats.base import Probe
from tensorferry.formats.mindspore import FORMATS
from tensorferry.formats.mindspore.schema import messages
from tensorferry.options import ScrubOptions
from tensorferry.storage import connect

FILLS = ("empty", "zeros", "random")
MINDIR_CODES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "complex64": 14}


def varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def ckpt_tensor(dims, type_name, content):
    return b"".join(field(1, each) for each in dims) + field(2, type_name) + field(3, content)


def entry(tag, dims, type_name, content):
    return field(1, field(1, tag) + field(2, ckpt_tensor(dims, type_name, content)))


def array_entry(tag, array):
    return entry(tag, array.shape, str(array.dtype).capitalize(), array.tobytes())


def map_entry(tag, *arrays):
    parts = (ckpt_tensor(each.shape, str(each.dtype), each.tobytes()) for each in arrays)
    return field(1, field(1, tag) + field(3, b"".join(field(1, part) for part in parts)))


def with_crc(body, summed=None):
    return body + b"crc_num" + zlib.crc32(body if summed is None else summed).to_bytes(10)


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def tensor(array, name="value0", **fields):
    code = MINDIR_CODES[str(array.dtype)]
    return {
        "dims": array.shape,
        "data_type": code,
        "name": name,
        "raw_data": array.tobytes(),
    } | fields


def attribute(name, value):
    """A Python value or an array, as releases since 1.7 write it."""
    if isinstance(value, np.ndarray):
        return {"name": name, "type": 19, "tensors": [tensor(value)]}
    if isinstance(value, tuple):
        return {"name": name, "type": 20, "values": [_item(each) for each in value]}
    key, code = {int: ("i", 7), float: ("f", 1), bytes: ("s", 8)}[type(value)]
    return {"name": name, "type": code, key: value}


def _item(value):
    if isinstance(value, np.ndarray | tuple):
        return attribute(None, value)
    key, code = {int: ("ints", 7), float: ("floats", 1), bytes: ("strings", 8)}[type(value)]
    return {"type": code, key: [value]}


def constant(name, value):
    return {
        "output": [name],
        "name": name,
        "op_type": "Constant",
        "attribute": [attribute("value", value)],
    }


def node(operator, inputs, output, **settings):
    attributes = [attribute(*each) for each in settings.items()]
    return {
        "op_type": operator,
        "input": inputs,
        "output": [output],
        "name": output,
        "attribute": attributes,
    }


def graph(nodes=(), parameters=(), name="g", inputs=("g:x",), outputs=("y",), **fields):
    inputs, outputs = ([{"name": each} for each in names] for names in (inputs, outputs))
    return {
        "name": name,
        "node": nodes,
        "parameter": parameters,
        "input": inputs,
        "output": outputs,
    } | fields


def mindir(nodes=(), parameters=(), **fields):
    defaults = {"ir_version": "0.1.1", "producer_name": "MindSpore", "model_version": "2.0.0"}
    fields = defaults | {"graph": graph(nodes, parameters)} | fields
    return messages("mindir")["Model"](**fields).SerializeToString()


def onnx_layout(nodes=(), parameters=()):
    model = messages("onnx_layout")["Model"]
    fields = {"ir_version": 4, "producer_name": "MindSpore", "graph": graph(nodes, parameters)}
    return model(**fields).SerializeToString()


def anf(constants, dialect="anf", operator="Add", bare=False):
    inputs = [{"name": name, "type": 0} for name in ("x", *constants)]
    fields = {
        "name": "g",
        "node": [{"name": "1", "op_type": operator, "scope": "Default", "input": inputs}],
        "outputs": [{"name": "1"}],
        "const_vals": [{"key": key, "value": value} for key, value in constants.items()],
    }
    classes = messages(dialect)
    root = classes["Graph"](**fields) if bare else classes["Model"](ir_version=1, graph=fields)
    return root.SerializeToString()


def old_split(folder, arrays):
    """The form of releases 1.2 to 1.5, with one data file for each parameter."""
    (folder / "m_variables").mkdir()
    for index, (name, array) in enumerate(arrays.items()):
        part = messages("mindir")["Graph"](parameter=[tensor(array, f"g:{name}")])
        (folder / f"m_variables/data_{index}").write_bytes(part.SerializeToString())
    return mindir([node("AddN", [f"g:{name}" for name in arrays], "y")], model_version="1.3.0")


def external(array, name, location="m_variables/data_0", offset=64):
    where = {"location": location, "offset": offset, "length": array.nbytes}
    return tensor(array, name, raw_data=None, external_data=where)


def write_data_file(folder, array, order=b"\1"):
    (folder / "m_variables").mkdir(exist_ok=True)
    (folder / "m_variables/data_0").write_bytes(order.ljust(64, b"\0") + array.tobytes())


def locate(folder, name, data=None):
    """The model with its checksums checked, damaged or not."""
    if data is not None:
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    storage = connect(folder)
    return formats.checked(formats.locate(storage.open(name), storage))


def scrubbed(model, folder, **options):
    """Scrub a sound model into a folder. Return the result located again, and the output."""
    assert model.damage is None
    output = model.contents.scrub(model.name, ScrubOptions(**options))
    for name, blob in output.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(blob.whole())
    again = locate(folder, model.name)
    assert (again.format, again.damage) == (model.format, None)
    return again, output


def content(model):
    return model.files[model.name].whole()


def arrays(model):
    return {key: each.read().tolist() for key, each in model.tensors.items()}


def claims(name, data):
    return [each.name for each in FORMATS if each.recognises(Probe(name, Memory(data)))]


def tree(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
