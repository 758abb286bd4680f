"""The protobuf wire format, one field at a time."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from tensorferry.blob import Blob
from tensorferry.errors import DamagedError

VARINT, FIXED64, LEN, FIXED32 = 0, 1, 2, 5
FIXED_BYTES = {FIXED64: 8, FIXED32: 4}
LONGEST_VARINT = 10
MAX_MESSAGE_BYTES = 2**31 - 1  # what the protobuf libraries accept

_NUMBER = {VARINT: rb"[\x80-\xff]{0,9}[\x00-\x7f]", FIXED64: rb".{8}", FIXED32: rb".{4}"}


class Field(NamedTuple):
    number: int
    wire_type: int
    value: int  # a varint's value; for the other wire types, the length of the content
    end: int

    @property
    def start(self) -> int:
        """Where the content of a field that is not a varint begins."""
        return self.end - self.value


def varint(value: int) -> bytes:
    value &= (1 << 64) - 1  # negative numbers are sent as their two's complement
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@lru_cache(4096)  # a graph has thousands of constants, in a few sizes
def header(number: int, length: int) -> bytes:
    """The bytes before the content of a length-delimited field."""
    return varint(number << 3 | LEN) + varint(length)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the value and where it ends. Raises IndexError if the data ends first."""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for count in range(LONGEST_VARINT):
        byte = data[at + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DamagedError(f"a varint is longer than {LONGEST_VARINT} bytes")


def read_field(data: bytes, at: int, base: int = 0) -> Field:
    """Parse the header of the field at offset `at`, from data that starts at offset `base`."""
    tag, after = read_varint(data, at - base)
    number, wire_type = tag >> 3, tag & 7
    if wire_type in FIXED_BYTES:
        value = FIXED_BYTES[wire_type]
    elif wire_type in (VARINT, LEN):
        value, after = read_varint(data, after)
    else:
        number = 0
    if not number:
        raise DamagedError(f"no protobuf field starts at offset {at:,}")
    return Field(number, wire_type, value, base + after + (0 if wire_type == VARINT else value))


@cache
def numbers_with(tag: int) -> re.Pattern[bytes]:
    """Matches numbers that follow each other, each with this tag."""
    # The matcher keeps a frame for each repeat, so without a bound a long list would fill memory.
    return re.compile(b"(?:%b%b){1,4096}" % (re.escape(varint(tag)), _NUMBER[tag & 7]), re.S)


def overrun(number: int, at: int, stop: int, end: int) -> DamagedError:
    return DamagedError(
        f"cut short: field {number} at offset {at:,} needs {stop - end:,} more bytes than are left"
    )


def fields(blob: Blob) -> Iterator[Field]:
    """Yield a message's own fields, without reading their content."""
    window, base, at = b"", 0, 0
    while at < blob.size:
        try:
            field = read_field(window, at, base)
        except IndexError:
            window, base = extended(blob, window, base, at), at
            continue
        if field.end > blob.size:
            raise overrun(field.number, at, field.end, blob.size)
        yield field
        at = field.end


def extended(blob: Blob, window: bytes, base: int, at: int) -> bytes:
    """Return a window that starts at `at` and reaches further than the one at `base`."""
    kept = window[at - base :]
    if at + len(kept) >= blob.size:
        raise DamagedError(f"cut short inside the field at offset {at:,}")
    return kept + blob.peek(at + len(kept))
