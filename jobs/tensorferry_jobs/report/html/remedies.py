"""Sort messages by what cures them. docs/failures.md gives the same advice at more length.

A report has a message and no code for its kind, so a remedy knows its messages by their words.
The tests provoke them in real runs, so a message that is reworded does not go unnoticed.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tensorferry.store.check import DIFFERS
from tensorferry_jobs.report.html import offers
from tensorferry_jobs.report.html.offers import Case, Offer
from tensorferry_jobs.report.steps import Step


@dataclass(frozen=True, eq=False)
class Remedy:
    title: str
    advice: str
    offers: Callable[[Case], list[Offer]] = lambda _: []
    pattern: str = ""  # which its messages hold
    flag: str = ""  # which the step's command must accept, and lack so far
    roles: tuple[str, ...] = ()  # the places that the step must have

    def fits(self, step: Step, message: str) -> bool:
        command = step.command
        if self.flag and (self.flag not in command.flags or self.flag in command.options):
            return False
        has_places = all(role in step.places for role in self.roles)
        return has_places and re.search(self.pattern, message) is not None


def _passing(flag: str, title: str, advice: str) -> Remedy:
    """The remedy for the messages that name a flag."""
    return Remedy(title, advice, partial(offers.retry_with, flag), rf"(?<![^\s`]){flag}\b", flag)


_REPAIR = Remedy(
    "Repair the store",
    "A record is lost or corrupt, or the ledger lacks it. `repair` commits a record again from its "
    "copy, and says if it cannot. If `commits/` was only moved, put it back instead.",
    offers.repair,
    r"`tensorferry repair`|or `repair`|its manifest |the ledger lacks it",
)
_WRITE_OFF = Remedy(
    "Find a backup, or write the revisions off",
    "These revisions cannot be brought back from the store. Put their records back from a backup, "
    "or migrate the originals again. Writing them off cannot be undone.",
    offers.write_off,
    r"pass --accept-losses to write|`repair --accept-losses`",
)
_MEMORY = Remedy(
    "Give the workers more memory",
    "Reading these killed a worker or ran out of memory. One worker has the machine to itself.",
    offers.retry_alone,
    r"kills its worker|ran out of memory",
)
_OUR_FAULT = Remedy(
    "Report a fault in tensorferry",
    "This prints the traceback. It is not redacted, so read it before you pass it on.",
    offers.debug,
    r"^unexpected \w+: |^the reader failed",
)
TWO_STORES = Remedy(
    "Find out which store is at fault",
    "The two stores do not give the same bytes. Check each against its own digests.",
    offers.verify_each,
)
SKIPPED = Remedy("Skipped", "")

# For each label, the first remedy that fits is taken, and the last fits every message.
_FOR_FAILURES = (
    _WRITE_OFF,
    _REPAIR,
    Remedy(
        "Store the originals again",
        "Stored bytes are missing or altered. A new revision from the originals replaces them. "
        "Without an original, `restore --as-of` may give an older revision. In a store that "
        "`export` or `scrub` made, run that job with `--force` instead.",
        offers.store_again,
        r"models/.*@.* (fails its digest|is missing|is cut short|does not decompress"
        r"|has the wrong size|has a corrupt|is empty|bytes, and had|has another checksum)"
        r"|the store has no sound copy",
    ),
    Remedy(
        "Store what has changed",
        "The source and the store differ. If the source is right, store it as a new revision. "
        "The revision that is there now stays.",
        offers.store_changes,
        DIFFERS,
    ),
    Remedy(
        "Migrate what the store lacks",
        "The source has files, or versions of files, that the store does not hold.",
        offers.migrate,
        r"run migrate",
    ),
    Remedy(
        "Copy what the store lacks",
        "The other store has revisions that this one does not hold.",
        offers.copy,
        r"; run copy$",
        roles=("source", "store"),
    ),
    _passing(
        "--thaw",
        "Thaw them",
        "Their objects are in cold storage. The service charges for a thaw, and takes hours.",
    ),
    Remedy(
        "Wait for the thaw",
        "The service has been asked for their objects. Nothing is wrong with them.",
        offers.retry,
        r"cold objects? to thaw",
    ),
    _passing(
        "--follow-links",
        "Follow the links",
        "These lead out of the source. See that you mean to read what they lead to.",
    ),
    _passing(
        "--adopt",
        "Adopt the names, or keep the sources apart",
        "The store has these names from another source. Adopt them only if this source takes "
        "over from that one. Otherwise, give it a `--prefix`.",
    ),
    _passing(
        "--keep-suffix",
        "Keep the suffixes",
        "Several models would write one path. With their whole names, each has its own.",
    ),
    _passing(
        "--overwrite",
        "Replace what is in the way, or choose another target",
        "The target has something else under these names, and it was kept. Look at it first.",
    ),
    _passing(
        "--drop-unknown",
        "Drop what cannot be classified",
        "It may hold weights, so it cannot stay in a scrubbed model.",
    ),
    _passing(
        "--drop-unsupported",
        "Leave out what the format cannot hold",
        "The outputs then lack those tensors.",
    ),
    _passing(
        "--assume-defaults",
        "Assume what the files leave unsaid",
        "Check the outputs afterwards, since an assumption may be wrong.",
    ),
    Remedy(
        "Restore these to another target",
        "Their files clash with those of other models.",
        offers.restore_apart,
        r"(another target|separate targets) with --include",
        roles=("store", "target"),
    ),
    _MEMORY,
    _OUR_FAULT,
    Remedy(
        "Put the cause right, and try again",
        "If the storage had a passing fault, trying again is enough.",
        offers.retry,
    ),
)
_FOR_DAMAGE = (
    _MEMORY,
    _OUR_FAULT,
    Remedy(
        "Replace the damaged originals",
        "Running again does not mend these. First put a sound copy, or the missing data file, in "
        "the source. If there is none, nothing more can be done.",
        offers.after_replacing,
    ),
)
_FOR_WARNINGS = (
    _REPAIR,
    _WRITE_OFF,
    Remedy(
        "See that the source is all there",
        "The store has these and the source does not, so they were not compared. That is as it "
        "should be if the originals were deleted. Otherwise, is the source mounted?",
        pattern=r"it is not in this source|is no longer in the source",
    ),
    Remedy(
        "Read the files again",
        "They are stored whole and safe, but as plain files.",
        offers.reread,
        r"`migrate --reread`",
        flag="--reread",
    ),
    Remedy("Read the warnings", "They leave the exit code alone."),
)
_BY_LABEL = {
    "failed": _FOR_FAILURES,
    "damaged": _FOR_DAMAGE,
    "known damage": _FOR_DAMAGE,
    "warning": _FOR_WARNINGS,
    "skipped": (SKIPPED,),
}


def remedy_for(step: Step, label: str, message: str) -> Remedy:
    return next(each for each in _BY_LABEL[label] if each.fits(step, message))
