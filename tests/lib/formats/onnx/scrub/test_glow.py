import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tests.lib.formats.onnx.scrub.helpers import model, node, regressions, scrub, tensor
from tests.lib.formats.onnx.scrub.markers import INTEGER, REAL, TEXT, holds_marker

ONE = f"{1:.30f}"


def by_glow(nodes=(), producer="GlowONNXModelWriter", **initializers):
    built = model(nodes, **initializers)
    built.producer_name = producer
    return built


def annotated(doc_string, array=None, **options):
    original = by_glow(w=np.ones((2, 12), np.uint8) if array is None else array)
    original.graph.initializer[0].doc_string = doc_string
    return scrub(original, **options).model.graph.initializer[0]


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("ui8:0.0942:6", f"ui8:{ONE}:0"),
        (
            "$elemKind:ui8$qScale:0.0942$qOffset:6$layout:NHWC",
            f"$elemKind:ui8$qScale:{ONE}$qOffset:0$layout:NHWC",
        ),
        (f"$elemKind:uindex8$layout:{TEXT}$note:{TEXT}", "$elemKind:uindex8$layout:*"),
        (f"$elemKind:uindex8$qScale:{REAL}$layout:*", "$elemKind:uindex8$layout:*"),
        (TEXT, ""),
    ],
)
def test_an_annotation_keeps_its_kind_and_layout_and_nothing_else(before, after):
    assert annotated(before).doc_string == after


def test_an_option_keeps_an_annotations_scale_and_offset():
    written = f"ui8:{0.125:.30f}:6"
    assert annotated(written, keep_quantization=True).doc_string == written


def test_a_padded_tensor_is_filled_to_its_strides():
    original = by_glow()
    written = "$elemKind:float$strides:4,1$layout:*"
    padded = np.full(8, REAL, "f").tobytes()
    original.graph.initializer.add(dims=[2, 3], data_type=1, raw_data=padded, doc_string=written)
    (after,) = scrub(original, fill="zeros").model.graph.initializer
    assert (after.doc_string, after.raw_data) == (written, bytes(32))


@pytest.mark.parametrize(("kind", "dtype"), [("ui8fused", "<f4"), ("ui4fusedfp16", "<f2")])
def test_random_fused_rows_end_in_a_scale_of_one_and_an_offset_of_zero(kind, dtype):
    rows = numpy_helper.to_array(annotated(f"{kind}:0:0", fill="random"))
    trailers = rows[:, -2 * np.dtype(dtype).itemsize :].copy().view(dtype)
    assert trailers.tolist() == [[1, 0], [1, 0]]


def test_custom_operators_keep_their_settings_and_lose_their_values():
    types = {"o0_elemKind": "i8", "o0_shape": [2, 6], "o0_qScale": REAL, "o0_qOffset": INTEGER}
    nodes = [
        node("Glow_Splat", "", "a", Value=REAL, **types),
        node("Glow_Concat", "a", "b", Inputs=["a"], Dim=1, Inputs_i0_qScale=REAL),
        node("Glow_Bucketize", "b", "c", Boundaries=[REAL] * 3),
        node("Glow_BackendsOwn", "c", "d", Table=[REAL], Kernels=[3, 3]),
        node("Identity", "d", "y", i0_qScale=REAL, partitionName="p0"),
    ]
    scrubbed = scrub(by_glow(nodes), fill="zeros")
    assert [attributes(each) for each in scrubbed.model.graph.node] == [
        {"Value": 0, "o0_elemKind": b"i8", "o0_shape": [2, 6], "o0_qScale": 1, "o0_qOffset": 0},
        {"Inputs": [b"a"], "Dim": 1, "Inputs_i0_qScale": 1},
        {"Boundaries": [0, 1, 2]},
        {"Table": [0], "Kernels": [3, 3]},
        {"i0_qScale": 1, "partitionName": b"p0"},
    ]
    assert "attribute 'Table'" in scrubbed.warnings[0]


def test_the_plain_dialects_quirks():
    convert = node("ConvertTo", "x", "a")
    convert.attribute.append(AttributeProto(name="shape", t=TensorProto(dims=[2, 6], data_type=10)))
    nodes = [
        convert,
        node("Quantize", "a", "b", scale=REAL, offset=INTEGER, elem_kind="i8"),
        node("IntLookupTable", "b", "c", values=[INTEGER] * 256, shape=[2, 6]),
        node("Constant", "", "repeats", value=[1, 2]),
        node("Tile", "c repeats", "d"),
        node("TopK", "d k", "e f"),
        node("ArgMax", "e", "y"),
    ]
    original = by_glow(nodes, "ONNXModelWriter", axis=[1], keepDims=[True], k=[3], other=[7])
    original.graph.initializer.append(tensor([2], "k"))
    scrubbed = scrub(original, fill="random")
    assert not holds_marker(scrubbed.data)
    assert scrubbed.model.graph.node[0] == convert
    assert scrubbed.details["kept_names"] == {
        "ArgMax axis": ["axis"],
        "ArgMax keepDims": ["keepDims"],
        "Tile repeats": ["repeats"],
        "TopK k": ["k", "k"],
    }


def test_the_record_of_a_fold_stays_and_metadata_goes():
    original = by_glow(w=[REAL])
    entries = {"ConstFoldNodeName": "fold", "ConstFoldResNo": "0", "note": TEXT}
    for key, value in entries.items():
        original.graph.initializer[0].external_data.add(key=key, value=value)
    helper.set_model_props(original, {"C2_with_q_params": TEXT})
    scrubbed = scrub(original, keep_quantization=True)
    assert not holds_marker(scrubbed.data)
    (folded,) = scrubbed.model.graph.initializer
    assert [each.key for each in folded.external_data] == ["ConstFoldNodeName", "ConstFoldResNo"]


def test_every_operator_sample_is_understood_and_stays_as_valid_as_it_was(samples):
    paths = sorted((samples / "glow/ops").glob("*.onnx"))
    assert len(paths) > 200
    for path in paths:
        original = onnx.load(path)
        scrubbed = scrub(original, fill="random")
        assert scrubbed.warnings == [], path.name
        for before, after in zip(original.graph.node, scrubbed.model.graph.node, strict=True):
            assert [a.name for a in before.attribute] == [a.name for a in after.attribute]
        assert regressions(original) == [], path.name
