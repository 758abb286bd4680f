"""What the Glow compiler writes: zip-mode models, tensor files and input blobs."""

from tensorferry.formats.base import Contents, Format, Probe
from tensorferry.formats.glow import records


def _locate_zip(probe: Probe) -> Contents:
    # Imported late: it builds on the ONNX reader, which imports this package's annotations.
    from tensorferry.formats.glow import zip_reader

    return zip_reader.locate(probe)


FORMATS = (Format("onnx-zip", records.recognises, _locate_zip),)
