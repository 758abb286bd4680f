"""Run one reader or writer on one file, with no job around it."""

import zipfile

import numpy as np

from tensorferry import formats
from tensorferry.formats.exporters import EXPORTERS
from tensorferry.formats.onnx.schema import DATA_TYPES, pb
from tensorferry.options import ExportOptions, ScrubOptions
from tensorferry.storage import connect

CUSTOM, PLAIN = "GlowONNXModelWriter", "ONNXModelWriter"


def located(path, declared=None):
    """The model at a path, with its checksums run and any damage recorded."""
    folder = connect(path.parent)
    return formats.checked(formats.locate(folder.open(path.name), folder, declared))


def sound(path, declared=None):
    model = located(path, declared)
    assert model.damage is None
    return model


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
    return path


def saved(output, folder):
    for name, blob in output.files.items():
        assert written(folder / name, b"".join(blob.stream())).stat().st_size == blob.size
    return output


def planned(source, to, name="out", **options):
    return EXPORTERS[to].write(sound(source), name, ExportOptions(**options))


def export(source, target, to, **options):
    return saved(planned(source, to, target.name, **options), target.parent)


def scrub(source, target, **options):
    return saved(sound(source).contents.scrub(target.name, ScrubOptions(**options)), target.parent)


def tensor(name, values, doc_string=None, **fields):
    values = np.asarray(values)
    fields = {"dims": values.shape, "raw_data": values.tobytes()} | fields
    data_type = DATA_TYPES[values.dtype.name]
    return pb.TensorProto(name=name, data_type=data_type, doc_string=doc_string, **fields)


def model(*initializers, producer="test", **graph):
    proto = pb.ModelProto(ir_version=8, producer_name=producer, opset_import=[{"version": 13}])
    proto.graph.CopyFrom(pb.GraphProto(name="g", initializer=initializers, **graph))
    return proto


def value(name, shape, doc_string=None):
    sizes = [{"dim_param" if isinstance(size, str) else "dim_value": size} for size in shape]
    kind = {"tensor_type": {"elem_type": pb.TensorProto.FLOAT, "shape": {"dim": sizes}}}
    return pb.ValueInfoProto(name=name, type=kind, doc_string=doc_string)


def records_of(*weights, folder="net", producer=CUSTOM):
    """The entries of a zip-mode model, by name."""
    records = {"weights": b"%d\n" % len(weights)}
    records |= {f"weight_{i}": each.SerializeToString() for i, each in enumerate(weights)}
    records["model"] = model(producer=producer).SerializeToString()
    return {f"{folder}/{name}": data for name, data in records.items()}


def zipped(path, entries, compression=zipfile.ZIP_STORED, zip64=False):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            with archive.open(name, "w", force_zip64=zip64) as entry:
                entry.write(data)
    return path


def unzipped(path):
    """A zip-mode model put together as Glow's loader does, by `zipfile` and protobuf alone."""
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].split("/")[0]
        proto = pb.ModelProto.FromString(archive.read(f"{folder}/model"))
        assert not proto.graph.initializer
        for index in range(int(archive.read(f"{folder}/weights"))):
            proto.graph.initializer.add().ParseFromString(archive.read(f"{folder}/weight_{index}"))
    return proto
