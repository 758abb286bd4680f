"""What the page says of real runs, and that the terminal says the same."""

import re
import tracemalloc
from types import SimpleNamespace

import pytest

import tensorferry_jobs as jobs
from tensorferry.errors import RunError
from tensorferry_jobs.cli import execute
from tensorferry_jobs.report import recorder, summary
from tensorferry_jobs.report.html.causes import MOST_CAUSES
from tensorferry_jobs.report.html.flow import Flow
from tensorferry_jobs.report.html.timeline import Timeline
from tensorferry_jobs.report.terminal import size_text
from tests.archives import flip, group_of, linear_model, put, records_of, tree
from tests.jobs.compact.models import as_safetensors, backbone, checkpoint, noise, size_of, tuned
from tests.jobs.page.support import (
    BEGAN,
    Reading,
    export,
    job_file,
    many_results,
    migrate,
    page_of,
    result,
    verify,
)


def test_a_step_that_finds_nothing_is_shown_and_is_no_good_news(run, source, tmp_path):
    run("migrate", "source", "models.zarr")
    (tmp_path / "unmounted").mkdir()

    page = run("run", job_file(tmp_path, migrate("unmounted"), verify()))

    assert (page.code, page.is_green) == (0, False)
    assert page.findings == ["Step 1 (migrate) found no models"]
    assert page.printed[-1] == "run: Step 1 (migrate) found no models"
    assert f"no models found source {tmp_path}/unmounted" in page.steps[0]
    assert page.texts(".//header/dl") == [f"job file{tmp_path}/job.toml"]


@pytest.mark.parametrize("prefix", ["", "team"])
def test_a_damaged_file_counts_once_however_many_steps_meet_it(run, source, tmp_path, prefix):
    put(source / "cut.onnx", b"not a model")
    scrub = {"job": "scrub", "from": "source", "target": "scrubbed"}
    steps = migrate(prefix=prefix), verify(source="source"), verify(), export(), scrub

    page = run("run", job_file(tmp_path, *steps))

    assert (page.findings, page.printed[-1]) == (["1 damaged"], "run: 1 damaged")
    assert page.texts(".//section/h2")[0] == "Replace the damaged originals 1 model"


def test_two_steps_of_one_job_stay_apart(run, source, tmp_path):
    stores = ["one.zarr", "two.zarr", "three.zarr"]
    for store in stores:
        jobs.migrate(source, tmp_path / store, fsync=False)
    for store in stores[1:]:
        flip(group_of(tmp_path / store, "a.onnx") / "w/c.0.0", 100)

    page = run("run", job_file(tmp_path, *map(verify, stores)))

    assert page.findings == ["2 failed"]  # one name, but in two stores
    assert ["1 failed" in step for step in page.steps] == [False, True, True]
    blamed = page.texts(".//div[@class='share']/dl")
    assert blamed == [f"store {tmp_path}/{store}" for store in stores[1:]]


def test_steps_that_never_ran_are_listed(run, source, tmp_path):
    page = run("run", job_file(tmp_path, migrate(), export(include="typo"), verify()))

    assert (page.code, page.findings) == (3, ["The run did not finish"])
    assert page.texts(".//h3") == ["1 migrate", "2 export unfinished", "3 verify not run"]
    assert "no name matches 'typo'" in page.texts(".//p[@class='notice']")[0]


def test_known_damage_is_never_green(run, source):
    put(source / "cut.onnx", b"not a model")
    first = run("migrate", "source", "models.zarr")
    assert "The bytes are stored all the same" in first.texts(".//p[@class='fate']")[0]

    for status, *command in (
        ("unchanged", "migrate", "source", "models.zarr"),
        ("done", "verify", "models.zarr"),
        ("done", "restore", "models.zarr", "back"),
        ("unchanged", "restore", "models.zarr", "back"),
    ):
        page = run(*command)
        assert (page.code, page.is_green) == (0, False)
        assert page.findings == ["Nothing failed; 1 with known damage"]
        assert page.printed[-1].startswith(f"{command[0]}: 6 {status} (1 with known damage) | ")
        assert page.texts(".//p[@class='counts']/a") == ["1 with known damage", f"6 {status}"]
    # This job does not look for damage, so it does not say that there is none.
    assert run("prune", "models.zarr").findings == ["Nothing failed"]


def test_good_news_claims_only_what_the_run_looked_at(run, source, store):
    run("migrate", "source", "models.zarr")
    assert run("verify", "models.zarr").findings == ["Nothing is damaged or failed"]
    flip(group_of(store, "a.onnx") / "w/c.0.0", 100)

    assert run("migrate", "source", "models.zarr").findings == ["Nothing failed"]
    assert run("verify", "models.zarr", "--quick").findings == [
        "Nothing failed; a quick check reads no data"
    ]
    assert run("verify", "models.zarr", "--exclude", "a.onnx").findings == [
        "Nothing is damaged or failed among the selected models"
    ]


def test_a_dry_run_is_always_marked(run, source, tmp_path):
    planned = run("run", job_file(tmp_path, migrate(), verify()), "--dry-run")
    assert planned.findings == ["A dry run, with 5 to do so far"]
    assert planned.texts(".//h3") == ["1 migrate dry run", "2 verify dry run not planned"]
    run("migrate", "source", "models.zarr")
    dry = "migrate", "source", "models.zarr", "--dry-run"
    assert run(*dry).findings == ["A dry run, with nothing to do"]
    assert run("forget", "models.zarr", "a.onnx").findings[0] == "A dry run, with 1 to do"

    put(source / "cut.onnx", b"not a model")
    page = run(*dry)

    assert page.findings == ["1 damaged", "A dry run, with 1 to do"]
    assert page.printed[-1].startswith("migrate: 5 unchanged, 1 damaged, 1 to do (11 B) | ")
    assert page.texts(".//p[@class='fate']") == ["This was a dry run, so it changed nothing."]


def test_the_page_of_a_killed_run_claims_only_what_it_shows(run, source, tmp_path, monkeypatch):
    """A killed run leaves the page that it saved last, so look at every page that is saved."""
    saved, save = [], recorder.Destination.save
    monkeypatch.setattr(
        recorder.Destination, "save", lambda self, data: (saved.append(data), save(self, data))
    )
    path = job_file(tmp_path, migrate(), verify())
    run("run", path)
    at_start, at_second_step, at_end = map(Reading, saved)

    assert at_start.findings == at_second_step.findings == ["The run is still going, or was killed"]
    assert "has no results" in at_start.texts(".//section[@id='unfinished']")[0]
    assert at_second_step.texts(".//h3") == ["1 migrate", "2 verify unfinished"]
    assert b"deep/er/b.onnx" in saved[1]
    assert at_end.is_green

    saved.clear()
    monkeypatch.setattr(recorder, "_LEAST_RENEWAL_SECONDS", 0)
    monkeypatch.setattr(recorder, "_RENEWAL_SHARE", 0)
    run("verify", "models.zarr")
    counts = [Reading(each).texts(".//p[@class='counts']") for each in saved]
    assert counts == [[], *([f"{count} done"] for count in (1, 2, 3, 4, 5, 5))]


def test_a_stopped_run_does_not_pass_its_counts_off_as_whole(
    source, store, tmp_path, monkeypatch, capsys
):
    add = recorder.Recorder.add

    def add_and_stop(self, each):
        add(self, each)
        raise RunError("stop")

    jobs.migrate(source, store, fsync=False)
    monkeypatch.setattr(recorder.Recorder, "add", add_and_stop)
    execute(["migrate", str(source), str(store), "--html", str(tmp_path / "page.html")])

    assert capsys.readouterr().out.startswith("migrate (unfinished): at least 1 unchanged | ")
    assert "These figures are lower bounds" in Reading(tmp_path / "page.html").steps[0]


def test_a_call_from_python_names_its_places_even_inside_a_handler(source, store, tmp_path):
    try:
        raise OSError("the caller's own trouble")
    except OSError:
        jobs.migrate(source, store, html=tmp_path / "page.html")

    page = Reading(tmp_path / "page.html")
    assert page.findings == ["Nothing failed"]
    assert page.texts(".//header/dl") == [f"source {source} store {store}"]


def test_each_job_has_its_own_result(run, source, store):
    def figures(*command):
        page = run(*command)
        assert page.texts(".//p[@class='amounts muted']")[0].startswith(
            page.printed[-1].split(" | ")[1]
        )
        return page.figures

    run("migrate", "source", "models.zarr")
    old = size_of(group_of(store, "a.onnx"))
    put(source / "a.onnx", linear_model(7))
    size = size_text(sum(map(len, tree(source).values())))
    assert figures("migrate", "source", "models.zarr")[0] == "1 model stored"
    assert figures("copy", "models.zarr", "second.zarr")[0] == "6 revisions copied"
    assert figures("verify", "models.zarr")[1] == "No file compared with an original"
    assert figures("verify", "models.zarr", "--source", "source") == [
        "5 models passed",
        "6 files compared with the source",
    ]
    assert figures("restore", "models.zarr", "back") == ["5 models restored", f"{size} written"]
    assert figures("export", "models.zarr", "out", "--to", "npz")[0] == "3 outputs made"
    assert figures("scrub", "models.zarr", "scrubbed")[0] == "3 outputs made"
    prune = "prune", "models.zarr", "--keep", "1"
    assert figures(*prune, "--dry-run") == ["1 revision to remove", f"{size_text(old)} to be freed"]
    assert figures(*prune) == ["1 revision removed", f"{size_text(old)} freed"]
    assert re.search(r"1 revision removed: 000001-\w+", (store.parent / "page.html").read_text())
    records_of(store, "a.onnx")[0].unlink()
    assert figures("repair", "models.zarr") == ["1 record brought back"]
    assert figures("forget", "second.zarr", "a.onnx", "--yes")[0] == "2 revisions removed"
    deleting = "delete-originals", "models.zarr", "--source", "source"
    assert figures(*deleting) == ["6 files to delete", f"{size} to be freed", "0 files kept"]
    assert figures(*deleting, "--yes") == ["6 files deleted", f"{size} freed", "0 files kept"]


@pytest.mark.parametrize("cause", ["retired", "forgotten", "uncommitted"])
def test_prune_says_what_the_grace_period_keeps(run, tmp_path, store, cause):
    layout = () if cause == "uncommitted" else ("--compact",)
    for name, seed in ("other", 0), ("m", 1), ("m", 2):
        put(tmp_path / "in" / name, as_safetensors(backbone() | {"own": noise(seed)}))
        run("migrate", "in", store, "--no-fsync", *layout)
    assert "grace period" not in run("prune", store).steps[0]
    if cause == "forgotten":
        run("forget", store, "m", "--yes")
    elif cause == "uncommitted":
        put(store / "models/new@000001-aa/w/c.0", bytes(5000))

    page = run("prune", store, *(("--keep", "1") if cause == "retired" else ()))

    def total(key, **options):
        return sum(each.details.get(key, 0) for each in jobs.prune(store, **options))

    assert total("waiting_bytes", include="other") == 0
    waiting = total("waiting_bytes")
    assert page.figures[-1] == f"{size_text(waiting)} kept for the grace period"
    assert f", {page.figures[-1]} | " in page.printed[-1]
    assert f'"note">{page.figures[-1]}<' in (tmp_path / "page.html").read_text()  # in its row
    assert ("it has no revision" in page.steps[0]) == (cause != "retired")
    assert waiting == total("freed_bytes", grace="0s") > 0
    assert total("waiting_bytes") == 0


def test_models_and_files_are_counted_apart(run, source):
    run("migrate", "source", "models.zarr")
    assert " | 5 models, " in run("prune", "models.zarr").printed[-1]  # it sees no data file
    flip(source / "ext/m.bin", 10)

    page = run("delete-originals", "models.zarr", "--source", "source")

    going, _, kept = page.figures
    assert " | 6 files, " in page.printed[-1]
    assert int(going.split()[0]) + int(kept.split()[0]) == 6


def flow_of(report):
    flow = Flow()
    for each in report:
        flow.add(each)
    return {part.name: part.size for part in flow.parts()}, flow.added


def test_the_bytes_that_came_in_are_all_accounted_for(run, tmp_path, store):
    source, fine = tmp_path / "in", tuned(backbone(), 1)
    shared = sum(array.nbytes for array in backbone().values())

    def add(name, arrays):
        size = put(source / name, as_safetensors(arrays)).stat().st_size
        parts, added = flow_of(jobs.migrate(source, store, deltas=True, fsync=False))
        assert sum(parts.values()) == size + added
        return parts

    assert list(add("base", backbone())) == ["stored", "compressed away"]
    assert add("tuned", fine)["saved by deltas"] > shared / 2
    # It borrows deltas, and their savings are not its own.
    parts = add("tuned", fine | {"head": checkpoint(1)["head"]})
    assert (parts["borrowed"], "saved by deltas" in parts) == (shared, False)

    page = run("copy", store, "second.zarr", "--no-fsync")

    revisions = sum(map(len, tree(source).values())) + len(as_safetensors(fine))
    assert page.texts(".//div[@class='flow']/p") == [f"Where {size_text(revisions)} went:"]
    assert page.texts(".//div[@class='flow']//b")[0] + " written" in page.printed[-1]


def test_the_run_takes_as_long_as_its_steps(monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 50, 50, 70]).__next__)
    monkeypatch.setattr(summary, "time", clock)

    page = Reading(page_of(("migrate", [result("a")]), ("verify", [result("a")])))

    steps = [each.split(" · ")[1] for each in page.texts(".//p[@class='amounts muted']")]
    assert steps == ["50.0 s", "20.0 s"]
    assert " took 1 min 10 s " in page.texts(".//header/p")[0]


def test_a_store_that_adds_bytes_says_so():
    page = Reading(page_of(("migrate", [result("a", bytes=1000, written_bytes=3000)])))

    assert page.texts(".//div[@class='flow']/p") == [
        "Where 1.0 kB went, with 2.0 kB that the store added:"
    ]


@pytest.mark.parametrize(
    ("results", "error", "findings"),
    [
        ([result("a")], None, ["Nothing failed"]),
        ([result("a"), result("b", "skipped", "no")], None, ["Nothing failed; 1 skipped"]),
        ([], None, ["migrate found no models"]),
        ([result("a", "skipped", "no")], None, ["migrate skipped every model"]),
        ([result("a", warnings=["hm"])], None, ["Nothing failed; 1 with a warning"]),
        ([result("a").postpone()], None, ["migrate left 1 to do"]),
        ([result("a", "failed"), result("b", "damaged")], None, ["1 failed, 1 damaged"]),
        ([result("a", "failed"), result("a", "failed")], None, ["1 failed"]),
        ([result("a", "failed")], RunError("full"), ["The run did not finish", "1 failed"]),
    ],
)
def test_the_heading_says_how_the_run_went(results, error, findings):
    page = Reading(page_of(("migrate", results), error=error))

    assert page.findings == findings
    assert page.is_green == (findings[0] in ("Nothing failed", "Nothing failed; 1 skipped"))


def test_damage_with_no_revision_is_not_said_to_be_stored():
    page = Reading(page_of(("migrate", [result("a", "damaged", "cut")])))

    assert page.texts(".//p[@class='fate']")[0].startswith("Keep the originals")


def test_causes_differ_by_their_words_and_status_codes():
    def results():
        for number in range(6):
            name, code = f"team {number}/m.onnx", 403 if number < 4 else 503
            yield result(name, "failed", f"s3://b/{name}: HTTP {code} after {number} tries")
            yield result(name, "failed", f"revision 0000{number}-ab{number}f can't be read")

    page = Reading(page_of(("migrate", results())))

    assert page.texts(".//p[@class='cause']") == [
        "revision … can't be read",
        "…: HTTP 403 after … tries",
        "…: HTTP 503 after … tries",
    ]
    assert page.texts(".//li/button") == ["Show 6", "Show 4", "Show 2"]


def test_a_data_files_name_is_blanked_whole():
    files = ([f"{stem}.onnx", f"{stem}.onnx.data"] for stem in "ab")
    results = [result(each[0], "failed", f"{each[1]} is cut", files=each) for each in files]

    assert Reading(page_of(("migrate", results))).texts(".//p[@class='cause']") == ["… is cut"]


def test_endless_causes_share_one_line():
    results = [result("m", "failed", "x" * length) for length in range(1, MOST_CAUSES + 31)]
    page = Reading(page_of(("migrate", results)))

    first, *others = page.texts(".//ul[@class='causes']/li")
    assert (first, len(others)) == ("other causes m and 29 more Show 30", MOST_CAUSES)


def test_a_steady_run_has_a_level_chart_of_bounded_width():
    timeline = Timeline(BEGAN)
    for second in range(8192):
        timeline.add(result("m", bytes=3_000_000, second=second))

    in_bytes, in_models = timeline.charts()
    assert (in_bytes.top, in_models.top) == ("3.0 MB", "1")
    assert [bar.height for bar in in_bytes.bars] == [1] * 64


def test_a_long_report_costs_few_bytes_for_each_model():
    count, fixed = 10_000, len(page_of(("migrate", many_results(100))))
    tracemalloc.start()
    try:
        page = page_of(("migrate", many_results(count)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert len(page) - fixed < 30 * count
    assert peak < 300 * count
