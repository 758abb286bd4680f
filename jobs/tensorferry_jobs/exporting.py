"""`export`: write each model in another format."""

import posixpath
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Literal, Unpack

from tensorferry.errors import UsageError
from tensorferry.formats.exporters import EXPORTERS
from tensorferry.options import ExportOptions, Target
from tensorferry.storage import Location, Options, connect
from tensorferry_jobs.derivation import Recipe, derive
from tensorferry_jobs.report import Report
from tensorferry_jobs.runs import Run, Shared

# An option that a format would ignore is refused, lest someone trust `weight_data=False`.
_APPLIES_TO = {
    "keep_dialect": ("onnx", "onnx-text", "onnx-zip"),
    "assume_defaults": ("onnx", "onnx-text"),
    "external_data": ("onnx", "onnx-text"),
    "text_model": ("onnx-zip",),
    "weight_data": ("onnx-zip",),
    "metadata": ("onnx", "onnx-text", "onnx-zip"),
    "zip_folder": ("onnx-zip",),
    "glow_digits": ("glow-bin", "glow-text", "glow-blob"),
    "untyped": ("glow-bin", "glow-text"),
    "layout": ("glow-blob",),
}


def export(
    source: Location,
    target: Location,
    *,
    to: Target,
    keep_suffix: bool = False,
    keep_dialect: bool = False,
    assume_defaults: bool = False,
    external_data: bool = False,
    text_model: bool = False,
    weight_data: bool = True,
    metadata: Mapping[str, str] | None = None,
    zip_folder: str | None = None,
    glow_digits: bool = False,
    untyped: bool = False,
    layout: Literal["NCHW", "NHWC"] = "NCHW",
    types: Mapping[str, str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    follow_links: bool = False,
    fsync: bool = True,
    source_options: Options = None,
    target_options: Options = None,
    **shared: Unpack[Shared],
) -> Report:
    """Write every model of a source or a store in the format `to`, as files or into a store.

    An output appears whole or not at all. A rerun skips what is unchanged, and replaces only its
    own outdated outputs unless `overwrite` is set.
    """
    options = ExportOptions(
        keep_dialect=keep_dialect,
        assume_defaults=assume_defaults,
        external_data=external_data,
        text_model=text_model,
        weight_data=weight_data,
        metadata=tuple((metadata or {}).items()),
        zip_folder=zip_folder,
        glow_digits=glow_digits,
        untyped=untyped,
        layout=layout,
    )
    chosen = chosen_options(to, options)
    exporter = EXPORTERS[to]
    recipe = Recipe(
        options={"to": to} | chosen,
        stem=str if keep_suffix else _without_suffix,
        suffix=exporter.suffix,
        make=partial(exporter.write, options=options),
    )
    with Run("export", shared) as run:
        root = connect(source, source_options, follow_links=follow_links)
        destination = connect(target, target_options, fsync=fsync)
        return derive(run, recipe, root, destination, types, overwrite=overwrite, force=force)


def chosen_options(to: str, options: ExportOptions) -> dict[str, object]:
    """The options that are not at their defaults, all of which must apply to the format."""
    if to not in EXPORTERS:
        raise UsageError(f"cannot export to {to!r}; the formats are {', '.join(EXPORTERS)}")
    if options.layout not in ("NCHW", "NHWC"):
        raise UsageError(f"layout {options.layout!r} is neither NCHW nor NHWC")
    defaults = asdict(ExportOptions())
    chosen = {name: value for name, value in asdict(options).items() if value != defaults[name]}
    for name in chosen:
        if to not in _APPLIES_TO[name]:
            flag = "no-weight-data" if name == "weight_data" else name.replace("_", "-")
            raise UsageError(f"--{flag} applies to {', '.join(_APPLIES_TO[name])}, not to {to}")
    return chosen


def _without_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]
