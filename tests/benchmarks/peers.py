"""What a competent user would write without tensorferry.

python -m tests.benchmarks.peers {zarr,tensorstore,scrub,zip} SOURCE TARGET
"""

import os
import sys
import zipfile

import fsspec
import onnx
from distributed import Client, LocalCluster
from onnx import numpy_helper


def load(url):
    with fsspec.open(url) as stream:
        return onnx.load(stream)


def arrays(url):
    for tensor in load(url).graph.initializer:
        yield tensor.name.replace("/", "_"), numpy_helper.to_array(tensor)


def to_zarr(url, target):
    import zarr

    group = zarr.create_group(target)
    for name, array in arrays(url):
        group.create_array(name, data=array)


def to_tensorstore(url, target):
    import tensorstore

    context = tensorstore.Context({"file_io_sync": False})
    writes = []
    for name, array in arrays(url):
        blosc = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 1 << 20}
        blosc["typesize"] = array.itemsize
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{target}/{name}"},
            "metadata": {"codecs": [{"name": "bytes"}, {"name": "blosc", "configuration": blosc}]},
        }
        opening = tensorstore.open(
            spec, create=True, dtype=array.dtype, shape=array.shape, context=context
        )
        writes.append(opening.result().write(array))
    for write in writes:
        write.result()


def scrub(url, target):
    model = load(url)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    onnx.save(model, target)


def to_zip(url, target):
    model = load(url)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with zipfile.ZipFile(f"{target}.zip", "w") as archive:
        archive.writestr("m/weights", f"{len(model.graph.initializer)}\n")
        for number, tensor in enumerate(model.graph.initializer):
            archive.writestr(f"m/weight_{number}", tensor.SerializeToString())
        model.graph.ClearField("initializer")
        archive.writestr("m/model", model.SerializeToString())


def main(kind, source, target):
    work = {"zarr": to_zarr, "tensorstore": to_tensorstore, "scrub": scrub, "zip": to_zip}[kind]
    fs, root = fsspec.url_to_fs(source)
    paths = sorted(fs.find(root), key=fs.size, reverse=True)
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        urls = [fs.unstrip_protocol(path) for path in paths]
        client.gather(client.map(work, urls, [target + path[len(root) :] for path in paths]))


if __name__ == "__main__":
    main(*sys.argv[1:])
