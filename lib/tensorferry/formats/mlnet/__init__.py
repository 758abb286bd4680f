"""ML.NET's model zips: a tree of components, each a folder with a `Model.key`."""

from tensorferry.formats.base import Contents, Format, Probe

# ML.NET starts a zip with one of these, so they identify one that has lost its directory.
_FIRST_FOLDERS = (b"TrainingInfo", b"TransformerChain", b"DataLoaderModel")
_FIRST_NAME_AT = 30
_TOP_KEYS = ("TransformerChain/Model.key", "DataLoaderModel/Model.key")


def _is_model(probe: Probe) -> bool:
    if probe.archive is None:
        first = probe.head[_FIRST_NAME_AT:].replace(b"\\", b"/").partition(b"/")[0]
        return probe.head.startswith(b"PK\3\4") and first in _FIRST_FOLDERS
    paths = {name: "/" + name.replace("\\", "/") for name in probe.archive.names}
    keys = [name for name, path in paths.items() if path.endswith("/Model.key")]
    if not keys:
        return False
    if any(paths[name][1:] in _TOP_KEYS for name in keys):
        return True  # whatever it holds, so that a wrong signature is reported

    from tensorferry.formats.mlnet.keyfile import has_signature

    return has_signature(probe.archive, keys)


def _locate(probe: Probe) -> Contents:
    from tensorferry.formats.mlnet.contents import locate

    return locate(probe)


FORMATS = (Format("mlnet", _is_model, _locate, (".mlnet",)),)
