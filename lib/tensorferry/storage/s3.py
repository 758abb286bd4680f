"""S3 and compatible services. A version is an ETag."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tensorferry import __version__
from tensorferry.errors import (
    ColdError,
    ExistsError,
    MissingError,
    RunError,
    TensorferryError,
    UsageError,
)
from tensorferry.files import FileInfo, Headers
from tensorferry.limits import KIB
from tensorferry.storage.base import Checksums, Receipt
from tensorferry.storage.bucket import PARTS_IN_FLIGHT, BucketStorage, Page, Upload
from tensorferry.storage.endpoints import s3_site
from tensorferry.storage.faults import (
    Fault,
    NoBucketError,
    ThrottledError,
    TransientError,
    UnreachableError,
    from_status,
    is_a,
    no_listing,
)
from tensorferry.storage.headers import HEADER_VALUE, Dialect
from tensorferry.storage.proof import Proof, no_proof
from tensorferry.storage.remote import Piece, nanoseconds
from tensorferry.storage.s3_checksums import Body, SentPart, checksums_in, whole_matches
from tensorferry.storage.s3_tuning import tune
from tensorferry.threads import prefetch

_CONNECTIONS = 64
_NOT_IMPLEMENTED = 501
_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")  # how the name of one, or of its access point, ends
_HEADERS_REMEMBERED = 1024
_COLD_CLASSES = ("GLACIER", "DEEP_ARCHIVE")  # GLACIER_IR can be read at once
_THAW_DAYS, _THAW_TIER = 7, "Standard"

# The error codes whose HTTP status alone would give the wrong kind of error.
_CODES: dict[str, type[TensorferryError]] = {
    "BadDigest": TransientError,
    "ConditionalRequestConflict": TransientError,
    "ExpiredToken": RunError,
    "IncompleteBody": TransientError,
    "InvalidAccessKeyId": RunError,
    "InvalidBucketName": UsageError,
    "InvalidObjectState": ColdError,
    "InvalidStorageClass": RunError,
    "InvalidToken": RunError,
    "KMS.ThrottlingException": ThrottledError,  # 400, when a bucket's key is used too often
    "NoSuchBucket": NoBucketError,
    "OperationAborted": TransientError,
    "RequestTimeTooSkewed": RunError,
    "RequestTimeout": TransientError,
    "RestoreAlreadyInProgress": ExistsError,
    "SlowDown": ThrottledError,  # it can come with 200, in the reply that completes an upload
    "Throttling": ThrottledError,  # from STS, when a role's credentials are renewed
    "ThrottlingException": ThrottledError,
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
    dialect = Dialect(
        ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType"),
        key=re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII),
        value=HEADER_VALUE,
        most_bytes=2 * KIB,
    )
    classes = None

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        super().__init__(path, options)
        self._thaw_days = self._options.pop("thaw_days", _THAW_DAYS)
        self._thaw_tier = str(self._options.pop("thaw_tier", _THAW_TIER)).capitalize()
        if not str(self._thaw_days).isdecimal():
            raise UsageError(f"the option thaw_days is {self._thaw_days!r}; give a number of days")
        # Left among these, the class would go with every write, and make a store's records cold.
        if isinstance(given := self._options.get("s3_additional_kwargs"), Mapping):
            others = self._options["s3_additional_kwargs"] = dict(given)
            self._class = others.pop("StorageClass", None)

    def _connect(self) -> Any:
        from s3fs import S3FileSystem

        given = self._options.get("config_kwargs", {})
        config = {
            "parameter_validation": False,  # our requests have fixed shapes, so it only costs time
            "user_agent": f"tensorferry/{__version__}",  # botocore's is rebuilt for each request
            "max_pool_connections": _CONNECTIONS,
            "retries": {"total_max_attempts": 1},
        } | given
        # Signing a body is a SHA-256 that costs more than storing it. A checksum is still sent.
        config["s3"] = {"payload_signing_enabled": False} | given.get("s3", {})
        fs = S3FileSystem(**self._options | {"config_kwargs": config})
        tune(fs)
        return fs

    def _site(self) -> str:
        return s3_site(self._client.s3.meta.endpoint_url)

    def _fault_from(self, error: Exception) -> Fault:
        if is_a(error, "ClientError") and (reply := getattr(error, "response", None)):
            code, message = (reply["Error"].get(key) or "" for key in ("Code", "Message"))
            detail = "" if code.isdigit() else f"{code}: {message}"  # a HEAD's reply has no body
            about = reply["ResponseMetadata"]
            fault = from_status(about["HTTPStatusCode"], detail, about.get("HTTPHeaders", {}))
            return fault.taken_as(_CODES.get(code))
        if is_a(error, *_NO_CREDENTIALS):
            return Fault(RunError, f"{error}; for a public bucket, give the option anon=true")
        if is_a(error, "ProfileNotFound", "ParamValidationError", "InvalidRegionError"):
            return Fault(UsageError, " ".join(str(error).split()))
        if is_a(error, "EndpointConnectionError", "ConnectTimeoutError", "SSLError"):
            return Fault(UnreachableError, error)
        return super()._fault_from(error)

    def _request(self, method: str, name: str | None, **arguments: Any) -> Any:
        key = {} if name is None else {"Key": self._path(name)}
        return self._run(_send, self._client, method, {"Bucket": self._bucket} | key | arguments)

    def _list(self, prefix: str, after: str | None, limit: int) -> Page:
        token = {"ContinuationToken": after} if after else {}
        asked = prefix
        if self._bucket.endswith(_DIRECTORY_BUCKET):  # it lists only whole folders
            asked = prefix[: prefix.rfind("/") + 1]
        page = self._request("list_objects_v2", None, Prefix=asked, MaxKeys=limit, **token)
        if "IsTruncated" not in page:  # botocore makes an empty listing of any other document
            raise no_listing()
        found = (each for each in page.get("Contents", ()) if each["Key"].startswith(prefix))
        objects = [_info(each["Key"], each["Size"], each) for each in found]
        return Page(objects, page["NextContinuationToken"] if page["IsTruncated"] else None)

    def _objects(self, prefix: str) -> Iterator[FileInfo]:
        found = super()._objects(prefix)
        if self._bucket.endswith(_DIRECTORY_BUCKET):  # `prune` needs a group's objects together
            return iter(sorted(found, key=lambda info: info.name))
        return found

    def _stat(self, name: str) -> FileInfo:
        head = self._request("head_object", name)
        info = _info(name, head["ContentLength"], head)
        return replace(info, headers=self._note_headers(info, head))

    @cached_property
    def _headers_seen(self) -> dict[FileInfo, Headers]:
        """Every reply about an object has its headers, which saves asking for them."""
        return {}

    def _note_headers(self, info: FileInfo, reply: Mapping[str, Any]) -> Headers:
        if len(self._headers_seen) > _HEADERS_REMEMBERED:
            self._headers_seen.clear()
        headers = self._headers_seen[info] = self.dialect.read(reply, reply.get("Metadata"))
        return headers

    def headers(self, info: FileInfo) -> Headers:
        return self._headers_seen.get(info) or self.stat(info.name).headers

    def _receipt(self, name: str) -> Receipt:
        head = self._request("head_object", name, ChecksumMode="ENABLED")
        return Receipt(head["ContentLength"], self._checksums_in(head))

    def _checksums_in(self, reply: Mapping[str, Any]) -> Checksums:
        return checksums_in(reply, etag_is_random=self._bucket.endswith(_DIRECTORY_BUCKET))

    def is_cold(self, name: str, *, thaw: bool) -> bool:
        head = self._reading(name, partial(self._request, "head_object", name))
        is_tiered = "ArchiveStatus" in head  # Intelligent-Tiering has moved it to an archive tier
        if "Restore" in head:
            return 'ongoing-request="true"' in head["Restore"]
        is_cold = is_tiered or head.get("StorageClass") in _COLD_CLASSES
        if is_cold and thaw:
            # A tiered object moves back for good, and S3 refuses a number of days for it.
            days = {} if is_tiered else {"Days": int(self._thaw_days)}
            how = days | {"GlacierJobParameters": {"Tier": self._thaw_tier}}
            request = partial(self._request, "restore_object", name, RestoreRequest=how)
            with suppress(ExistsError):  # another model that needs it has just asked
                self._reading(name, request)
        return is_cold

    def _get(self, name: str) -> bytes:
        body: bytes = self._request("get_object", name)["Body"]
        return body

    def _read_range(self, info: FileInfo, offset: int, length: int) -> Piece:
        wanted = f"bytes={offset}-{offset + length - 1}"
        condition = {"IfMatch": info.version} if info.version else {}
        reply = self._request("get_object", info.name, Range=wanted, **condition)
        if info.version:  # else it is one of a store's own objects
            self._note_headers(info, reply)
        return Piece(reply["Body"], _version(reply) if "ETag" in reply else None)

    def _delete(self, name: str) -> None:
        self._request("delete_object", name)

    def _delete_version(self, info: FileInfo) -> None:
        self._request("delete_object", info.name, IfMatch=info.version)

    def _sends_crc32(self) -> bool:
        """Whether to send a CRC-32. If not, an MD5 is sent, which every other service knows."""
        if self._bucket.endswith(_DIRECTORY_BUCKET):  # it takes no MD5
            return True
        # Users set `when_required` for a service that refuses S3's newer checksums. And S3
        # refuses a CRC-32 beside another algorithm that the user has asked for.
        setting = getattr(self._client.s3.meta.config, "request_checksum_calculation", None)
        asked = self._client.s3_additional_kwargs.get("ChecksumAlgorithm", "CRC32")
        return bool(setting != "when_required" and asked == "CRC32")

    def _described(self, upload: Upload) -> dict[str, Any]:
        own = {
            "Metadata": dict(upload.headers.metadata),
            "StorageClass": self._class_of(upload.name),
        }
        return self.dialect.spelled(upload.headers) | {k: v for k, v in own.items() if v}

    def _put_whole(self, upload: Upload, data: bytes) -> Proof:
        body = Body(data, send_crc32=self._sends_crc32())
        arguments = body.arguments() | self._described(upload)
        reply = self._create("put_object", upload.name, upload.overwrite, **arguments)
        matches = body.matches(reply)
        return Proof(_version(reply), matches, self._checksums_in(reply))

    def _create(self, method: str, name: str, overwrite: bool, **arguments: Any) -> Any:
        if not overwrite:
            create = partial(self._request, method, name, IfNoneMatch="*", **arguments)
            try:
                return self._attempt(create)
            except Fault as fault:
                if fault.status != _NOT_IMPLEMENTED:
                    raise
            # This service has no conditional writes, so look for the object before writing.
            try:
                self._attempt(partial(self._stat, name))
                raise Fault(ExistsError)
            except Fault as fault:
                if fault.kind is not MissingError:
                    raise
        return self._request(method, name, **arguments)

    def _begin_upload(self, upload: Upload) -> str:
        # S3 takes a part's CRC-32 only if the upload was begun with that algorithm.
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._sends_crc32() else {}
        arguments = algorithm | self._described(upload)
        reply = self._request("create_multipart_upload", upload.name, **arguments)
        if not reply.get("UploadId"):
            raise no_proof()
        return str(reply["UploadId"])

    def _put_parts(self, upload: Upload, size: int, parts: Iterator[bytes]) -> Proof:
        name = upload.name
        upload_id = self._writing(name, partial(self._begin_upload, upload))
        request = partial(self._request, name=name, UploadId=upload_id)

        def send(numbered: tuple[int, bytes]) -> SentPart:
            number, data = numbered
            body = Body(data, send_crc32=self._sends_crc32())
            put = partial(request, "upload_part", PartNumber=number, **body.arguments())
            return self._publish(name, lambda: body.as_part(number, put()))

        def complete(sent: list[SentPart]) -> Proof:
            listed = {"Parts": [part.entry for part in sent]}
            reply = self._create(
                "complete_multipart_upload",
                name,
                upload.overwrite,
                UploadId=upload_id,
                MultipartUpload=listed,
            )
            matches = whole_matches(sent, reply)
            return Proof(_version(reply), matches)

        try:
            sent = list(prefetch(send, enumerate(parts, start=1), PARTS_IN_FLIGHT))
            return self._publish(name, partial(complete, sent))
        except BaseException:
            with suppress(Exception):  # no retries: a lifecycle rule can remove leftover parts
                request("abort_multipart_upload")
            raise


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
