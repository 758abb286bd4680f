"""What a reader has peeked at in a remote file is not requested again."""

import pickle
import random

import pytest

from tensorferry import peeked
from tensorferry.blob import Memory
from tensorferry.files import File, FileInfo

WINDOW = 100


class Remote(Memory):
    remote = True

    def __init__(self, data):
        super().__init__(data)
        self.requested = []

    def read(self, offset, length):
        self.requested += range(offset, offset + length)
        return super().read(offset, length)

    def peek(self, offset):
        return self.read(offset, min(WINDOW, self.size - offset))


def opened(data):
    file = File(FileInfo("f", len(data)), origin := Remote(data))
    file.keep_peeks()
    return file, origin


@pytest.mark.parametrize("seed", range(20))
def test_any_peeks_and_reads_give_the_files_bytes(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(peeked, "_MOST_KEPT_BYTES", most := draw.choice([0, 300, 5000]))
    file, _ = opened(data := draw.randbytes(draw.randint(1, 1500)))
    for _ in range(60):
        offset = draw.randrange(len(data))
        assert (piece := file.peek(offset))
        assert data.startswith(piece, offset)
        starts = [draw.randint(0, len(data)) for _ in range(3)]
        ranges = [(start, draw.randint(0, len(data) - start)) for start in starts]
        assert file.read_many(ranges) == [data[at : at + length] for at, length in ranges]
    assert file.peeked_bytes <= min(most, len(data))


def test_only_the_last_byte_is_requested_twice():
    file, origin = opened(data := random.Random(0).randbytes(1000))
    for offset in (0, 50, 400, 500, 950):
        file.peek(offset)
    file.fetch()
    assert file.whole() == data
    assert sorted(origin.requested) == [*range(1000), 999]


def test_no_kept_byte_goes_to_another_worker():
    file, _ = opened(bytes(1000))
    file.peek(0)
    assert (file.peeked_bytes, pickle.loads(pickle.dumps(file)).peeked_bytes) == (WINDOW, 0)
