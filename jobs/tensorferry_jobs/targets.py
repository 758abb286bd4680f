"""Where `export` and `scrub` put what they make: plain files, or a store."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorferry import formats
from tensorferry.errors import CorruptError, MissingError, OutsideError, RefusedError
from tensorferry.files import File, FileInfo
from tensorferry.formats.base import Output
from tensorferry.source import RECEIPTS
from tensorferry.storage import Storage, check_name
from tensorferry.store import keys, writer
from tensorferry.store.commits import Commit, fingerprint
from tensorferry.store.root import Store
from tensorferry.store.writer import Origin
from tensorferry_jobs.publishing import Publisher
from tensorferry_jobs.report import Result


class Slot(NamedTuple):
    """The place in a target that one model's output takes."""

    model: str
    path: str
    state: str  # the fingerprint of the model's version and the options
    current: Commit | None  # what a store has at that path


@dataclass(frozen=True)
class FileTarget:
    """Beside the files it keeps a receipt for each model: which outputs are ours, and from what."""

    storage: Storage
    origin: Origin
    overwrite: bool
    force: bool
    dry_run: bool

    def _receipt_name(self, slot: Slot) -> str:
        owner = fingerprint(self.origin.job, self.origin.source, slot.model, slot.path)
        return f"{RECEIPTS}/{owner[:2]}/{owner}.json"

    def _receipt(self, slot: Slot) -> tuple[str | None, str | None, dict[str, str]]:
        """The state and the format of what was read last, and the version of each output."""
        try:
            receipt = json.loads(self.storage.get(self._receipt_name(slot)))
            return receipt["state"], receipt["format"], dict(receipt["outputs"])
        except (MissingError, ValueError, LookupError, TypeError):
            return None, None, {}

    def _version(self, name: str) -> str | None:
        try:
            return fingerprint(self.storage.stat(name).version)
        except (MissingError, OutsideError):
            return None

    def has_earlier(self, slot: Slot) -> bool:
        return any(map(self._version, self._receipt(slot)[2]))

    def recall(self, slot: Slot, result: Result) -> bool:
        """Whether the output is there already. If so, the result says what it is."""
        state, format_name, outputs = self._receipt(slot)
        if (
            self.force
            or state != slot.state
            or any(self._version(n) != was for n, was in outputs.items())
        ):
            return False
        result.format, result.outputs = format_name, list(outputs)
        return True

    def write(self, slot: Slot, output: Output, result: Result) -> None:
        _, _, ours = self._receipt(slot)
        publisher = Publisher(self.storage, self.overwrite)
        files = list(_as_files(output, slot).values())
        work = publisher.still_to_write(files, lambda f: ours.get(f.name) == fingerprint(f.version))
        if self.dry_run:
            result.end("unchanged")
            if work:
                result.postpone()
            return
        result.written_bytes = publisher.publish(work)
        outdated = [
            n for n, was in ours.items() if n not in output.files and self._version(n) == was
        ]
        self.storage.remove(outdated)
        outputs = {name: self._version(name) for name in output.files}
        receipt = {"state": slot.state, "format": result.format, "outputs": outputs}
        self.storage.save(self._receipt_name(slot), json.dumps(receipt).encode())
        result.end("done" if work or outdated else "unchanged")


@dataclass(frozen=True)
class StoreTarget:
    store: Store
    origin: Origin
    overwrite: bool
    force: bool
    dry_run: bool

    def _is_current(self, commit: Commit | None, state: str) -> bool:
        mine = self.origin.job, self.origin.source_fingerprint, state
        found = commit and (commit.job, commit.source, commit.state)
        return found == mine and not self.force

    def _check_may_supersede(self, commit: Commit | None, slot: Slot) -> None:
        self.origin.check_may_supersede(commit, adopt=self.overwrite)
        if commit and not self.overwrite:
            with suppress(CorruptError):
                if self.store.revision(commit).manifest.origin["read"]["model"] != fingerprint(
                    slot.model
                ):
                    raise RefusedError(
                        f"{slot.path} in the store was made from another model; "
                        "pass --keep-suffix, or --overwrite to supersede it"
                    )

    def has_earlier(self, slot: Slot) -> bool:
        return slot.current is not None and slot.current.job == self.origin.job

    def recall(self, slot: Slot, result: Result) -> bool:
        if not (slot.current and self._is_current(slot.current, slot.state)):
            return False
        result.outputs, result.revision = [slot.path], slot.current.revision
        if result.format is None:
            result.format = self.store.revision(slot.current).manifest.origin["read"]["format"]
        return True

    def write(self, slot: Slot, output: Output, result: Result) -> None:
        files = _Outputs(_as_files(output, slot))
        current: Any = {keys.model_key(slot.path): slot.current}
        if slot.path not in output.files:  # a folder of tensor files, each of which is a model
            current = self.store.current(keys.folder_key(slot.path))
        work = []
        claimed: set[str] = set()
        for name, file in files.items():
            if name not in claimed:
                model = formats.locate(file, files)
                claimed.update(model.files)
                commit = current.get(keys.model_key(name))
                if not self._is_current(commit, slot.state):
                    self._check_may_supersede(commit, slot)
                    work.append((model, commit))
        if stale := set(current) - set(map(keys.model_key, files)):
            output.warnings.append(
                f"the store also keeps {len(stale):,} older files in {slot.path}/"
            )
        if work and self.origin.job == "scrub" and self.has_earlier(slot):
            output.warnings.append("its earlier scrubs stay in the store until `prune --keep 1`")
        if not work:
            result.end("unchanged")
        elif self.dry_run:
            result.postpone()
        for model, commit in () if self.dry_run else reversed(work):
            draft, pieces = writer.begin(self.store, model, self.origin, slot.state, commit)
            draft.manifest.origin["read"] = {
                "model": fingerprint(slot.model),
                "format": result.format,
            }
            written = writer.write_pieces(self.store, draft.commit_as.group, pieces)
            result.revision = draft.commit([written]).revision
            result.written_bytes += draft.stored_bytes


class _Outputs(dict[str, File]):
    def open(self, name: str) -> File:
        if name not in self:
            raise MissingError(name)
        return self[name]


def _as_files(output: Output, slot: Slot) -> dict[str, File]:
    return {
        name: File(FileInfo(check_name(name), blob.size, slot.state), blob)
        for name, blob in output.files.items()
    }
