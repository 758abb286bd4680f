"""Spare botocore work that our requests do not need. None of this changes what is stored."""

import io
import os
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from tensorferry.limits import MIB

_SMALL_BODY_BYTES = MIB


def tune(fs: Any) -> None:
    fs.connect().meta.events.register_last("before-call.s3", _lighten_body, "tensorferry")
    parsers = fs.session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=parse_time)


class _Uncopied(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """aiohttp calls this only to learn the size, and the inherited method copies every byte."""
        return memoryview(self.getvalue())


def _lighten_body(params: dict[str, Any], **_: Any) -> None:
    if "Expect" not in params["headers"]:  # botocore sets it for each body that is an object's
        return
    body = params["body"]
    if body.seek(0, os.SEEK_END) <= _SMALL_BODY_BYTES:
        del params["headers"]["Expect"]  # waiting for "100 Continue" would double the round trips
    elif type(body) is io.BytesIO:
        params["body"] = _Uncopied(body.getvalue())
    body.seek(0)


def parse_time(text: str) -> datetime:
    """botocore's own parser tries every known form, which takes most of the time of a listing."""
    with suppress(TypeError, ValueError):
        return parsedate_to_datetime(text) if text[-3:] == "GMT" else datetime.fromisoformat(text)
    from botocore.utils import parse_timestamp

    time: datetime = parse_timestamp(text)
    return time
