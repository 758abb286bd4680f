"""The benchmark's cases for the layouts, beside restic, zstd and ZipNN.

restic and zstd must be on the PATH. ZipNN runs if the environment TENSORFERRY_TORCH has it.
"""

import os
import shutil
from pathlib import Path

from tests.benchmarks import archives, data
from tests.benchmarks.bench import against, command, cost
from tests.benchmarks.measure import Contender, run_once
from tests.benchmarks.pickles import with_torch

FLAGS = {"open": [], "compact": ["--compact"], "delta": ["--deltas"]}
_ZIPNN = """
import pathlib, sys, zipnn
source, out = map(pathlib.Path, sys.argv[1:])
out.mkdir()
for number, path in enumerate(source.rglob("*")):
    if path.is_file() and not path.is_symlink():
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little") if data[8:9] == b"{" else 0
        dtype = "bfloat16" if b'"BF16"' in data[:start] else "float32"
        end = len(data) - (len(data) - start) % 4
        coder = zipnn.ZipNN(bytearray_dtype=dtype, is_streaming=True, threads=2)
        packed = coder.compress(data[start:end])
        (out / str(number)).write_bytes(data[:start] + bytes(packed) + data[end:])
"""
_ZSTD = 'mkdir "$2" && zstd -qrT2 --output-dir-mirror "$2" "$1"'


def _files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def _size(folder):
    """A link counts for nothing, as on the disk."""
    return sum(path.stat().st_size for path in _files(folder))


def _side_by_side(bench, title, source):
    outputs = {name: bench.work / f"{name}.zarr" for name in FLAGS}
    writers = {
        name: command("migrate", source, outputs[name], *flags, output=outputs[name])
        for name, flags in FLAGS.items()
    }
    outputs |= {name: bench.work / name for name in ("restic", "zstd", "ZipNN")}
    writers["restic"] = Contender(bench.restic("backup", source), before=bench.new_repository)
    writers["zstd"] = Contender(["sh", "-c", _ZSTD, "sh", source, outputs["zstd"]], outputs["zstd"])
    if "TENSORFERRY_TORCH" in os.environ:
        writers["ZipNN"] = Contender(with_torch(_ZIPNN, source, outputs["ZipNN"]), outputs["ZipNN"])
    written = bench.race(**writers)

    def restore(name, *options):  # with --links, since restic gives links back as links too
        return command("restore", outputs[name], bench.out, "--links", *options, output=bench.out)

    readers = {name: restore(name) for name in FLAGS}
    readers["unflushed"] = restore("compact", "--no-fsync")
    readers["restic"] = Contender(bench.restic("restore", "latest", "-t", bench.out), bench.out)
    read = bench.race(**readers)
    shares = {name: _size(outputs[name]) / _size(source) for name in writers}
    charted = {f"tensorferry, {k}" if k in FLAGS else k: share for k, share in shares.items()}
    bench.chart(f"Stored size of the {title}, {_size(source) / 1e9:.1f} GB", charted, "{:.2f}")
    for name, share in shares.items():
        size = f"**{share:.3f}** in {len(_files(outputs[name])):,} objects"
        back = f"; back in {cost(read[name])}" if name in read else ""
        yield f"{title}: {name}", size, f"stored in {cost(written[name])}{back}"
        shutil.rmtree(outputs[name])
    yield f"restore the {title}", cost(read["unflushed"]), against(read, "restic", "unflushed")


def layouts(bench):
    yield from _side_by_side(bench, "reference set", data.reference(bench.work))
    yield from _side_by_side(bench, "family set", archives.family(bench.work))
    yield from _side_by_side(bench, "mixed archive", archives.mixed(bench.work))


def _added(bench, first, second, layout):
    """What a second file or folder adds to a store of the first, in bytes and seconds."""
    shutil.rmtree(bench.store, ignore_errors=True)
    if layout == "restic":
        bench.new_repository()
    output, sizes = bench.work / "restic" if layout == "restic" else bench.store, []
    for number, source in enumerate((first, second)):
        ours = ["migrate", source, output, "--prefix", number, *FLAGS.get(layout, ())]
        theirs = Contender(bench.restic("backup", source))
        figure = run_once(theirs if layout == "restic" else command(*ours))
        sizes.append(_size(output))
    return sizes[1] - sizes[0], figure.seconds


def _costs(bench, title, first, second):
    size = _size(second) if Path(second).is_dir() else os.path.getsize(second)
    costs = {name: _added(bench, first, second, name) for name in ("delta", "compact", "restic")}
    texts = [f"{name} **{n / size:.4f}** ({seconds:.1f} s)" for name, (n, seconds) in costs.items()]
    return title, "; ".join(texts[:2]), texts[2]


def second_models(bench):
    """What a model costs, over its own size, in a store that has a relative."""
    for pair in [*archives.PAIRS, archives.PAIRS[-1][::-1], (archives.MINILM,) * 2]:
        yield _costs(bench, f"{pair[1]} after {pair[0]}", *map(archives.weights_of, pair))
    for path in sorted(archives.variants(bench.work).iterdir()):
        first = archives.weights_of(archives.PAIRS[1][0])
        yield _costs(bench, f"{path.name} after distilbert", first, path)


def checkpoints(bench):
    one = os.path.getsize(archives.weights_of(archives.MINILM))
    for title, source, unit in [
        ("a Hugging Face cache of MiniLM, over one MiniLM", archives.cache(bench.work), one),
        ("ten frozen `.pt` files, over one MiniLM", archives.frozen(bench.work, "pt"), one),
        ("the same in safetensors", archives.frozen(bench.work, "safetensors"), one),
        ("twenty checkpoints of a training run", archives.training(bench.work), None),
    ]:
        texts = []
        for name in ("delta", "compact"):
            run_once(bench.migrate(source, *FLAGS[name]))
            texts.append(f"{name} **{_size(bench.store) / (unit or _size(source)):.3f}**")
        bench.new_repository()
        run_once(Contender(bench.restic("backup", source)))
        yield (
            title,
            "; ".join(texts),
            f"restic {_size(bench.work / 'restic') / (unit or _size(source)):.3f}",
        )


def big_tensor(bench):
    """The second tensor is the first with the low bits of each weight changed."""
    source, changed = data.one_tensor(bench.work, 3072), data.one_tensor(bench.work, 3072, 0x155)
    figure = bench.race(ours=bench.migrate(source, "--compact"))["ours"]
    yield "one tensor of 3 GiB: migrate --compact", cost(figure), ""
    run_once(bench.migrate(source, "--deltas"))
    before = _size(bench.store)
    figure = run_once(command("migrate", changed, bench.store, "--prefix=b", "--no-fsync"))
    share = f"**{(_size(bench.store) - before) / _size(changed):.3f}** of its size"
    yield "one tensor of 3 GiB: migrate as a delta (one run)", cost(figure), share
    figure = run_once(command("verify", bench.store, "--include=b/*"))
    yield "one tensor of 3 GiB: verify that delta (one run)", cost(figure), ""
    figure = run_once(command("diff", bench.store, "model.onnx", "b/model.onnx", exit_code=1))
    yield "one tensor of 3 GiB: diff of the two (one run)", cost(figure), ""


CASES = (layouts, second_models, checkpoints, big_tensor)
