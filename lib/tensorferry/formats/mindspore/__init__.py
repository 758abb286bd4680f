"""MindSpore: checkpoints, MINDIR models, ANF graphs, and any of them encrypted."""

from collections.abc import Callable
from pkgutil import resolve_name

from tensorferry.formats.base import Contents, Format, Probe
from tensorferry.formats.mindspore import recognise


def _reader(module: str) -> Callable[[Probe], Contents]:
    """Every run imports this package, and few need its readers."""
    return lambda probe: resolve_name(f"{__name__}.{module}:locate")(probe)


def _locate_encrypted(probe: Probe) -> Contents:
    mode = recognise.encryption(probe)
    return Contents(
        details={"encryption": mode},
        locked=f"it is encrypted with {mode}; MindSpore can decrypt it, given `dec_key`",
    )


ENCRYPTED = Format(
    "mindspore-encrypted", lambda probe: bool(recognise.encryption(probe)), _locate_encrypted
)
CKPT = Format("mindspore-ckpt", recognise.is_ckpt, _reader("ckpt"))
MINDIR = Format("mindir", recognise.is_mindir, _reader("mindir"), (".mindir",))
ANF = Format("anf", recognise.is_anf, _reader("anf"))

FORMATS = (ENCRYPTED, CKPT, MINDIR, ANF)
