"""ONNX's own cases pass the checker, infer their shapes and load as well after as before."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.lib.formats.onnx.scrub.helpers import regressions


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases()


def with_initializers(case, first):
    """The case's model, with its inputs from that position on turned into initializers."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = max(model.ir_version, 4)
    values = case.data_sets[0][0]
    for position in reversed(range(first, len(values))):
        declared, value = model.graph.input[position], values[position]
        if declared.type.HasField("tensor_type"):
            is_proto = isinstance(value, onnx.TensorProto)
            held = model.graph.initializer.add()
            held.CopyFrom(value if is_proto else numpy_helper.from_array(np.asarray(value)))
            held.name = declared.name
            del model.graph.input[position]
    return model


def failures(cases):
    found = {}
    for case in cases:
        count = len(case.model.graph.input)
        for first in {0, min(1, count), count}:
            if problems := regressions(with_initializers(case, first)):
                found[case.name, first] = problems
    return found


def test_one_case_of_each_operator(cases):
    by_operator = {case.model.graph.node[-1].op_type: case for case in cases}
    single = [case for case in cases if len(case.model.graph.node) == 1]
    by_operator |= {case.model.graph.node[0].op_type: case for case in single}
    assert len(by_operator) > 180
    assert failures(by_operator.values()) == {}


@pytest.mark.optin
def test_every_case(cases):
    assert failures(cases) == {}
