"""Models that are big enough to borrow, and ways to look into a compact store."""

import contextlib
import io
import json

import numpy as np
from onnx import numpy_helper
from safetensors.numpy import save

from tensorferry_jobs.cli import execute
from tests.archives import model_of, tree, weights


def backbone(seed=0):
    """About 2 MB. In a split test, the first array is too big for a pack."""
    shapes = {"embed": (800, 256), "q": (256, 256), "k": (256, 256), "up": (256, 400), "b": (256,)}
    return {name: weights(100 * seed + n, shape) for n, (name, shape) in enumerate(shapes.items())}


def checkpoint(seed, base=0):
    """A frozen backbone, and a head of its own."""
    return backbone(base) | {"head": weights(9000 + seed, (64, 256))}


def tuned(arrays, seed, change=1e-4):
    noise = np.random.default_rng(5000 + seed)
    return {
        name: array + np.float32(change) * noise.standard_normal(array.shape, np.float32)
        for name, array in arrays.items()
    }


def transposed(arrays):
    return {name: array.T for name, array in arrays.items()}


def as_safetensors(arrays):
    return save(arrays)


def as_onnx(arrays, prefix="onnx::"):
    tensors = [numpy_helper.from_array(array, prefix + name) for name, array in arrays.items()]
    return model_of(*tensors).SerializeToString()


def noise(seed, count=100_000):
    """Bytes that do not compress, and so lie in a pack as they are."""
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


def holds(store, marker):
    return any(marker[5000:5032].tobytes() in data for data in tree(store).values())


def size_of(store, *folders):
    found = tree(store).items()
    return sum(len(data) for name, data in found if not folders or name.startswith(folders))


def shown(store, model):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert execute(["show", str(store), model, "--json"]) == 0
    return {tensor["key"]: tensor for tensor in json.loads(out.getvalue())["tensors"]}


def spoil(store, model, tensor):
    """Flip a bit in the middle of a tensor's first chunk."""
    facts = shown(store, model)[tensor]
    if not facts["pack"]:
        path = store / facts["array"] / "c.0.0"
        at = path.stat().st_size // 2
    else:
        path = store / facts["pack"]
        at = path.read_bytes().index(f"{facts['array']}/c.0".encode()) + 500
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
