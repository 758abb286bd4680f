import tensorferry
import tensorferry_jobs
from tests.lib.formats.mindspore import build
from tests.lib.formats.mindspore.build import tree

W = build.weights(64, 64)
CKPT = build.array_entry("w", W)
HALF = build.entry("w", W.shape, "Float32", W.tobytes()[: W.nbytes // 2])
DAMAGED = {
    "cut.ckpt": (CKPT + CKPT[:100], "cut short"),
    "slice.ckpt": (HALF, "too short"),
    "crc.ckpt": (build.with_crc(CKPT, b"other"), "wrong CRC"),
    "absent.mindir": (build.mindir([], [build.external(W, "g:w", "gone")]), "is absent"),
    "outside.mindir": (build.mindir([], [build.external(W, "g:w", "../w")]), "outside the source"),
}


def test_damaged_files_are_named_with_their_cause_and_still_restore(tmp_path):
    source, store = tmp_path / "source", tmp_path / "s.zarr"
    source.mkdir()
    for name, (data, _) in DAMAGED.items():
        (source / name).write_bytes(data)
    for report in (
        tensorferry_jobs.migrate(source, store),
        tensorferry_jobs.scrub(source, tmp_path / "out"),
        tensorferry_jobs.export(store, tmp_path / "out", to="mindspore-ckpt"),
    ):
        results = {
            each.model: (each.status, DAMAGED[each.model][1] in each.error) for each in report
        }
        assert results == dict.fromkeys(DAMAGED, ("damaged", True))
    assert tree(tmp_path / "out") == {}
    tensorferry_jobs.restore(store, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(source)


def test_the_old_split_form_travels_with_its_data_files(tmp_path):
    source, store = tmp_path / "source", tmp_path / "s.zarr"
    source.mkdir()
    (source / "m_graph.mindir").write_bytes(build.old_split(source, {"a": W, "b": -W}))
    statuses = [(each.model, each.status) for each in tensorferry_jobs.migrate(source, store)]
    assert statuses == [("m_graph.mindir", "done")]
    stored = tensorferry.open_store(store)["m_graph.mindir"]
    assert build.arrays(stored) == {"a": W.tolist(), "b": (-W).tolist()}
    assert [each.status for each in tensorferry_jobs.migrate(source, store)] == ["unchanged"]
    assert [each.status for each in tensorferry_jobs.scrub(store, tmp_path / "out")] == ["done"]
    assert list(tensorferry.open_model(tmp_path / "out/m_graph.mindir").tensors) == ["a", "b"]
    tensorferry_jobs.restore(store, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(source)


def test_an_encrypted_file_is_carried_and_other_jobs_say_why_they_fail(tmp_path):
    source, store = tmp_path / "source", tmp_path / "s.zarr"
    source.mkdir()
    (source / "m.mindir").write_bytes(b"\xda^:\x7f" + W.tobytes())
    (result,) = tensorferry_jobs.migrate(source, store)
    assert (result.status, result.format) == ("done", "mindspore-encrypted")
    assert tensorferry.open_store(store)["m.mindir"].details == {"encryption": "SM4-CBC"}
    for (result,) in (
        tensorferry_jobs.scrub(store, tmp_path / "out"),
        tensorferry_jobs.export(source, tmp_path / "out", to="npz"),
    ):
        assert (result.status, "encrypted with SM4-CBC" in result.error) == ("failed", True)
    tensorferry_jobs.restore(store, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(source)
