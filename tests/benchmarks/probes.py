"""Measurements that are taken inside a process. Each prints the seconds that it took.

python -m tests.benchmarks.probes NAME ARGUMENTS...
"""

import multiprocessing
import os
import sys
import time
import zipfile
from pathlib import Path

from blake3 import blake3
from numcodecs import blosc
from zlib_ng import zlib_ng

from tensorferry.store import frames
from tensorferry_jobs.engine.tuning import tune_process

CHUNK = 4 << 20  # bytes


def timed(work):
    began = time.perf_counter()
    work()
    print(time.perf_counter() - began)


def on_all_cores(function, items):
    """Time a bare loop. Each core has a process, with a number for its own file.

    They take the items one by one, so that none is left working alone at the end.
    """
    context = multiprocessing.get_context("fork")
    taken = context.Value("q", 0)

    def share():
        while True:
            with taken.get_lock():
                position = taken.value
                taken.value += 1
            if position >= len(items):
                return
            yield items[position]

    def run():
        cores = range(len(os.sched_getaffinity(0)))
        workers = [context.Process(target=function, args=(number, share())) for number in cores]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0

    tune_process()
    timed(run)


def read(path, offset, length):
    with open(path, "rb", buffering=0) as stream:
        return os.pread(stream.fileno(), length, offset)


def migrate_limit(folder, out):
    def work(number, spans):
        with open(Path(out, str(number)), "wb", buffering=0) as stream:
            for span in spans:
                data = read(*span)
                blake3(data).digest()
                frame = frames.encode(data[: len(data) // 4 * 4], 4)
                (
                    blake3(frame).digest(),
                    zlib_ng.crc32(frame),
                )  # a pack's checksum, and its zip entry's
                stream.write(frame)

    Path(out).mkdir()
    # In a file, tensors start at any offset. That only changes which plane has the exponents.
    starts = [(p, at) for p in Path(folder).iterdir() for at in range(0, p.stat().st_size, CHUNK)]
    on_all_cores(work, [(path, at, CHUNK) for path, at in starts])


def frames_in(store):
    """Where a compact store's chunks lie."""
    spans = [(path, 0, path.stat().st_size) for path in Path(store, "models").rglob("c.*")]
    for path in Path(store, "models").rglob("*.zip"):
        with zipfile.ZipFile(path) as pack:
            chunks = (each for each in pack.infolist() if not each.filename.endswith(".json"))
            spans += [(path, c.header_offset + len(c.FileHeader()), c.file_size) for c in chunks]
    return spans


def restore_limit(store, out):
    def work(number, spans):
        with open(Path(out, str(number)), "wb", buffering=0) as stream:
            for span in spans:
                data = blosc.decompress(read(*span))
                blake3(data).digest()
                stream.write(data)

    Path(out).mkdir()
    on_all_cores(work, frames_in(store))


def verify_limit(store):
    def work(_, spans):
        for span in spans:
            frame = read(*span)
            zlib_ng.crc32(frame), blake3(blosc.decompress(frame)).digest()

    on_all_cores(work, frames_in(store))


def read_with_tensorferry(store):
    from tensorferry import open_store

    timed(lambda: open_store(store)["model.onnx"].tensors["w"].read())


def read_with_zarr(store):
    import zarr

    (path,) = Path(store, "models").glob("model.onnx@*/w")
    timed(lambda: zarr.open_array(path, mode="r")[...])


def plan(count, store):
    """Migrate a synthetic listing, with workers that only say that they were asked."""
    import tensorferry_jobs
    from tensorferry.files import FileInfo
    from tensorferry.source import Source
    from tensorferry_jobs.jobs.migrate import _Migration

    listed, first_task = [0], []

    def scan(_):
        for listed[0] in range(int(count)):
            name = f"team-{listed[0] // 1000:04}/experiment/checkpoint-{listed[0]:07}.onnx"
            yield FileInfo(name, 5000, f'"{listed[0]:032x}"', 1_700_000_000 * 10**9 + listed[0])

    def run(self, *arguments):
        first_task.append(listed[0]) if not first_task else None
        return [arguments[-1]]

    Source.scan, _Migration.run = scan, run
    Path(f"{store}-source").mkdir(exist_ok=True)
    timed(lambda: tensorferry_jobs.migrate(f"{store}-source", store, compact=True, fsync=False))
    assert first_task[0] < int(count) // 10, "work did not start before the listing ended"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
