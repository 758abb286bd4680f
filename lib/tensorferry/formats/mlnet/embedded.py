"""The kinds of side entry that hold a file of another format: a schema or a whole model."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from tensorferry import limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError, RefusedError
from tensorferry.formats.base import Contents, Probe, inside
from tensorferry.formats.mlnet import idv
from tensorferry.formats.mlnet.body import Kind, Sink, Source
from tensorferry.formats.mlnet.cursor import LARGEST_I32, MAX_ROWS, i32, str7
from tensorferry.formats.mlnet.loading import protobuf_budget
from tensorferry.formats.mlnet.settings import Name
from tensorferry.formats.mlnet.values import Filler
from tensorferry.formats.onnx.reader import OnnxContents, read_model
from tensorferry.formats.scrub.renaming import prints_value, without_value
from tensorferry.formats.tensorflow.reader import read_graph, read_saved_model
from tensorferry.formats.tensorflow.scrub import scrub_graph, scrub_saved_model
from tensorferry.formats.tensorflow.variables import can_be_left_out, read_variables
from tensorferry.proto.budget import Budget

T = TypeVar("T")

SAVED_MODEL_GRAPH = "saved_model.pb"
MAX_PATH = 1024  # characters, of a zip entry or a file of a SavedModel

_DRIVE = re.compile(r"[A-Za-z]:")


@dataclass(frozen=True)
class Prefixed(Kind[T]):
    """An i32 count of bytes, then a value that fills them."""

    inner: Kind[T]

    def read(self, source: Source) -> T:
        return self.inner.read(Source(source.take(source.count(1)), (), source.no_values))

    def write(self, value: T, sink: Sink) -> None:
        inner = Sink({})
        self.inner.write(value, inner)
        blob = inner.blob()
        if blob.size > LARGEST_I32:
            raise RefusedError(f"ML.NET embeds at most {LARGEST_I32:,} bytes, not {blob.size:,}")
        sink.add(i32(blob.size), blob)

    def scrub(self, value: T, filler: Filler) -> T:
        return self.inner.scrub(value, filler)


class _Schema(Kind[idv.Schema]):
    def read(self, source: Source) -> idv.Schema:
        return idv.read_schema(source.take(source.left))

    def write(self, value: idv.Schema, sink: Sink) -> None:
        sink.add(idv.write_schema(value))

    def scrub(self, value: idv.Schema, filler: Filler) -> idv.Schema:
        return value.scrubbed()


@dataclass(frozen=True, eq=False)
class Embedded:
    blob: Blob
    contents: Contents | None = None  # if it was read from a zip


@dataclass(frozen=True)
class _Model(Kind[Embedded]):
    locate: Callable[[Blob, Budget], Contents]
    scrubbed: Callable[[Embedded, Filler], Blob]

    def read(self, source: Source) -> Embedded:
        blob = source.take(source.left)
        return Embedded(blob, self.locate(blob, protobuf_budget()))

    def write(self, value: Embedded, sink: Sink) -> None:
        sink.add(value.blob)

    def scrub(self, value: Embedded, filler: Filler) -> Embedded:
        with _refused_in(filler):
            return Embedded(self.scrubbed(value, filler))


@contextmanager
def _refused_in(filler: Filler) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise RefusedError(f"entry {filler.label!r}: {error}") from None


def _scrubbed_onnx(model: Embedded, filler: Filler) -> Blob:
    from tensorferry.formats.onnx.scrub import scrub_document

    assert isinstance(model.contents, OnnxContents)
    document = model.contents.document()
    filler.tally.absorb(scrub_document(document, filler.options))
    return document.serialize()


class _OnnxName(Name):
    """A column that is an ONNX model's input or output, under the model's name for it."""

    def scrub(self, value: str, filler: Filler) -> str:
        # The model's scrub takes the value out of such a name, but other steps use the column too.
        if prints_value(value):
            raise RefusedError(
                f"{filler.label!r}: column {without_value(value)!r} has a value printed in its name"
            )
        return value


@dataclass(frozen=True, eq=False)
class SavedModel:
    as_written: dict[str, Blob]  # by path, with the separator of the system that wrote it
    contents: Contents | None = None

    @property
    def files(self) -> dict[str, Blob]:
        return {path.replace("\\", "/"): blob for path, blob in self.as_written.items()}


def check_paths(paths: Iterable[str]) -> None:
    """Refuse paths that would leave their folder, or collide, on any system."""
    files: set[tuple[str, ...]] = set()
    folders: set[tuple[str, ...]] = set()
    for path in paths:
        parts = tuple(path.replace("\\", "/").split("/"))
        if {"", ".", ".."} & set(parts) or _DRIVE.match(path) or "\0" in path:
            raise DamagedError(f"path {path!r} is not a relative path that stays in its folder")
        above = {parts[:depth] for depth in range(1, len(parts))}
        if parts in files or parts in folders or above & files:
            raise DamagedError(f"path {path!r} collides with another")
        files.add(parts)
        folders |= above


class _SavedModel(Kind[SavedModel]):
    """An i32 count of files, and for each its path, an i64 size and its bytes."""

    def read(self, source: Source) -> SavedModel:
        listed = []
        for _ in range(source.count(9, MAX_ROWS)):
            path = source.text()
            with inside(f"file {path[:MAX_PATH]!r}"):
                limits.enforce(len(path), MAX_PATH, "characters in a path")
                listed.append((path, source.take(source.number("q"))))
        check_paths(path for path, _ in listed)
        files = SavedModel(dict(listed)).files
        contents = Contents()
        try:
            if SAVED_MODEL_GRAPH in files:
                with inside(SAVED_MODEL_GRAPH):
                    contents = read_saved_model(files[SAVED_MODEL_GRAPH], protobuf_budget())
            # Variables go first, or a constant of the same name would take a variable's key.
            contents.tensors[:0] = read_variables(files)
        except DamagedError as error:
            contents.damage.append(str(error))
        return SavedModel(dict(listed), contents)

    def write(self, value: SavedModel, sink: Sink) -> None:
        sink.add(i32(len(value.as_written)))
        for path, blob in value.as_written.items():
            sink.add(str7(path) + struct.pack("<q", blob.size), blob)

    def scrub(self, value: SavedModel, filler: Filler) -> SavedModel:
        """Only the graph is written again. Its scrub warns of the variables that it loses."""
        files = value.files
        graph = files.pop(SAVED_MODEL_GRAPH, None)
        if graph is None:
            what = (
                f"the TensorFlow SavedModel in {filler.label!r}, which has no {SAVED_MODEL_GRAPH},"
            )
            filler.tally.unknown(what, filler.options)
            return SavedModel({})
        needs_consent = not can_be_left_out(files)
        for path in files:
            what = f"file {path!r} of the TensorFlow SavedModel in {filler.label!r}"
            if not path.startswith("variables/"):
                filler.tally.doubt("left out what is no part of the graph", what)
            elif needs_consent:
                filler.tally.unknown(what, filler.options)
        with _refused_in(filler):
            scrubbed = scrub_saved_model(graph, filler.options, filler.tally)
        return SavedModel({SAVED_MODEL_GRAPH: scrubbed})


SCHEMA = _Schema()
ONNX_NAME = _OnnxName()
ONNX_MODEL = Prefixed(
    _Model(lambda blob, budget: read_model(blob, Probe("", blob), budget), _scrubbed_onnx)
)
GRAPH_DEF = Prefixed(_Model(read_graph, lambda m, f: scrub_graph(m.blob, f.options, f.tally)))
SAVED_MODEL = _SavedModel()
