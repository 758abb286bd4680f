"""Describe a call of a job for its report: as a command line, and with no credential."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, get_origin

from tensorferry.storage import Location, Options, redact
from tensorferry_jobs.report.command import Command, Variable, Word
from tensorferry_jobs.report.steps import Place, Step
from tensorferry_jobs.run.options import (
    Behaving,
    Clustering,
    Parameter,
    Reporting,
    Selecting,
    parameters,
)

STANDARD_INPUT = "/dev/stdin"

_ROLES = ("source", "store", "target")
# Any other storage option may be a credential, whatever its name, so its value is never shown.
_HARMLESS = {
    "account_name",
    "endpoint",
    "endpoint_url",
    "profile",
    "project",
    "region_name",
    "retry_seconds",
}


def name_of(function: Callable[..., Any]) -> str:
    return function.__name__.replace("_", "-")


def step_of(job: Callable[..., Any], arguments: Mapping[str, Any]) -> Step:
    """Anything in `arguments` that is no parameter of the job is ignored."""
    declared = {each.name for each in parameters(job)}
    places = {
        role: _place(role, arguments[role], arguments.get(f"{role}_options"))
        for role in _ROLES
        if role in declared and arguments.get(role) is not None
    }
    awaits_yes = "yes" in declared and not arguments.get("yes")
    dry_run = bool(arguments.get("dry_run")) or awaits_yes
    prefix = str(arguments.get("prefix") or "").strip("/") if "prefix" in declared else ""
    return Step(command_of(job, arguments), places, dry_run, prefix and f"{prefix}/")


def command_of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Command:
    """The command line that does the same as a call, from any folder."""
    groups = (function, Selecting, Clustering, Behaving, Reporting)
    declared = [each for group in groups for each in parameters(group)]
    positional: list[Word] = []
    options: dict[str, tuple[Word, ...]] = {}
    for each in declared:
        value = arguments.get(each.name)
        if value is None or value == each.default:
            continue
        if each.type is bool:
            # Only a pair such as --processes/--threads has a flag for each value.
            on, _, off = each.flag.partition("/")
            if flag := on if bool(value) != bool(each.default) else off:
                options[flag] = ()
        elif each.option is None:
            positional += _words(each, value)
        elif words := tuple(_words(each, value)):
            options[each.flag] = words
    flags = frozenset(each.flag for each in declared if each.option)
    return Command(name_of(function), tuple(positional), options, flags)


def _words(parameter: Parameter, value: Any) -> Iterator[Word]:
    name = parameter.name
    if parameter.type is os.PathLike:
        yield _location(name, value)
    elif name.removesuffix("_options") in _ROLES:
        yield from _storage_options(name.removesuffix("_options"), value)
    elif get_origin(parameter.type) is Mapping:
        yield from (_vetted(name, f"{key}={item}") for key, item in value.items())
    elif parameter.type is Sequence and not isinstance(value, str):
        yield from (_vetted(name, str(item)) for item in value)
    else:
        yield _vetted(name, _text(value))


def _text(value: Any) -> str:
    if isinstance(value, timedelta):
        return f"{value / timedelta(hours=1):f}h"
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _vetted(name: str, text: str) -> Word:
    if (shown := redact(text)) == text:
        return text
    return Variable(f"FULL_{name.upper()}", f"{shown}, with its credential")


def _absolute(location: Location) -> str:
    text = os.fspath(location)
    return text if "://" in text else str(Path(os.path.expanduser(text)).absolute())


def _location(name: str, location: Location) -> Word:
    text = _absolute(location)
    is_pipe = text == STANDARD_INPUT or (os.path.exists(text) and not os.path.isfile(text))
    if name == "files_from" and is_pipe:
        # The pipe is gone by now, and without the option a command would take every model.
        return Variable("NAMES", "a file with the names that this run read from a pipe")
    return _vetted(name, text)


def _place(role: str, location: Location, options: Options) -> Place:
    text, words = _absolute(location), tuple(_storage_options(role, options))
    shown = redact(text, options)
    address = shown.rstrip("/") if "://" in text else os.path.realpath(text)
    settings = tuple(word for word in words if isinstance(word, str))
    return Place(address, settings, shown, _location(role, location), words)


def _storage_options(role: str, options: Options) -> Iterator[Word]:
    for key, value in (options or {}).items():
        if _is_harmless(key, value):
            yield f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        else:
            name = re.sub(r"[^A-Z0-9]", "_", f"{role}_{key}".upper())
            form = ", as JSON" if isinstance(value, dict | list) else ""
            yield Variable(name, f"the value of the {role}'s option {key}{form}", f"{key}=")


def _is_harmless(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_harmless(*pair) for pair in value.items())
    is_plain = isinstance(value, str | int | float) and redact(str(value)) == str(value)
    return isinstance(value, bool) or (key in _HARMLESS and is_plain)
