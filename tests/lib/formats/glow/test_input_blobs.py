import numpy as np
import pytest

from tensorferry import DamagedError, RefusedError, UsageError, glow
from tests.lib.formats.glow.helpers import export, located, sound, written

NCHW = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5) / 7
NHWC = NCHW.transpose(0, 2, 3, 1)


def test_a_blob_is_nchw_on_disk_whatever_the_layout(tmp_path):
    glow.write_blob(tmp_path / "a", NCHW)
    glow.write_blob(tmp_path / "b", NHWC, "NHWC")
    np.save(tmp_path / "c.npy", NHWC)
    export(tmp_path / "c.npy", tmp_path / "c", "glow-blob", layout="NHWC")
    data = (tmp_path / "a").read_bytes()
    assert data.startswith(b"2 3 4 5 \n0 0.142857149 ")
    assert data == (tmp_path / "b").read_bytes() == (tmp_path / "c/c.blob").read_bytes()
    np.testing.assert_array_equal(sound(tmp_path / "a").tensors["a"].read(), NCHW)
    np.testing.assert_array_equal(glow.read_blobs(tmp_path / "a", "NHWC"), NHWC)


def test_batches_larger_than_one_are_joined_without_overlap(tmp_path):
    first = written(tmp_path / "a", b"2 1 1 2 \n10 11 12 13 ")
    second = written(tmp_path / "b", b"2 1 1 2 \n20 21 22 23 ")
    joined = glow.read_blobs([first, second])
    assert joined.shape == (4, 1, 1, 2)
    assert joined.ravel().tolist() == [10, 11, 12, 13, 20, 21, 22, 23]
    with pytest.raises(DamagedError, match=r"/c: .*cannot join"):
        glow.read_blobs([first, written(tmp_path / "c", b"1 1 2 1 \n1 2 ")])


def test_a_loader_reads_other_formats(tmp_path):
    np.save(tmp_path / "a.npy", NCHW)
    joined = glow.read_blobs([tmp_path / "a.npy"] * 2, "NHWC", loader=np.load)
    np.testing.assert_array_equal(joined, np.concatenate([NHWC, NHWC]))


@pytest.mark.parametrize(
    "data", [b"1 1 1 3\n1 2 3\n", b"\xef\xbb\xbf\r\n1 1 1 3 \r\n\r\n1  2\t3 \r\n\r\n"]
)
def test_a_loose_blob_reads_as_the_clean_one(tmp_path, data):
    assert sound(written(tmp_path / "t.txt", data)).tensors["t"].read().tolist() == [[[[1, 2, 3]]]]


def test_a_long_blob_is_recognised_from_its_start(tmp_path):
    assert sound(written(tmp_path / "t", b"1 1 50 100\n" + b"0.25 " * 5000)).format == "glow-blob"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("t.txt", b"1 1 1 3 \n1 2 ", "too few values"),
        ("t.txt", b"1 1 1 2 \n1 2 3 ", "too many values"),
        ("t.BLOB", b"1 1 1 2 \n1, 2, ", "wrong delimiter"),
        ("t.blob", b"1 1 1 2 \n1,2", "wrong delimiter"),
        ("t.blob", b"1 1 1 2 \n1 x ", "value 2, 'x', is not a number"),
    ],
)
def test_a_bad_blob_is_damaged(tmp_path, name, data, cause):
    assert cause in located(written(tmp_path / name, data)).damage


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("boxes.txt", b"1 2 3 4\n5 6 7 8\n"),
        ("boxes.txt", b"1 2 3 4 \n5 6 7 8 \n"),
        ("boxes.txt", b"1 1 2 4 \n5 6 7 8 \n5 6 7 8 \n"),
        ("notes.txt", b"1 2 3 4\nare numbers"),
        ("row.txt", b"1 2 3 4"),
        ("openvino.blob", bytes(range(200))),
    ],
)
def test_tables_and_other_blobs_are_plain(tmp_path, name, data):
    assert sound(written(tmp_path / name, data)).format == "plain"


def test_nothing_is_cast_or_guessed(tmp_path):
    with pytest.raises(RefusedError, match="float64"):
        glow.write_blob(tmp_path / "t", NCHW.astype(np.float64))
    with pytest.raises(UsageError, match="NCHW or NHWC"):
        glow.write_blob(tmp_path / "t", NCHW, "HWC")
    assert not (tmp_path / "t").exists()
