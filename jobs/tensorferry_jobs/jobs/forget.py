"""Remove each MODEL from STORE, with all its revisions.

A MODEL may also be one revision, as name@number. Without --yes, this only says what it would do.
A compact store has the bytes until a `prune` after the grace period.

Example:
  tensorferry forget models.zarr vision/resnet.onnx --yes
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Unpack

from tensorferry.errors import UsageError
from tensorferry.storage import Location, connect
from tensorferry.store import collect
from tensorferry.store.audit import Audit
from tensorferry.store.editions import Rewrite
from tensorferry.store.forgetting import Forgetting
from tensorferry.store.root import Store
from tensorferry.store.sweep import Sweep
from tensorferry_jobs.engine.tasks import Task
from tensorferry_jobs.inputs.named import no_such_revision
from tensorferry_jobs.inputs.selection import Globs, no_such_model
from tensorferry_jobs.outputs import rewriting
from tensorferry_jobs.report.results import Report, Result, merged
from tensorferry_jobs.run.options import Option, StorageOptions
from tensorferry_jobs.run.run import Run, Shared

_STILL_IN_SOURCE = "if the file is still in its source, the next `migrate` stores it again"


def forget(
    store: Location,
    models: str | Sequence[str],
    *,
    yes: Annotated[bool, Option("Really remove them. This cannot be undone.")] = False,
    store_options: StorageOptions = None,
    **shared: Unpack[Shared],
) -> Report:
    """Retire every revision of some models. Without `yes`, this is a dry run.

    In a compact store, each other model that borrows from them is given its own copy of what it
    borrows, so that a later `prune` can remove all that was theirs.
    """
    names = [models] if isinstance(models, str) else list(models)
    if not names:
        raise UsageError("name at least one model to forget")
    with Run(forget, locals()) as run:
        run.dry_run |= not yes
        opened = Store.open(root := connect(store, store_options), to_change=True)
        collect.check_sweepable(opened)
        audit = Audit(opened, thorough=True)
        work = {name: _forgetting(audit, name) for name in names}
        work = {name: each for name, each in work.items() if name in run.selection}
        run.start(root, report_store=opened, commits=True)
        return run.record(merged(_results(run, audit, work, yes)))


def _forgetting(audit: Audit, name: str) -> Forgetting:
    if found := Forgetting.of(audit, name):
        return found
    globs = Globs(name)
    if name and any((audit.name_of(key) or key) in globs for key in audit.histories):
        raise UsageError(f"{name!r} is a folder or a glob; name each model, as `ls` lists it")
    error = no_such_revision(name, lambda model: audit.histories.get(audit.key_of(model), []))
    raise error or no_such_model(audit, name)


def _results(run: Run, audit: Audit, work: dict[str, Forgetting], yes: bool) -> Iterator[Result]:
    store = audit.store
    results = {name: _result(audit, each) for name, each in work.items()}
    if run.dry_run:
        for result in (each for each in results.values() if each.status == "done"):
            cause = "nothing was removed, since " + (
                "this is a dry run" if yes else "--yes was not given"
            )
            count = len(result.details["revisions"])
            result.warnings = [f"its revisions ({count:,}) would be removed; {cause}"]
            result.postpone().error = cause
        yield from results.values()
        return
    audit.update_ledger()
    for each in work.values():
        each.condemn(audit)
    audit.ledger.retire(
        [revision for each in work.values() for revision in each.revisions],
        [revision for each in work.values() for revision in each.forgotten],
    )
    yield from run.engine.run(Task(partial(_remove, store, work[n]), [results[n]]) for n in work)
    if store.layout != "open":
        sweep = Sweep(store, collect.GRACE)
        yield from (each for each in rewriting.mark(run, sweep) if each.status == "failed")
        borrowers = sweep.to_rewrite(mostly_dead=False)
        rewrites = {commit: Rewrite(units) for commit, units in borrowers.items()}
        yield from rewriting.rewrite(run, sweep.audit, rewrites)
        yield from rewriting.retire_lower_editions(run, Audit(store), lambda _: True)


def _result(audit: Audit, forgetting: Forgetting) -> Result:
    name = audit.name_of(forgetting.key) or forgetting.key
    if not forgetting.revisions:
        return Result(name).end("unchanged")
    newest = max(forgetting.records, key=lambda commit: commit.order, default=None)
    result = rewriting.result_of(audit, newest) if newest else Result(name)
    result.details = {"revisions": sorted(each.revision for each in forgetting.revisions)}
    result.warnings = [_STILL_IN_SOURCE]
    return result


def _remove(store: Store, forgetting: Forgetting, result: Result) -> list[Result]:
    if freed := forgetting.remove(store):
        result.details["freed_bytes"] = freed
    return [result]
