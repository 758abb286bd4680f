"""What a step did to the bytes, in the words of its job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorferry_jobs.report.html.flow import Flow
from tensorferry_jobs.report.results import Result
from tensorferry_jobs.report.steps import Step
from tensorferry_jobs.report.terminal import counted, size_text


class Deed(NamedTuple):
    """What a list in a result's details stands for."""

    noun: str
    done: str
    planned: str


_REWRITTEN = {"rewritten": Deed("revision", "rewritten", "to rewrite")}
_REMOVED = Deed("revision", "removed", "to remove")
_DEEDS = {
    "copy": {"copied": Deed("revision", "copied", "to copy")},
    "verify": {
        "compared": Deed("file", "compared with the source", ""),
        "compared_revisions": Deed("revision", "compared with the other store", ""),
    },
    "prune": {
        "revisions": _REMOVED,
        "uncommitted": Deed("unfinished revision", "removed", "to remove"),
        "objects": Deed("unneeded object", "removed", "to remove"),
        **_REWRITTEN,
    },
    "forget": {"revisions": _REMOVED, **_REWRITTEN},
    "repair": {
        "recommitted": Deed("record", "brought back", "to bring back"),
        "entered": Deed("record", "entered in the ledger", "to enter in the ledger"),
        "copied": Deed("record", "given a second copy", ""),
        "revisions": Deed("revision", "written off", "to write off"),
        "rewritten": Deed("revision", "healed", "to heal"),
    },
}
# A task notes these before it starts, so they are not true of a result that failed.
_INTENTIONS = ("copied", "rewritten", "compared_revisions")


class Figure(NamedTuple):
    amount: str
    text: str


def bytes_in(result: Result) -> int:
    """The model's size if the job worked on it. A damaged file that `migrate` stored counts."""
    return result.bytes if result.status == "done" or result.written_bytes else 0


def deeds_of(step: Step, result: Result) -> Iterator[tuple[Deed, list[str]]]:
    """What a result says was done, and to which revisions, files or objects."""
    details = result.details
    if details.get("uncommitted"):
        details = {"uncommitted": details["revisions"]}
    for key, deed in _DEEDS.get(step.job, {}).items():
        if details.get(key) and not (result.status == "failed" and key in _INTENTIONS):
            yield deed, details[key]


@dataclass(slots=True)
class Sizes:
    models: int = 0
    size: int = 0
    bytes_in: int = 0
    bytes_out: int = 0


class Effects:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._deeds: Counter[Deed] = Counter()
        self._formats: defaultdict[str, Sizes] = defaultdict(Sizes)
        self._outputs = 0
        self.flow = Flow()

    def add(self, result: Result) -> None:
        sizes = self._formats[result.format or "not read"]
        sizes.models += 1
        sizes.size += result.bytes
        sizes.bytes_in += bytes_in(result)
        sizes.bytes_out += result.written_bytes
        if result.status == "done":
            self._outputs += len(result.outputs)
        if result.details:
            self._deeds.update({deed: len(of) for deed, of in deeds_of(self._step, result)})
        if self._step.job in ("migrate", "copy"):
            self.flow.add(result)

    def formats(self) -> list[tuple[str, Sizes]]:
        """The largest first."""
        return sorted(self._formats.items(), key=lambda pair: (-pair[1].size, pair[0]))

    def figures(self) -> list[Figure]:
        """The step's own result. What its job exists to do is given even where it is zero."""
        step, tally = self._step, self._step.tally
        deeds = [
            Figure(counted(count, deed.noun), deed.planned if step.dry_run else deed.done)
            for deed, count in self._deeds.items()
        ]
        freed = Figure(size_text(tally.freed), "to be freed" if step.dry_run else "freed")
        written = Figure(size_text(tally.written), "written")
        match step.job, step.dry_run:
            case "delete-originals", is_dry:
                going = tally.counts["to do" if is_dry else "done"]
                kept = tally.files - going - tally.counts["unchanged"]
                deleted = Figure(counted(going, "file"), "to delete" if is_dry else "deleted")
                return [deleted, freed, Figure(counted(kept, "file"), "kept")]
            case "forget", True:  # its dry run does not work out what would be freed
                return deeds or [Figure("Nothing", "to remove")]
            case "prune" | "forget", _:
                waiting = Figure(size_text(tally.waiting), "kept for the grace period")
                figures = [*(deeds or [Figure("Nothing", "to remove")]), freed]
                return [*figures, waiting] if tally.waiting else figures
            case "repair", _:
                return deeds or [Figure("Nothing", "to mend" if step.dry_run else "mended")]
            case "verify", False if step.is_quick:
                found = Figure(counted(tally.counts["done"], "model"), "found in place")
                return [found, Figure("No data", "read")]
            case "verify", False:
                passed = Figure(counted(tally.counts["done"], "model"), "passed")
                return [passed, *(deeds or [Figure("No file", "compared with an original")])]
            case "restore", False:
                return [Figure(counted(tally.counts["done"], "model"), "restored"), written]
            case "export" | "scrub", False:
                return [Figure(counted(self._outputs, "output"), "made"), written]
            case "migrate", False:
                return [Figure(counted(self.flow.models, "model"), "stored"), written]
            case "copy", False:
                return [*(deeds or [Figure("No revision", "copied")]), written]
        return deeds
