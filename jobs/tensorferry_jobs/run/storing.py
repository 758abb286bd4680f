"""Take a draft to its commit: in this task if it is modest, and else in parts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorferry.limits import MIB
from tensorferry.store.place import Piece, Written
from tensorferry.store.record.commits import Committed
from tensorferry.store.writer import Draft
from tensorferry_jobs.engine.tasks import Outcome, now_or_split, parts_of
from tensorferry_jobs.report.results import Result

MODEST_BYTES = 64 * MIB  # one task stores such a model; a bigger one is split


def store_draft(
    draft: Draft, pieces: Sequence[Piece], result: Result
) -> Outcome[Result | Committed]:
    """`result` should say already how the model ends. This adds the revision and its size."""
    spread = draft.commits_in_own_task
    with draft.outlet.discarded_on_failure():
        # Only addresses leave this worker, so what had to be decoded is written here.
        draft.write([piece for piece in pieces if not (spread and piece.movable)])
        return _go_on(draft, [piece for piece in pieces if spread and piece.movable], result)


def _go_on(draft: Draft, pieces: Sequence[Piece], result: Result) -> Outcome[Result | Committed]:
    if pieces:
        parts = parts_of(draft.outlet.write, pieces, Piece.size, draft.outlet.commit.size)
        return now_or_split(result, parts, partial(_gathered, draft), draft.outlet.discard)
    committed = draft.commit()
    return [committed, tell_of(draft, result)]


def tell_of(draft: Draft, result: Result) -> Result:
    """Add to a result what a draft has committed."""
    result.revision = draft.outlet.commit.revision
    result.written_bytes += draft.stored_bytes
    result.warnings += draft.warnings
    savings = {"borrowed_bytes": draft.borrowed_bytes, "delta_saved_bytes": draft.delta_saved_bytes}
    facts = savings | draft.manifest.delta_facts()
    result.details |= {key: value for key, value in facts.items() if value}
    return result


def _gathered(draft: Draft, result: Result, written: list[Written]) -> Outcome[Result | Committed]:
    return _go_on(draft, draft.settle(written), result)
