"""The zips that `torch.save` and TorchScript write: pickles, and an entry for each storage."""

from typing import Any

from zlib_ng import zlib_ng

from tensorferry.blob import read_all
from tensorferry.errors import DamagedError
from tensorferry.formats.base import Probe, inside
from tensorferry.formats.containers.pickle_reader import Cursor, interpret
from tensorferry.formats.containers.pickle_values import Record
from tensorferry.formats.containers.zip_reader import Archive, Entry
from tensorferry.formats.pytorch import script_json
from tensorferry.formats.pytorch.reading import Reading
from tensorferry.formats.pytorch.recognise import root_of
from tensorferry.formats.pytorch.storages import Place, Storages
from tensorferry.limits import MIB

_HEAD_BYTES = MIB  # of a pickle; most end sooner
_PICKLES = ("data.pkl", "constants.pkl", "attributes.pkl")


class _Checksum:
    """Checks a storage's CRC once, whatever the result and however many tensors view it."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._damage: str | None = None

    def __call__(self) -> None:
        try:
            if self._damage is None:
                self._entry.check()
        except DamagedError as error:
            self._damage = str(error)
        if self._damage:
            raise DamagedError(self._damage)


class TorchZip:
    """Opening one makes all the small reads, so that several can be opened at once."""

    def __init__(self, archive: Archive) -> None:
        if (root := root_of(archive)) is None:
            raise DamagedError("the zip lacks its `data.pkl` or its `version`")
        self.entries = {
            name.removeprefix(root): entry
            for name, entry in archive.entries.items()
            if name.startswith(root)
        }
        blobs = {n: self.entries[n].blob for n in ("byteorder", *_PICKLES) if n in self.entries}
        heads = read_all([blob.slice(0, min(blob.size, _HEAD_BYTES)) for blob in blobs.values()])
        self._heads = dict(zip(blobs, heads, strict=True))
        self._byte_order = self._heads.get("byteorder", b"little")
        if self._byte_order not in (b"little", b"big"):
            raise DamagedError("its `byteorder` is neither little nor big")
        self._places: dict[str, Place] = {}

    def place(self, name: str) -> Place:
        if (entry := self.entries.get(name)) is None:
            return Place(damage=f"the zip has no entry {name[:100]!r}")
        if name not in self._places:
            # torch can be told to write no CRCs, and then writes zeros.
            check = _Checksum(entry) if entry.crc else None
            self._places[name] = Place(entry.blob, "", self._byte_order == b"big", check)
        return self._places[name]

    def load(self, name: str, reading: Reading) -> Any:
        """Interpret one of the pickles. Each has its storages in a folder of its own."""
        entry, head = self.entries[name], self._heads[name]

        def place(key: str) -> Place:
            path, older = f"{name.removesuffix('.pkl')}/{key}", f"tensors/{key}"  # as in torch 1.4
            return self.place(older if path not in self.entries and older in self.entries else path)

        with inside(name):
            root = interpret(Cursor(entry.blob, reading.budget, head), Storages(place).resolve)
        if entry.crc and len(head) < entry.blob.size:
            reading.found.checks.append(entry.check)
        elif entry.crc and entry.crc != zlib_ng.crc32(head):
            raise DamagedError(f"zip entry {entry.name!r} has a wrong CRC")
        return root


def read(reading: Reading, probe: Probe) -> None:
    saved = TorchZip(probe.archive or Archive(probe.blob))
    if "data.pkl" not in saved.entries:
        attributes = (
            saved.load("attributes.pkl", reading) if "attributes.pkl" in saved.entries else ()
        )
        module = script_json.module(saved.entries["model.json"], saved.place, attributes)
        reading.add_all(module)
        return
    reading.add_all(saved.load("data.pkl", reading))
    # A mobile model's `bytecode.pkl` only repeats these, and a trace's inputs are no weights.
    if "constants.pkl" in saved.entries:
        constants = saved.load("constants.pkl", reading)
        if not isinstance(constants, tuple):
            raise DamagedError("its `constants.pkl` is not a tuple")
        named = [(f"c{number}", each) for number, each in enumerate(constants)]
        reading.add_all(Record(pairs=named), "CONSTANTS")  # as the model's code calls them
