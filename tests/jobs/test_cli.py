import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import zarr

from tensorferry import open_store
from tensorferry_jobs.cli import execute
from tensorferry_jobs.cli.commands import tensorferry
from tensorferry_jobs.report import progress
from tensorferry_jobs.report.terminal import parse_size
from tests.archives import linear_model, put, tree, weights
from tests.processes import finish, start


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        code = execute([str(each) for each in arguments])
        return code, *capsys.readouterr()

    return call


def test_a_migration_from_start_to_end(cli, source, store, target, tmp_path):
    code, out, err = cli("migrate", source, store, "--report", tmp_path / "r.jsonl")
    assert (code, err) == (0, "")
    assert out.startswith("migrate: 5 done | 5 models in 6 files, ")
    rows = [json.loads(line) for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    row = next(row for row in rows if row["model"] == "ext/m.onnx")
    assert (row["files"][1], row["format"], row["status"], row["error"]) == (
        "ext/m.bin",
        "onnx",
        "done",
        None,
    )
    assert cli("verify", store, "--source", source, "--quiet") == (0, "", "")
    assert cli("restore", store, target)[0] == 0
    assert tree(target) == tree(source)


def test_exit_codes(cli, source, store, tmp_path):
    put(source / "cut.onnx", b"\x08\x01\x3a\x7f")
    code, out, _ = cli("migrate", source, store, "--quiet")
    assert (code, out.startswith("damaged: cut.onnx: ")) == (1, True)
    assert cli("migrate", source, store)[0] == 0
    for wrong in (
        ["migrate", tmp_path / "typo", store],
        ["migrate", source],
        ["migrate", source, store, "--inline-below", "much"],
        ["migrate", source, store, "--files-from", tmp_path / "typo"],
        ["migrate", "nothing://here", store],
        ["export", source, tmp_path / "out", "--to", "pickle"],
        ["ls", source],
        ["show", store, "a.onxx"],
    ):
        code, out, err = cli(*wrong)
        assert (code, out, "rror: " in err) == (2, "", True), wrong


def test_verify_with_two_places_points_to_its_flag(cli, source, store):
    code, _, err = cli("verify", store, source)
    assert (code, "verify STORE --source SOURCE" in err) == (2, True)
    assert "--source" not in cli("verify", store, "--workers", "many")[2]


def test_ls_lists_models_and_a_models_history(cli, source, store):
    cli("migrate", source, store)
    put(source / "a.onnx", linear_model(7))
    cli("migrate", source, store)
    rows = json.loads(cli("ls", store, "--json")[1])
    assert [(row["model"], row["revisions"]) for row in rows][:2] == [
        ("README.md", 1),
        ("a.onnx", 2),
    ]
    history = json.loads(cli("ls", store, "a.onnx", "--json")[1])
    assert [row["current"] for row in history] == [True, False]
    assert history[0]["time"] > history[1]["time"]
    assert len(cli("ls", store, "--history")[1].splitlines()) == 6


def test_show_gives_the_same_for_a_file_a_folder_and_a_store(cli, source, store):
    cli("migrate", source, store)
    places = [[source / "a.onnx"], [source, "a.onnx"], [store, "a.onnx"]]
    file, folder, stored = (json.loads(cli("show", *place, "--json")[1]) for place in places)
    array = zarr.open_array(store / stored["tensors"][0]["array"], mode="r")
    assert (array[...] == weights(1)).all()
    for tensor in stored["tensors"]:
        assert (tensor.pop("pack"), tensor.pop("base")) == (None, None)
        del tensor["array"]
        tensor["digest"] = None  # only a store has digests
    stored["digests"] = {"a.onnx": None}
    assert file == folder == {key: stored[key] for key in file}
    assert "float32[40, 30]" in cli("show", store, "a.onnx")[1]
    assert len(json.loads(cli("show", source, "--json")[1])) == 3


def test_names_stay_text_in_the_terminal(cli, tmp_path, store):
    name = "\x1b[2Jev\u202eil\r\udc9b.onnx"
    model = linear_model()
    model.graph.initializer[0].name = model.producer_name = "\x1b]0;title\x07"
    put(tmp_path / "in" / name, model)
    put(tmp_path / "in" / f"bad{name}", b"noise")
    commands = [["migrate", tmp_path / "in", store], ["ls", store], ["show", store], ["ls", name]]
    for command in commands:
        _, out, err = cli(*command)
        assert "\\x1b[2J" in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize("name", tensorferry.commands)
def test_each_commands_help_has_an_example(cli, name):
    code, out, _ = cli(name, "--help")
    assert code == 0
    assert f"Example:\n    tensorferry {name} " in out


def test_the_help_lists_every_command_once_in_a_group(cli):
    groups = cli("--help")[1].partition("Move in and out:")[2]
    assert sorted(re.findall(r"^  (\S+)", groups, re.MULTILINE)) == sorted(tensorferry.commands)


def test_help_imports_nothing_heavy():
    script = "from tensorferry_jobs.cli import execute; import sys; execute(['migrate', '-h'])\n"
    script += "sys.exit(' '.join({'numpy', 'dask', 'fsspec', 'rich'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_migrating_imports_neither_onnx_nor_ml_dtypes(source, store):
    script = (
        f"import sys, tensorferry_jobs as j; assert j.migrate(*{[str(source), str(store)]}).ok\n"
    )
    script += "sys.exit(' '.join({'onnx', 'ml_dtypes', 'zarr'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("words", "offered"), [("mi", "migrate"), ("export a b --to np", "npz")])
def test_the_shell_completes_commands_and_options(words, offered):
    asking = {"_TENSORFERRY_COMPLETE": "bash_complete", "COMP_WORDS": f"tensorferry {words}"}
    asking["COMP_CWORD"] = str(len(words.split()))
    assert finish(start(env=os.environ | asking))[1] == f"plain,{offered}\n"


def test_without_a_terminal_progress_is_a_log_line(cli, source, store, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    assert " migrate: " in cli("migrate", source, store)[2]
    assert cli("migrate", source, store, "--force", "--quiet") == (0, "", "")


def test_in_a_terminal_progress_is_a_bar(source, store):
    ours, theirs = pty.openpty()
    process = start("migrate", source, store, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    code, out, _ = finish(process)
    shown = os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert (code, out.startswith("migrate: 5 done")) == (0, True)
    assert b" files" in shown


def test_a_reader_that_stops_early_sees_no_traceback(source, store, cli):
    cli("migrate", source, store)
    reading, writing = os.pipe()
    os.close(reading)
    process = start("ls", store, stdout=writing)
    os.close(writing)
    assert finish(process)[2] == ""


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("64k", 65536), ("64 KiB", 65536), ("1.5MB", 1_500_000)]
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


def test_a_run_outlasts_its_standard_output(source, store):
    put(source / "0.onnx", b"noise")
    with open("/dev/full", "w") as full:
        code, _, err = finish(start("migrate", source, store, stdout=full))
    assert (code, err) == (1, "")
    assert len(list(store.glob("commits/**/*.json"))) == 6


def test_the_report_can_go_down_a_pipe(source, store):
    code, out, _ = finish(start("migrate", source, store, "--quiet", "--report", "/dev/stdout"))
    assert (code, [json.loads(line)["status"] for line in out.splitlines()]) == (0, ["done"] * 5)


def test_the_names_can_come_from_standard_input(source, store):
    process = start("migrate", source, store, "--files-from", "-", stdin=subprocess.PIPE)
    process.stdin.write("a.onnx\n")
    assert finish(process)[0] == 0
    assert list(open_store(store)) == ["a.onnx"]


def test_ls_takes_a_folder_or_a_glob_and_suggests_a_name(cli, source, store):
    cli("migrate", source, store)
    for pattern in ("deep/", "*b.on*"):
        assert cli("ls", store, pattern)[1].split()[3:] == ["deep/er/b.onnx"]
    assert "did you mean 'deep/er/b.onnx'" in cli("ls", store, "B.onnx")[2]


def test_mistakes_that_would_pass_for_success_are_refused(cli, source, store, target, monkeypatch):
    monkeypatch.chdir(source.parent)
    cli("migrate", source, store)
    put(
        source.parent / "job.toml",
        b'[[steps]]\njob = "migrate"\nfrom = "source"\ntarget = "$HOME/s"',
    )
    before = tree(source.parent)
    for command, advice in [
        (["migrate", source, "s3:/bucket/s.zarr"], "did you mean s3://"),
        (["migrate", source, "s3//bucket/s.zarr"], "did you mean s3://"),
        (["run", "job.toml"], "did you mean ${HOME}"),
        (["migrate", store, target], "is a store"),
        (["verify", store, "--report", source / "a.onnx"], "is a model"),
        (["verify", store, "--html", "job.toml"], "or a job file"),
        (["restore", store, target, "--as-of", "2001-01-01"], "no revision is from"),
    ]:
        code, _, err = cli(*command)
        assert (code, advice in err) == (2, True), err
    assert tree(source.parent) == before


@pytest.mark.parametrize(("name", "says_kept"), [("ls", False), ("verify", True)])
def test_only_a_job_says_that_what_it_finished_is_kept(cli, source, store, name, says_kept):
    assert cli("migrate", source, store)[0] == 0
    shutil.rmtree(store / "commits")
    code, _, err = cli(name, store)
    assert (code, "What was finished is kept" in err) == (3, says_kept)
