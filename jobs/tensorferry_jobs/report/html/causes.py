"""Group messages by their remedy, then by their step, then by their words."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from tensorferry_jobs.report.html.offers import MOST_NAMES, Case, Offer
from tensorferry_jobs.report.html.remedies import SKIPPED, TWO_STORES, Remedy, remedy_for
from tensorferry_jobs.report.results import BAD, Result
from tensorferry_jobs.report.steps import Step
from tensorferry_jobs.report.summary import Entry, Summary
from tensorferry_jobs.report.tally import LABELS, known_damage, other_warnings

MOST_CAUSES = 50  # of one step and one remedy; any further ones share the line "other causes"

_MOST_EXAMPLES = 3
_MESSAGE_CHARACTERS = 400  # only these are compared and shown; the table has the whole message
_BLANK = "…"
_QUOTED = r"""(?<!\w)'[^']*'(?!\w)|"[^"]*\""""  # as a tensor's name is
_NAME_OR_NUMBER = re.compile(
    rf"""
      (?P<kept>(?i:errno|http|status|code)[ :=]*\d+)   # 403 and 503 are different causes
    | {_QUOTED}
    | (?<!\S)[^\s/]*/\S*[^\s:,;)]                      # a path or a URL
    | \b\d(?:[\w.,-]*\w)?                              # a number, or a revision
    | \b[0-9a-f]{{8,}}\b
    """,
    re.VERBOSE,
)


@dataclass(slots=True)
class Cause:
    """Messages that differ only in their names and numbers."""

    number: int
    text: str  # the message, or its pattern with blanks once two messages differ
    count: int = 0
    examples: list[str] = field(default_factory=list)  # models


@dataclass(eq=False)
class Share:
    """One step's results that have one label and one remedy."""

    step: Step
    label: str
    count: int = 0
    names: list[str] = field(default_factory=list)  # the first few
    are_stored: bool = True
    by_pattern: dict[str, Cause] = field(default_factory=dict)

    @property
    def causes(self) -> list[Cause]:
        return sorted(self.by_pattern.values(), key=lambda cause: -cause.count)


@dataclass
class Group:
    """All that one remedy cures."""

    remedy: Remedy
    shares: dict[tuple[Step, str], Share] = field(default_factory=dict)
    models: set[int] = field(default_factory=set)  # those in trouble, by their census numbers

    @property
    def label(self) -> str:
        return min((label for _, label in self.shares), key=LABELS.index)

    def offers(self, summary: Summary) -> list[Offer]:
        """Several steps may lead to one command, which is then given once."""
        found: dict[str, Offer] = {}
        for each in self.shares.values():
            case = Case(summary, each.step, each.label, each.names, each.count)
            for offer in self.remedy.offers(case):
                found.setdefault(str(offer.command), offer)
        return list(found.values())


class Causes:
    def __init__(self) -> None:
        self._groups: dict[Remedy, Group] = {}
        self._numbers = count()

    def add(self, entry: Entry) -> list[int]:
        """Return the numbers of the causes that the result has."""
        result, step = entry.result, entry.step
        joined: list[Share] = []
        numbers: list[int] = []
        for label, whole_message in _messages(entry):
            message = whole_message.removeprefix(f"{result.model}: ")
            remedy = _remedy(entry, label, message)
            group = self._groups.setdefault(remedy, Group(remedy))
            share = group.shares.setdefault((step, label), Share(step, label))
            if entry.model is not None and label == entry.labels[0]:
                group.models.add(entry.model)
            if share not in joined:
                joined.append(share)
                share.count += 1
                share.are_stored &= result.revision is not None
                _keep(share.names, result.model, MOST_NAMES)
            cause = self._cause(share, message, result)
            if cause.number not in numbers:
                numbers.append(cause.number)
                cause.count += 1
                _keep(cause.examples, result.model, _MOST_EXAMPLES)
        return numbers

    def _cause(self, share: Share, message: str, result: Result) -> Cause:
        causes, pattern = share.by_pattern, _pattern(message, result)
        message = message[:_MESSAGE_CHARACTERS]
        if pattern not in causes and len(causes) >= MOST_CAUSES:
            pattern = message = "other causes"
        if pattern not in causes:
            causes[pattern] = Cause(next(self._numbers), message)
        elif causes[pattern].text != message:
            causes[pattern].text = pattern
        return causes[pattern]

    def groups(self) -> list[Group]:
        """Those that need something done, the gravest and then the largest first."""
        groups = (group for remedy, group in self._groups.items() if remedy is not SKIPPED)
        return sorted(groups, key=lambda group: (LABELS.index(group.label), -len(group.models)))

    def skips(self, step: Step) -> list[Cause]:
        share = self._groups.get(SKIPPED, Group(SKIPPED)).shares.get((step, "skipped"))
        return share.causes if share else []


def _messages(entry: Entry) -> Iterator[tuple[str, str]]:
    """Each with the label that it earns the result."""
    result = entry.result
    for label in entry.labels:
        if label in (*BAD, "skipped"):
            yield label, result.error or "no cause was given"
        elif label == "known damage":
            yield label, str(known_damage(result))
        elif label == "warning":
            yield from ((label, warning) for warning in other_warnings(result))


def _remedy(entry: Entry, label: str, message: str) -> Remedy:
    if label == "failed" and "compared_revisions" in entry.result.details:
        return TWO_STORES  # the message does not say which of them it is about
    # Only our own words may choose a command, and a name can hold any words.
    own_words = re.sub(_QUOTED, _BLANK, _without_names(message, entry.result))
    return remedy_for(entry.step, label, own_words)


def _keep(names: list[str], name: str, most: int) -> None:
    if len(names) < most and name not in names:
        names.append(name)


def _without_names(message: str, result: Result) -> str:
    # The longest first, since a data file's name often begins with its model's.
    for name in sorted((result.model, *result.files[1:]), key=len, reverse=True):
        if "." in name or "/" in name:  # blanking a name like "model" would blank ordinary words
            message = message.replace(name, _BLANK)
    return message


def _pattern(message: str, result: Result) -> str:
    start = _without_names(message, result)[:_MESSAGE_CHARACTERS]
    return _NAME_OR_NUMBER.sub(lambda match: match["kept"] or _BLANK, start)
