"""The envelope of a `Model.key`: header, body, string table, assembly name and tail."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorferry import limits
from tensorferry.blob import Blob, join
from tensorferry.errors import DamagedError
from tensorferry.formats.base import inside
from tensorferry.formats.mlnet.cursor import MAX_TERMS, Cursor, cut_utf16, utf16

KEY = "Model.key"
BINARY_KEY = "Model.bin"  # replaces KEY in a component that saves itself as one stream

_SIGNATURE, _TAIL = b"ML\0MODEL", b"LEDOM\0LM"
_HEADER = struct.Struct("<8s4H6q8s4H24s24s3qI100x")
_WITH_ASSEMBLY = 1, 2  # the newest header version, which added the assembly name

Version = tuple[int, int]  # major, minor


class _Fields(NamedTuple):
    magic: bytes
    header_minor: int
    header_major: int
    header_needed_minor: int
    header_needed_major: int
    body_at: int
    body_size: int
    ends_at: int
    ends_size: int
    characters_at: int
    characters_size: int
    signature: bytes
    minor: int
    major: int
    needed_minor: int
    needed_major: int
    loader: bytes
    alternative: bytes
    tail_at: int
    end: int
    assembly_at: int
    assembly_size: int


@dataclass(frozen=True)
class Header:
    loader: str
    signature: str  # a space stands for a zero byte
    written: Version
    needed: Version
    assembly: str = ""
    alternative: str = ""  # the loader to try when the first is unknown
    header_written: Version = _WITH_ASSEMBLY
    header_needed: Version = _WITH_ASSEMBLY


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def is_key(blob: Blob) -> bool:
    return blob.read(0, min(blob.size, len(_SIGNATURE))) == _SIGNATURE


def read_key(blob: Blob) -> tuple[Header, Blob, list[str]]:
    """Return the header, the body and the string table."""
    with inside("header"):
        raw = _Fields(*_HEADER.unpack(Cursor(blob).read(_HEADER.size)))
    if raw.magic != _SIGNATURE:
        raise DamagedError(f"wrong signature {raw.magic!r}")
    header_written = raw.header_major, raw.header_minor
    header_needed = raw.header_needed_major, raw.header_needed_minor
    if header_needed > _WITH_ASSEMBLY:
        raise DamagedError(f"header version {dotted(header_needed)} is too new")
    cursor = Cursor(blob, _HEADER.size)
    with inside("body"):
        body = _section(cursor, raw.body_at, raw.body_size)
    with inside("string table"):
        ends = _section(cursor, raw.ends_at, raw.ends_size)
        limits.enforce(ends.size // 8, MAX_TERMS, "strings")
        characters = _section(cursor, raw.characters_at, raw.characters_size)
        strings = cut_utf16(_loaded(characters), Cursor(ends).array("<i8", ends.size // 8))
    assembly = b""
    if header_written >= _WITH_ASSEMBLY:
        with inside("assembly name"):
            assembly = _loaded(_section(cursor, raw.assembly_at, raw.assembly_size))
    with inside("tail"):
        tail = _section(cursor, raw.tail_at, len(_TAIL)).whole()
    if tail != _TAIL or raw.end != cursor.at:
        raise DamagedError("wrong tail, or a wrong offset of its end")  # its bytes may be weights
    header = Header(
        loader=raw.loader.rstrip(b"\0").decode("latin-1"),
        signature=raw.signature.replace(b"\0", b" ").decode("latin-1"),
        written=(raw.major, raw.minor),
        needed=(raw.needed_major, raw.needed_minor),
        assembly=assembly.decode("utf-16-le", "replace"),
        alternative=raw.alternative.rstrip(b"\0").decode("latin-1"),
        header_written=header_written,
        header_needed=header_needed,
    )
    return header, body, strings


def _section(cursor: Cursor, at: int, size: int) -> Blob:
    """Sections follow each other with no gaps. An absent one has offset 0."""
    if at != cursor.at and (at or size):
        raise DamagedError(f"it is at offset {at:,}, but belongs at {cursor.at:,}")
    return cursor.take(size)


def _loaded(blob: Blob) -> bytes:
    return Cursor(blob).read(blob.size)


def write_key(header: Header, body: Blob, strings: Sequence[str]) -> Blob:
    encoded = [utf16(each) for each in strings]
    ends = np.cumsum([len(each) for each in encoded], dtype="<i8").tobytes()
    characters, assembly = b"".join(encoded), utf16(header.assembly)
    ends_at = _HEADER.size + body.size
    characters_at = ends_at + len(ends)
    assembly_at = characters_at + len(characters)
    tail_at = assembly_at + len(assembly)
    head = _HEADER.pack(
        _SIGNATURE,
        *reversed(header.header_written),
        *reversed(header.header_needed),
        *(_HEADER.size, body.size),
        *((ends_at, len(ends), characters_at, len(characters)) if strings else (0, 0, 0, 0)),
        header.signature.replace(" ", "\0").encode("latin-1"),
        *reversed(header.written),
        *reversed(header.needed),
        header.loader.encode("latin-1"),
        header.alternative.encode("latin-1"),
        *(tail_at, tail_at + len(_TAIL)),
        *((assembly_at, len(assembly)) if assembly else (0, 0)),
    )
    return join([head, body, ends + characters + assembly + _TAIL])
