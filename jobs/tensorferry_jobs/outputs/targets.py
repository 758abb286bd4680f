"""Where `export` and `scrub` put what they make: plain files, or a store."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorferry import formats
from tensorferry.errors import CorruptError, MissingError, RefusedError
from tensorferry.files import File, FileInfo
from tensorferry.formats.base import Output
from tensorferry.source import RECEIPTS
from tensorferry.storage import Storage, check_name
from tensorferry.store import lending, writer
from tensorferry.store.audit import Audit
from tensorferry.store.history import Head
from tensorferry.store.lending import Kin
from tensorferry.store.origin import Origin
from tensorferry.store.plan import Plan
from tensorferry.store.record.commits import Committed, fingerprint
from tensorferry.store.root import Store
from tensorferry.store.sketch import SKETCHED_ABOVE, Sketch, sketch_of
from tensorferry_jobs.inputs.unchanged import Earlier, is_unchanged, present
from tensorferry_jobs.outputs.publishing import Publisher
from tensorferry_jobs.report.results import Result
from tensorferry_jobs.run.storing import tell_of


class Slot(NamedTuple):
    """The place in a target that one model's output takes."""

    model: str
    path: str
    state: str  # the fingerprint of the model's version and the options
    heads: Mapping[str, Head]  # by key, what a store has at that path or below it
    origin: Origin
    kin: Kin = writer.NO_KIN

    @property
    def head(self) -> Head:
        return self.heads.get(Audit.key_of(self.path), Head())


@dataclass(frozen=True)
class FileTarget:
    """A folder of outputs. A receipt for each model says which files are ours, made from what."""

    storage: Storage
    origin: Origin
    overwrite: bool
    force: bool
    dry_run: bool

    def _receipt_name(self, slot: Slot) -> str:
        owner = fingerprint(self.origin.job, self.origin.source, slot.model, slot.path)
        return f"{RECEIPTS}/{owner[:2]}/{owner}.json"

    def _receipt(self, slot: Slot) -> tuple[Earlier, str | None]:
        """What was made last time, and the format of the model that it was made from."""
        made_by = self.origin.job, self.origin.source_fingerprint  # which its name vouches for
        try:
            receipt = json.loads(self.storage.get(self._receipt_name(slot)))
            return Earlier(*made_by, receipt["state"], dict(receipt["outputs"])), receipt["format"]
        except (MissingError, ValueError, LookupError, TypeError):
            return Earlier(*made_by, state=""), None

    def _version(self, name: str) -> str | None:
        info = present(self.storage, name)
        return fingerprint(info.version) if info else None

    def sketch(self, slot: Slot, output: Output) -> Sketch | None:
        return None  # files borrow nothing

    def has_earlier(self, slot: Slot) -> bool:
        return any(map(self._version, self._receipt(slot)[0].versions))

    def recall(self, slot: Slot, result: Result) -> bool:
        """Whether the output is there already. If so, the result says what it is."""
        earlier, format_name = self._receipt(slot)
        if self.force or not is_unchanged(earlier, self.origin, slot.state, self._version):
            return False
        result.format, result.outputs = format_name, list(earlier.versions)
        return True

    def write(self, slot: Slot, output: Output, result: Result, notes: list[Committed]) -> None:
        ours = self._receipt(slot)[0].versions
        publisher = Publisher(self.storage, self.overwrite)
        files = list(_as_files(output, slot).values())
        work = publisher.still_to_write(files, lambda f: ours.get(f.name) == fingerprint(f.version))
        if self.dry_run:
            result.end("unchanged")
            if work:
                result.postpone()
            return
        publisher.publish(work, result)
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

    def _is_current(self, head: Head, state: str) -> bool:
        return not self.force and is_unchanged(Earlier.at(head), self.origin, state)

    def _check_may_supersede(self, head: Head, origin: Origin, slot: Slot, output: Output) -> None:
        origin.check_may_supersede(head.commit, adopt=self.overwrite)
        if not head.commit or head.lost or self.overwrite:
            return
        with suppress(CorruptError):
            current = self.store.revision(head.commit)
            if current.manifest.origin["read"]["model"] != fingerprint(slot.model):
                raise RefusedError(
                    f"{slot.path} in the store was made from another model; "
                    "pass --keep-suffix, or --overwrite to supersede it"
                )
            output.warnings += filter(None, [origin.site_warning(current)])

    def sketch(self, slot: Slot, output: Output) -> Sketch | None:
        """The sketch of an output that is one model, if it may borrow."""
        may_borrow = self.store.layout != "open" and self.origin.job != "scrub" and not self.dry_run
        size = sum(blob.size for blob in output.files.values())
        if not (may_borrow and slot.path in output.files and size > SKETCHED_ABOVE):
            return None
        files = _Outputs(_as_files(output, slot))
        return sketch_of(Plan(formats.locate(files[slot.path], files), 0), self.store.layout)

    def has_earlier(self, slot: Slot) -> bool:
        return slot.head.commit is not None and slot.head.commit.job == self.origin.job

    def recall(self, slot: Slot, result: Result) -> bool:
        current = slot.head.commit
        if not (current and self._is_current(slot.head, slot.state)):
            return False
        result.outputs, result.revision = [slot.path], current.revision
        if result.format is None:
            result.format = self.store.revision(current).manifest.origin["read"]["format"]
        return True

    def write(self, slot: Slot, output: Output, result: Result, notes: list[Committed]) -> None:
        """Each commit is added to `notes` as soon as it is made."""
        files = _Outputs(_as_files(output, slot))
        read = {"model": fingerprint(slot.model), "format": result.format}
        origin, heads = replace(slot.origin, read=read), slot.heads
        work = []
        claimed: set[str] = set()
        for name, file in files.items():
            if name not in claimed:
                model = formats.locate(file, files)
                claimed.update(model.files)
                head = heads.get(Audit.key_of(name), Head())
                if not self._is_current(head, slot.state):
                    self._check_may_supersede(head, origin, slot, output)
                    work.append((model, head))
        stale = {key for key, head in heads.items() if head.commit}
        stale.difference_update(map(Audit.key_of, [slot.path, *files]))
        if stale and slot.path not in files:  # a folder of tensor files, each of which is a model
            output.warnings.append(
                f"the store also keeps {len(stale):,} older files in {slot.path}/"
            )
        if work and self.origin.job == "scrub" and self.has_earlier(slot):
            grace = "" if self.store.layout == "open" else " --grace 0s"
            output.warnings.append(
                f"its earlier scrubs stay in the store until `prune --keep 1{grace}`"
            )
        if not work:
            result.end("unchanged")
        elif self.dry_run:
            result.postpone()
        for model, head in () if self.dry_run else reversed(work):
            if self.force and head.commit:
                lending.replace(self.store, head.commit)
            draft, pieces = writer.begin(
                self.store, model, origin, slot.state, head.number, slot.kin
            )
            with draft.outlet.discarded_on_failure():
                draft.write(pieces)
                notes.append(draft.commit())
            tell_of(draft, result)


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
