"""`ls`: what a store holds."""

import difflib
import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import click

from tensorferry.errors import UsageError
from tensorferry.storage import Options, connect
from tensorferry.store import keys
from tensorferry.store.commits import Commit
from tensorferry.store.root import Store
from tensorferry.threads import REQUESTS_IN_FLIGHT, prefetch
from tensorferry_jobs.selection import Globs
from tensorferry_jobs.terminal import printable, size_text


def list_store(
    store: str, model: str | None, history: bool, as_json: bool, store_options: Options
) -> None:
    opened = Store.open(connect(store, store_options))
    exact = list(opened.histories(f"{keys.model_key(model)}@")) if model else []
    histories: Iterable[list[Commit]] = exact or opened.histories()
    if model and not exact:
        globs = Globs(model)
        if not (histories := [each for each in histories if opened.name_of(each[0]) in globs]):
            raise no_such_model(opened, model)
    rows: Iterator[dict[str, Any]]
    if exact or history:
        revisions = ((commit, commit == each[0]) for each in histories for commit in each)
        rows = prefetch(partial(_revision_row, opened), revisions, REQUESTS_IN_FLIGHT)
    else:
        rows = (_row(opened, each[0]) | {"revisions": len(each)} for each in histories)
    if as_json:
        print_json_array(rows)
        return
    for row in rows:
        when = f"{row['revision']}  {row['time'][:19]}Z  " if "time" in row else ""
        notes = " (damaged)" * row["damaged"] + " (superseded)" * (row.get("current") is False)
        notes += " (scrubbed)" * (row["job"] == "scrub")
        size = size_text(row["bytes"])
        click.echo(f"{when}{size:>9}  {row['format']:<14}  {printable(row['model'])}{notes}")


def no_such_model(store: Store, name: str) -> UsageError:
    names = list(store)
    close = [each for each in names if name.lower() in each.lower()]
    close = close or difflib.get_close_matches(name, names, 1)
    hint = f"did you mean {close[0]!r}?" if close else "`tensorferry ls` lists them"
    return UsageError(f"{store.storage.url} has no model {name!r}; {hint}")


def _row(store: Store, commit: Commit) -> dict[str, Any]:
    return {
        "model": store.name_of(commit),
        "format": commit.format,
        "bytes": commit.size,
        "damaged": commit.damaged,
        "job": commit.job,
        "revision": commit.revision,
        "group": commit.group,
    }


def _revision_row(store: Store, revision: tuple[Commit, bool]) -> dict[str, Any]:
    commit, current = revision
    manifest = store.revision(commit).manifest
    return _row(store, commit) | {
        "current": current,
        "time": manifest.time,
        "origin": manifest.origin,
    }


def print_json_array(rows: Iterable[Any]) -> None:
    """One JSON document, printed a row at a time."""
    separator = "["
    for row in rows:
        click.echo(f"{separator}\n{json.dumps(row)}", nl=False)
        separator = ","
    click.echo("[]" if separator == "[" else "\n]")
