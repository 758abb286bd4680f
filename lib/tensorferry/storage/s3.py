"""S3 and its likes. A version is an ETag."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from tensorferry import __version__
from tensorferry.errors import ExistsError, MissingError, RunError, TensorferryError, UsageError
from tensorferry.files import FileInfo
from tensorferry.limits import MIB
from tensorferry.storage.bucket import PARTS_IN_FLIGHT, BucketStorage, Page
from tensorferry.storage.faults import (
    Fault,
    NoBucketError,
    TransientError,
    UnreachableError,
    from_status,
    is_a,
)
from tensorferry.storage.remote import Piece, nanoseconds
from tensorferry.threads import prefetch

_CONNECTIONS = 64
_SMALL_BODY_BYTES = MIB
_NOT_IMPLEMENTED = 501

# The codes that say more than their status does.
_CODES: dict[str, type[TensorferryError]] = {
    "BadDigest": TransientError,
    "ConditionalRequestConflict": TransientError,
    "ExpiredToken": RunError,
    "IncompleteBody": TransientError,
    "InvalidAccessKeyId": RunError,
    "InvalidBucketName": UsageError,
    "InvalidToken": RunError,
    "NoSuchBucket": NoBucketError,
    "OperationAborted": TransientError,
    "RequestTimeTooSkewed": RunError,
    "RequestTimeout": TransientError,
    "TokenRefreshRequired": RunError,
    "XAmzContentChecksumMismatch": TransientError,
}
_NO_CREDENTIALS = (
    "CredentialRetrievalError",
    "NoCredentialsError",
    "PartialCredentialsError",
    "SSOError",
    "TokenRetrievalError",
)


class S3Storage(BucketStorage):
    scheme = extra = "s3"

    def _connect(self) -> Any:
        from s3fs import S3FileSystem

        given = self._options.get("config_kwargs", {})
        config = {
            "parameter_validation": False,  # ours are fixed
            "user_agent": f"tensorferry/{__version__}",  # botocore's is rebuilt for each request
            "max_pool_connections": _CONNECTIONS,
            "retries": {"total_max_attempts": 1},
        } | given
        # Signing a body is a SHA-256 that costs more than storing it. Its CRC-32 is still sent.
        config["s3"] = {"payload_signing_enabled": False} | given.get("s3", {})
        fs = S3FileSystem(**self._options | {"config_kwargs": config})
        events = fs.connect().meta.events
        events.register_last("before-call.s3", _send_small_bodies_at_once, "tensorferry")
        return fs

    def _judge(self, error: Exception) -> Fault:
        if is_a(error, "ClientError") and (reply := getattr(error, "response", None)):
            code, message = (reply["Error"].get(key) or "" for key in ("Code", "Message"))
            detail = "" if code.isdigit() else f"{code}: {message}"  # a HEAD's reply has no body
            fault = from_status(reply["ResponseMetadata"]["HTTPStatusCode"], detail)
            return Fault(_CODES[code], fault.cause) if code in _CODES else fault
        if is_a(error, *_NO_CREDENTIALS):
            return Fault(RunError, f"{error}; for a public bucket, give the option anon=true")
        if is_a(error, "ProfileNotFound", "ParamValidationError", "InvalidRegionError"):
            return Fault(UsageError, " ".join(str(error).split()))
        if is_a(error, "EndpointConnectionError", "ConnectTimeoutError", "SSLError"):
            return Fault(UnreachableError, error)
        return super()._judge(error)

    def _request(self, method: str, name: str | None, **arguments: Any) -> Any:
        key = {} if name is None else {"Key": self._path(name)}
        return self._run(_send, self._client, method, {"Bucket": self._bucket} | key | arguments)

    def _list(self, prefix: str, after: str | None, limit: int) -> Page:
        token = {"ContinuationToken": after} if after else {}
        page = self._request("list_objects_v2", None, Prefix=prefix, MaxKeys=limit, **token)
        if "IsTruncated" not in page:  # botocore makes an empty listing of any other document
            raise Fault(TransientError, "the server's answer is not a listing")
        objects = [_info(each["Key"], each["Size"], each) for each in page.get("Contents", ())]
        return Page(objects, page["NextContinuationToken"] if page["IsTruncated"] else None)

    def _stat(self, name: str) -> FileInfo:
        head = self._request("head_object", name)
        return _info(name, head["ContentLength"], head)

    def _get(self, name: str) -> bytes:
        body: bytes = self._request("get_object", name)["Body"]
        return body

    def _read_range(self, info: FileInfo, offset: int, length: int) -> Piece:
        wanted = f"bytes={offset}-{offset + length - 1}"
        reply = self._request("get_object", info.name, Range=wanted, IfMatch=info.version)
        return Piece(reply["Body"], _version(reply) if "ETag" in reply else None)

    def _delete(self, name: str) -> None:
        self._request("delete_object", name)

    def _put(self, name: str, data: bytes, overwrite: bool) -> None:
        self._create("put_object", name, overwrite, Body=data)

    def _create(self, method: str, name: str, overwrite: bool, **arguments: Any) -> None:
        if not overwrite:
            try:
                self._attempt(partial(self._request, method, name, IfNoneMatch="*", **arguments))
                return
            except Fault as fault:
                if fault.status != _NOT_IMPLEMENTED:
                    raise
            # A service that has no conditions leaves only looking first.
            try:
                self._attempt(partial(self._stat, name))
                raise Fault(ExistsError)
            except Fault as fault:
                if fault.kind is not MissingError:
                    raise
        self._request(method, name, **arguments)

    def _upload(self, name: str, size: int, parts: Iterator[bytes], overwrite: bool) -> None:
        begun = self._writing(name, partial(self._request, "create_multipart_upload", name))
        request = partial(self._request, name=name, UploadId=begun["UploadId"])

        def send(numbered: tuple[int, bytes]) -> dict[str, Any]:
            number, body = numbered
            reply = self._publish(
                name, lambda: request("upload_part", PartNumber=number, Body=body)
            )
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            sent = {"Parts": list(prefetch(send, enumerate(parts, start=1), PARTS_IN_FLIGHT))}
            complete = partial(self._create, "complete_multipart_upload", name, overwrite)
            self._publish(name, partial(complete, UploadId=begun["UploadId"], MultipartUpload=sent))
        except BaseException:
            with suppress(Exception):  # once: a lifecycle rule removes what this does not
                request("abort_multipart_upload")
            raise


def _send_small_bodies_at_once(params: dict[str, Any], **_: Any) -> None:
    """botocore asks leave to send every body, which doubles the round trips of a small one."""
    if "Expect" in params["headers"]:
        body = params["body"]
        if body.seek(0, os.SEEK_END) <= _SMALL_BODY_BYTES:
            del params["headers"]["Expect"]
        body.seek(0)


async def _send(fs: Any, operation: str, arguments: dict[str, Any]) -> Any:
    """What s3fs's own `_call_s3` does, without its retries."""
    method = getattr(await fs.get_s3(arguments["Bucket"]), operation)
    reply = await method(**fs._get_s3_method_kwargs(method, **arguments))
    if body := reply.get("Body"):
        try:
            reply["Body"] = await body.read()
        finally:
            body.close()
    return reply


def _version(entry: Mapping[str, Any]) -> str:
    # Some services quote an ETag in a header and not in a listing.
    return '"{}"'.format(entry["ETag"].removeprefix("W/").strip('"'))


def _info(name: str, size: int, entry: Mapping[str, Any]) -> FileInfo:
    # Whole seconds, since a listing may give a fraction and a header never does.
    return FileInfo(
        name, size, _version(entry), nanoseconds(int(entry["LastModified"].timestamp()))
    )
