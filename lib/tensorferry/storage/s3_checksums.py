"""The checksums that go with a write to S3, and how a reply is compared with them.

A service that checked a CRC-32 repeats it. The others leave only the ETag, which is usually an MD5,
but not under SSE-KMS or SSE-C, nor in a directory bucket. MD5 is slow, so it is computed last.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from tensorferry.storage.base import Checksums
from tensorferry.storage.proof import from_base64, in_base64, md5, no_proof, wrong_proof

_MD5 = re.compile(r"[0-9a-f]{32}")
_PART_FIELD = re.compile(r"ETag|Checksum(?!Type)\w+")
_ENCRYPTION_FIELDS = ("ServerSideEncryption", "SSECustomerAlgorithm")


class SentPart(NamedTuple):
    entry: dict[str, Any]  # what names the part in the request that completes the upload
    crc32: bytes
    proven: bool


class Body:
    """The bytes of one request, with their checksums."""

    def __init__(self, data: bytes, *, send_crc32: bool) -> None:
        self._data = data
        self._crc32 = _crc32(data)
        self._md5 = None if send_crc32 else md5(data)

    def arguments(self) -> dict[str, Any]:
        if self._md5:
            return {"Body": self._data, "ContentMD5": in_base64(self._md5)}
        return {"Body": self._data, "ChecksumCRC32": in_base64(self._crc32)}

    def matches(self, reply: Mapping[str, Any]) -> bool | None:
        """Whether the reply's checksum is ours, or None if unknown: an ETag need not be an MD5."""
        etag = _etag(reply)
        if "ChecksumCRC32" in reply:
            return bool(reply["ChecksumCRC32"] == in_base64(self._crc32))
        return True if etag == (self._md5 or md5(self._data)).hex() else None

    def as_part(self, number: int, reply: Mapping[str, Any]) -> SentPart:
        """Describe the uploaded part. Raise a fault if the reply shows that other bytes arrived."""
        matches = self.matches(reply)
        # A part cannot be read back before the upload has replaced the object. So an ETag that
        # has every sign of being an MD5 is taken for one, while the part can still be sent again.
        encrypted = any(field in reply for field in _ENCRYPTION_FIELDS)
        if matches is False or (not matches and not encrypted and _MD5.fullmatch(_etag(reply))):
            raise wrong_proof()
        fields = {field: reply[field] for field in reply if _PART_FIELD.fullmatch(field)}
        return SentPart({"PartNumber": number} | fields, self._crc32, bool(matches))


def whole_matches(parts: Sequence[SentPart], reply: Mapping[str, Any]) -> bool | None:
    """Whether an upload's last reply proves it, by a checksum of the parts' checksums."""
    etag = _etag(reply)
    of_crcs = in_base64(_crc32(b"".join(part.crc32 for part in parts)))
    if reply.get("ChecksumCRC32", "").partition("-")[0] == of_crcs:
        return True
    etags = [_etag(part.entry) for part in parts]
    if all(part.proven for part in parts) and all(map(_MD5.fullmatch, etags)):
        of_etags = md5(bytes.fromhex("".join(etags))).hex()
        if etag == f"{of_etags}-{len(parts)}":
            return True
    return None  # services differ in how they combine checksums


def checksums_in(reply: Mapping[str, Any], *, etag_is_random: bool) -> Checksums:
    """The checksums of a whole object that a reply states."""
    encryption = reply.get("ServerSideEncryption", "AES256")
    etag_is_random |= encryption != "AES256" or "SSECustomerAlgorithm" in reply
    of_etag = () if etag_is_random or not _MD5.fullmatch(_etag(reply)) else (f"md5:{_etag(reply)}",)
    return (*from_base64("crc32", reply.get("ChecksumCRC32")), *of_etag)


def _crc32(data: bytes) -> bytes:
    return zlib_ng.crc32(data).to_bytes(4)


def _etag(reply: Mapping[str, Any]) -> str:
    if not reply.get("ETag"):
        raise no_proof()
    return str(reply["ETag"]).removeprefix("W/").strip('"').lower()
