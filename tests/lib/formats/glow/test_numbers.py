"""Python's own formatting and parsing judge the vectorised ones."""

import ml_dtypes
import numpy as np
import pytest

from tensorferry.blob import Memory
from tensorferry.formats.glow import number_reader, number_writer


def printed(values, **options):
    options = {"glow_digits": False} | options
    blob, _ = number_writer.to_text(Memory(values.tobytes()), values.dtype.name, b", ", **options)
    text = blob.whole()
    assert len(text) == blob.size
    return text


def parsed(text, dtype):
    payload = number_reader.parse(Memory(text), b",", np.dtype(dtype).name, text.count(b","))
    return np.frombuffer(payload.whole(), dtype)


def hard_values(dtype):
    """Every 16-bit pattern or many random ones, the ends of the range, and powers of ten."""
    dtype = np.dtype(dtype)
    random = np.frombuffer(np.random.default_rng(0).bytes(70_000 * dtype.itemsize), dtype)
    if dtype.itemsize == 2:
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    elif dtype == np.float32:
        tens = np.array([10.0**power for power in range(-45, 39)], dtype)
        halves = np.arange(100_000.5, 100_100, dtype=dtype)
        edges = [tens, np.nextafter(tens, 0), np.nextafter(tens, np.inf), halves, [999_999.5, -0.0]]
        values = np.concatenate([random, *edges], dtype=dtype)
    else:
        limits = np.iinfo(dtype)
        values = np.concatenate([random, np.array([limits.min, limits.max, 0], dtype)])
    with np.errstate(invalid="ignore"):
        return values[values == values]


TYPES = ["float32", "float16", ml_dtypes.bfloat16, "int8", "uint8", "int16", "int32", "int64"]


@pytest.mark.parametrize("dtype", TYPES)
def test_glows_digits_are_those_of_printf(dtype):
    values = hard_values(dtype)
    expected = b"%g, " * len(values) % tuple(values.astype(np.float64).tolist())
    assert printed(values, glow_digits=True) == expected


@pytest.mark.parametrize("dtype", TYPES)
def test_default_digits_lose_nothing(dtype):
    values = hard_values(dtype)
    text = printed(values)
    number = int if values.dtype.kind in "iu" else float
    by_python = np.array([number(word) for word in text.split(b",")[:-1]], dtype)
    assert by_python.tobytes() == values.tobytes()
    assert parsed(text, dtype).tobytes() == values.tobytes()


def test_default_digits_are_glows_where_those_are_enough():
    values = np.array([0.1, -0.0, 1e-5, 1e6, 1 / 3, np.nan, -np.inf], np.float32)
    assert printed(values) == b"0.1, -0, 1e-05, 1e+06, 0.333333343, nan, -inf, "


def test_six_digits_of_bfloat16_round_to_nearest():
    values = hard_values(ml_dtypes.bfloat16)
    assert parsed(printed(values, glow_digits=True), values.dtype).tobytes() == values.tobytes()


def test_integers_are_cut_toward_zero_and_rounding_is_brought_back_in_range():
    text = b"1.9, -1.9, 1.23457e+06, 2.147484e+09, -2.147484e+09,"
    assert parsed(text, "int32").tolist() == [1, -1, 1234570, 2**31 - 1, -(2**31)]


def test_a_long_text_is_parsed_again_in_pieces(monkeypatch):
    monkeypatch.setattr(number_reader, "PIECE_BYTES", 100)
    monkeypatch.setattr(number_reader, "MAX_VALUE_BYTES", 64)
    values = np.arange(-500, 500, dtype=np.int32)
    text = printed(values).replace(b"0, ", b"0 ,\r\n") + b"\n" * 200
    assert parsed(text, "int32").tolist() == values.tolist()
