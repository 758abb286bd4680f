"""Provoke a fault, paste the page's commands into a shell, and see that they cure it."""

import os
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from onnx import TensorProto, helper

import tensorferry_jobs as jobs
from tensorferry import formats
from tensorferry_jobs.cli import execute
from tensorferry_jobs.cli.commands import tensorferry as program
from tensorferry_jobs.jobs import COMMANDS, function_of
from tensorferry_jobs.report.command import Command
from tensorferry_jobs.report.html import causes, offers
from tensorferry_jobs.report.terminal import parse_duration
from tensorferry_jobs.run.describing import command_of
from tensorferry_jobs.run.options import is_job
from tests.archives import (
    field,
    flip,
    group_of,
    linear_model,
    model_of,
    put,
    put_with_data,
    records_of,
    tree,
)
from tests.jobs.compact.models import as_safetensors, backbone, spoil
from tests.jobs.page.support import (
    Reading,
    export,
    in_a_shell,
    job_file,
    migrate,
    page_of,
    result,
    verify,
    words_of,
)
from tests.lib.formats.glow.dialects import models as glow

MIGRATE, VERIFY = ("migrate", "source", "models.zarr"), ("verify", "models.zarr")
AGAINST_SOURCE = (*VERIFY, "--source", "source")
ODD_NAMES = [
    "it's $(touch made) `touch made`; a&b!.onnx",
    "-[x]*?.onnx",
    "line\nbreak\\ '\x1b[2J.onnx",
    os.fsdecode(b"latin-\xe9 \xe6\xa8\xa1.onnx"),
]


def follow(page, **variables):
    """A shell reads each command. They then run in this process, which is quicker."""
    assert page.commands
    return [execute(words_of(command, **variables)) for command in page.commands]


def revisions(store):
    return len(list(store.glob("commits/**/*.json")))


@pytest.fixture
def few_names(monkeypatch):
    """Two models are then too many to name in a command."""
    for module in (causes, offers):
        monkeypatch.setattr(module, "MOST_NAMES", 1)


def test_odd_names_reach_the_program_as_they_are(run, tmp_path):
    source = tmp_path / "my 'models'"
    for name in ODD_NAMES:
        put(source / name, b"not a model")
    page = run("migrate", source.name, "models.zarr")
    for name in [*ODD_NAMES, "-xyz.onnx"]:  # the last would match, if a name were taken for a glob
        put(source / name, linear_model())

    assert page.remedies == ["Replace the damaged originals"]
    assert [in_a_shell(command) for command in page.commands] == [0]
    assert jobs.restore(tmp_path / "models.zarr", tmp_path / "back").ok
    assert tree(tmp_path / "back") == {name: tree(source)[name] for name in ODD_NAMES}


def test_any_word_survives_the_shell():
    words = (*ODD_NAMES, "", "~", "a b", "\u202e7\xa0", "#", "{a,b}")
    assert words_of(str(Command("forget", words))) == ["forget", "--", *words]


def test_a_job_files_damage_is_cured_in_the_store_and_in_what_was_made_of_it(run, source, tmp_path):
    put(source / "cut.onnx", b"not a model")
    path = job_file(tmp_path, migrate(prefix="team"), verify(), export())
    page = run("run", path)
    put(source / "cut.onnx", linear_model())

    assert follow(page) == [0, 0]
    assert (tmp_path / "out/team/cut.npz").exists()
    assert run("run", path).is_green


def test_damage_in_a_store_is_replaced_before_it_is_exported_again(run, source, tmp_path):
    put(source / "cut.onnx", b"not a model")
    run(*MIGRATE)
    page = run("export", "models.zarr", "out", "--to", "npz")
    put(source / "cut.onnx", linear_model())

    assert follow(page, ORIGINALS=str(source)) == [0, 0]
    assert (tmp_path / "out/cut.npz").exists()


@pytest.mark.parametrize("layout", [(), ("--compact",)])
def test_corrupt_bytes_are_stored_again(run, source, store, layout):
    put(source / "big.safetensors", as_safetensors(backbone()))
    run(*MIGRATE, "--prefix", "team", *layout)
    spoil(store, "team/big.safetensors", "q")
    page, before = run(*AGAINST_SOURCE), revisions(store)

    assert page.remedies == ["Store the originals again"]
    assert follow(page) == [0, 0]
    assert revisions(store) == before + 1
    assert run(*AGAINST_SOURCE).is_green


@pytest.mark.parametrize(
    "command", [(*VERIFY, "--report", "r.jsonl"), VERIFY, ("restore", "models.zarr", "back")]
)
def test_many_corrupt_models_are_passed_by_a_report(run, source, store, few_names, command):
    run(*MIGRATE)
    for name in ("a.onnx", "deep/er/b.onnx"):
        flip(group_of(store, name) / "w/c.0.0", 100)
    page = run(*command)

    with pytest.raises(subprocess.CalledProcessError):  # the page does not know the source
        follow(page)
    assert follow(page, ORIGINALS=str(source)) == [1, 0, 0][-len(page.commands) :]
    assert revisions(store) == 5 + 2
    assert run(*VERIFY).is_green


def test_a_source_that_has_moved_on_is_migrated(run, source):
    run(*MIGRATE)
    put(source / "a.onnx", linear_model(7))
    put(source / "new.onnx", linear_model(8))
    page = run(*AGAINST_SOURCE)

    assert sorted(page.remedies) == ["Migrate what the store lacks", "Store what has changed"]
    assert follow(page) == [0, 0]
    assert run(*AGAINST_SOURCE).is_green


def test_lost_records_are_repaired_or_written_off(run, source, store):
    run(*MIGRATE)
    records_of(store, "a.onnx")[0].unlink()
    flip(records_of(store, "deep/er/b.onnx")[0], 100)
    page = run(*VERIFY)
    assert (page.remedies, follow(page)) == (["Repair the store"], [0])
    assert run(*VERIFY).is_green

    records_of(store, "README.md")[0].unlink()  # so small that it has no copy
    page = run("repair", "models.zarr")
    assert (page.remedies, follow(page)) == (["Find a backup, or write the revisions off"], [0])
    assert run(*VERIFY).is_green


def test_a_second_store_is_completed_or_checked(run, source, tmp_path):
    run(*MIGRATE)
    run("copy", "models.zarr", "second.zarr", "--exclude", "a.onnx")
    comparing = "verify", "second.zarr", "--source", "models.zarr"
    page = run(*comparing)
    assert (page.remedies, follow(page)) == (["Copy what the store lacks"], [0])
    assert run(*comparing).is_green

    flip(group_of(tmp_path / "second.zarr", "a.onnx") / "w/c.0.0", 100)
    page = run(*comparing)
    assert (page.remedies, follow(page)) == (["Find out which store is at fault"], [0, 1])


def link_out(source):
    (source / "link.onnx").symlink_to(put(source.parent / "elsewhere.onnx", linear_model()))
    return MIGRATE


def another_source(source):
    jobs.migrate(shutil.copytree(source, source.parent / "other"), source.parent / "models.zarr")
    return MIGRATE


def in_the_way(source):
    jobs.migrate(source, source.parent / "models.zarr")
    put(source.parent / "back/a.onnx", b"another file")
    return "restore", "models.zarr", "back"


def one_stem(source):
    put(source / "a.pb", linear_model())
    return "export", "source", "out", "--to", "npz"


def text_tensor(source):
    put(source / "a.onnx", model_of(helper.make_tensor("t", TensorProto.STRING, [1], [b"x"])))
    return "export", "source", "out", "--to", "safetensors"


def unknown_field(source):
    put(source / "a.onnx", linear_model().SerializeToString() + field(999, bytes(64)))
    return "scrub", "source", "out"


def lossy_dialect(source):
    square, nodes = glow.reals(3, 3), [glow.node("Add", ["x", "w"], ["y"], axis=-1, broadcast=1)]
    weights = [("w", glow.reals(3))]
    put(source / "a.onnx", glow.model(nodes, {"x": square}, {"y": square}, weights, plain=True))
    return "export", "source", "out", "--to", "onnx"


@pytest.mark.parametrize(
    ("provoke", "flag"),
    [
        (link_out, "--follow-links"),
        (another_source, "--adopt"),
        (in_the_way, "--overwrite"),
        (one_stem, "--keep-suffix"),
        (text_tensor, "--drop-unsupported"),
        (unknown_field, "--drop-unknown"),
        (lossy_dialect, "--assume-defaults"),
    ],
)
def test_a_flag_that_a_cause_names_is_added(run, source, provoke, flag):
    page = run(*provoke(source))

    assert (page.code, page.commands[0].split()[-1]) == (1, flag)
    assert follow(page) == [0]


def test_models_that_clash_are_restored_apart(run, tmp_path):
    for seed, name in enumerate(("one", "two")):
        put_with_data(tmp_path / name, f"{name}.onnx", seed=seed)
        run("migrate", name, "models.zarr")
    page = run("restore", "models.zarr", "back")

    assert page.remedies == ["Restore these to another target"]
    assert follow(page, OTHER_TARGET=str(tmp_path / "apart")) == [0]
    assert tree(tmp_path / "apart") in [tree(tmp_path / name) for name in ("one", "two")]


@pytest.mark.parametrize(
    ("error", "remedy"),
    [(MemoryError, "Give the workers more memory"), (KeyError, "Report a fault in tensorferry")],
)
def test_a_file_whose_reader_failed_is_read_again(run, source, monkeypatch, error, remedy):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(formats, "locate", fail)
        page = run(*MIGRATE, "--include", "a.onnx")

    assert (page.remedies, follow(page)) == ([remedy], [0])
    assert run(*VERIFY).is_green


def test_a_retry_takes_only_the_failures_and_spares_the_report(run, source, tmp_path, few_names):
    run(*MIGRATE)
    for name in ("one", "two"):
        put_with_data(source / name)
    run(*MIGRATE)
    for name in ("one", "two"):
        (source / name / "m.bin").rename(tmp_path / name)
    page = run(*MIGRATE, "--report", "r.jsonl")
    reports = [(tmp_path / name).read_bytes() for name in ("r.jsonl", "page.html")]
    for name in ("one", "two"):
        (tmp_path / name).rename(source / name / "m.bin")
    put(source / "later.onnx", linear_model())

    assert (page.remedies, follow(page)) == (["Put the cause right, and try again"], [0])
    assert not records_of(tmp_path / "models.zarr", "later.onnx")
    assert reports == [(tmp_path / name).read_bytes() for name in ("r.jsonl", "page.html")]


@pytest.mark.parametrize(
    ("job", "arguments", "kept"),
    [
        ("restore", {"include": "a.onnx@1"}, "--include a.onnx@1"),
        ("delete_originals", {"exclude": "x/keep", "yes": True}, "--yes --exclude x/keep"),
        ("prune", {"keep": 2}, "--keep 2"),
    ],
)
def test_a_retry_never_takes_more_than_the_run_did(job, arguments, kept):
    page = Reading(page_of((job, [result("x", "failed", "HTTP 503")]), **arguments))

    assert page.commands[0].endswith(kept)


def test_a_dry_run_offers_the_real_one(run, source, store, tmp_path):
    assert follow(run("run", job_file(tmp_path, migrate()), "--dry-run")) == [0]
    assert follow(run("forget", "models.zarr", "a.onnx")) == [0]
    assert revisions(store) == 4


@pytest.mark.parametrize(
    ("job", "arguments", "cautions"),
    [
        ("prune", {"keep": 1}, ["This deletes"]),
        ("prune", {"grace": "0s"}, ["This deletes", "A --grace under 4 days"]),
        ("delete_originals", {"yes": True}, ["This deletes"]),
        ("restore", {"overwrite": True}, ["This replaces"]),
        ("migrate", {}, []),
    ],
)
def test_a_command_that_destroys_says_so(job, arguments, cautions):
    for page in (
        page_of((job, [result("a").postpone()]), dry_run=True, **arguments),
        page_of((job, [result("a", "failed", "HTTP 503")]), **arguments),
        page_of((job, []), error=KeyboardInterrupt(), **arguments),
    ):
        shown = Reading(page).texts(".//p[@class='caution']")
        assert all(text.startswith(start) for text, start in zip(shown, cautions, strict=True))


def test_a_job_file_that_deletes_says_so(run, source, tmp_path):
    deleting = {"job": "delete-originals", "store": "models.zarr", "source": "source"}
    path = job_file(tmp_path, migrate(), deleting)
    put(path, path.read_bytes() + b"yes = true\n")

    page = run("run", path, "--dry-run")

    assert page.texts(".//p[@class='caution']") == ["This deletes data, and cannot be undone."]


@pytest.mark.parametrize(
    "cause",
    [
        "cannot read /mnt/x--accept-losses: HTTP 503",
        "cannot read /mnt/no--overwrite/x: HTTP 503",
        "tensor 'w; pass --overwrite': HTTP 503",
        'tensor "it\'s `tensorferry repair`": HTTP 503',
    ],
)
def test_a_name_in_a_cause_does_not_choose_the_command(cause):
    page = Reading(page_of(("restore", [result("a", "failed", cause)])))

    assert page.remedies == ["Put the cause right, and try again"]


@pytest.mark.parametrize("most_names", [1, 20])
def test_a_copy_takes_no_more_than_was_compared(run, source, tmp_path, monkeypatch, most_names):
    monkeypatch.setattr(offers, "MOST_NAMES", most_names)
    run(*MIGRATE)
    run("copy", "models.zarr", "second.zarr", "--include", "README.md")
    page = run("verify", "second.zarr", "--source", "models.zarr", "--exclude", "a.onnx")

    assert follow(page) == [0]
    assert revisions(tmp_path / "second.zarr") == 4


@pytest.mark.parametrize("ending", [{"error": KeyboardInterrupt()}, {"dry_run": True}])
def test_a_list_that_the_report_has_replaced_is_not_read_again(ending):
    """It would select too few models, and the run would then pass for a whole one."""
    paths = {"files_from": "/mnt/r.jsonl", "report": "/mnt/r.jsonl"}
    page = Reading(page_of(("migrate", [result("a").postpone()]), **paths, **ending))

    assert '--files-from "${NAMES:?}"' in page.commands[0]


def test_a_stopped_run_offers_itself(run, source, tmp_path):
    page = run("run", job_file(tmp_path, migrate(), verify(include="late.onnx")))
    put(source / "late.onnx", linear_model())

    assert (page.code, follow(page)) == (3, [0])
    assert Reading(tmp_path / "page.html").is_green


def test_a_command_for_a_bucket_works_and_holds_no_credential(run, source, make_bucket, tmp_path):
    bucket = make_bucket("moto")
    secrets = {"key": "key-that-is-private", "secret": "a secret's $value"}
    options = [f"--store-option={key}={value}" for key, value in secrets.items()]
    options.append(f"--store-option=endpoint_url={bucket.endpoint}")
    put(source / "cut.onnx", b"not a model")
    page = run("migrate", "source", f"{bucket.url}/m.zarr", *options, "--include", "cut.onnx")
    put(source / "cut.onnx", linear_model())

    assert not any(word in (tmp_path / "page.html").read_text() for word in ("private", "$value"))
    assert bucket.endpoint in page.texts(".//header/dl")[0]
    variables = {f"STORE_{key.upper()}": value for key, value in secrets.items()}
    assert f"secret={secrets['secret']}" in words_of(page.commands[0], **variables)
    assert follow(page, **variables) == [0]
    assert len(bucket.names("m.zarr/commits/")) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"source": "https://user:hush@host.invalid/models"},
        {"source": "https://host.invalid/m.onnx?X-Amz-Signature=hush"},
        {"store": "az://container/m.zarr?sv=1&sig=hush"},
        {"source_options": {"headers": {"X-Anything": "hush"}}},
        {"store_options": {"endpoint_url": "https://user:hush@host.invalid"}},
        {"store_options": {"client_kwargs": {"region_name": "x", "aws_session_token": "hush"}}},
        {"store_options": {"never_heard_of": "hush", "token": object()}},
        {"files_from": "https://host.invalid/list?token=hush"},
        {"scheduler": "tls://user:hush@host.invalid:8786"},
    ],
)
def test_no_credential_reaches_the_page(arguments):
    page = page_of(("migrate", [result("a", "failed")]), error=KeyError("hush"), **arguments)

    assert b"hush" not in page
    assert ":?}" in Reading(page).commands[0]


def test_a_call_from_python_is_spelled_as_the_command_line_reads_it():
    moment, grace = datetime(2026, 3, 1, tzinfo=UTC), timedelta(days=30)
    given = {"store": "/s", "source": "/o", "target": "/t", "models": ["a"], "to": "npz"}
    given |= {"fsync": False, "types": {"*.bin": "float<2>"}, "inline_below": 64, "keep": 2}
    given |= {"as_of": moment, "grace": grace, "processes": False, "exclude": ["a", "b"]}
    given |= {"store_options": {"anon": True, "client_kwargs": {"region_name": "x"}}}
    expected = given | {"models": ("a",), "exclude": ("a", "b"), "as_of": moment.isoformat()}

    for name in (name for name in COMMANDS if is_job(function_of(name))):
        _, *words = words_of(str(command_of(function_of(name), given)))
        parsed = program.commands[name].make_context(name, words).params
        if "grace" in parsed:
            parsed["grace"] = parse_duration(parsed["grace"])
        assert {key: parsed[key] for key in given if key in parsed} == {
            key: expected[key] for key in given if key in parsed
        }
