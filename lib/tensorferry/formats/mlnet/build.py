"""Build a model's components and write them as a zip. New ones get the oldest usable layout."""

from collections.abc import Iterator, Mapping, Sequence

from tensorferry import __version__
from tensorferry.blob import Blob, Memory
from tensorferry.formats.containers.zip_writer import Zip
from tensorferry.formats.mlnet.body import Writer
from tensorferry.formats.mlnet.codecs import CODECS, ColumnType
from tensorferry.formats.mlnet.component import Component, Fields, below, numbered
from tensorferry.formats.mlnet.components import LAYOUTS, layout_of
from tensorferry.formats.mlnet.components.prediction import PREDICTED_LABEL
from tensorferry.formats.mlnet.idv import KEY_VALUES, Annotation, Column, Schema, write_schema
from tensorferry.formats.mlnet.keyfile import Header, Version, write_key
from tensorferry.formats.mlnet.reader import CHAIN, LEGACY_LOADER, SCHEMA_ENTRY
from tensorferry.formats.mlnet.values import Sparse, Values

_ASSEMBLY = "Microsoft.ML.{}, Version=1.0.0.0, Culture=neutral, PublicKeyToken=cc7b13ffcd2ddd51"
_EVERY_SCOPE = 7  # training, testing and scoring


def component(
    loader: str,
    version: Version,
    fields: Fields,
    children: Mapping[str, Component] | None = None,
    needed: Version | None = None,
) -> Component:
    layout = LAYOUTS[loader]
    assembly = _ASSEMBLY.format(layout.assembly)
    header = Header(loader, layout.signature, version, needed or version, assembly)
    return Component(header, fields, dict(children or {}))


def chain(*steps: Component) -> Component:
    children = dict(zip(numbered("Transform", len(steps)), steps, strict=True))
    return component("TransformerChain", (1, 1), {"scopes": [_EVERY_SCOPE] * len(steps)}, children)


def model(inputs: Sequence[Column], transformer: Component) -> Component:
    root = _root(CHAIN, transformer)
    root.entries[SCHEMA_ENTRY] = write_schema(Schema(inputs))
    return root


def _root(name: str, top: Component) -> Component:
    version = Memory(f"tensorferry {__version__}\n".encode())
    return Component(None, None, {name: top}, {"TrainingInfo/Version.txt": version})


def optional_columns(optional: Sequence[Column], required: Sequence[Column]) -> Component:
    """ML.NET has this transform only in the legacy layout, behind a loader."""
    rows = [{"name": each.name, "type": each.type} for each in optional]
    step = component("OptColTransform", (1, 2), {"optional": rows, "Schema.idv": Schema(optional)})
    settings = {"threads": 0, "row_index_column": None, "shuffle_blocks": 4.0}
    columns = Schema([*required, *optional])
    loader = component("BinaryLoader", (1, 3), settings | {"Schema.idv": columns})
    fields = {"float_size": 4, "steps": [{"tag": "step", "arguments": None}]}
    children = {"Loader": loader, "Transform_000": step}
    return _root(LEGACY_LOADER, component("PipeDataLoader", (1, 2), fields, children))


def multiclass(
    weights: Values | Sparse,
    biases: Values,
    labels: Values | None,
    statistics: Fields | None,
    softmax: bool,
    feature_column: str,
    label_column: str,
) -> Component:
    classes, size = weights.shape
    fields = {"float_size": 4, "features": size, "classes": classes}
    linear: Fields = fields | {"biases": biases, "weights": weights}
    if labels and isinstance(labels.data, list):
        linear["LabelNames"] = labels
    children = {"ModelStats": component("ModelStats", (1, 1), statistics)} if statistics else {}
    loader, version = ("MultiClassLRExec", (1, 3)) if softmax else ("MulticlassLinear", (1, 1))
    predictor = component(loader, version, linear, children, needed=(1, 1))

    features = Column(feature_column, ColumnType(CODECS["float32"], (size,)))
    train_columns = [features]
    if labels:
        names = Annotation.of(ColumnType(CODECS[labels.element_type], labels.shape), labels)
        key = ColumnType(CODECS["uint32"], key_count=labels.count)
        train_columns.append(Column(label_column, key, {KEY_VALUES: names}))
    settings = {
        "feature_column": feature_column,
        "label_column": label_column if labels else None,
        "TrainSchema": Schema(train_columns),
    }
    prediction = component("MulticlassPredXfer", (1, 1), settings, {"Model": predictor})
    if not labels:
        return model([features], prediction)
    pair = {"output": PREDICTED_LABEL, "input": PREDICTED_LABEL}
    to_value = component("KeyToValueTransform", (1, 1), {"columns": [pair]})
    return model([features], chain(prediction, to_value))


def write_model(root: Component) -> Blob:
    return Zip(dict(entries_of(root)))


def entries_of(component: Component, path: str = "") -> Iterator[tuple[str, Blob]]:
    """A known component is written from its fields. Any other is copied as it is."""
    entries = dict(component.entries)
    if component.header and component.fields is not None:
        layout = layout_of(component.header)
        assert layout
        writer = Writer(component.header.written, component.fields)
        layout.describe(writer)
        key = write_key(component.header, writer.sink.blob(), list(writer.sink.strings))
        entries |= {component.key: key} | writer.entries
    for name, blob in entries.items():
        yield below(path, name), blob
    for name, child in component.children.items():
        yield from entries_of(child, below(path, name))
