"""`scrub`: write each model's structure without what it learned."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Unpack, get_args

from tensorferry.errors import UsageError
from tensorferry.formats.base import Output
from tensorferry.model import Model
from tensorferry.options import Fill, ScrubOptions
from tensorferry.storage import Location, Options, connect
from tensorferry_jobs.derivation import Recipe, derive
from tensorferry_jobs.report import Report
from tensorferry_jobs.runs import Run, Shared

_REMINDERS = {"mindspore": "--fill mindspore can leave values in; --force names them again"}


def scrub(
    source: Location,
    target: Location,
    *,
    fill: Fill = "empty",
    seed: int = 0,
    keep_quantization: bool = False,
    drop_structural: bool = False,
    drop_unknown: bool = False,
    types: Mapping[str, str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    follow_links: bool = False,
    fsync: bool = True,
    source_options: Options = None,
    target_options: Options = None,
    **shared: Unpack[Shared],
) -> Report:
    """Write every model of a source or a store without its weights, as files or into a store.

    Plain files are never copied. A model with content that cannot be classified fails, and
    leaves no output.
    """
    if fill not in get_args(Fill):
        raise UsageError(f"cannot fill with {fill!r}; the fills are {', '.join(get_args(Fill))}")
    options = ScrubOptions(
        fill=fill,
        seed=seed,
        keep_quantization=keep_quantization,
        drop_structural=drop_structural,
        drop_unknown=drop_unknown,
    )
    make = partial(_scrubbed, options)
    recipe = Recipe(asdict(options), str, "", make, scrubs=True, reminder=_REMINDERS.get(fill))
    with Run("scrub", shared) as run:
        root = connect(source, source_options, follow_links=follow_links)
        destination = connect(target, target_options, fsync=fsync)
        return derive(run, recipe, root, destination, types, overwrite=overwrite, force=force)


def _scrubbed(options: ScrubOptions, model: Model, path: str) -> Output:
    assert model.contents
    return model.contents.scrub(path, options)
