"""Azure Blob Storage, with or without a hierarchical namespace. A version is an ETag."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tensorferry.errors import (
    ExistsError,
    MissingError,
    RunError,
    StorageError,
    TensorferryError,
    UsageError,
)
from tensorferry.files import FileInfo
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

_WITH_ACCOUNT = re.compile(r"([^/@:]+)@(\w+)\.(?:dfs|blob)\.core\.windows\.net(/.*)?", re.DOTALL)
_SIGNED = re.compile(r"\?(.*&)?sig=")
_TIMEOUTS = ("timeout", "connection_timeout", "read_timeout")

# The codes that say more than their status does.
_CODES: dict[str, type[TensorferryError]] = {
    "BlobAlreadyExists": ExistsError,
    "ContainerNotFound": NoBucketError,
    "InvalidBlockList": MissingError,  # another writer's commit has discarded our blocks
    "Md5Mismatch": TransientError,
}


class AzureStorage(BucketStorage):
    scheme, extra = "az", "azure"

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        if _SIGNED.search(path):
            raise UsageError("an az:// URL holds a signature; give it as the option sas_token")
        if match := _WITH_ACCOUNT.fullmatch(path):
            path, options = match[1] + (match[3] or ""), {**options, "account_name": match[2]}
        super().__init__(path, options)

    def _connect(self) -> Any:
        from adlfs import AzureBlobFileSystem

        return AzureBlobFileSystem(**self._options)

    def origin(self) -> str:
        # Unlike a bucket's, a container's name is unique only in its account.
        account = self._call("", lambda: self._client.service_client.account_name, None)
        return f"az://{self._bucket}@{account}/{self._root}".rstrip("/")

    def _judge(self, error: Exception) -> Fault:
        status = getattr(error, "status_code", None)
        if status and status >= 300:  # a body that is cut comes with its reply's good status
            code = getattr(error, "error_code", None) or ""
            code = getattr(code, "value", code)
            fault = from_status(status, code)
            return Fault(_CODES[code], fault.cause) if code in _CODES else fault
        if is_a(error, "ClientAuthenticationError", "AzureSigningError"):
            return Fault(RunError, f"no valid credentials: {str(error).partition(chr(10))[0]}")
        if is_a(error, "ServiceRequestError"):
            return Fault(UnreachableError, error)
        return super()._judge(error)

    @property
    def _settings(self) -> dict[str, Any]:
        timeouts = {key: int(self._options[key]) for key in _TIMEOUTS if key in self._options}
        return {"retry_total": 0} | timeouts

    def _blob(self, name: str) -> Any:
        if "\\" in name:
            raise Fault(StorageError, "Azure would turn the backslash in its name into a slash")
        return self._client.service_client.get_blob_client(self._bucket, self._path(name))

    def _request(self, method: str, name: str, *arguments: Any, **named: Any) -> Any:
        return self._run(getattr(self._blob(name), method), *arguments, **self._settings, **named)

    def _list(self, prefix: str, after: str | None, limit: int) -> Page:
        container = self._client.service_client.get_container_client(self._bucket)

        async def one_page() -> Page:
            blobs = container.list_blobs(
                prefix or None, include=["metadata"], results_per_page=limit, **self._settings
            )
            pages = blobs.by_page(after)
            found = [blob async for blob in await anext(pages)]
            objects = [_info(blob.name + "/" * _is_folder(blob), blob) for blob in found]
            return Page(objects, pages.continuation_token)

        return self._run(one_page)

    def _stat(self, name: str) -> FileInfo:
        blob = self._request("get_blob_properties", name)
        if _is_folder(blob):
            raise Fault(MissingError)
        return _info(name, blob)

    def _download(self, name: str, *where: int, **condition: Any) -> Piece:
        blob = self._blob(name)

        async def download() -> Piece:
            # Without `decompress`, a blob that is labelled gzip would come inflated.
            reply = await blob.download_blob(
                *where, decompress=False, **self._settings, **condition
            )
            return Piece(await reply.readall(), _version(reply.properties))

        return self._run(download)

    def _get(self, name: str) -> bytes:
        return self._download(name).data

    def _read_range(self, info: FileInfo, offset: int, length: int) -> Piece:
        from azure.core import MatchConditions

        same = MatchConditions.IfNotModified
        return self._download(info.name, offset, length, etag=info.version, match_condition=same)

    def _delete(self, name: str) -> None:
        self._request("delete_blob", name)

    def _put(self, name: str, data: bytes, overwrite: bool) -> None:
        self._request("upload_blob", name, data, overwrite=overwrite, validate_content=True)

    def _upload(self, name: str, size: int, parts: Iterator[bytes], overwrite: bool) -> None:
        # Blocks are invisible until they are committed, and the service drops them after a week.
        # Their names are ours alone, so two writers of one blob cannot mix their bytes.
        upload = secrets.token_hex(12)

        def send(numbered: tuple[int, bytes]) -> str:
            block = f"{upload}{numbered[0]:08d}"
            stage = partial(self._request, "stage_block", name, block, numbered[1])
            self._writing(name, partial(stage, validate_content=True))
            return block

        blocks = list(prefetch(send, enumerate(parts), PARTS_IN_FLIGHT))
        self._publish(name, partial(self._commit_blocks, name, blocks, overwrite))

    def _commit_blocks(self, name: str, blocks: list[str], overwrite: bool) -> None:
        from azure.core import MatchConditions

        condition = {} if overwrite else {"match_condition": MatchConditions.IfMissing}
        self._request("commit_block_list", name, blocks, **condition)


def _is_folder(blob: Any) -> bool:
    marks = {key.lower(): value for key, value in (blob.metadata or {}).items()}
    return not blob.size and "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))


def _version(blob: Any) -> str:
    return '"{}"'.format(blob.etag.strip('"'))  # a header quotes it, and a listing does not


def _info(name: str, blob: Any) -> FileInfo:
    return FileInfo(name, blob.size, _version(blob), nanoseconds(blob.last_modified.timestamp()))
