"""The options that several commands have."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click

from tensorferry_jobs.terminal import parse_size

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def location(name: str) -> Callable[[F], F]:
    # A Path only so that the shell completes it: a URL passes unchecked.
    return click.argument(name, type=click.Path(readable=False), metavar=name.upper().strip("_"))


def flag(name: str, text: str) -> Callable[[F], F]:
    return click.option(name, is_flag=True, help=text)


def pairs(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise click.BadParameter(f"write each as {option.metavar}")  # the value may be a secret
    return {key: value for key, _, value in (each.partition("=") for each in values)}


def _storage_pairs(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, Any]:
    options: dict[str, Any] = pairs(context, option, values)
    for key, value in options.items():
        # A secret may look like a number, so digits alone stay text.
        if value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        elif value.startswith(("{", "[")):
            with suppress(ValueError):
                options[key] = json.loads(value)
    return options


def size(_: click.Context, __: click.Parameter, value: str) -> int:
    try:
        return parse_size(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def storage(side: str, name: str | None = None) -> Callable[[F], F]:
    return click.option(
        f"--{name or side}-option",
        f"{side}_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_storage_pairs,
        help=f"An fsspec option for {(name or side).upper()}, such as profile=legacy.",
    )


follow_links = flag("--follow-links", "Read links that lead out of the source.")
overwrite = flag("--overwrite", "Replace different files that are in the way.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
fsync = click.option(
    "--no-fsync",
    "fsync",
    flag_value=False,
    default=True,
    help="Do not flush to a local disk: faster, but unsafe in a power cut.",
)
types = click.option(
    "--type",
    "types",
    multiple=True,
    metavar="GLOB=TYPE",
    callback=pairs,
    help="What untyped tensor files hold, such as 'dump/*.bin=float<2 x 3>'.",
)

reporting = together(
    flag("--dry-run", "Say what there is to do, and write nothing."),
    click.option("--report", type=click.Path(), help="Write each model's result, as JSON Lines."),
    click.option("--html", type=click.Path(), help="Write the report as one web page."),
    flag("--quiet", "Print only what went wrong."),
)
cluster = together(
    click.option("--workers", type=click.IntRange(1), help="Cores to use here. [default: all]"),
    click.option(
        "--processes/--threads",
        default=None,
        help="What the workers here are. [default: processes for a long run]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option(
        "--worker-wait",
        type=click.FloatRange(0),
        metavar="SECONDS",
        help="Give up on a cluster that has no workers for this long. [default: 600]",
    ),
)
shared = together(
    click.option("--include", multiple=True, metavar="GLOB", help="Only the models that match."),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Not the models that match."),
    click.option(
        "--files-from",
        type=click.Path(),
        help="Only the names in this list, or the failures in this report.",
    ),
    cluster,
    reporting,
)
