"""ONNX as protobuf text. It has no byte ranges, so it is parsed whole and its tensors decoded."""

import re

from tensorferry import limits
from tensorferry.blob import Blob, Memory
from tensorferry.errors import DamagedError
from tensorferry.formats.onnx.schema import pb

_OPENING = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*(?:ir_version\s*:|producer_name\s*:|graph\s*:?\s*[{<])"
)


def opens_as_text(head: bytes) -> bool:
    return bool(_OPENING.match(head))


def to_binary(blob: Blob) -> Blob:
    from google.protobuf import text_format

    limits.enforce(blob.size, limits.MAX_TEXT_MODEL_BYTES, "bytes of protobuf text")
    try:
        model = text_format.Parse(blob.whole().decode("utf-8-sig"), pb.ModelProto())
    except (text_format.ParseError, ValueError) as error:
        # The library's message quotes the line, which may be megabytes of weights.
        cause = re.sub(r"'.{80,}'", "'...'", str(error), flags=re.S)[:200]
        raise DamagedError(f"invalid protobuf text: {cause}") from None
    except RecursionError:
        raise DamagedError(f"nested messages pass the limit of {limits.MAX_NESTING}") from None
    return Memory(model.SerializeToString())
