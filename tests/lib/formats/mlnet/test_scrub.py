import numpy as np
import pytest

from tensorferry.errors import RefusedError
from tensorferry.formats.mlnet.build import component
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.cursor import sized, str7
from tensorferry.formats.mlnet.idv import Annotation, Column, Schema
from tensorferry.formats.mlnet.values import Values
from tests.lib.formats.mlnet import pipelines as p
from tests.lib.formats.mlnet.support import (
    arrays,
    export,
    found_in,
    rezip,
    scrub,
    scrub_output,
    sound,
    unzip,
    zipped,
)
from tests.lib.formats.tensorflow import graphs

FILLS = ("empty", "zeros", "random", "mindspore")


def paths_and_loaders(model):
    return [(each["path"], each["loader"]) for each in model.details["components"]]


def scrubbable(facts):
    """Whether a sample has no SavedModel."""
    return not any(each.get("fields", {}).get("frozen") is False for each in facts["components"])


@pytest.mark.parametrize("name", p.CASES)
def test_no_learned_value_survives(name):
    data = p.CASES[name].data
    assert found_in(data, p.SECRETS)
    for fill in FILLS:
        result = scrub(data, fill=fill)
        assert found_in(result, p.SECRETS) == [], fill
        model = sound(result)
        assert paths_and_loaders(model) == paths_and_loaders(sound(data))
        hollow = fill in ("empty", "mindspore")
        assert model.details["scrubbed"] == ("empty" if hollow else fill)
        assert {tensor.has_data for tensor in model.tensors.values()} == {not hollow}


@pytest.mark.parametrize("name", p.CASES)
def test_real_mlnet_scores_what_was_scrubbed(judge, name):
    case = p.CASES[name]
    outputs = [each.removesuffix(".output") for each in case.outputs]
    for fill in ("zeros", "random"):
        assert judge.score(scrub(case.data, fill=fill), case.rows[:3], outputs)


@pytest.mark.parametrize("name", p.CASES)
def test_a_scrub_does_not_depend_on_the_values(name):
    data = p.CASES[name].data
    for before in ("empty", "random"):
        again = scrub(scrub(data, fill=before, seed=1), fill="zeros")
        if "Sparse" not in repr([each.fields for each in sound(data).contents.pipeline.components]):
            assert again == scrub(data, fill="zeros")
        assert sound(again).details["scrubbed"] == "zeros"


def test_random_is_seeded():
    data = p.CASES["platt"].data
    assert scrub(data, fill="random", seed=1) == scrub(data, fill="random", seed=1)
    first, second = (arrays(sound(scrub(data, fill="random", seed=seed))) for seed in (1, 2))
    assert all((first[key] != second[key]).all() for key in first)


def test_sparse_indices_go_too():
    model = sound(scrub(p.CASES["csr, float labels"].data, fill="zeros"))
    (weights,) = (each for key, each in model.tensors.items() if key.endswith("weights"))
    assert (weights.shape, weights.details["stored_values"]) == ((3, 3), 0)


def test_an_unknown_component_fails_closed_or_is_emptied_on_request():
    entries = unzip(p.CASES["platt"].data)
    key = "TransformerChain/Transform_000/Model/Model.key"
    entries[key] = entries[key].replace(b"CaliPredExec", b"NotKnownExec")
    entries[key.replace("Model.key", "Trees.txt")] = p.SECRET.encode()
    with pytest.raises(
        RefusedError, match=r"NotKnownExec at 'TransformerChain/Transform_000/Model'"
    ):
        scrub(rezip(entries))
    output = scrub_output(rezip(entries), drop_unknown=True, fill="zeros")
    result = output.files["model.zip"].whole()
    assert "NotKnownExec" in output.warnings[0]
    assert found_in(result, p.SECRETS) == []
    assert sound(result).details["unknown_components"] == ["NotKnownExec"]


def test_entries_and_bytes_that_nothing_reads_are_left_out():
    entries = unzip(p.CASES["platt"].data)
    entries["notes/weights.csv"] = p.SECRET.encode()
    for name in ("TransformerChain/Model.key", "Schema"):
        entries[name] += p.SECRET.encode()
    output = scrub_output(rezip(entries), fill="zeros")
    assert found_in(output.files["model.zip"].whole(), p.SECRETS) == []
    assert output.warnings == ["left out what no component reads: entry 'notes/weights.csv'"]


def test_an_entry_with_the_name_of_a_field_is_not_taken_for_it():
    name = "TransformerChain/Transform_000/threshold"
    data = rezip(unzip(p.CASES["platt"].data) | {name: b"notes"})
    assert scrub_output(data).warnings == [f"left out what no component reads: entry {name!r}"]
    assert unzip(export(data, "mlnet"))[name] == b"notes"


def test_only_roles_and_columns_stay_of_the_role_mapping():
    entries, name = unzip(p.CASES["legacy"].data), "TrainingInfo/RoleMapping.txt"
    entries[name] += f"{p.SECRET}\nLabel\tL\t{p.SECRET}\r\n".encode()
    assert unzip(scrub(rezip(entries)))[name].endswith(b"Role\tColumn\nFeature\tV\nLabel\tL\n")


def test_the_parameters_of_an_unknown_type_go():
    column = Column("U", ColumnType("Own", encoded=str7("Own") + sized(p.SECRET.encode())))
    fields = {"optional": [{"name": "U", "type": column.type}], "Schema.idv": Schema([column])}
    data = zipped([column], component("OptColTransform", (1, 2), fields))
    assert found_in(data, p.SECRETS)
    assert found_in(scrub(data), p.SECRETS) == []
    assert sound(scrub(data)).details["inputs"][0]["type"] == "Own"


def test_the_ranges_that_a_feature_selection_left_go():
    ranges = Annotation.of(p.typed("int32", 1, 2), Values.of("int32", [0, 1]))
    column = Column("Features", p.typed("float32", 3), {"CategoricalSlotRanges": ranges})
    (scrubbed,) = sound(scrub(zipped([column], p.regression(3)))).details["inputs"]
    assert scrubbed["annotations"] == []


def test_the_report_counts_what_an_embedded_model_keeps():
    text = """<ir_version: 4, opset_import: ["": 9]>
        g (float[1, 3] Features) => (float[3, 1] y) <int64[2] shape = {3, 1}> {
            y = Reshape(Features, shape) }"""
    data = p.case(p.FEATURES, [p.onnx_step(p.onnx_model(text), ["Features"], ["y"])], "y").data
    assert list(scrub_output(data).details["kept_names"].values()) == [["shape"]]
    assert scrub_output(data, drop_structural=True).details["kept"] == {}
    assert sound(scrub(data)).details["kept"] == {"Reshape shape": ["shape"]}


def test_the_warnings_of_an_embedded_model_reach_the_report():
    text = """<ir_version: 4, opset_import: ["": 9, "own": 1]>
        g (float[1, 3] Features) => (float[1, 3] y) { y = own.Boost<gain = 3.21>(Features) }"""
    data = p.case(p.FEATURES, [p.onnx_step(p.onnx_model(text), ["Features"], ["y"])], "y").data
    assert "'gain'" in scrub_output(data).warnings[0]


SAVED = {"saved_model.pb": graphs.saved_model(graphs.LINEAR)}


@pytest.mark.parametrize("more", [{}, graphs.variable_files(), {"assets/terms": b"hush"}])
def test_a_saved_model_with_no_variables_is_scrubbed(more):
    for fill in FILLS:
        result = scrub(p.with_saved_model(SAVED | more), fill=fill)
        assert found_in(result, [graphs.W.tobytes()[:4], b"hush"]) == []
        assert sound(result).tensors["W"].shape == graphs.W.shape


def test_variables_fail_closed():
    data = p.with_saved_model(SAVED | graphs.variable_files(V=graphs.W))
    with pytest.raises(RefusedError, match="index' of the TensorFlow SavedModel"):
        scrub(data)
    assert found_in(scrub(data, drop_unknown=True), [graphs.W.tobytes()[:4]]) == []


def _recorded_secrets(value):
    """The bytes of each learned number or term that chance would not give."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _recorded_secrets(each)
    elif isinstance(value, float) and np.float32(value).tobytes()[:2].strip(b"\0"):
        yield from (np.float32(value).tobytes(), np.float64(value).tobytes(), str(value).encode())
    elif isinstance(value, str) and len(value) > 3 and value not in ("Infinity", "NaN"):
        yield from (value.encode(), value.encode("utf-16-le"))


def test_samples_keep_no_recorded_value(recorded):
    learned = ("bias", "biases", "weights", "scale", "offset", "slope", "mean", "stddev", "values")
    learned += ("upper_bounds", "vocabularies", "label_names", "std_errors", "deviance")
    for name, data, facts in recorded:
        if "nopayload" in name:
            continue
        if not scrubbable(facts):
            with pytest.raises(RefusedError, match="SavedModel"):
                scrub(data)
        fields = [each.get("fields", {}) for each in facts["components"]]
        values = [each[key] for each in fields for key in learned if key in each]
        secrets = set(_recorded_secrets([values, facts.get("tensorflow_weights")]))
        secrets = {each for each in secrets if len(each) > 3}
        if any("gram" in each["loader"] for each in facts["components"]):
            # Their terms are words, which names are made of too.
            secrets = {each for each in secrets if not each.replace(b"\0", b"").isascii()}
        for fill in ("empty", "zeros"):
            result = scrub(data, fill=fill, drop_unknown=not scrubbable(facts))
            assert found_in(result, secrets) == [], name
            assert not any(each.endswith(".txt") and "Role" not in each for each in unzip(result))
            assert paths_and_loaders(sound(result)) == paths_and_loaders(sound(data))


def test_real_mlnet_scores_scrubbed_samples(judge, recorded):
    for name, data, facts in recorded:
        if facts["loads_in_1_5"] and scrubbable(facts):
            predictions = facts.get("predictions") or {"inputs": [], "outputs": [{}]}
            for fill in ("zeros", "random"):
                request = predictions["inputs"], list(predictions["outputs"][0])
                assert "error" not in (reply := judge.ask(scrub(data, fill=fill), *request)), (
                    name,
                    reply,
                )
