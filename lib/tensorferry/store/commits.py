"""A commit's name. It says enough that one listing decides what is unchanged."""

from __future__ import annotations

import json
import re
import secrets
from typing import Any, NamedTuple

from blake3 import blake3

COMMITS = "commits/"
MODELS = "models/"

_NAME = re.compile(
    rf"{COMMITS}([^@]+)@(\d+-[0-9a-f]+)\.(\w+)\.([0-9a-f]+)\.([0-9a-f]+)\.([\w-]+)\.(\d+)(d?)(x?)\.json"
)
_FINGERPRINT_BYTES = 10
_RANDOM_BYTES = 6
_FORMAT_CHARACTERS = 20


def fingerprint(*facts: Any) -> str:
    return blake3(json.dumps(facts, sort_keys=True).encode()).hexdigest(_FINGERPRINT_BYTES)


class Commit(NamedTuple):
    key: str  # of the model
    revision: str
    job: str
    source: str  # the fingerprint of the source's root
    state: str  # the fingerprint of the file's version and the options
    format: str
    size: int  # of all the model's files
    has_data_files: bool  # present or absent
    damaged: bool

    @classmethod
    def parse(cls, name: str) -> Commit | None:
        match = _NAME.fullmatch(name)
        if not match:
            return None
        key, revision, job, source, state, format_name, size, data, damaged = match.groups()
        return cls(
            key, revision, job, source, state, format_name, int(size), bool(data), bool(damaged)
        )

    @property
    def name(self) -> str:
        format_name = re.sub(r"[^\w-]", "-", self.format, flags=re.ASCII)[:_FORMAT_CHARACTERS]
        flags = "d" * self.has_data_files + "x" * self.damaged
        facts = f"{self.job}.{self.source}.{self.state}.{format_name}.{self.size}{flags}"
        return f"{COMMITS}{self.key}@{self.revision}.{facts}.json"

    @property
    def group(self) -> str:
        return f"{MODELS}{self.key}@{self.revision}"

    @property
    def order(self) -> tuple[int, str]:
        """The highest is current. The random part settles a tie between overlapping runs."""
        return int(self.revision.partition("-")[0]), self.revision


def next_revision(current: Commit | None) -> str:
    number = current.order[0] + 1 if current else 1
    return f"{number:06}-{secrets.token_hex(_RANDOM_BYTES)}"
