"""Refusals, which gain the name of their node or tensor on the way out."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorferry.errors import DamagedError, RefusedError

LOST = "the plain dialect does not record"


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusedError(reason)


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Name the subject in any refusal. A graph that makes no sense is refused too."""
    try:
        yield
    except (RefusedError, DamagedError) as error:
        raise RefusedError(f"{subject}: {error}") from None
