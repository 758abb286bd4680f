"""Retire revisions, and in an open store, mark and sweep.

Every object of a revision lies in its group, so a record's name is enough to mark that group as
needed, and no record has to be read. The audit does that, and finds the groups with no mark.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from tensorferry.errors import FullError, UsageError
from tensorferry.storage.temporary import TEMPORARY_PREFIX
from tensorferry.store.audit import Audit
from tensorferry.store.families import tidy_cache
from tensorferry.store.objects import METADATA
from tensorferry.store.record import copy
from tensorferry.store.record.commits import COMMITS, MODELS, RETIRED, Commit, RevisionId
from tensorferry.store.retirement import take_out
from tensorferry.store.root import LEDGER, Store

GRACE = timedelta(days=7)  # well past the time within which a revision may commit


class Garbage(NamedTuple):
    """A revision that may be removed."""

    id: RevisionId
    record: Commit | None = None  # if it still has one


def check_sweepable(store: Store) -> None:
    if _is_link(store, MODELS):
        raise UsageError(
            f"{store.storage.url}/models is a link, and nothing is deleted through one"
        )


def _is_link(store: Store, folder: str) -> bool:
    return not store.storage.real(folder).startswith(f"{store.storage.url}/")


def _is_idle(changed: float, grace: timedelta) -> bool:
    """Whether a time, in seconds, is a whole grace period ago."""
    return not grace or changed < time.time() - grace.total_seconds()


def unmarked(audit: Audit, grace: timedelta) -> Iterator[Garbage]:
    """What broken runs left a grace period ago, and what an earlier `prune` began to remove."""
    idle = [Garbage(each.id) for each in audit.remains if _is_idle(each.changed, grace)]
    # A record that was written off, and has turned up since, stays for the grace period.
    found = idle + [
        Garbage(commit.id, commit)
        for commit in audit.void
        if audit.is_superseded(commit.id) or _is_idle(audit.retired_at(commit.id), grace)
    ]
    return (each for each in found if audit.may_delete_from(each.id.key))


def waiting(audit: Audit, grace: timedelta, is_selected: Callable[[str], bool]) -> Counter[str]:
    """By model's key, the bytes of an open store that only the grace period keeps."""
    sizes: Counter[str] = Counter()
    for each in set(unmarked(audit, timedelta(0))).difference(unmarked(audit, grace)):
        if is_selected(each.id.key):
            objects = audit.store.listing(f"{each.id.group}/")
            sizes[each.id.key] += sum(info.size for info in objects)
    return sizes


def retire(audit: Audit, garbage: Sequence[Garbage]) -> None:
    """Enter retirements in the ledger, which must happen before anything of them is swept."""
    revisions = sorted({each.id._replace(edition="") for each in garbage})
    try:
        audit.ledger.retire(revisions)
    except FullError:
        # Make room for the batch by removing objects that no restore of these revisions needs.
        spare = [copy.key_of(each.id) for each in garbage]
        audit.store.storage.remove(spare + [f"{each.group}/{METADATA}" for each in revisions])
        audit.ledger.retire(revisions)


def sweep(store: Store, garbage: Garbage, grace: timedelta, *, dry_run: bool) -> int | None:
    """Remove a revision. Return the bytes that this frees, or None if it is needed after all."""
    if garbage.record and not dry_run:  # first, so that no reader finds it without its arrays
        take_out(store, garbage.record)
    if store.layout != "open":  # other records may need its objects, so a `Sweep` decides
        return 0
    objects = list(store.listing(f"{garbage.id.group}/"))
    if not garbage.record:
        # Look again, since the listing that found it may be old. `copy` writes to old names.
        times = (math.inf if each.mtime_ns is None else each.mtime_ns / 1e9 for each in objects)
        if not _is_idle(max(times, default=0), grace) or any(store.commits(f"{garbage.id}.")):
            return None
    if not dry_run:
        store.storage.remove([each.name for each in objects])
        store.storage.remove_empty_folders(garbage.id.group)
    return sum(each.size for each in objects)


def tidy(audit: Audit, grace: timedelta) -> None:
    """Merge small batches, and remove the temporary files that killed writers left."""
    store = audit.store
    if _is_link(store, LEDGER):
        return
    store.storage.remove(
        [
            info.name
            for folder in (COMMITS, LEDGER, RETIRED)
            for info in store.listing(folder)
            if info.name.rpartition("/")[2].startswith(TEMPORARY_PREFIX)
            and info.mtime_ns is not None
            and _is_idle(info.mtime_ns / 1e9, grace)
        ]
    )
    with suppress(FullError):  # merging can wait until there is room
        audit.ledger.merge()
        tidy_cache(audit)
