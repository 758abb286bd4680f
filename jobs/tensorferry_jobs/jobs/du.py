"""Say what the models in STORE take, by folder, model and format.

MODEL may be a model, name@revision, a folder or a glob. Models that share bytes each count an equal
part of them as stored. The exclusive bytes are what `forget` would free.

Example:
  tensorferry du models.zarr vision
"""

import json
import posixpath
from collections.abc import Iterable
from dataclasses import asdict

import click

from tensorferry.storage import Location, connect
from tensorferry.store.audit import Audit
from tensorferry.store.models import Models
from tensorferry.store.record.commits import Commit
from tensorferry.store.usage import Row, Usage, usage
from tensorferry_jobs.inputs.named import stored_matching
from tensorferry_jobs.report.terminal import counted, printable, size_text
from tensorferry_jobs.run.options import AsJson, StorageOptions

_ROWS_SHOWN = 50


def measure(
    store: Location, model: str | None = None, *, store_options: StorageOptions = None
) -> Usage:
    """Return the original, stored and exclusive bytes of a store's models, or of those named."""
    opened = Models.open(connect(store, store_options))
    audit = Audit(opened)
    named = opened.commit_of(model) if model else None
    keys = {each.key for each in ([named] if named else stored_matching(opened, model))}
    only = named.revision if named and opened.name_of(named) != model else None

    def is_selected(commit: Commit) -> bool:
        return commit.key in keys and only in (None, commit.revision)

    return usage(audit, is_selected)


def du(
    store: Location,
    model: str | None = None,
    *,
    as_json: AsJson = False,
    store_options: StorageOptions = None,
) -> int:
    found = measure(store, model, store_options=store_options)
    for name in found.lost:
        warning = f"lost: {name}: a record is lost, and is not counted; run `tensorferry repair`"
        click.echo(printable(warning), err=True)
    if as_json:
        facts = asdict(found)
        rows = {kind: list(facts[kind].values()) for kind in ("folders", "formats", "models")}
        click.echo(json.dumps(facts | rows))
        return 0
    top = posixpath.commonpath([posixpath.dirname(name) for name in found.models] or [""])
    click.echo(f"{'original':>9}  {'stored':>9}  {'exclusive':>9}  {'models':>7}")
    for rows_of_kind, mark in ((found.folders, "/"), (found.models, "")):
        _print((row for row in rows_of_kind.values() if posixpath.dirname(row.name) == top), mark)
    click.echo()
    _print([*found.formats.values()])
    _print([found.total])
    if found.unused_bytes and not found.lost:
        click.echo(
            f"The store also has {size_text(found.unused_bytes)} that no model needs. "
            "`prune` frees that once it has been idle for a week."
        )
    return 0


def _print(rows: Iterable[Row], mark: str = "") -> None:
    biggest = sorted(rows, key=lambda row: -row.stored_bytes)
    for row in biggest[:_ROWS_SHOWN]:
        sizes = (row.original_bytes, row.stored_bytes, row.exclusive_bytes)
        columns = "  ".join(f"{size_text(size):>9}" for size in sizes)
        click.echo(f"{columns}  {row.models:>7,}  {printable(row.name)}{mark}")
    if hidden := len(biggest[_ROWS_SHOWN:]):
        click.echo(f"... and {counted(hidden, 'smaller one')}, which --json lists")
