"""The walker against the protobuf library, on encodings that no common writer makes."""

import struct

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import blob as blobs
from tensorferry.blob import Memory
from tensorferry.errors import DamagedError
from tensorferry.formats.onnx.schema import PAYLOAD_FIELDS, schema_of
from tensorferry.proto import lists, wire
from tensorferry.proto.splicer import Splicer
from tests.archives import field, linear_model, model_around


def walk(data, root=onnx.ModelProto):
    return schema_of(root).walk(data if isinstance(data, blobs.Blob) else Memory(data))


def reloaded(outline):
    for holder in outline.holders:
        for name in PAYLOAD_FIELDS:
            holder.load(name)
    return outline.message


integers = st.integers(-(2**63), 2**63 - 1)
tensor_fields = st.one_of(
    st.binary(max_size=300).map(lambda data: field(9, data)),
    st.binary(max_size=20).map(lambda data: field(6, data)),
    st.binary(max_size=5).map(lambda data: field(8, data.hex().encode())),
    integers.map(lambda value: b"\x38" + wire.varint(value)),
    st.lists(integers, max_size=9).map(lambda v: field(7, b"".join(map(wire.varint, v)))),
    st.integers(0, 99).map(lambda value: b"\x25" + struct.pack("<f", value)),
    st.integers(0, 9).map(lambda count: field(4, struct.pack("<f", 1.5) * count)),
    st.integers(0, 300).map(lambda extent: b"\x08" + wire.varint(extent)),
    st.just(field(999, b"unknown")),
)
tensors = st.lists(tensor_fields, max_size=10).map(b"".join)


def graphs(inner):
    attribute = st.lists(
        st.one_of(tensors.map(lambda t: field(5, t)), inner.map(lambda g: field(6, g))), max_size=3
    )
    node = attribute.map(lambda parts: field(1, field(5, b"".join(parts))))
    return st.lists(node | tensors.map(lambda t: field(5, t)), max_size=3).map(b"".join)


@given(st.lists(st.recursive(st.just(b""), graphs, max_leaves=4), max_size=2), st.integers(1, 40))
def test_outline_and_payloads_add_up_to_what_protobuf_parses(pieces, window):
    data = b"".join(field(7, graph) for graph in pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "PEEK_BYTES", window)
        outline = walk(data)
    assert reloaded(outline) == onnx.ModelProto.FromString(data)


class Hollow(blobs.Blob):
    """Bytes that must not be read."""

    def __init__(self, size):
        self.size = size

    def read(self, offset, length):
        raise AssertionError("a payload was read")


def test_a_payload_of_a_terabyte_is_located_without_being_read():
    splicer = Splicer()
    model = linear_model()
    model.graph.initializer[0].raw_data = splicer.stub(Hollow(2**40))
    outline = walk(splicer.serialize(model))
    assert [each.value("raw_data").size for each in outline.holders] == [2**40, 120]
    assert [each.message.name for each in outline.holders] == ["w", "b"]


def test_spliced_bytes_are_those_that_protobuf_writes():
    model, splicer = linear_model(), Splicer()
    expected = model.SerializeToString()
    for tensor in model.graph.initializer:
        tensor.raw_data = splicer.stub(Memory(tensor.raw_data))
    assert splicer.serialize(model).whole() == expected


@pytest.mark.parametrize("packed", [True, False])
def test_long_lists_of_varints_decode_across_blocks(packed):
    values = (
        np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 150_000) >> np.arange(150_000) % 64
    )
    encoded = [wire.varint(int(value)) for value in values]
    data = field(7, b"".join(encoded)) if packed else b"\x38" + b"\x38".join(encoded)
    runs = walk(data, onnx.TensorProto).holders[0].payloads["int64_data"]
    assert lists.varints(runs, 8).whole() == values.tobytes()


def test_unpacked_floats_keep_their_bits():
    bits = [b"\x01\x00\x80\x7f", b"\x00\x00\x00\x80", b"\x25\x25\x25\x25"] * 100_000
    runs = walk(b"\x25" + b"\x25".join(bits), onnx.TensorProto).holders[0].payloads["float_data"]
    assert lists.fixed(runs, 4).whole() == b"".join(bits)


def test_every_cut_inside_a_field_is_damage():
    data = model_around(field(9, bytes(200)) + field(8, b"w"))
    for length in range(3, len(data)):
        with pytest.raises(DamagedError, match="cut short"):
            walk(data[:length])


def test_nesting_past_the_limit_is_refused():
    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(DamagedError, match="nested messages pass the limit"):
        walk(field(7, graph))


@pytest.mark.parametrize("data", [b"\x0b\x0c", b"\x0f", b"\x00\x00", b"\x08" + b"\xff" * 11])
def test_what_is_no_field_is_damage(data):
    with pytest.raises(DamagedError):
        walk(data)
