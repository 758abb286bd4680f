"""Which models a run is about."""

from __future__ import annotations

import difflib
import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from tensorferry import formats
from tensorferry.errors import OutsideError, StorageError, UsageError
from tensorferry.source import Source
from tensorferry.storage import Location, check_name, connect
from tensorferry.store.audit import Audit
from tensorferry.store.history import split_name
from tensorferry.store.record.commits import fingerprint
from tensorferry_jobs.report.results import BAD

_NAMES_COMPARED, _NAMES_HINTED = 100_000, 3


class Globs:
    """Shell patterns over a whole name, where `*` also crosses folders.

    A pattern that matches a folder matches all in it, and a name always matches itself.
    """

    def __init__(self, patterns: str | Sequence[str]) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._forms = {each: _forms(_name(each)) for each in self.patterns}
        self._compile()

    def _compile(self) -> None:
        forms = [form for each in self._forms.values() for form in each]
        ends = [end for form in forms for end in (form, f"{form}/*")]
        self._regex = re.compile("|".join(map(fnmatch.translate, ends)) or "(?!)")

    def prefer_names(self, exists: Callable[[str], bool]) -> None:
        """Take `m[1].onnx` or `run[1]/*` literally, as far as a file or folder has that name."""
        for given in self.patterns:
            pattern = _name(given)
            # Never past a star: one file named `*.onnx` must not hide all the other models.
            start = pattern if "*" not in pattern else pattern.partition("*")[0].rpartition("/")[0]
            heads = (each for each in (start, *folders_above(start)) if re.search(r"[?[]", each))
            if head := next(filter(exists, heads), None):
                self._forms[given] = {
                    _escaped(head) + rest for rest in _forms(pattern[len(head) :])
                }
        self._compile()

    def __contains__(self, name: str) -> bool:
        return self._regex.match(name) is not None


def _escaped(name: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", name)


def _forms(pattern: str) -> set[str]:
    flat = pattern.removeprefix("**/").replace("/**/", "/")  # `**` may match no folder
    return {pattern, _escaped(pattern), flat}


class Selection:
    def __init__(
        self,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        files_from: Location | None = None,
    ) -> None:
        self._include, self._exclude = Globs(include), Globs(exclude)
        self.names: set[str] | None = None
        self._from_store = False
        if files_from is not None:
            self.names, jobs = _read_names(files_from)
            self._from_store = bool(jobs) and "migrate" not in jobs
        self._slice = 0, 1
        self._included = False
        self._passed_over: set[str] = set()  # for a hint, if nothing is included

    def prefer_names(self, exists: Callable[[str], bool]) -> None:
        self._include.prefer_names(exists)
        self._exclude.prefer_names(exists)

    def take_slice(self, text: str) -> None:
        """Keep the K-th of N slices. A model's slice depends on its name alone."""
        self._slice = parse_slice(text)

    @property
    def everything(self) -> bool:
        filtered = self._include.patterns or self._exclude.patterns
        return not filtered and self.names is None and self._slice[1] == 1

    def passes(self, name: str) -> bool:
        """Whether the filters and the slice let a name through."""
        if self._include.patterns and not self._is_included(name):
            return False
        self._included = True
        index, count = self._slice
        in_slice = count == 1 or int(fingerprint(name), 16) % count == index
        return in_slice and name not in self._exclude

    def _is_included(self, name: str) -> bool:
        is_included = name in self._include
        if not (is_included or self._included) and len(self._passed_over) < _NAMES_COMPARED:
            self._passed_over.add(name)
        return is_included

    def pin_revisions(self, is_model: Callable[[str], bool]) -> dict[str, str]:
        """Read each `--include name@revision` as that name. Return the revisions by their names."""
        split = [split_name(_name(each), is_model) for each in self._include.patterns]
        pinned = {name: only for name, only in split if only and is_model(name)}
        given = zip(self._include.patterns, split, strict=True)
        self._include = Globs([name if name in pinned else each for each, (name, _) in given])
        return pinned

    def enters(self, folder: str) -> bool:
        """Whether a folder could hold a selected name."""
        starts = [re.split(r"[*?[]", each.removeprefix("./"))[0] for each in self._include.patterns]
        inside = f"{folder}/"
        reached = not starts or any(inside.startswith(s) or s.startswith(inside) for s in starts)
        return reached and folder not in self._exclude and inside not in self._exclude

    def __contains__(self, name: str) -> bool:
        named = self.names is None or not self.names.isdisjoint([name, *folders_above(name)])
        return named and self.passes(name)

    def drop_prefix(self, folder: str) -> None:
        """Names from a report of `verify` or `restore` have the prefix, which the source's lack."""
        if self.names and self._from_store:
            self.names = {name.removeprefix(folder) for name in self.names}

    def check_any_of(self, names: Iterable[str]) -> None:
        """Look for one match now, so that a mistyped pattern leaves no empty store or folder."""
        if self._include.patterns and self.names is None:
            self._included = any(map(self._is_included, names))
            self.check_matched()

    def unmatched_exclusion(self, source: Source) -> str | None:
        """An `--exclude` that matches nothing in a source, as a mistyped one does.

        One that starts with a star is let through, since files such as `*.tmp` come and go.
        """
        left = {each: Globs(each) for each in self._exclude.patterns if not each.startswith("*")}
        for globs in left.values():
            globs.prefer_names(source.has)
        entries = source.scan()
        while left and (entry := next(entries, None)):
            left = {each: globs for each, globs in left.items() if entry.name not in globs}
        return next(iter(left), None)

    def check_matched(self) -> None:
        """A mistyped pattern must not pass for a success."""
        if self._include.patterns and not self._included and self.names is None:
            patterns = " or ".join(map(repr, self._include.patterns))
            hint = nearest(self._include.patterns[0].strip("*"), self._passed_over)
            raise UsageError(
                f"no name matches {patterns}; a pattern is matched from the root"
                + (f"; {hint}" if hint else "")
            )


def nearest(name: str, names: Iterable[str]) -> str | None:
    """A hint that gives the few names that a user may have meant."""
    known = sorted(islice(names, _NAMES_COMPARED))
    close = [each for each in known if name and name.lower() in each.lower()][:_NAMES_HINTED]
    close = close or difflib.get_close_matches(name, known, _NAMES_HINTED)
    if not close:  # a mistyped folder is too short to resemble any whole name
        folders = {folder for each in known for folder in folders_above(each) if folder}
        close = difflib.get_close_matches(name, folders, _NAMES_HINTED)
    return f"did you mean {' or '.join(map(repr, close))}?" if close else None


def no_such_model(audit: Audit, name: str) -> UsageError:
    hint = nearest(name, (audit.name_of(key) or key for key in audit.histories))
    return UsageError(
        f"{audit.store.storage.url} has no model {name!r}; {hint or '`tensorferry ls` lists them'}"
    )


def checked_prefix(prefix: str) -> str:
    try:
        return prefix and check_name(prefix.strip("/"))
    except OutsideError:
        raise UsageError(f"prefix {prefix!r} is not a relative path") from None


def parse_slice(text: str) -> tuple[int, int]:
    """Read K/N as an index from 0, and a count."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"slice {text!r} is not K/N, with K from 1 to N")
    return int(match[1]) - 1, int(match[2])


def folders_above(name: str) -> Iterator[str]:
    """The folders that hold a name, from its own up to the root, which is the empty name."""
    while name:
        name = name.rpartition("/")[0]
        yield name


def _read_names(location: Location) -> tuple[set[str], set[str]]:
    """The lines of a list, or a report's damaged and failed models with their jobs."""
    root = connect(location, follow_links=True)
    folder, name = root.parent()
    try:
        text = folder.get(name).decode("utf-8-sig")
    except StorageError as error:
        raise UsageError(f"cannot read the list of names: {error}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{root.url}: save the list of names as UTF-8 ({error})") from None
    lines = [line for line in re.split(r"\r\n?|\n", text) if line.strip()]
    if not lines or not lines[0].lstrip().startswith('{"'):
        return set(map(_name, lines)), set()
    try:
        rows = [row for row in map(json.loads, lines) if row["status"] in BAD]
        return {_name(row["model"]) for row in rows}, {row.get("job", "") for row in rows}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{root.url} starts like a report, but is not one: {error!r}") from None


def _name(text: str) -> str:
    return text.removeprefix("./").rstrip("/")


class TypeRules:
    """What the user says that untyped tensor files hold. The first matching rule counts."""

    def __init__(self, rules: Mapping[str, str] | None) -> None:
        self._rules = [(Globs(glob), declared) for glob, declared in (rules or {}).items()]
        for _, declared in self._rules:
            formats.check_declared(declared)

    def prefer_names(self, exists: Callable[[str], bool]) -> None:
        for globs, _ in self._rules:
            globs.prefer_names(exists)

    def of(self, name: str) -> str | None:
        return next((declared for globs, declared in self._rules if name in globs), None)
