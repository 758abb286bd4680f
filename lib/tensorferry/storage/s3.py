"""S3 and its likes.

s3fs supplies the session, credentials and retries. The requests are our own, because its file
calls cannot pin a read to an ETag, stream a listing, or take every key literally.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec.asyn import sync

from tensorferry.errors import (
    ChangedError,
    ExistsError,
    MissingError,
    RunError,
    StorageError,
    TensorferryError,
    UsageError,
)
from tensorferry.files import File, FileInfo
from tensorferry.limits import MIB
from tensorferry.storage.base import Unlisted
from tensorferry.storage.remote import RemoteStorage, TransientError, file_info
from tensorferry.threads import prefetch

_PART_BYTES = 16 * MIB
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 2
_CONNECTIONS = 64

_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# By name, since botocore is imported only with s3fs.
_UNREACHABLE = {
    "ConnectTimeoutError",
    "CredentialRetrievalError",
    "EndpointConnectionError",
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "SSLError",
    "TokenRetrievalError",
    "UnauthorizedSSOTokenError",
}


class S3Storage(RemoteStorage):
    extra = "s3"

    def _fsspec_options(self) -> dict[str, Any]:
        options = super()._fsspec_options()
        # Signing a body is a SHA-256 that costs more than storing it. Its CRC-32 is still sent.
        defaults = {"max_pool_connections": _CONNECTIONS, "s3": {"payload_signing_enabled": False}}
        return options | {"config_kwargs": defaults | options.get("config_kwargs", {})}

    def _address(self, name: str) -> dict[str, str]:
        bucket, _, key = self._path(name).partition("/")
        return {"Bucket": bucket, "Key": key}

    def _request(self, method: str, name: str, **arguments: Any) -> Any:
        arguments |= self._address(name)
        return self._call(name, lambda: sync(self._fs.loop, self._send, method, arguments))

    async def _send(self, method: str, arguments: dict[str, Any]) -> Any:
        reply = await self._fs._call_s3(method, **arguments)
        if method != "get_object":
            return reply
        try:
            return await reply["Body"].read()
        finally:
            reply["Body"].close()

    def _classify(self, error: Exception) -> type[TensorferryError]:
        response = getattr(error.__cause__, "response", None)
        code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
        if code == "PreconditionFailed":
            return ChangedError
        if code in _BAD_CREDENTIALS or type(error).__name__ in _UNREACHABLE:
            return RunError
        if code == "NoSuchBucket" or type(error).__name__ == "ParamValidationError":
            return UsageError
        if isinstance(error, TypeError):  # an option that the client does not know
            return UsageError
        kind = super()._classify(error)
        # s3fs has already retried whatever the server answered, but not a body that was cut.
        return StorageError if code and kind is TransientError else kind

    def kind(self) -> str | None:
        if self._page("", MaxKeys=1).get("Contents") or not self._address("")["Key"]:
            return "folder"
        try:
            self._request("head_object", "")
        except MissingError:
            return None
        return "file"

    def _folder_key(self) -> str:
        key = self._address("")["Key"]
        return f"{key}/" if key else ""

    def _page(self, prefix: str, **arguments: Any) -> Any:
        arguments |= {"Bucket": self._address("")["Bucket"], "Prefix": self._folder_key() + prefix}
        return self._call(
            prefix, lambda: sync(self._fs.loop, self._send, "list_objects_v2", arguments)
        )

    def scan(self, prefix: str = "") -> Iterator[FileInfo | Unlisted]:
        lead = len(self._folder_key())
        page = self._page(prefix)
        while True:
            for entry in page.get("Contents", ()):
                name = entry["Key"][lead:]
                if name and not name.endswith("/"):
                    yield file_info(name, entry | {"size": entry["Size"]})
                elif entry["Size"]:  # an empty one only marks a folder
                    yield Unlisted(name or "/", "its key ends in a slash, which no file name can")
            if not page.get("IsTruncated"):
                return
            page = self._page(prefix, ContinuationToken=page["NextContinuationToken"])

    def stat(self, name: str) -> FileInfo:
        head = self._request("head_object", name)
        return file_info(name, head | {"size": head["ContentLength"]})

    def _read_range(self, info: FileInfo, offset: int, length: int) -> bytes:
        wanted = f"bytes={offset}-{offset + length - 1}"
        body: bytes = self._request("get_object", info.name, Range=wanted, IfMatch=info.version)
        return body

    def _confirm_version(self, info: FileInfo) -> None:
        """Every read carried the ETag as its condition."""

    def get(self, name: str) -> bytes:
        body: bytes = self._request("get_object", name)
        return body

    def _put(self, name: str, data: bytes) -> None:
        self._request("put_object", name, Body=data)

    def _remove(self, name: str) -> None:
        self._request("delete_object", name)

    def write(self, file: File, *, overwrite: bool) -> None:
        condition = {} if overwrite else {"IfNoneMatch": "*"}
        if file.size <= _PART_BYTES:
            self._publish("put_object", file.name, Body=b"".join(file.stream()), **condition)
            return
        upload = self._request("create_multipart_upload", file.name)["UploadId"]
        try:
            size = max(_PART_BYTES, -(-file.size // _MAX_PARTS))
            parts = enumerate(_equal_parts(file.stream(), size), start=1)
            send = partial(self._upload_part, file.name, upload)
            sent = {"Parts": list(prefetch(send, parts, _PARTS_IN_FLIGHT))}
            self._publish(
                "complete_multipart_upload",
                file.name,
                UploadId=upload,
                MultipartUpload=sent,
                **condition,
            )
        except BaseException:
            with suppress(TensorferryError):
                self._request("abort_multipart_upload", file.name, UploadId=upload)
            raise

    def _upload_part(self, name: str, upload: str, part: tuple[int, bytes]) -> dict[str, Any]:
        number, body = part
        reply = self._request("upload_part", name, UploadId=upload, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    def _publish(self, method: str, name: str, **arguments: Any) -> None:
        try:
            self._request(method, name, **arguments)
        except ChangedError:  # here the condition that failed is "nothing is there yet"
            raise ExistsError(f"{self.url}/{name} already exists") from None


def _equal_parts(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Regroup a stream into parts of one size, which some services insist on."""
    held: list[memoryview] = []
    room = size
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*held, rest[:room]])
            held, rest, room = [], rest[room:], size
        held.append(rest)
        room -= len(rest)
    if room < size:
        yield b"".join(held)
