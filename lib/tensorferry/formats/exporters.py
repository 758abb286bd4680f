"""The formats that `export` writes."""

from dataclasses import dataclass
from pkgutil import resolve_name

from tensorferry.formats.base import Output
from tensorferry.model import Model
from tensorferry.options import ExportOptions, Target


@dataclass(frozen=True)
class Exporter:
    suffix: str  # empty if a model becomes a folder of files
    function: str  # as `module:name` below this package, so that it is imported only when used

    def write(self, model: Model, path: str, options: ExportOptions) -> Output:
        """Describe the files that a sound, located model becomes at `path`."""
        output: Output = resolve_name(f"{__package__}.{self.function}")(model, path, options)
        return output


EXPORTERS: dict[Target, Exporter] = {
    "onnx": Exporter(".onnx", "onnx.export:write_onnx"),
    "onnx-text": Exporter(".onnxtxt", "onnx.export:write_text"),
    "onnx-zip": Exporter(".zip", "glow.export:write_zip"),
    "safetensors": Exporter(".safetensors", "safetensors:write"),
    "npz": Exporter(".npz", "numpy:write_npz"),
    "mindspore-ckpt": Exporter(".ckpt", "mindspore.export:write_ckpt"),
    "glow-bin": Exporter("", "glow.export:write_bin"),
    "glow-text": Exporter("", "glow.export:write_text"),
    "glow-blob": Exporter("", "glow.export:write_blob"),
    "mlnet": Exporter(".zip", "mlnet.export:write_mlnet"),
}
