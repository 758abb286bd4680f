"""Options are declared once, as annotations of a command's function.

The command line and job files are both made from these declarations.
"""

import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from tensorferry.errors import UsageError
from tensorferry.storage import Location, Options
from tensorferry.store.root import Layout
from tensorferry_jobs.inputs.selection import TypeRules
from tensorferry_jobs.report.recorder import Recorder

REQUIRED = inspect.Parameter.empty

Spelling = Callable[[str], str]  # how a message names an option: as a flag, or as a job file's key


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    flag: str | None = None  # if it is not the parameter's name
    parse: Callable[[str], Any] | None = None  # reads a value from text, or raises ValueError
    check: Callable[[Any], object] | None = None  # lets a job file find a UsageError early
    least: int | None = None


class Parameter(NamedTuple):
    name: str
    type: Any  # one type, even where Python accepts several
    default: Any
    option: Option | None  # none for an argument that is given by its position

    @property
    def flag(self) -> str:
        """How the command line spells it, if it is an option."""
        if self.option and self.option.flag:
            return self.option.flag
        if get_origin(self.type) is Mapping:
            return as_flag(self.name).removesuffix("s")  # it is given once for each pair
        return as_flag(f"no_{self.name}" if self.default is True else self.name)


def parameters(declared: Any) -> Iterator[Parameter]:
    """Those of a function, without the shared ones, or those of a group of shared options."""
    signature = inspect.signature(declared).parameters if inspect.isfunction(declared) else {}
    for name, hint in get_type_hints(declared, include_extras=True).items():
        if name not in ("return", "shared"):
            hint, option = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
            yield Parameter(
                name, _one_type(hint), signature[name].default if signature else None, option
            )


def _one_type(hint: Any) -> Any:
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    for kind in (os.PathLike, Sequence, datetime):  # these say more than the `str` beside them
        if any((get_origin(each) or each) is kind for each in members):
            return kind
    return next(each for each in members if each is not NoneType)


def is_job(function: Callable[..., Any]) -> bool:
    return "shared" in inspect.signature(function).parameters


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _storage_value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError):  # a secret may look like a number, so digits alone stay text
        return json.loads(text) if text.startswith(("{", "[")) else text
    return text


StorageOptions = Annotated[
    Options,
    Option(
        "An fsspec option for {side}, such as profile=legacy.", "KEY=VALUE", parse=_storage_value
    ),
]
Types = Annotated[
    Mapping[str, str] | None,
    Option(
        "What untyped tensor files hold, such as 'dump/*.bin=float<2 x 3>'.",
        "GLOB=TYPE",
        check=TypeRules,
    ),
]
FollowLinks = Annotated[bool, Option("Read links that lead out of the source.")]
Overwrite = Annotated[bool, Option("Replace different files that are in the way.")]
Remake = Annotated[bool, Option("Make each output again. This repairs a corrupt one in a store.")]
Fsync = Annotated[bool, Option("Do not flush to a local disk: faster, but unsafe in a power cut.")]
Compact = Annotated[bool, Option("Make a new store compact: few objects, and every tensor once.")]
Deltas = Annotated[bool, Option("Like --compact, and keep a fine-tune as its difference.")]
StorageClass = Annotated[
    str | None,
    Option("Write the arrays in this class, such as DEEP_ARCHIVE. Records stay warm.", "CLASS"),
]
Thaw = Annotated[
    bool, Option("Ask for the objects that are in cold storage. Run it again when they thaw.")
]
AsJson = Annotated[bool, Option("Print JSON.", flag="--json")]


class Selecting(TypedDict, total=False):
    include: Annotated[str | Sequence[str], Option("Only the models that match.", "GLOB")]
    exclude: Annotated[str | Sequence[str], Option("Not the models that match.", "GLOB")]
    files_from: Annotated[
        Location | None, Option("Only the names in this list, or the failures in this report.")
    ]


class Clustering(TypedDict, total=False):
    workers: Annotated[int | None, Option("Cores to use here. [default: all]", least=1)]
    processes: Annotated[
        bool,
        Option(
            "What the workers here are. [default: whichever is quicker]",
            flag="--processes/--threads",
        ),
    ]
    scheduler: Annotated[str | None, Option("Run on this Dask cluster.", "ADDRESS")]
    worker_wait: Annotated[
        float,
        Option(
            "Give up on a cluster that has no workers for this long. [default: 600]",
            "SECONDS",
            least=0,
        ),
    ]


class Behaving(TypedDict, total=False):
    dry_run: Annotated[bool, Option("Say what there is to do, and write nothing.")]
    quiet: Annotated[bool, Option("Print only what went wrong.")]


class Reporting(TypedDict, total=False):
    # The steps of a job file share one report, so they are given a Recorder.
    report: Annotated[
        Location | Recorder | None, Option("Write each model's result, as JSON Lines.")
    ]
    html: Annotated[Location | None, Option("Write the report as one web page.")]


def chosen_layout(arguments: Mapping[str, Any], spelled: Spelling = as_flag) -> Layout | None:
    """The layout that the flags ask for, if any. A delta store is compact too."""
    layouts: dict[str, Layout] = {"deltas": "delta", "compact": "compact", "open": "open"}
    given = [name for name in layouts if arguments.get(name)]
    if "open" in given[1:]:
        raise UsageError(f"{spelled(given[0])} and {spelled('open')} name two layouts; keep one")
    return layouts[given[0]] if given else None
