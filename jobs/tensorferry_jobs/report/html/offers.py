"""The commands that the page offers, each made from the arguments that a step was given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from glob import escape
from typing import NamedTuple

from tensorferry_jobs.report.command import Command, Variable, Word
from tensorferry_jobs.report.steps import SELECTING, Place, Step
from tensorferry_jobs.report.summary import Summary

MOST_NAMES = 20  # in one command

_REPORTING = ("--report", "--html")  # a retry of a few models must not replace the whole run's
# The other jobs decide about one model by looking at the rest, so they run again as a whole.
_NARROWABLE = ("migrate", "verify", "restore", "copy", "export", "scrub")
_FAILURES = "tensorferry-failures.jsonl"
_ORIGINALS = Variable(
    "ORIGINALS",
    "the source that they came from, which tensorferry show --json gives as their origin. "
    "If that has a prefix, pass it as --prefix, and take it off the names",
)
_REPLACED_LIST = Variable("NAMES", "a copy of the list that this run replaced with its own report")
_DELETES = "This deletes data, and cannot be undone."
_CAUTIONS = {  # by the job or the flag that calls for each
    "--yes": _DELETES,
    "prune": _DELETES,
    "--accept-losses": "This gives up on what is lost, and cannot be undone.",
    "--overwrite": "This replaces what the target has under the same names.",
    "--grace": "A `--grace` under 4 days is safe only while no other run writes to the store.",
}


class Offer(NamedTuple):
    caption: str
    command: Command


@dataclass(frozen=True)
class Case:
    """The models of one step that one remedy cures."""

    summary: Summary
    step: Step
    label: str
    names: Sequence[str]  # the first MOST_NAMES
    count: int

    @property
    def is_named(self) -> bool:
        return self.count <= MOST_NAMES

    @property
    def store(self) -> Place:
        """The store that the step read. `export` and `scrub` call it their source."""
        return self.step.places.get("store") or self.step.places["source"]

    @property
    def report(self) -> Word | None:
        """A report that `--files-from` would read as the failures of this step alone."""
        is_listed = len(self.summary.steps) == 1 and self.label != "known damage"
        return self.summary.report if is_listed else None


def to_go_on(summary: Summary) -> Offer:
    return Offer("To finish, run it again", summary.job_file or _repeated(summary.step))


def for_real(summary: Summary) -> list[Offer]:
    """The commands that would do what a dry run left undone."""
    waiting = [step for step in summary.steps if step.dry_run and step.tally.counts["to do"]]
    if waiting and summary.job_file and "--dry-run" in summary.job_file.options:
        return [Offer("To run the steps", summary.job_file.without("--dry-run"))]
    return [_really(_repeated(step).without("--dry-run")) for step in waiting]


def _repeated(step: Step) -> Command:
    """A run that read its names from an earlier report may have written its own over that."""
    command = step.command
    listed = command.options.get("--files-from")
    if listed and listed == command.options.get("--report"):
        return command.adding("--files-from", _REPLACED_LIST)
    return command


def _really(command: Command) -> Offer:
    return Offer("To do it", command.adding("--yes") if "--yes" in command.flags else command)


def cautions(summary: Summary, command: Command) -> list[str]:
    """What a reader must know before pasting a command. A job file's are those of its steps."""
    if "--dry-run" in command.options:
        return []
    runs = [step.command for step in summary.steps] if command.name == "run" else [command]
    words = {word for each in runs for word in (each.name, *each.options)}
    return list(dict.fromkeys(text for word, text in _CAUTIONS.items() if word in words))


def retry(case: Case) -> list[Offer]:
    return [Offer("Run it again", _again(case))]


def retry_with(flag: str, case: Case) -> list[Offer]:
    return [Offer(f"Run it with {flag}", _again(case).adding(flag))]


def retry_alone(case: Case) -> list[Offer]:
    return [
        Offer(caption, command.without("--scheduler").adding("--workers", "1"))
        for caption, command in _reading_again(case)
    ]


def debug(case: Case) -> list[Offer]:
    return [
        Offer(caption, replace(command, environment="TENSORFERRY_DEBUG=1"))
        for caption, command in _reading_again(case)
    ]


def reread(case: Case) -> list[Offer]:
    return [Offer("Give them arrays", _whole(case.step).adding("--reread"))]


def repair(case: Case) -> list[Offer]:
    if case.label == "warning" and case.step.job in ("export", "scrub"):
        return []  # it may be about the store that they read, or the one that they write
    return [Offer("Repair it", _on("repair", case.store))]


def write_off(case: Case) -> list[Offer]:
    command = _on("repair", case.store).adding("--accept-losses")
    return [Offer("To write off all that the store has lost", command)]


def verify_each(case: Case) -> list[Offer]:
    return [Offer(f"Check the {role}", _on("verify", each)) for role, each in _places(case)]


def copy(case: Case) -> list[Offer]:
    first, second = (place for _, place in _places(case))
    options = {"--store-option": first.options, "--target-option": second.options}
    command = Command("copy", (first.word, second.word), _given(options))
    command = _only(command, case.names) if case.is_named else _selecting_as(case.step, command)
    return [Offer("Copy them", command)]


def restore_apart(case: Case) -> list[Offer]:
    """They may clash with each other too, so a command takes only one."""
    command, name = _whole(case.step), case.names[0]
    given = command.options.get("--include", ())
    pinned = [word for word in given if isinstance(word, str) and word.startswith(f"{name}@")]
    command = command.adding("--include", *pinned) if pinned else _only(command, [name])
    arguments = command.arguments[0], Variable("OTHER_TARGET", "an empty folder")
    caption = "Restore it" if case.count == 1 else "Give each a folder of its own, as for the first"
    return [Offer(caption, replace(command, arguments=arguments))]


def migrate(case: Case) -> list[Offer]:
    command, names = _migration(case)
    if case.is_named:
        command = _only(command.without("--exclude"), names)
    elif "source" in case.step.places:
        command = _selecting_as(case.step, command)
    return [Offer("Store them", command)]


def after_replacing(case: Case) -> list[Offer]:
    step = case.step
    if step.job not in ("export", "scrub"):
        return migrate(case)
    again = Offer(f"Then {step.job} them", _again(case))
    return [*migrate(case), again] if step.source_is_store else [again]


def store_changes(case: Case) -> list[Offer]:
    """--force adds a revision to every model that it is given, so it is given only these."""
    command, names = _migration(case)
    command = command.adding("--force")
    if case.is_named:
        return [Offer("Store them", _only(command.without("--exclude"), names))]
    command = command.without(*SELECTING)
    if case.report and case.step.job == "verify":
        return [Offer("Store all that failed", command.adding("--files-from", case.report))]
    is_verify = case.step.job == "verify"
    listing = _whole(case.step).without("--deletable") if is_verify else _on("verify", case.store)
    return [
        Offer("List what fails", listing.adding("--report", _FAILURES)),
        Offer("Then store it", command.adding("--files-from", _FAILURES)),
    ]


def store_again(case: Case) -> list[Offer]:
    healing = Offer("In a compact store, then heal the older revisions", _on("repair", case.store))
    return [*store_changes(case), healing]


def _whole(step: Step) -> Command:
    return step.command.without(*_REPORTING)


def _again(case: Case) -> Command:
    """The step's command, for as few models as is safe. What is done already is not done twice."""
    command = _whole(case.step)
    # A second --include would widen the user's own, and a folder's name would take all in it.
    if command.name not in _NARROWABLE or "--include" in command.options:
        return command
    narrowed = command.without("--deletable")  # a list from a part would replace the whole list
    if case.is_named:
        return _only(narrowed, case.names)
    return narrowed.adding("--files-from", case.report) if case.report else command


def _reading_again(case: Case) -> list[Offer]:
    """A file that is stored as damaged passes for unchanged, so only --force reads it again."""
    if case.label == "failed" or case.step.job in ("export", "scrub"):
        return retry(case)
    command, names = _migration(case)
    caption = "Read them again" if case.is_named else f"Read the first {MOST_NAMES} again"
    return [Offer(caption, _only(command.adding("--force"), names))]


def _migration(case: Case) -> tuple[Command, Sequence[str]]:
    """The `migrate` that fills the step's store, and the case's names as its source has them."""
    step, store = case.step, case.store
    if step.job == "migrate":
        return _whole(step).without("--force", "--dry-run"), case.names
    source = step.places.get("source") if "store" in step.places else None
    stored_names = [step.prefix + name for name in case.names]
    fillers = [
        each
        for each in case.summary.steps
        if each.job == "migrate"
        and each.places["store"] == store
        and source in (None, each.places["source"])
        and all(name.startswith(each.prefix) for name in stored_names)
    ]
    if len(fillers) == 1:
        names = [name.removeprefix(fillers[0].prefix) for name in stored_names]
        return _whole(fillers[0]).without("--force", "--dry-run"), names
    options = {
        "--prefix": (step.prefix.rstrip("/"),) if step.prefix else (),
        "--source-option": source.options if source else (),
        "--store-option": store.options,
        # A web server cannot be listed, so the step's list is needed again.
        "--files-from": step.command.options.get("--files-from", ()) if source else (),
    }
    command = Command(
        "migrate", (source.word if source else _ORIGINALS, store.word), _given(options)
    )
    if "--follow-links" in step.command.options:
        command = command.adding("--follow-links")
    return command, case.names


def _only(command: Command, names: Iterable[str]) -> Command:
    return command.adding("--include", *map(escape, names))


def _selecting_as(step: Step, command: Command) -> Command:
    """What the step left out on purpose stays out."""
    selection = {flag: words for flag, words in step.command.options.items() if flag in SELECTING}
    return replace(command, options={**command.options, **selection})


def _on(job: str, store: Place) -> Command:
    return Command(job, (store.word,), _given({"--store-option": store.options}))


def _given(options: dict[str, tuple[Word, ...]]) -> dict[str, tuple[Word, ...]]:
    return {flag: values for flag, values in options.items() if values}


def _places(case: Case) -> list[tuple[str, Place]]:
    return [(role, case.step.places[role]) for role in ("source", "store")]
