"""Read a job file, and find every mistake in it before any work begins."""

from __future__ import annotations

import difflib
import inspect
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

import tensorferry_jobs
from tensorferry.errors import UsageError
from tensorferry.options import ExportOptions
from tensorferry.storage import connect
from tensorferry_jobs.engine.cluster import launch_job_queue
from tensorferry_jobs.exporting import chosen_options
from tensorferry_jobs.migration import checked_prefix
from tensorferry_jobs.restoration import parse_time
from tensorferry_jobs.selection import Selection, TypeRules
from tensorferry_jobs.terminal import parse_size

T = TypeVar("T", bound=BaseModel)

# For each job, the parameters that are locations, by the keys that a step may give them.
_LOCATIONS = {
    "migrate": {"from": "source", "source": "source", "target": "store", "store": "store"},
    "restore": {"from": "store", "store": "store", "target": "target"},
    "verify": {"from": "store", "store": "store", "target": "store", "source": "source"},
    "export": {"from": "source", "source": "source", "target": "target"},
    "scrub": {"from": "source", "source": "source", "target": "target"},
    "prune": {"from": "store", "store": "store", "target": "store"},
}
_NEGATED = {"no_fsync": "fsync", "no_weight_data": "weight_data"}
_PATHS = ("files_from", "deletable", "report", "html")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_STRICT = ConfigDict(extra="forbid", strict=True)
_SHARED: dict[str, Any] = {
    "include": (str | list[str], ()),
    "exclude": (str | list[str], ()),
    "files_from": (str, None),
    "dry_run": (bool, False),
    "quiet": (bool, False),
}


class _Table(BaseModel):
    model_config = _STRICT


class _JobQueue(_Table):
    kind: Literal["slurm", "pbs", "sge", "lsf", "htcondor", "oar", "moab"]
    jobs: Annotated[int, Field(ge=1)]
    options: dict[str, Any] = {}


class _Cluster(_Table):
    scheduler: str | None = None
    workers: Annotated[int, Field(ge=1)] | None = None
    processes: bool | None = None
    worker_wait: Annotated[float, Field(ge=0)] | None = None
    jobqueue: dict[str, Any] | None = None


class _Location(_Table):
    url: str
    options: dict[str, Any] = {}


class _Top(_Table):
    steps: Annotated[list[dict[str, Any]], Field(min_length=1)]
    cluster: dict[str, Any] = {}
    locations: dict[str, dict[str, Any]] = {}
    report: str | None = None
    html: str | None = None
    quiet: bool = False


@dataclass(frozen=True)
class JobFile:
    steps: list[tuple[str, dict[str, Any]]]  # each job's name and arguments
    settings: dict[str, Any]  # of the cluster and the report
    launch: Callable[[], Any] | None


def load(path: str) -> JobFile:
    try:
        with open(path, encoding="utf-8-sig") as stream:
            document = tomllib.loads(stream.read())
        return _job_file(_expanded(document), os.path.dirname(os.path.abspath(path)))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: save it as UTF-8 ({error})") from None
    except (tomllib.TOMLDecodeError, RecursionError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def _expanded(value: Any) -> Any:
    """Put the environment's values in the place of `${NAME}`, so that no secret is in the file."""

    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UsageError(f"the environment variable {match[1]} is not set")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


def _job_file(document: dict[str, Any], folder: str) -> JobFile:
    top = _checked(_Top, document, "the top level")
    cluster = _checked(_Cluster, top.cluster, "[cluster]")
    locations = {
        name: _checked(_Location, table, f"[locations.{name}]")
        for name, table in top.locations.items()
    }
    launch = None
    if cluster.jobqueue is not None:
        queue = _checked(_JobQueue, cluster.jobqueue, "[cluster.jobqueue]")
        launch = partial(launch_job_queue, queue.kind, queue.jobs, queue.options)
    settings = cluster.model_dump() | {"report": top.report, "html": top.html, "quiet": top.quiet}
    steps = []
    for number, table in enumerate(top.steps, start=1):
        job = table.pop("job", None)
        if not isinstance(job, str) or job.lower() not in _LOCATIONS:
            fault = f"job {job!r} is unknown" if job else "key 'job' is missing"
            raise UsageError(f"step {number}: {fault}; {_suggestion(str(job), _LOCATIONS)}")
        job = job.lower()
        arguments = _step(job, table, f"step {number} ({job})", locations, folder)
        steps.append((job, _with_paths(arguments, folder)))
    return JobFile(steps, _with_paths(settings, folder), launch)


def _step(
    job: str, table: dict[str, Any], where: str, locations: Mapping[str, _Location], folder: str
) -> dict[str, Any]:
    aliases = _LOCATIONS[job] | {"type": "types"}
    if job == "verify" and "from" in table and ("target" in table or "store" in table):
        aliases["from"] = "source"  # written as its migrate step is
    try:
        arguments = _as_arguments(table, aliases)
        if isinstance(size := arguments.get("inline_below"), str):
            arguments["inline_below"] = parse_size(size)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    if isinstance(arguments.get("as_of"), date):
        arguments["as_of"] = arguments["as_of"].isoformat()
    spelling = {parameter: key for key, parameter in reversed(_LOCATIONS[job].items())}
    _checked(_step_model(job), arguments, where, spelling, also=[*aliases, *_NEGATED])
    try:
        _check_values(job, arguments)
        for parameter in set(_LOCATIONS[job].values()) & set(arguments):
            named = locations.get(arguments[parameter]) or _Location(url=arguments[parameter])
            options = named.options | arguments.get(f"{parameter}_options", {})
            arguments[parameter] = _located(named.url, folder)
            arguments[f"{parameter}_options"] = options
        roots = [connect(arguments[p]) for p in set(_LOCATIONS[job].values()) & set(arguments)]
        if len(roots) == 2 and roots[0].overlaps(roots[1]):
            raise UsageError(f"{roots[0].url} and {roots[1].url} overlap")
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return arguments


def _as_arguments(table: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """A key may be spelled as the option is, or as the parameter."""
    arguments: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in _NEGATED and isinstance(value, bool):
            name, value = _NEGATED[name], not value
        name = aliases.get(name, name)
        if name in arguments:
            raise ValueError(f"key {key!r} repeats what another key says")
        arguments[name] = value
    return arguments


def _step_model(job: str) -> type[BaseModel]:
    """A step's keys are the parameters of its job's function."""
    function = getattr(tensorferry_jobs, job)
    hints = get_type_hints(function)
    own: dict[str, Any] = {
        name: (
            str if name in _PATHS or name in _LOCATIONS[job].values() else hints[name],
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    return create_model(job, __config__=_STRICT, **own, **_SHARED)


def _check_values(job: str, arguments: dict[str, Any]) -> None:
    """Ask now what the job would ask when its turn came."""
    TypeRules(arguments.get("types"))
    checked_prefix(arguments.get("prefix", ""))
    if "as_of" in arguments:
        parse_time(arguments["as_of"])
    if "slice" in arguments:
        Selection().take_slice(arguments["slice"])
    if arguments.get("keep", 1) < 1:
        raise UsageError("key 'keep' must be at least 1")
    if "deletable" in arguments and "source" not in arguments:
        raise UsageError("key 'deletable' needs key 'source'")
    if job == "export":
        names = {each.name for each in fields(ExportOptions)} & set(arguments)
        chosen_options(arguments["to"], ExportOptions(**{name: arguments[name] for name in names}))


def _checked(
    model: type[T],
    table: dict[str, Any],
    where: str,
    spelling: Mapping[str, str] | None = None,
    also: Collection[str] = (),
) -> T:
    try:
        return model.model_validate({key.replace("-", "_"): item for key, item in table.items()})
    except ValidationError as invalid:
        faults: dict[str, str] = {}
        # Unknown keys first: a misspelt key is also why another one is missing.
        for error in sorted(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden"):
            name = str(error["loc"][0])
            key = (spelling or {}).get(name, name)
            if error["type"] == "extra_forbidden":
                fault = f"is unknown; {_suggestion(name, [*model.model_fields, *also])}"
            else:  # never with the value, which may be a secret
                fault = "is missing" if error["type"] == "missing" else f"is wrong: {error['msg']}"
            faults.setdefault(key, f"key {key!r} {fault}")
        raise UsageError(f"{where}: " + f"\n{where}: ".join(faults.values())) from None


def _suggestion(wrong: str, known: Collection[str]) -> str:
    if wrong in (*_Cluster.model_fields, "report", "html") and wrong not in known:
        place = "under [cluster]" if wrong in _Cluster.model_fields else "at the top of the file"
        return f"all steps share it, so it goes {place}"
    close = difflib.get_close_matches(wrong.lower(), known, 1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted({*known}))}"


def _with_paths(arguments: dict[str, Any], folder: str) -> dict[str, Any]:
    return arguments | {
        key: _located(arguments[key], folder) for key in _PATHS if arguments.get(key)
    }


def _located(location: str, folder: str) -> str:
    """A relative path starts from the job file's folder."""
    if "://" in location or not location:
        return location
    return os.path.join(folder, os.path.expanduser(location))
