import random
import struct
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry.blob import Memory
from tensorferry.errors import DamagedError, RefusedError, TensorferryError
from tensorferry.formats.mlnet import loading
from tensorferry.formats.mlnet.build import component
from tensorferry.formats.mlnet.idv import Annotation, Column, Schema
from tensorferry.formats.mlnet.keyfile import read_key, write_key
from tensorferry.formats.mlnet.reader import MARK_ENTRY
from tensorferry.formats.mlnet.values import Values
from tests.lib.formats.mlnet import pipelines as p
from tests.lib.formats.mlnet import trained
from tests.lib.formats.mlnet.support import export, locate, rezip, scrub, sound, unzip, zipped
from tests.lib.formats.tensorflow import graphs

STEP = "TransformerChain/Transform_000/Transform_000"
KEY = f"{STEP}/Model/Model.key"
# Offsets in the body of that CSR predictor.
CLASSES, ROW_STARTS, INDEX_COUNT, INDICES = 8, 28, 44, 48


def put(offset, code, *values):
    def edit(data):
        data = bytearray(data)
        struct.pack_into(f"<{code}", data, offset % len(data), *values)
        return bytes(data)

    return edit


def in_body(edit):
    def whole(data):
        header, body, strings = read_key(Memory(data))
        return write_key(header, Memory(edit(body.whole())), strings).whole()

    return whole


_FAULTS = [
    (KEY, put(0, "B", 0), "wrong signature"),
    (KEY, put(0x40, "B", 65), "wrong signature 'ACLINEAR'"),
    (KEY, put(-1, "B", 0), "wrong tail"),
    (KEY, lambda data: data[:-9], "cut short"),
    (KEY, lambda data: data[:100], "header: cut short"),
    (KEY, put(0x0C, "I", 0x10003), "header version 1.3 is too new"),
    (KEY, put(0x48, "II", 0x10009, 0x10009), "version 1.9 of MulticlassLinear is too new"),
    (KEY, lambda data: put(0x48, "I", 0x10002)(in_body(lambda b: b + b"1")(data)), "1.2 of Multi"),
    (KEY, put(0x18, "q", 1 << 60), "body: cut short"),
    (KEY, put(0x28, "q", -8), "string table: a size of -8 is negative"),
    (KEY, in_body(lambda body: body + b"\0"), "1 bytes are left over"),
    (KEY, in_body(lambda body: body[:-1]), "weights: a count of 3 is larger than the 11 bytes"),
    (KEY, in_body(put(0, "i", 8)), "float size: 8 is not 4"),
    (KEY, in_body(put(CLASSES, "i", 2**31 - 1)), "biases: cut short"),
    (KEY, in_body(put(CLASSES, "i", 0)), "classes: 0 is less than 1"),
    (KEY, in_body(put(INDEX_COUNT, "i", 2**31 - 1)), "a count of 2,147,483,647 is larger"),
    (KEY, in_body(put(INDEX_COUNT, "i", -1)), "a count of -1 is negative"),
    (KEY, in_body(put(INDICES, "i", 3)), "index 3 is out of range for 3 features"),
    (KEY, in_body(put(INDICES, "i", -1)), "index -1 is out of range"),
    (KEY, in_body(put(INDICES, "i", 1)), "do not rise"),
    (KEY, in_body(put(ROW_STARTS + 4, "i", 3)), "CSR row starts"),
    (f"{STEP}/Model.key", in_body(put(0, "i", 99)), "feature column: bad string id 99"),
    (f"{STEP}/Model/LabelNames", put(4, "i", -2), "bad string id -2"),
    (f"{STEP}/Model/LabelNames", lambda data: data + bytes(4), "left over"),
    (f"{STEP}/TrainSchema", put(0, "B", 0), "wrong signature"),
    (f"{STEP}/TrainSchema", put(256, "i", 7), "annotation 'SlotNames' of column 'Features'"),
    ("TransformerChain/Model.key", put(0, "B", 0), "wrong signature"),
    (
        "TransformerChain/Model.key",
        in_body(lambda _: struct.pack("<3i", 2, 7, 7)),
        "'Transform_001'",
    ),
    ("Schema", put(-1, "B", 0), "wrong tail"),
    ("Schema", put(16, "Q", 1 << 60), "too new"),
    ("Schema", put(24, "q", -5), "offset -5 lies outside"),
    ("Schema", put(48, "i", 2**31 - 1), "columns is impossible"),
]


@pytest.mark.parametrize(("entry", "edit", "cause"), [pytest.param(*f, id=f[2]) for f in _FAULTS])
def test_damage_names_the_entry_and_the_cause(entry, edit, cause):
    entries = unzip(p.CASES["csr, float labels"].data)
    model = locate(rezip(entries | {entry: edit(entries[entry])}))
    assert model.format == "mlnet"
    assert model.damage.startswith(f"entry {entry!r}: ")
    assert cause in model.damage


def test_damage_in_one_component_spares_the_others():
    entries = unzip(p.CASES["legacy"].data) | {"Predictor/Calibrator/Model.key": b""}
    model = locate(rezip(entries))
    assert "Predictor/Calibrator/Model.key" in model.damage
    assert model.tensors["Predictor.Predictor.weights"].read().shape == (3,)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data[:-1], "is larger than"),
        (lambda data: data + b"\0", "left over"),
        (put(4, "B", 0xFF), "ONNX model"),
    ],
)
def test_damage_in_an_embedded_model(edit, cause):
    entries, name = unzip(p.CASES["onnx"].data), "TransformerChain/Transform_000/OnnxModel"
    damage = locate(rezip(entries | {name: edit(entries[name])})).damage
    assert damage.startswith(f"entry {name!r}: ")
    assert cause in damage


@pytest.mark.parametrize(
    "name", ["TransformerChain/Model.key", "TransformerChain/Transform_000/OnnxModel"]
)
def test_an_absent_entry(name):
    entries = unzip(p.CASES["onnx"].data)
    del entries[name]
    assert locate(rezip(entries)).damage == f"entry {name!r}: it is absent"


def test_a_cut_zip_and_a_wrong_crc():
    entries = unzip(p.CASES["onnx"].data)
    data = rezip(entries, zipfile.ZIP_STORED)
    assert "not a whole zip" in locate(data[: len(data) // 2]).damage
    weights = locate(data).tensors["W"].read().tobytes()
    assert "OnnxModel' has a wrong CRC" in locate(data.replace(weights, weights[::-1])).damage
    assert (
        "Version.txt' has a wrong CRC"
        in locate(data.replace(b"tensorferry", b"TENSORFERRY")).damage
    )


@pytest.mark.parametrize(
    "path", ["../x", "a\\..\\..\\x", "/etc/x", "\\x", "C:x", "", "a//b", "a\0"]
)
def test_a_path_that_leaves_its_folder(path):
    damage = locate(p.with_saved_model({path: b"1"})).damage
    assert f"TFSavedModel': path {path!r} is not a relative path" in damage


def test_paths_that_collide_or_leave_the_zip():
    for files in ({"a/b": b"", "a\\b": b""}, {"a": b"", "a/b": b""}):
        assert "collides" in locate(p.with_saved_model(files)).damage
    entries = unzip(p.CASES["onnx"].data)
    assert "'../up' is not a relative path" in locate(rezip(entries | {"../up": b""})).damage
    assert "nested folders" in locate(rezip(entries | {"a/" * 99 + "b": b""})).damage


def test_a_release_that_stored_no_model_is_reported():
    assert "releases 1.3.1 to 1.5.5 stored no model" in locate(p.with_saved_model(None)).damage


def test_variables_that_do_not_fit_their_index():
    files = graphs.variable_files(W=graphs.W)
    index, data = files
    assert "variable 'W': cut short" in locate(p.with_saved_model(files | {data: b"1234"})).damage
    assert f"{data} is absent" in locate(p.with_saved_model({index: files[index]})).damage
    assert "not a whole table" in locate(p.with_saved_model({index: files[index][-48:]})).damage


def test_a_mark_that_names_no_fill():
    data = rezip(unzip(p.CASES["platt"].data) | {MARK_ENTRY: b"\xff"})
    assert "names no fill" in locate(data).damage


def without_values(step):
    return rezip(unzip(zipped(p.FEATURES, step)) | {MARK_ENTRY: b"empty"})


def test_clusters_are_limited_even_if_they_have_no_values():
    fields = {"float_size": 4, "clusters": 2**31 - 1, "features": 1}
    fields["centroids"] = Values("float32", (), None)
    data = without_values(component("KMeansPredictor", (1, 2), fields))
    assert "clusters pass the limit" in locate(data).damage


@pytest.fixture
def room_for_a_megabyte(monkeypatch):
    """Each model below asks for many things, of which any one fits."""
    monkeypatch.setattr(loading, "MAX_LOADED_BYTES", 1 << 20)


@pytest.mark.usefixtures("room_for_a_megabyte")
def test_the_terms_that_a_scrub_makes_are_limited_together():
    row = {"typed": 0, "count": 9000, "terms": Values("string", (9000,), None)}
    data = without_values(component("TermManager", (1, 2), {"vocabularies": [row] * 9}))
    with pytest.raises(DamagedError, match="lists pass the limit"):
        scrub(data, fill="zeros")


@pytest.mark.usefixtures("room_for_a_megabyte")
def test_the_tables_that_a_conversion_makes_are_limited_together():
    pairs = [p.pair(f"Hot{at}", "K", bag=0) for at in range(9)]
    step = p.mapping("KeyToVectorTransform", (1, 2), *pairs)
    with pytest.raises(RefusedError, match="its tables would pass"):
        export(zipped([Column("K", p.typed("uint32", keys=50_000))], step), "onnx")


@pytest.mark.usefixtures("room_for_a_megabyte")
def test_the_values_of_classes_are_limited_together():
    stores_nothing = Memory(struct.pack("<4i", 1, 50_000, 0, 0))
    values = {"KeyValues": Annotation(p.typed("int64", 50_000), stores_nothing)}
    step = p.prediction("MulticlassPredXfer", p.one_versus_all(0), 3, p.terms(3))
    step.fields["TrainSchema"] = Schema([Column("Label", p.typed("uint32", keys=50_000), values)])
    tensors = sound(zipped(p.FEATURES, *[step] * 9)).tensors
    assert sum(key.endswith("class_values") for key in tensors) == 2


_ENTRIES = [unzip(data) for data in (*(case.data for case in p.CASES.values()), *p.RARE.values())]


@given(st.data())
def test_no_edit_gives_anything_but_a_result_or_a_named_error(data):
    entries = data.draw(st.sampled_from(_ENTRIES))
    name = data.draw(st.sampled_from(sorted(entries)))
    size = len(entries[name])
    at = data.draw(st.integers(256 if size > 256 else 0, size - 1))
    byte = data.draw(st.integers(0, 255))
    assert_result_or_named_error(rezip(entries | {name: put(at, "B", byte)(entries[name])}))


@pytest.mark.parametrize("recipe", trained.RECIPES)
def test_nor_does_an_odd_number_in_a_trained_model(judge, recipe):
    entries, generator = unzip(judge.train(recipe)), random.Random(recipe)
    sizes = {
        name: read_key(Memory(data))[1].size for name, data in entries.items() if ".key" in name
    }
    names = [name for name, size in sizes.items() if size > 12]
    for name in generator.choices(names, k=6):
        number = generator.choice([0, 1, -1, 2**31 - 1, 0x7FC00000])  # the last is a NaN
        edit = in_body(put(generator.randrange(min(sizes[name] - 4, 99)), "i", number))
        assert_result_or_named_error(rezip(entries | {name: edit(entries[name])}))


def assert_result_or_named_error(edited):
    damage = locate(edited).damage
    assert "the reader failed" not in (damage or "")
    for job in (
        () if damage else (lambda: scrub(edited, fill="zeros"), lambda: export(edited, "onnx"))
    ):
        try:
            assert job()
        except TensorferryError as error:
            assert str(error)  # noqa: PT017
