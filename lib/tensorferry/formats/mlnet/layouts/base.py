"""What the layouts share."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorferry.formats.mlnet.body import Body
from tensorferry.formats.mlnet.keyfile import Version
from tensorferry.formats.mlnet.settings import FLOAT_SIZE, NAME


@dataclass(frozen=True)
class Layout:
    loader: str
    signature: str
    describe: Callable[[Body], None]
    newest: Version = (1, 1)
    oldest: Version = (1, 1)
    assembly: str = "Data"  # where ML.NET finds the loader, after `Microsoft.ML.`


def float_size(body: Body) -> None:
    body.field("float_size", FLOAT_SIZE)


def pairs(body: Body) -> int:
    """The columns that a transform maps one to one. Returns their number."""
    for _ in body.rows("columns"):
        body.field("output", NAME)
        body.field("input", NAME)
    return len(body.fields["columns"])
