"""Compare each file of a source with STORE, and delete those that it holds.

A file is deleted only while it still has the version that was compared. Without --yes, this only
says what it would delete. No other command ever changes a source.

Example:
  tensorferry delete-originals s3://archive/models.zarr --source s3://legacy/models --yes
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Annotated, Unpack

from tensorferry.errors import ChangedError, MissingError, RefusedError, UsageError
from tensorferry.files import FileInfo
from tensorferry.source import Source
from tensorferry.storage import Location, Storage, connect
from tensorferry.store.audit import Audit
from tensorferry.store.record.commits import fingerprint
from tensorferry.store.root import Store
from tensorferry.threads import batched
from tensorferry_jobs.engine.tasks import Task
from tensorferry_jobs.inputs.selection import checked_prefix
from tensorferry_jobs.inputs.source_visit import IS_THE_STORE, holds_store
from tensorferry_jobs.inputs.store_visit import StoreVisit, corrupt_batch_text, loss_text
from tensorferry_jobs.outputs.deletable import Deletable, chain_from
from tensorferry_jobs.outputs.verifying import Comparison
from tensorferry_jobs.report.results import Report, Result, for_file
from tensorferry_jobs.run.options import Option, StorageOptions
from tensorferry_jobs.run.run import Run, Shared
from tensorferry_jobs.run.stopping import stop_deferred

_MAY_BE_NEEDED = "it was kept, since a model that is still in the source may need it"
_MAY_BE_NEEDED_ELSEWHERE = (
    "it was kept, since a model or a link that this run left out may need it; "
    "run on the whole folder, with no selection"
)
_DELETED_AT_ONCE = 256  # files. A stop waits for that many, so they must be few


def delete_originals(
    store: Location,
    *,
    source: Annotated[Location, Option("The originals.")],
    yes: Annotated[bool, Option("Really delete them. This cannot be undone.")] = False,
    prefix: Annotated[
        str | None,
        Option("The source's prefix, if the source has moved.", "NAME", check=checked_prefix),
    ] = None,
    store_options: StorageOptions = None,
    source_options: StorageOptions = None,
    **shared: Unpack[Shared],
) -> Report:
    """Delete the files of `source` that `verify` would list as deletable, and report each.

    Without `yes`, every file is compared, and none is deleted.
    """
    with Run(delete_originals, locals()) as run:
        root, originals = connect(store, store_options), connect(source, source_options)
        stored = Store.open(root)
        run.keep_apart(originals, root)
        audit = Audit(stored, thorough=True)
        # A prefix of a bucket vanishes with its last object, so a rerun may find nothing there.
        files = Source.at(originals, listed=not _was_migrated(originals, audit))
        if files.only is None and holds_store(originals):
            raise UsageError(f"{originals.url} is a store, and no source of originals")
        if (pattern := run.selection.unmatched_exclusion(files)) is not None:
            raise UsageError(
                f"nothing was deleted, since the exclusion {pattern!r} matches nothing; "
                f"a pattern is matched from {files.storage.url}"
            )
        visit = StoreVisit(run.selection, stored, audit)
        _check_whole(audit)
        really, run.dry_run = yes and not run.dry_run, False  # a dry run compares too
        comparison = Comparison(run, visit, files, prefix, whole_store=False)
        run.start(root, originals)
        return run.record(_results(run, comparison, root, files.storage, really))


def _was_migrated(source: Storage, audit: Audit) -> bool:
    wanted, histories = fingerprint(source.origin()), audit.histories
    return any(each.source == wanted for key in histories for each in histories.unordered(key))


def _check_whole(audit: Audit) -> None:
    audit.check_has_records()
    faults = [f"{audit.name_of(key) or key}: {loss_text(audit, key)}" for key in audit.lost]
    faults += map(corrupt_batch_text, audit.ledger.corrupt)
    if faults:
        raise RefusedError(f"nothing was deleted, since the store is not whole: {faults[0]}")


def _results(
    run: Run, comparison: Comparison, store: Storage, source: Storage, really: bool
) -> Iterator[Result]:
    safe = comparison.deletable()
    for result in comparison.results(safe):
        if result.error == IS_THE_STORE:
            raise RefusedError(f"nothing was deleted: {result.model}: {IS_THE_STORE}")
        if result.status != "done":
            yield result
    names = comparison.safe_names(safe)
    usual_cause = _MAY_BE_NEEDED if comparison.sees_all else _MAY_BE_NEEDED_ELSEWHERE
    for name in sorted(safe.compared.keys() - names):
        cause = safe.kept_because.get(name, usual_cause)
        yield for_file(safe.compared[name]).end("skipped", cause)
    if really and names and not store.remote:
        os.sync()  # the store may have been written with --no-fsync
    has_failed = False
    for turn in _turns(safe, names, source):
        if has_failed:  # a model that is still there may have changed, and need any of these
            yield from (for_file(info).end("skipped", _MAY_BE_NEEDED) for info in turn)
        elif not really:
            yield from map(_would_delete, turn)
        else:
            for result in _deletions(run, source, turn):
                has_failed |= result.status == "failed"
                yield result


def _deletions(run: Run, source: Storage, files: list[FileInfo]) -> Iterator[Result]:
    """A stop waits until the files in hand are reported, since a rerun could not list them."""
    for some in batched(files, lambda _: 1, _DELETED_AT_ONCE):
        with stop_deferred():
            yield from run.engine.run(
                Task(partial(_delete, source, info), [for_file(info)]) for info in some
            )


def _turns(safe: Deletable, names: set[str], source: Storage) -> list[list[FileInfo]]:
    """Sort files into turns, each of which is deleted only when the one before is gone.

    Models go before their data files, and links before their files. So a rerun can finish.
    """
    depths: Counter[str] = Counter()  # by name, the longest chain of links that leads to it
    data = set(safe.data_files)  # and whatever those lead to
    for name in () if source.remote else names:
        for depth, reached in enumerate(chain_from(source, name), 1):
            depths[reached] = max(depths[reached], depth)
            if name in safe.data_files:
                data.add(reached)

    def turn(name: str) -> tuple[bool, int]:
        return name in data, depths[name]

    turns = groupby(sorted(sorted(names), key=turn), turn)
    return [[safe.compared[name] for name in each] for _, each in turns]


def _would_delete(info: FileInfo) -> Result:
    result = for_file(info).postpone()
    result.details = {"freed_bytes": 0 if info.link else info.size}
    return result.end("skipped", "it is safe to delete; that needs --yes, and no dry run")


def _delete(source: Storage, info: FileInfo, result: Result) -> list[Result]:
    try:
        source.remove_version(info)
    except MissingError:
        return [result.end("unchanged")]
    except ChangedError:
        cause = "it has changed since it was compared, so it was kept; run migrate again"
        return [result.end("failed", cause)]
    result.details = {"freed_bytes": 0 if info.link else info.size}
    return [result]
