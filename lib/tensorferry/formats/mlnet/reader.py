"""Read a zip's entries as a tree of components."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

from tensorferry import limits
from tensorferry.blob import Blob
from tensorferry.errors import DamagedError
from tensorferry.formats.base import SCRUB_MARK, inside
from tensorferry.formats.containers.zip_reader import Archive, Entry
from tensorferry.formats.mlnet import idv
from tensorferry.formats.mlnet.body import EntryError, Reader, Source
from tensorferry.formats.mlnet.codecs import ColumnType
from tensorferry.formats.mlnet.component import Component, Fields, below
from tensorferry.formats.mlnet.components import layout_of, too_new
from tensorferry.formats.mlnet.cursor import LARGEST_I32, UnknownLayoutError
from tensorferry.formats.mlnet.embedded import MAX_PATH, check_paths
from tensorferry.formats.mlnet.keyfile import BINARY_KEY, KEY, is_key, read_key
from tensorferry.options import Fill

MAX_COMPONENTS = 100_000
MAX_DEPTH = 64  # folders inside folders

SCHEMA_ENTRY = "Schema"
ROLES_ENTRY = "TrainingInfo/RoleMapping.txt"
MARK_ENTRY = f"TrainingInfo/{SCRUB_MARK}"  # holds the fill
CHAIN, LEGACY_LOADER, LEGACY_PREDICTOR = "TransformerChain", "DataLoaderModel", "Predictor"

_MAX_TEXT_BYTES = limits.MIB
_TOP_FOLDERS = (CHAIN, LEGACY_LOADER, LEGACY_PREDICTOR, "TrainingInfo")
_RUNS_FIRST = ("Loader", "Reader", LEGACY_LOADER, LEGACY_PREDICTOR)


@dataclass(eq=False)
class Pipeline:
    root: Component
    layout: str
    schema: idv.Schema | None  # of the input columns, if the zip says what they are
    roles: list[tuple[str, str]]  # (role, column) for each column of a legacy predictor
    fill: str | None  # if it is scrubbed

    @property
    def components(self) -> list[Component]:
        return [
            each for each in self.root.walk() if each.path or KEY in each.entries or each.header
        ]


def named_entries(archive: Archive) -> dict[str, Entry]:
    """The entries by their path in the model, with forward slashes."""
    for name in archive.names:
        with inside(f"entry {name[:MAX_PATH]!r}"):
            limits.enforce(len(name), MAX_PATH, "characters in a path")
            limits.enforce(name.count("/") + name.count("\\"), MAX_DEPTH, "nested folders")
    # Some tools put `./` before every name, or the folder that the model was unpacked into.
    paths = [name.replace("\\", "/").removeprefix("./") for name in archive.names]
    with inside("zip entry"):
        check_paths(paths)
    while len(tops := {path.partition("/")[:2] for path in paths}) == 1:
        ((top, slash),) = tops
        if top in _TOP_FOLDERS or not slash:
            break
        paths = [path.partition("/")[2] for path in paths]
    return dict(zip(paths, (archive.entries[name] for name in archive.names), strict=True))


def read_pipeline(entries: Mapping[str, Blob]) -> Pipeline:
    """Damage in a component is recorded in it, and spares the others."""
    root = _tree(entries)
    fill = _text(root, MARK_ENTRY)
    if fill not in (None, *get_args(Fill)):
        raise DamagedError(f"entry {MARK_ENTRY!r}: it names no fill")
    for component in root.walk():
        if KEY not in component.entries and BINARY_KEY in component.entries:
            component.key = BINARY_KEY
        key = component.entries.get(component.key)
        if key is not None and (component.key == KEY or is_key(key)):
            _read_component(component, no_values=fill == "empty")
    layout, schema = _layout(root)
    return Pipeline(root, layout, schema, _roles(root), fill)


def _roles(root: Component) -> list[tuple[str, str]]:
    """The first two cells of each row below the heading, which is all that ML.NET uses."""
    lines = re.split(r"[\r\n]+", _text(root, ROLES_ENTRY) or "")
    rows = [line.split("\t") for line in lines if "\t" in line and not line.startswith("#@")]
    return [(role, column) for role, column, *_ in rows[1:]]


def _tree(entries: Mapping[str, Blob]) -> Component:
    folders = {posixpath.dirname(p) for p in entries if posixpath.basename(p) in (KEY, BINARY_KEY)}
    if not folders:
        raise DamagedError(f"not an ML.NET model: it has no {KEY}")
    limits.enforce(len(folders), MAX_COMPONENTS, "components")
    components = {path: Component(None, path=path) for path in folders | {""}}

    def owner(path: str) -> tuple[Component, str]:
        folder = posixpath.dirname(path)
        while folder not in components:
            folder = posixpath.dirname(folder)
        return components[folder], path[len(folder) :].lstrip("/")

    for path in sorted(folders - {""}, key=_running_order):
        parent, name = owner(path)
        parent.children[name] = components[path]
    for path, blob in entries.items():
        parent, name = owner(path)
        parent.entries[name] = blob
    return components[""]


def _running_order(path: str) -> tuple[int, str]:
    name = posixpath.basename(path)
    rank = _RUNS_FIRST.index(name) if name in _RUNS_FIRST else len(_RUNS_FIRST)
    return rank, re.sub(r"\d+", lambda digits: digits[0].zfill(10), path)


def _text(root: Component, name: str) -> str | None:
    if name not in root.entries:
        return None
    limits.enforce(root.entries[name].size, _MAX_TEXT_BYTES, f"bytes in entry {name!r}")
    return root.entries[name].whole().decode("utf-8-sig", "surrogateescape")


def _read_component(component: Component, no_values: bool) -> None:
    entry = component.key
    try:
        component.fields, cause = _read_fields(component, no_values)
    except UnknownLayoutError:
        return
    except EntryError as error:
        entry, cause = error.name, str(error)
    except DamagedError as error:
        cause = str(error)
    if cause:
        component.damage = f"entry {below(component.path, entry)!r}: {cause}"


def _read_fields(component: Component, no_values: bool) -> tuple[Fields, str]:
    header, body, strings = read_key(component.entries[component.key])
    component.header = header
    layout = layout_of(header)
    if layout is None:
        raise UnknownLayoutError
    source = Source(body, strings, no_values)
    reader = Reader(component, header.written, source)
    try:
        layout.describe(reader)
        with inside("body"):
            source.finish()
    except DamagedError as error:
        # A newer file may wrongly claim that old readers can read it. Blame its version then.
        raise too_new(layout, header.written) if header.written > layout.newest else error from None
    for name in (component.key, *reader.entries_read):
        del component.entries[name]
    component.layout, component.settings = layout, reader.settings
    return reader.fields, "; ".join(reader.faults)


def _layout(root: Component) -> tuple[str, idv.Schema | None]:
    """Tell the layouts apart in the order that ML.NET tries them."""
    if SCHEMA_ENTRY in root.entries:
        if CHAIN not in root.children:
            raise DamagedError(f"entry '{CHAIN}/{KEY}': it is absent")
        with inside(f"entry {SCHEMA_ENTRY!r}"):
            return "schema + transformer", idv.read_schema(root.entries[SCHEMA_ENTRY])
    if root.header:
        return "loader + transformer", _loader_schema(root)
    if CHAIN in root.children:
        return "transformer only", None
    if LEGACY_LOADER in root.children:
        return "legacy", _loader_schema(root.children[LEGACY_LOADER])
    for top in (CHAIN, LEGACY_LOADER):
        if any(name.startswith(f"{top}/") for name in (*root.children, *root.entries)):
            raise DamagedError(f"entry '{top}/{KEY}': it is absent")
    return "loose components", None


def _loader_schema(loader: Component) -> idv.Schema | None:
    inner = loader.children.get("Loader") or loader.children.get("Reader")
    if inner:
        return _loader_schema(inner)
    if loader.loader == "TextLoader" and loader.fields:
        with inside(f"entry {below(loader.path, loader.key)!r}"):
            columns = [idv.Column(row["name"], _text_type(row)) for row in loader["fields"]]
        return idv.Schema(columns)
    schema: idv.Schema | None = loader.get("Schema.idv")
    return schema


def _text_type(row: Fields) -> ColumnType:
    column = ColumnType.of_kind(row["kind"])
    if row["is_key"]:
        column = column.keyed(row["key_count"])
    ranges = row["ranges"]
    if any(each["end"] == LARGEST_I32 for each in ranges):
        return replace(column, dims=(0,))
    size = sum(each["end"] - each["first"] for each in ranges)
    return column if size == 1 and not ranges[0]["force_vector"] else replace(column, dims=(size,))
