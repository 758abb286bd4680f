"""Whatever the bytes of a file, they come back."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import helper, numpy_helper

import tensorferry
import tensorferry_jobs as jobs
from tensorferry import dtypes
from tests.archives import external, model_of, put, tree

values = arrays.arrays(
    st.sampled_from(sorted(dtypes.NATIVE_BITS)),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9),
)
edits = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 3), st.binary(max_size=3)), max_size=3
)


@st.composite
def models(draw):
    """A model and its data file."""
    model, data = model_of(), b""
    for array in draw(st.lists(values, max_size=5)):
        name = draw(st.text(max_size=4))
        tensor = numpy_helper.from_array(array, name)
        match draw(st.sampled_from(["raw", "typed", "external"])):
            case "typed":
                tensor = helper.make_tensor(name, tensor.data_type, array.shape, array)
            case "external":
                data += bytes(draw(st.integers(0, 9)))
                tensor = external(name, array, "data", offset=len(data))
                data += array.tobytes()
        if draw(st.booleans()):
            model.graph.initializer.append(tensor)
        else:
            model.graph.node.append(helper.make_node("Constant", [], [name], value=tensor))
    return model.SerializeToString(), data


@settings(max_examples=25)
@given(models(), st.lists(edits, min_size=6, max_size=6))
def test_any_model_and_any_mutation_restores_exactly(model, mutations):
    content, data = model
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        put(folder / "in/data", data)
        put(folder / "in/sound.onnx", content)
        for number, mutation in enumerate(mutations):
            mutated = bytearray(content)
            for at, removed, added in mutation:
                at %= len(mutated) + 1
                mutated[at : at + removed] = added
            put(folder / f"in/{number}.onnx", bytes(mutated))
        for result in jobs.migrate(folder / "in", folder / "s.zarr", fsync=False):
            assert result.status == "done" or result.model != "sound.onnx"
            assert "the reader failed" not in (result.error or "")
        assert jobs.restore(folder / "s.zarr", folder / "out", fsync=False).ok
        assert tree(folder / "out") == tree(folder / "in")


def tensors_in(message):
    if isinstance(message, onnx.TensorProto):
        yield message
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for each in value if descriptor.is_repeated else [value]:
                yield from tensors_in(each)


def summary(array):
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return str(array.dtype), array.shape, content


@pytest.fixture
def backend_cases(tmp_path):
    """ONNX's own test models, and their inputs as standalone tensors."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        cases = node.collect_testcases(None)
    messages = {f"{case.name}/model.onnx": case.model for case in cases}
    for case in cases[::4]:
        for number, value in enumerate(case.data_sets[0][0]):
            if isinstance(value, np.ndarray):
                value = numpy_helper.from_array(value, "x")
            if isinstance(value, onnx.TensorProto):
                messages[f"{case.name}/input_{number}.pb"] = value
    for name, message in messages.items():
        put(tmp_path / "in" / name, message)
    return messages


def test_onnx_backend_models_restore_and_equal_to_array(backend_cases, tmp_path, store, target):
    assert len(backend_cases) > 1500
    assert jobs.migrate(tmp_path / "in", store, fsync=False).counts == {"done": len(backend_cases)}
    assert jobs.restore(store, target, fsync=False).ok
    assert tree(target) == tree(tmp_path / "in")
    stored = tensorferry.open_store(store)
    for name, message in backend_cases.items():
        expected = [summary(numpy_helper.to_array(each)) for each in tensors_in(message)]
        found = [summary(each.read()) for each in stored[name].tensors.values()]
        assert sorted(found) == sorted(expected), name
