"""Build small models, scrub them in memory, and ask onnx and onnxruntime about the result."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tensorferry.blob import Memory
from tensorferry.formats.base import Probe
from tensorferry.formats.onnx.reader import read_model
from tensorferry.formats.onnx.scrub import scrub_document
from tensorferry.options import ScrubOptions

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


@dataclass
class Scrubbed:
    data: bytes
    details: dict
    warnings: list

    @property
    def model(self):
        return onnx.ModelProto.FromString(self.data)

    @property
    def kept(self):
        """The reason for each name."""
        return {name: why for why, names in self.details["kept_names"].items() for name in names}

    def array(self, name):
        return next(
            numpy_helper.to_array(t) for t in self.model.graph.initializer if t.name == name
        )


def scrub(model, **options):
    blob = Memory(model if isinstance(model, bytes) else model.SerializeToString())
    document = read_model(blob, Probe("m.onnx", blob)).document()
    scrub_document(document, ScrubOptions(**options))
    return Scrubbed(document.serialize().whole(), document.details, document.warnings)


def node(op_type, inputs, outputs, **attributes):
    """Names are separated by spaces, and `_` is an input left out."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op_type, names, outputs.split(), **attributes)


def tensor(values, name=""):
    """Python's floats become float32, and its integers int64."""
    array = np.asarray(values)
    if array.dtype == np.float64 and not isinstance(values, np.ndarray):
        array = array.astype(np.float32)
    return numpy_helper.from_array(array, name)


def graph(nodes, inputs=None, outputs=None, **initializers):
    """Inputs and outputs map a name to a type and a shape."""
    inputs = {"x": (FLOAT, [2, 6])} if inputs is None else inputs
    outputs = {"y": (FLOAT, None)} if outputs is None else outputs
    return helper.make_graph(
        nodes,
        "g",
        *([helper.make_tensor_value_info(n, *t) for n, t in v.items()] for v in (inputs, outputs)),
        [tensor(values, name) for name, values in initializers.items()],
    )


def model(nodes, inputs=None, outputs=None, functions=(), opsets=None, **initializers):
    opsets = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1} | (opsets or {})
    return helper.make_model(
        graph(nodes, inputs, outputs, **initializers),
        ir_version=10,
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        functions=functions,
    )


def function(name, inputs, outputs, nodes, **rest):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function(
        "local", name, inputs.split(), outputs.split(), nodes, opsets, **rest
    )


def session(data):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def run(data, **inputs):
    return session(data).run(None, inputs or {"x": np.ones((2, 6), np.float32)})


def inferred_types(model):
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {each.name: str(each.type) for each in (*inferred.value_info, *inferred.output)}


def _passes(judge, subject):
    try:
        judge(subject)
    except Exception as error:
        return str(error)
    return True


def regressions(original, fills=("zeros", "random")):
    """What outsiders accept of a model, and no longer accept once it is scrubbed."""
    judges = {
        "checker": lambda m: onnx.checker.check_model(m, full_check=True),
        "onnxruntime": lambda m: session(m.SerializeToString()),
    }
    judges = {name: judge for name, judge in judges.items() if _passes(judge, original) is True}
    types = inferred_types(original) if "checker" in judges else None
    found = []
    for fill in fills:
        scrubbed = scrub(original, fill=fill).model
        for name, judge in judges.items():
            if (outcome := _passes(judge, scrubbed)) is not True:
                found.append(f"{fill}: {name}: {outcome}")
        if types is not None and not found and inferred_types(scrubbed) != types:
            found.append(f"{fill}: other shapes")
    return found
