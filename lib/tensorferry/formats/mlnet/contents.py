"""Locate an ML.NET zip: its pipeline, its tensors and its checksums."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tensorferry.blob import Blob
from tensorferry.errors import DamagedError, UsageError
from tensorferry.formats.base import Contents, Output, Probe, inside
from tensorferry.formats.containers.zip_reader import Archive, Entry
from tensorferry.formats.mlnet.component import below
from tensorferry.formats.mlnet.describe import details_of
from tensorferry.formats.mlnet.embedded import Embedded, SavedModel
from tensorferry.formats.mlnet.idv import Schema
from tensorferry.formats.mlnet.loading import LoadedError, one_model
from tensorferry.formats.mlnet.reader import SCHEMA_ENTRY, Pipeline, named_entries, read_pipeline
from tensorferry.formats.mlnet.scrub import scrub_pipeline
from tensorferry.formats.mlnet.tensors import tensors_of
from tensorferry.options import ExportOptions, ScrubOptions
from tensorferry.proto.budget import Budget

if TYPE_CHECKING:
    from tensorferry.formats.onnx.document import Document


@dataclass(eq=False, kw_only=True)
class MlnetContents(Contents):
    pipeline: Pipeline

    def scrub(self, name: str, options: ScrubOptions) -> Output:
        with one_model():
            return scrub_pipeline(self.pipeline, name, options)

    def to_onnx(self, options: ExportOptions) -> Document:
        from tensorferry.formats.mlnet.convert import to_onnx

        return to_onnx(self.pipeline)


def _read(probe: Probe) -> tuple[dict[str, Entry], Pipeline]:
    entries = named_entries(probe.archive or Archive(probe.blob))
    with one_model(Budget(zip_bytes=probe.blob.size)):
        return entries, read_pipeline({path: entry.blob for path, entry in entries.items()})


def locate(probe: Probe) -> MlnetContents:
    entries, pipeline = _read(probe)
    with one_model():  # the values of the classes are decoded here
        tensors = list(tensors_of(pipeline))
    for tensor in tensors:
        tensor.check = entries[tensor.details["entry"]].check
    # A scrub skips the tensors' checks, but needs these: weights share their entries with settings,
    # and one wrong bit can move them into a field that a scrub keeps. No entry is summed twice.
    checks = [entry.check for entry in entries.values()]
    checks.append(partial(_check_schemas, pipeline))
    return MlnetContents(
        tensors, details_of(pipeline), list(damage_in(pipeline)), checks, pipeline=pipeline
    )


def damage_in(pipeline: Pipeline) -> Iterator[str]:
    for component in pipeline.components:
        if component.damage:
            yield component.damage
        for name, value in (component.fields or {}).items():
            if isinstance(value, Embedded | SavedModel) and value.contents:
                entry = below(component.path, name)
                yield from (f"entry {entry!r}: {cause}" for cause in value.contents.damage)


def _check_schemas(pipeline: Pipeline) -> None:
    """Stop quietly at the loading limit: a sound model can pass it by repeating its slot names."""
    with suppress(LoadedError), one_model():
        if pipeline.schema and SCHEMA_ENTRY in pipeline.root.entries:
            with inside(f"entry {SCHEMA_ENTRY!r}"):
                pipeline.schema.check()
        for component in pipeline.components:
            for name, value in (component.fields or {}).items():
                if isinstance(value, Schema):
                    with inside(f"entry {below(component.path, name)!r}"):
                        value.check()


def saved_model_files(probe: Probe, path: str | None) -> dict[str, Blob]:
    """The checked files of the one SavedModel in a zip, or of that in the component at `path`."""
    entries, pipeline = _read(probe)
    for cause in damage_in(pipeline):
        raise DamagedError(f"{probe.name}: {cause}")
    found = {each.path: each for each in pipeline.components if each.get("TFSavedModel")}
    chosen = [each for each in found.values() if path in (None, each.path)]
    if len(chosen) != 1:
        raise UsageError(
            f"{probe.name} has a SavedModel in {', '.join(map(repr, found))}; name one component"
            if found
            else f"{probe.name} holds no SavedModel"
        )
    entries[below(chosen[0].path, "TFSavedModel")].check()
    saved: SavedModel = chosen[0]["TFSavedModel"]
    return saved.files
