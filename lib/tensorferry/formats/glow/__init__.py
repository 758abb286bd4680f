"""What the Glow compiler writes: zip-mode models, tensor files and input blobs."""

from tensorferry.formats.base import Contents, Format, Probe
from tensorferry.formats.glow import input_blob, records, tensor_reader, type_string


def check_declared(text: str) -> None:
    """Raise UsageError unless the text can declare what a tensor file holds."""
    type_string.parse_declared(text)


def _locate_zip(probe: Probe) -> Contents:
    # Imported late: it builds on the ONNX reader, which imports this package's annotations.
    from tensorferry.formats.glow import zip_reader

    return zip_reader.locate(probe)


def _tensor_format(variant: type_string.Variant) -> Format:
    def recognises(probe: Probe) -> bool:
        return tensor_reader.variant_of(probe) == variant

    return Format(f"glow-{variant}", recognises, tensor_reader.locate, declarable=True)


FORMATS = (
    Format("onnx-zip", records.recognises, _locate_zip),
    _tensor_format("bin"),
    _tensor_format("text"),
    Format("glow-blob", input_blob.recognises, input_blob.locate, declarable=True),
)
