"""A stream gives a blob's bytes in order, in pieces that are neither tiny nor unbounded."""

import numpy as np

from tensorferry.blob import PIECE_BYTES, Memory, join, same_bytes

_NOISE = np.random.default_rng(0).bytes(3 * PIECE_BYTES)


def test_a_stream_joins_small_spans_and_copies_no_big_one():
    big = _NOISE[: PIECE_BYTES // 2]
    parts = [*(_NOISE[n : n + 100] for n in range(1000)), big, b"between", _NOISE]
    pieces = list(join(parts).stream())
    assert b"".join(pieces) == b"".join(parts)
    assert [len(each) for each in pieces] == [100_000, len(big), 7, *[PIECE_BYTES] * 3]
    assert pieces[1] is big


def test_comparing_blobs_reads_the_second_in_few_requests():
    lengths = []

    class Counted(Memory):
        def read(self, offset, length):
            lengths.append(length)
            return super().read(offset, length)

    step = PIECE_BYTES // 16
    cut_up = join(_NOISE[at : at + step] for at in range(0, len(_NOISE), step))
    assert same_bytes(cut_up, Counted(_NOISE))
    assert lengths == [PIECE_BYTES] * 3
    assert not same_bytes(cut_up, Memory(_NOISE[:-1] + bytes([_NOISE[-1] ^ 1])))
