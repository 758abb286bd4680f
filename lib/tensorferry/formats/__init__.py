"""Recognise a file's format and locate its tensors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from tensorferry import limits
from tensorferry.errors import DamagedError, TensorferryError
from tensorferry.files import File, Files
from tensorferry.formats import shards
from tensorferry.formats.base import LFS_POINTER, Contents, Format, Probe, is_lfs_pointer
from tensorferry.model import PLAIN, Model, keyed

ENTRY_POINT = "tensorferry.formats"

# Each module has a tuple FORMATS. The first format to recognise a file gets it. Beside a module are
# the suffixes that its files share with other kinds of weights. They are not a field of `Format`,
# because a rerun with nothing new asks about them, and must not wait for the readers' imports.
_MODULES = {
    "safetensors": (),
    "numpy": (),
    "gguf": (".gguf",),
    "tflite": (".tflite",),
    "pytorch": (".pt", ".pth", ".pkl", ".bin", ".ckpt"),
    "hdf5": (".h5", ".hdf5", ".keras"),
    "mlnet": (),
    "mindspore": (".ckpt",),
    "onnx": (".pb",),
    "tensorflow": (".pb", ".index"),
    "glow": (".bin",),
}
_DOCUMENTS = (".md", ".txt", ".json", ".yaml", ".yml", ".csv", ".py", ".png", ".jpg", ".html")
_CAUSES_SHOWN = 3
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\])*+\1""")  # a string as `repr` gives it
_MAX_ESCAPED_BYTES = 8  # in a name that a cause quotes


@cache
def known_formats() -> tuple[Format, ...]:
    added = [entry.load() for entry in entry_points(group=ENTRY_POINT)]
    own = [each for name in _MODULES for each in import_module(f"{__name__}.{name}").FORMATS]
    return (*added, *own)


def has_model_suffix(name: str) -> bool:
    return any(name.lower().endswith(each.suffixes) for each in known_formats())


def promises_weights(name: str) -> bool:
    """Whether a name says that its file holds a model, though it may not say in which format."""
    return any(map(name.lower().endswith, _MODULES.values()))


def is_document(name: str) -> bool:
    return name.lower().endswith(_DOCUMENTS)


def may_have_data_files(name: str) -> bool:
    return any(name.lower().endswith(each.suffixes_with_data) for each in known_formats())


def may_be_data_file(format_name: str) -> bool:
    """Whether another model may use a file of this format as its data file."""
    found = (each for each in known_formats() if each.name == format_name)
    return format_name == PLAIN or any(each.may_be_data_file or each.lenient for each in found)


def is_lenient(format_name: str | None) -> bool:
    """Whether release 0.1 carried such files as plain ones, and so passed over their faults."""
    lenient = [each.name for each in known_formats() if each.lenient]
    return format_name in shards.INDEX_FORMATS or format_name in lenient


def check_declared(type_text: str) -> None:
    """Raise UsageError unless the text can declare what an untyped tensor file holds."""
    for check in filter(None, {each.check_declared for each in known_formats()}):
        check(type_text)


def recognise(probe: Probe) -> Format | None:
    """The format of the content, or else that of the suffix, whose reader will then find damage."""
    formats = known_formats()
    if probe.declared is not None:
        formats = tuple(each for each in formats if each.declarable)
    found = next((each for each in formats if each.recognises(probe)), None)
    return found or next((each for each in formats if probe.suffix in each.suffixes), None)


def locate(file: File, files: Files, declared: str | None = None) -> Model:
    """Locate a model's tensors. A fault in the file is recorded as damage, and never raised."""
    probe = Probe(file.name, file, files, declared)
    format_name = PLAIN
    try:
        found = recognise(probe)
        contents = Contents()
        if found:
            format_name = found.name
            if is_lfs_pointer(file):
                raise DamagedError(f"it is {LFS_POINTER}")
            contents = found.locate(probe)
            limits.enforce(len(contents.tensors), limits.MAX_TENSORS, "tensors")
            _check_overlap(contents, probe)
    except DamagedError as error:
        contents = Contents(damage=[str(error)])
    except (TensorferryError, MemoryError, ImportError):  # these are not the file's fault
        raise
    except Exception as error:
        # A reader's own fault must not keep a file's bytes out of the store.
        contents = Contents(damage=[f"the reader failed on it: {error!r}"])
    return Model(
        name=file.name,
        format=format_name,
        files={file.name: file} | probe.data_files,
        tensors=keyed(contents.tensors),
        details=contents.details,
        damage=_summary(contents.damage),
        absent=tuple(probe.absent),
        contents=contents,
    )


def locate_whole(file: File, files: Files, declared: str | None = None) -> Model:
    """Like `locate`, but a shard index gets the tensors of its shards."""
    return shards.resolve(
        locate(file, files, declared), lambda name: locate(files.open(name), files)
    )


def unread(file: File, cause: str, format_name: str | None = None) -> Model:
    """A file as a damaged model with no tensors. No reader runs, so none can fail."""
    named = (each.name for each in known_formats() if file.name.lower().endswith(each.suffixes))
    return Model(file.name, format_name or next(named, PLAIN), {file.name: file}, damage=cause)


def _check_overlap(contents: Contents, probe: Probe) -> None:
    """Tensors may share a data file's bytes, but a small file must not stand for petabytes."""
    if held := sum(file.size for file in probe.data_files.values()):
        claimed = sum(tensor.payload.size for tensor in contents.tensors if tensor.payload)
        copies = claimed // (held + probe.blob.size)
        limits.enforce(copies, limits.MAX_OVERLAP, "copies of the files' bytes in tensors")


def checked(model: Model, *, tensors: bool = True) -> Model:
    """Run the checksums that the format has, and return the model with what they found."""
    assert model.contents
    causes = list(model.contents.damage)
    sound = dict(model.tensors)
    for check in model.contents.checks:
        try:
            check()
        except DamagedError as error:
            causes.append(str(error))
    for key, tensor in model.tensors.items() if tensors else ():
        try:
            if tensor.check:
                tensor.check()
        except DamagedError as error:
            causes.append(str(error))
            details = tensor.details | {"damage": str(error)}
            sound[key] = replace(tensor, payload=None, check=None, details=details)
    return replace(model, tensors=sound, damage=_summary(causes))


def _unless_binary(quoted: re.Match[str]) -> str:
    """Damage can turn a tensor into a name, and a report must not hold weights."""
    escaped = quoted[0].count("\\x") + quoted[0].count("\\udc")
    return "<binary data>" if escaped > _MAX_ESCAPED_BYTES else quoted[0]


def _summary(causes: Sequence[str]) -> str | None:
    distinct = list(dict.fromkeys(causes))
    more = len(distinct) - _CAUSES_SHOWN
    shown = [_QUOTED.sub(_unless_binary, cause) for cause in distinct[:_CAUSES_SHOWN]]
    return "; ".join(shown + ([f"and {more:,} more"] if more > 0 else [])) or None
