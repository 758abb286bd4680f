"""Put a marker in every field of every schema, by every route, and search the scrubbed file.

Each field must be named below. One that a schema gains fails the test until it is classified.
"""

import struct
from itertools import count

import pytest
from google.protobuf.descriptor import FieldDescriptor

import tensorferry_jobs
from tensorferry.formats.mindspore.schema import RAW_FIELDS, TABLES, messages
from tests.lib.formats.mindspore import build

VALUES = {
    "Attribute": "f i d s floats doubles ints strings doc_string",
    "Checkpoint": "model_type",
    "ExternalData": "location offset length checksum",
    "Graph": "doc_string bprop_hash bprop_filepath",
    "Model": "doc_string domain preprocessor",
    "Node": "doc_string source_address",
    "Operator": "name config obj_info",
    "OperatorSet": "summary",
    "PreprocessOp": "input_columns output_columns project_columns op_type operations offload",
    "ScalarNode": "value",
    "Tensor": """raw_data tensor_content float_data double_data int32_data int64_data uint64_data
        string_data doc_string node_name slot iter""",
    "UserInfo": "key value",
    "Value": """bool_val int_val uint_val float_val double_val str_val bool_vals int_vals uint_vals
        float_vals double_vals str_vals""",
    "ValueInfo": "doc_string",
}
STRUCTURE = {
    "Attribute": "name type ref_attr_name seq_info",
    "Dimension": "size name dim_value dim_param denotation",
    "Functor": "type name",
    "Graph": "name root_name",
    "Input": "name type",
    "Layout": """name device_arrangement_int tensor_map_int slice_shape_int field_size uniform_split
        opt_shard_group pipeline_shared is_send peer_rank sr_tag opt_shard_slice_shape_int""",
    "MapTensor": "name",
    "Model": """ir_version producer_name producer_version model_version little_endian
        mind_ir_version""",
    "NamedValue": "key full_name",
    "Node": "input output name op_type domain scope output_i full_name instance_name",
    "Output": "name",
    "Parameter": "name",
    "Primitive": "name op_type instance_name prim_type",
    "QuantParam": "quant_algo_name",
    "ScalarGraphHolder": "input_shape_index",
    "ScalarNode": "scalar_op_type in_index",
    "SeqInfo": "is_dyn_len",
    "Tensor": """dims data_type tensor_type name ref_key min_dims max_dims compression_type finished
        truncate""",
    "TensorType": "elem_type",
    "Type": "data_type denotation",
    "Value": "tag dtype",
    "ValueInfo": "name denotation",
}
TEXT, REAL, INTEGER = b"LEAKED!!", 1234.5677490234375, 0x5A5B5C5D
MARKERS = [TEXT, struct.pack("<f", REAL), struct.pack("<d", REAL), build.varint(INTEGER)]
MARKERS.append(struct.pack("<i", INTEGER))
REPEATS = 2  # how often one message type may occur on the way to a field
HEADS = {
    "mindir": {"ir_version": "1.1", "producer_name": "MindSpore", "model_version": "2.10.0"},
    "mindir_1_5": {"ir_version": "0.1.0", "producer_name": "MindSpore", "model_version": "1.5.0"},
    "onnx_layout": {"ir_version": 4, "producer_name": "MindSpore"},
    "anf": {"ir_version": 1},
    "anf_debugger": {"ir_version": 1},
}


def listed(table, field):
    return field.name in table.get(field.containing_type.name, "").split()


def marker(field):
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return REAL
    kinds = {FieldDescriptor.TYPE_BYTES: TEXT, FieldDescriptor.TYPE_STRING: TEXT.decode()}
    return True if field.type == FieldDescriptor.TYPE_BOOL else kinds.get(field.type, INTEGER)


def planted(dialect, operator, only=None, depth=7):
    """A file with a marker in every value field, or in `only` those of one name."""
    numbers = count()

    def plant(message, above):
        for field in message.DESCRIPTOR.fields:
            held = getattr(message, field.name)
            if field.message_type:
                inner = field.message_type.name
                if above.count(inner) < REPEATS and len(above) < depth:
                    plant(held.add() if field.is_repeated else held, [*above, inner])
            elif listed(VALUES, field) and (only in (None, field.name) or field.name in RAW_FIELDS):
                if field.is_repeated:
                    held.append(marker(field))
                else:
                    setattr(message, field.name, marker(field))
        if message.DESCRIPTOR.name == "Tensor":  # uint8, with the typed fields behind the bytes
            message.dims.append(len(TEXT))
            message.data_type = 6 if "anf" in dialect else 2
        elif message.DESCRIPTOR.name == "Node":
            message.name, message.op_type = f"n{next(numbers)}", operator
            for each in message.input:
                each.name = "x"

    model = messages(dialect)["Model"](**HEADS[dialect])
    plant(model, [])
    return model.SerializeToString()


@pytest.mark.parametrize("dialect", TABLES)
def test_every_field_is_classified(dialect):
    fields = [f for each in messages(dialect).values() for f in each.DESCRIPTOR.fields]
    scalars = [field for field in fields if not field.message_type]
    assert [f.full_name for f in scalars if listed(VALUES, f) == listed(STRUCTURE, f)] == []


@pytest.mark.parametrize("operator", ["Constant", "Conv2D"])
@pytest.mark.parametrize("dialect", HEADS)
def test_no_marker_survives(tmp_path, dialect, operator):
    data = planted(dialect, operator)
    assert all(each in data for each in MARKERS[:-1])
    model = build.locate(tmp_path, "m.bin", data)
    exact = dialect == "mindir"  # there, that fill is the one that leaves values in
    for fill in ("empty", "random") if exact else ("empty", "random", "mindspore"):
        again, output = build.scrubbed(model, tmp_path / fill, fill=fill)
        written = build.content(again) + repr((output.details, output.warnings)).encode()
        assert [each for each in MARKERS if each in written] == []
        assert len(again.tensors) == len(model.tensors) > 0


@pytest.mark.parametrize(("dialect", "kind"), [("mindir", "Attribute"), ("anf", "Value")])
def test_no_marker_passes_as_a_setting_when_it_is_alone(tmp_path, dialect, kind):
    for name in VALUES[kind].split():
        if name not in ("i", "int_val", "uint_val"):  # one integer on an operator is a setting
            model = build.locate(tmp_path, "m.bin", planted(dialect, "Conv2D", name, depth=5))
            written = build.content(build.scrubbed(model, tmp_path / "out")[0])
            assert [each for each in MARKERS if each in written] == [], name


def test_no_marker_reaches_a_store(tmp_path):
    source, store = tmp_path / "source", tmp_path / "out.zarr"
    source.mkdir()
    for dialect in ("onnx_layout", "anf_debugger"):
        (source / dialect).write_bytes(planted(dialect, "Constant"))
    (source / "ckpt").write_bytes(build.entry("w", [8], "UInt8", TEXT) + build.field(2, TEXT))
    assert {each.status for each in tensorferry_jobs.scrub(source, store)} == {"done"}
    assert {e.status for e in tensorferry_jobs.restore(store, tmp_path / "back")} == {"done"}
    files = [path for root in (store, tmp_path / "back") for path in root.rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert [each for each in MARKERS if each in written] == []
