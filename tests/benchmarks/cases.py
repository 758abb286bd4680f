"""The benchmark's cases for ONNX archives. Each yields rows: what was measured, and the figure."""

import os
import secrets
import shutil
import sys

from tests import servers
from tests.benchmarks import data
from tests.benchmarks.bench import OURS, against, command, cost, first_release, probe
from tests.benchmarks.measure import Contender, python, race, run_once
from tests.proxy import Proxy


def reference(bench):
    source, second = data.reference(bench.work), bench.work / "open.zarr"
    figures = bench.race(
        "Migrate the reference set, 773 MB",
        tensorferry=bench.migrate(source, "--compact"),
        open=command("migrate", source, second, "--no-fsync", output=second),
        a=bench.peer("zarr", source),
        b=bench.peer("tensorstore", source),
        limit=probe("migrate_limit", source, bench.out, output=bench.out),
    )
    for title, name in [("migrate the reference set", OURS), ("the same, open", "open")]:
        comparisons = f"{against(figures, 'a', name)}; {against(figures, 'b', name)}"
        yield title, cost(figures[name]), comparisons
    yield "the same, against the limit", "", against(figures, "limit")
    shutil.rmtree(second)
    backup = Contender(bench.restic("backup", source), before=bench.new_repository)
    for title, ours, theirs in [
        (
            "migrate it with fsync",
            command("migrate", source, bench.store, "--compact", output=bench.store),
            backup,
        ),
        (
            "restore it",
            command("restore", bench.store, bench.out, "--no-fsync", output=bench.out),
            Contender(bench.restic("restore", "latest", "-t", bench.out), bench.out),
        ),
        (
            "restore it, with an fsync that restic leaves out",
            command("restore", bench.store, bench.out, output=bench.out),
            Contender(bench.restic("restore", "latest", "-t", bench.out), bench.out),
        ),
        (
            "verify it",
            command("verify", bench.store),
            Contender(bench.restic("check", "--read-data")),
        ),
    ]:
        figures = bench.race(title.capitalize(), tensorferry=ours, restic=theirs)
        yield title, cost(figures[OURS]), against(figures, "restic")
    again = race(3 * bench.runs, ours=command("migrate", source, bench.store))["ours"]
    yield "migrate it again, nothing new", f"{again.seconds:.2f} s", ""


def weights(bench):
    for title, repository in [("bf16", data.BFLOAT16), ("fp32", data.FLOAT32)]:
        source = os.path.realpath(data.download(repository, "model.safetensors"))
        run_once(bench.migrate(source, "--compact"))
        share = data.size_of(bench.store) / os.path.getsize(source)
        yield f"stored size of {repository} ({title})", f"**{share:.3f}** of the original", ""


def large(bench):
    source = data.large(bench.work)
    size = f"{data.size_of(source) / 1e9:.1f} GB"
    restore = ["restore", bench.store, bench.out, "--no-fsync"]
    for job, words, output, limit in [
        (
            "migrate",
            ["migrate", source, bench.store, "--no-fsync", "--compact"],
            bench.store,
            [source, bench.out],
        ),
        ("restore", restore, bench.out, [bench.store, bench.out]),
        ("verify", ["verify", bench.store], None, [bench.store]),
    ]:
        # Even one worker reads and decodes ahead in threads, and so uses more than one core.
        confined = command(*words, "--workers", 1, output=output)
        confined.command[:0] = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
        figures = bench.race(
            tensorferry=command(*words, output=output),
            limit=probe(f"{job}_limit", *limit, output=bench.out),
            one=command(*words, "--workers", 1, output=output),
            confined=confined,
        )
        one, on_one_core = (
            figures[name].seconds / figures[OURS].seconds for name in ("one", "confined")
        )
        speed_ups = f"**{one:.2f}x** one worker, **{on_one_core:.2f}x** one on one core"
        yield f"{job} {size}", cost(figures[OURS]), f"{against(figures, 'limit')}; {speed_ups}"


def derived(bench):
    source = data.large(bench.work)
    size = f"{data.size_of(source) / 1e9:.1f} GB"
    for title, kind, job in [
        (f"scrub {size}", "scrub", ["scrub"]),
        (f"export {size} to onnx-zip", "zip", ["export", "--to", "onnx-zip"]),
    ]:
        ours = command(*job, source, bench.out, "--no-fsync", output=bench.out)
        figures = bench.race(
            title[0].upper() + title[1:], tensorferry=ours, c=bench.peer(kind, source)
        )
        yield title, cost(figures[OURS]), against(figures, "c")


def small(bench):
    source = data.small(bench.work, 5000)
    figures = bench.race(
        "Migrate 5,000 small models",
        tensorferry=bench.migrate(source, "--compact"),
        open=bench.migrate(source),
        a=bench.peer("zarr", source),
        release=first_release("migrate", source, bench.store, "--no-fsync", output=bench.store),
    )
    yield "migrate 5,000 small models", cost(figures[OURS]), against(figures, "a")
    yield "the same, open", cost(figures["open"]), against(figures, "release", "open")


def scale(bench):
    few, many = data.small(bench.work, 5000), data.small(bench.work, 50_000)

    def set_aside():
        """ext4 is slow to make files soon after deleting many, which would flatter the ratio."""
        bench.out.mkdir(exist_ok=True)
        if bench.store.exists():
            bench.store.rename(bench.out / secrets.token_hex(6))

    figures = bench.race(
        few=command("migrate", few, bench.store, "--no-fsync", before=set_aside),
        many=command("migrate", many, bench.store, "--no-fsync", before=set_aside),
        again=command("migrate", many, bench.store, "--no-fsync"),
    )
    few, many, again = (figures[name].seconds for name in ("few", "many", "again"))
    yield (
        "migrate 50,000 small models",
        cost(figures["many"]),
        f"**{many / few:.1f}x** the time of 5,000 ({few:.1f} s)",
    )
    yield (
        "the same again, nothing new",
        cost(figures["again"]),
        f"**{again / many:.0%}** of the first run",
    )
    found = run_once(command("find", bench.store, "--shape", "30"))
    yield "find a tensor in each of them (one run)", cost(found), ""


def million(bench):
    planned = run_once(probe("plan", 1_000_000, bench.store, output=bench.store))
    yield (
        "plan and report a million files, compact (one run)",
        cost(planned),
        "synthetic listing, idle tasks",
    )


def memory(bench):
    peaks = {}
    for mebibytes in (307, 3072):
        source = data.one_tensor(bench.work, mebibytes)
        writing = [bench.out, "--no-fsync"]
        jobs = {
            "migrate": bench.migrate(source),
            "migrate in two processes": bench.migrate(source, "--processes"),
            "verify --source": command("verify", bench.store, "--source", source),
            "restore": command("restore", bench.store, *writing, output=bench.out),
            "export": command("export", source, *writing, "--to", "onnx", output=bench.out),
            "scrub --fill zeros": command(
                "scrub", source, *writing, "--fill", "zeros", output=bench.out
            ),
        }
        for job, figure in bench.race(**jobs).items():
            peaks.setdefault(job, []).append(figure)
    for job, (tenth, whole) in peaks.items():
        growth = f"**{whole.mebibytes / tenth.mebibytes - 1:+.0%}** memory against 0.3 GiB"
        yield f"one tensor of 3 GiB: {job}", cost(whole), growth
    figures = bench.race(
        ours=probe("read_with_tensorferry", bench.store), zarr=probe("read_with_zarr", bench.store)
    )
    yield (
        "read that tensor, digests checked",
        cost(figures["ours"]),
        against(figures, "zarr", "ours"),
    )


def many_files(bench):
    """With fsync, since tasks then overlap. Always in processes, so that the counts compare."""
    peaks = {}
    for count in (100, 400, 1600):
        source = data.compressed(bench.work, count)
        writing = [source, bench.out, "--processes"]
        jobs = {
            "scrub": command("scrub", *writing, output=bench.out),
            "export": command("export", *writing, "--to", "safetensors", output=bench.out),
            "migrate": command("migrate", source, bench.store, "--processes", output=bench.store),
            "verify": command("verify", bench.store, "--processes"),
        }
        for job, figure in bench.race(**jobs).items():
            peaks.setdefault(job, []).append(figure)
    for job, (few, more, most) in peaks.items():
        others = f"{few.mebibytes:,.0f} MiB for 100; {more.mebibytes:,.0f} MiB for 400"
        yield f"{job} 1,600 compressed `.npz` files", cost(most), others


def startup(bench):
    numpy = Contender([sys.executable, "-c", "import numpy"])
    figures = race(3 * bench.runs, ours=command("--help"), numpy=numpy)
    ours, theirs = figures["ours"].seconds, figures["numpy"].seconds
    yield (
        "`tensorferry --help`",
        f"{ours:.2f} s",
        f"**{ours / theirs:.1f}x** the time of importing NumPy",
    )


def s3(bench):
    folder = bench.work / "minio"
    folder.mkdir(exist_ok=True)
    with servers.minio(folder) as endpoint:
        os.environ.update(servers.aws_environment(endpoint))
        bucket = servers.S3Bucket.create("minio", endpoint, f"b{secrets.token_hex(6)}")

        def afresh(contender):
            def new_target():
                contender.command[-1] = f"{bucket.url}/{secrets.token_hex(6)}"

            contender.before = new_target
            return contender

        for path in data.reference(bench.work).iterdir():
            bucket.put(f"reference/{path.name}", path.read_bytes())
        source = f"{bucket.url}/reference"
        figures = bench.race(
            "Migrate the reference set, MinIO to MinIO",
            tensorferry=afresh(command("migrate", "--compact", source, "")),
            a=afresh(python("tests.benchmarks.peers", "zarr", source, "")),
        )
        yield (
            "migrate the reference set, MinIO to MinIO",
            cost(figures[OURS]),
            against(figures, "a"),
        )

        small = data.small(bench.work, 1000)
        for path in small.rglob("*.onnx"):
            bucket.put(f"small/{path.relative_to(small)}", path.read_bytes())
        with Proxy(endpoint, delay=0.05) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            source = f"{bucket.url}/small"
            figures = bench.race(
                tensorferry=afresh(command("migrate", "--compact", source, "")),
                release=afresh(first_release("migrate", source, "")),
            )
        title = "1,000 small models, 50 ms added to each request"
        yield title, cost(figures[OURS]), against(figures, "release")


CASES = (reference, weights, large, derived, small, s3, scale, million, memory, many_files, startup)
