import os
import pty
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from tensordrift.pipeline import compare as pipeline
from tensordrift.reports import progress
from tests.dumps import normal, write_npy

A = normal(8, 64)


@pytest.fixture
def golden(tmp_path):
    return write_npy(tmp_path / "golden", {"a": A, "b": A})


def test_the_demo_shows_its_fault_on_one_screen(cli):
    output = cli("demo", "--direct")
    assert output.code == 0
    assert "Torch.addmm.3.forward  (step 0, rank 2)" in output.out
    assert len(output.out.splitlines()) <= 24


@pytest.mark.parametrize(
    ("arrays", "code", "verdict"),
    [({"a": A, "b": A}, 0, "pass"), ({"a": A, "b": 2 * A}, 1, "fail"), ({"a": A}, 3, "incomplete")],
)
def test_exit_codes_and_json(tmp_path, golden, cli, in_process, arrays, code, verdict):
    output = cli("compare", write_npy(tmp_path / "target", arrays), golden, "--json", *in_process)
    assert (output.code, output.json["verdict"]) == (code, verdict)
    assert list(output.json) == ["run_id", "verdict", "counts", "first_fault"]
    keys = ["step", "rank", "op", "tensor", "kind", "detail", "known_first"]
    assert list(output.json["first_fault"] or []) == keys * (code == 1)


def test_nothing_in_common_says_so(tmp_path, golden, cli, in_process):
    output = cli("compare", write_npy(tmp_path / "target", {"x": A, "y": A}), golden, *in_process)
    assert (output.code, "no tensor in common" in output.out) == (3, True)


@pytest.mark.parametrize(
    ("target", "flags", "cause"),
    [
        ("absent", [], "absent does not exist"),
        ("empty", [], "is an empty folder"),
        ("notes", [], "holds no dumps"),
        ("notes/a.txt", [], "holds no dumps"),
        ("golden", ["--step", "0", "3"], "Neither dump has step 3"),
        ("golden", ["--step", "x"], "--step"),
        ("golden", ["--frobnicate"], "--frobnicate"),
        ("golden", ["--label", "x"], "KEY=VALUE"),
        ("golden", ["--label", "=x"], "has no key"),
        ("golden", ["--rank"], "--rank requires at least 1"),
        ("golden", ["--noise-run", ""], "--noise-run is empty"),
        ("golden", ["--store="], "--store is empty"),
        ("golden", ["more"], "'more' is one argument too many"),
        ("golden", ["--mapping", "absent.yaml"], "absent.yaml does not exist"),
        ("golden", ["--store", "/dev/null/store"], "Cannot write to the store"),
    ],
)
def test_a_run_that_cannot_go_ahead_gives_one_message(tmp_path, golden, cli, in_process, target, flags, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").touch()
    output = cli("compare", tmp_path / target, golden, *flags, *in_process)
    assert (output.code, output.out) == (2, "")
    assert cause in output.err
    assert len(output.err.splitlines()) == 1


def test_a_bug_of_ours_is_not_reported_as_a_fault(golden, cli, in_process, monkeypatch):
    monkeypatch.setattr(pipeline, "open_run", None)
    output = cli("compare", golden, golden, *in_process)
    assert (output.code, "bug in tensordrift" in output.err) == (4, True)


def test_names_stay_text_in_the_terminal(tmp_path, cli, in_process):
    name = "[red]\x1b[2J:smile:"
    output = cli("compare", write_npy(tmp_path / "t", {name: -A}), write_npy(tmp_path / "g", {name: A}), *in_process)
    assert "[red]\\x1b[2J:smile:" in output.out
    assert "\x1b" not in output.out + cli("sql", "SELECT name FROM tensors").out


def test_progress_is_a_bar_in_a_terminal_and_plain_lines_elsewhere(cli, in_process, monkeypatch):
    sample = Path(__file__).parents[2] / "data/sample/golden"
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    lines = cli("compare", sample, sample, *in_process).err.splitlines()
    assert [line.partition(" after ")[0] for line in lines[1:5]] == [f"Pairing tensors: {n * 25}%" for n in range(1, 5)]
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(theirs, "w") as terminal, redirect_stderr(terminal), progress.terminal_progress("Reading", 4) as advance:
        advance(1)
    drawn = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert ("Reading" in drawn, "25%" in drawn, "after" in drawn) == (True, True, False)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"prefect", "numpy", "duckdb"}),
        (["sql", "FROM runs"], {"prefect", "pandas"}),
        (["demo", "--direct"], {"prefect", "pandas", "torch"}),
    ],
)
def test_commands_import_only_what_they_need(golden, compare, arguments, unwanted):
    compare(golden, golden)
    script = "import sys; from tensordrift.cli.main import run; print(run(sys.argv[1:]), *sys.modules)"
    said = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True).stdout
    code, *modules = said.splitlines()[-1].split()
    assert (code, unwanted & set(modules)) == ("0", set())
