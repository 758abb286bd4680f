"""Ask real MindSpore. Runs in its own environment: `judge.py QUESTION PATH...` prints JSON."""

import hashlib
import json
import sys

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.train import anf_ir_pb2, checkpoint_pb2, mind_ir_pb2

mindspore.set_context(mode=mindspore.GRAPH_MODE)


class Text(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Dense(8, 3)

    def construct(self, x):
        first, second = ops.split(self.encoder(self.embedding(x))[:, 1:4], 4, 2)
        return ops.softmax(self.head(ops.concat((second, first), 2).mean(1)), -1)


class Vision(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.SequentialCell(
            nn.Conv2d(3, 4, 3, has_bias=True),
            nn.BatchNorm2d(4),
            nn.AvgPool2d(2, 2),
            nn.Conv2dTranspose(4, 4, 3, 2),
            nn.GroupNorm(2, 4),
        )

    def construct(self, x):
        y = ops.pad(ops.interpolate(self.layers(x), size=(6, 6), mode="bilinear"), (1, 1, 1, 1))
        return ops.tile(y, (1, 2, 1, 1)).transpose(0, 2, 3, 1).reshape(2, -1)


NETWORKS = {
    "text.mindir": (Text, np.arange(10, dtype=np.int32).reshape(2, 5)),
    "vision.mindir": (Vision, np.linspace(0, 1, 384, dtype=np.float32).reshape(2, 3, 8, 8)),
}


def write(path):
    network, example = NETWORKS[path.rpartition("/")[2]]
    mindspore.export(
        network().set_train(False), Tensor(example), file_name=path, file_format="MINDIR"
    )


def run(path):
    _, example = NETWORKS[path.rpartition("/")[2]]
    return nn.GraphCell(mindspore.load(path))(Tensor(example)).asnumpy().tolist()


def load(path):
    """The shape and digest of each tensor, a string's value, and the list of a map's parts."""
    if path.endswith(".ckpt"):
        found = mindspore.load_checkpoint(path, crc_check=True)
    else:
        found = {each.name: each for each in nn.GraphCell(mindspore.load(path)).get_parameters()}
    return {name: describe(value) for name, value in found.items()}


def describe(value):
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return [describe(each) for each in value]
    data = value.tobytes() if isinstance(value, np.ndarray) else value.get_bytes()
    return [list(value.shape), str(value.dtype).lower(), hashlib.sha256(data).hexdigest()]


def schema(name):
    root = {
        "ckpt": checkpoint_pb2.Checkpoint,
        "mindir": mind_ir_pb2.ModelProto,
        "anf": anf_ir_pb2.ModelProto,
    }[name]
    return root.DESCRIPTOR.file.serialized_pb.hex(), root.DESCRIPTOR.full_name


question = {each.__name__: each for each in (write, run, load, schema)}[sys.argv[1]]
print(json.dumps([question(each) for each in sys.argv[2:]]))
