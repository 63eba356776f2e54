"""Damaged and copied runs, the index, and what goes with a pruned night."""

import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from tensordrift.store import documents, entries, index, missed
from tests.nightly.sites import FIRST, Site
from tests.store.nights import write_night


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def rot(path):
    """Spoil the pages, and leave the footer, the size and the time."""
    before, content = path.stat(), path.read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    path.write_bytes(content[:4] + b"\xff" * (footer - 4) + content[footer:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def loop(path):
    path.unlink()
    path.symlink_to(path.name)  # root would ignore permissions


@pytest.mark.parametrize(
    ("table", "spoil"), [("runs", loop), ("faults", os.unlink), ("tensors", cut), ("op_errors", rot)]
)
def test_a_damaged_run_is_named_and_no_older_one_stands_in(store, cli, table, spoil):
    good, bad = write_night(store, 2, "pass"), write_night(store, 1, "fail")
    assert len(cli("runs", "--json").json) == 2
    backup = shutil.copytree(folder := store / "runs" / bad, store.parent / "backup")
    spoil(folder / f"{table}.parquet")
    query = "SELECT run_id, tensors.rel_l2 FROM op_history JOIN tensors USING (run_id)"
    for output in (cli("sql", query, "--format", "json"), cli("runs", "--json")):
        assert output.code == 0, output.err
        assert [row["run_id"] for row in output.json] == [good]
        assert f"{folder} is left out" in output.err
    for command in (
        ("runs", "latest"),
        ("judge", "gpt"),
        ("report", bad[:18]),
        ("baseline", "accept", "gpt", "--why=a"),
    ):
        output = cli(*command)
        assert (output.code, f"{folder} is left out" in output.err) == (2, True)
    assert cli("runs", good).code == 0
    assert (cli("prune", "--keep-days", 0).out, folder.exists()) == ("Removed 0 runs.\n", True)
    shutil.rmtree(folder)
    shutil.copytree(backup, folder, copy_function=shutil.copyfile)
    assert cli("runs", "latest", "--json").json["run_id"] == bad


@pytest.mark.parametrize("spoilt", ["*.parquet", "[dt]*"])
def test_nights_go_on_and_a_damaged_nights_dump_is_not_new(tmp_path, cli, store, sql, spoilt):
    site = Site(tmp_path / "site", cli)
    site.configure(site.job(noise_nights=1))
    folder = store / "runs" / site.night()["run_id"]
    for path in folder.glob(spoilt):
        cut(path)
    os.utime(site.folder / "dumps/night1/DONE", (1e9 + 1.5,) * 2)
    assert site.outcome()["outcome"] == "no new dump"
    night = site.night({FIRST: 2})
    assert (night["outcome"], f"{folder} is left out" in night["warnings"]) == ("fail", True)
    assert sql("SELECT noise_run_ids FROM night_inputs") == [{"noise_run_ids": []}]


def test_an_older_dump_does_not_hide_a_damaged_failure(tmp_path, cli, store):
    site = Site(tmp_path / "site", cli)
    site.dump()
    cut(store / "runs" / site.night({FIRST: 2})["run_id"] / "runs.parquet")
    shutil.rmtree(site.folder / "dumps/night2")
    assert site.outcome()["outcome"] == "no new dump"


def test_a_copy_is_named_and_adds_no_rows(store, cli):
    run_id = write_night(store, 1, "pass")
    for name in (f"{run_id}.bak", "20990101-000000-abcdef"):
        shutil.copytree(store / "runs" / run_id, store / "runs" / name)
    (store / "runs/notes.txt").touch()
    shutil.copytree(store / "runs" / run_id, store / "runs/not UTF-8 \udcff")
    output = cli("sql", "FROM nights, tensors, runs", "--format", "json")
    assert (len(output.json), output.err.count(f"it holds run {run_id}"), len(output.err.splitlines())) == (1, 2, 2)
    assert cli("runs", "latest").code == 0


def test_a_damaged_decision_never_brings_back_the_baseline_before(tmp_path, cli, store, sql):
    site = Site(tmp_path / "site", cli)
    site.night({FIRST: 2})
    cli("baseline", "accept", "gpt", "--why", "meant")
    [accepted] = store.glob("baselines/*.parquet")
    cli("baseline", "revoke", "gpt", "--why", "a mistake")
    [revoked] = set(store.glob("baselines/*.parquet")) - {accepted}
    shutil.copy(accepted, store / "baselines/copy.parquet")
    cut(revoked)
    night = site.night({FIRST: 2})
    assert (night["outcome"], str(revoked) in night["message"]) == ("error", True)
    assert (cli("prune", "--keep-days", 0).code, len(sql("FROM baselines"))) == (2, 1)


def test_logs_and_missed_nights_are_pruned_with_the_nights(store, cli, sql):
    def log(name):
        documents.write(store, f"reports/logs/{name}.log", name)
        return f"reports/logs/{name}.log"

    documents.write(store, "jobs/gpt/notified.json", "{}")
    for age, name in ((9, log("old")), (8, log("shared")), (7, "jobs/gpt/notified.json"), (5, log("shared"))):
        write_night(store, age, "pass", log=name)
    for job, age in (("gpt", 6), ("gpt", 0), ("stuck", 4), ("stuck", 3)):
        missed.record(store, job, "error", "", None, log(f"{job}{age}"), datetime.now(UTC) - timedelta(age))
    documents.write(store, "missed/cut.json", "{")
    output = cli("prune", "--keep-days", 1)
    assert ("Removed 3 runs" in output.out, "cut.json cannot be read" in output.err) == (True, True)
    assert {path.stem for path in store.glob("reports/logs/*")} == {"shared", "gpt0", "stuck3"}
    assert (len(sql("FROM missed_nights")), documents.read(store, "jobs/gpt/notified.json")) == (2, b"{}")


@pytest.mark.parametrize("is_writable", [True, False])
def test_the_index_spares_reading_and_never_changes_an_answer(store, cli, sql, monkeypatch, is_writable):
    monkeypatch.setattr(index, "SAVED_AFTER", 4)
    monkeypatch.setattr(index, "_NEWEST", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(store.parent / "cache"))
    ids = [write_night(store, 9 - age, "fail" if age > 2 else "pass", captured=f"c{age}") for age in range(6)]
    if not is_writable:
        (store / "index").touch()  # root would ignore permissions
    read, original = [], entries._read
    monkeypatch.setattr(entries, "_read", lambda path, *more: read.append(path.parent.name) or original(path, *more))

    def nights():
        index._latest.clear()  # as in a new process
        read.clear()
        return sql("FROM nights JOIN runs USING (run_id) ORDER BY night")

    first = nights()
    [saved] = store.glob("index/*") if is_writable else store.parent.glob("cache/tensordrift-indexes/*")
    assert (len(first), nights(), read) == (6, first, [])
    rot(saved)
    assert (nights(), set(read)) == (first, set(ids))
    shutil.rmtree(store / "runs" / ids[3])
    cut(store / "runs" / ids[0] / "faults.parquet")
    added = write_night(store, 8.5, "pass")
    assert ([row["run_id"] for row in nights()], set(read)) == ([added, *ids[1:3], *ids[4:]], {added, ids[0]})
    index._latest.clear()
    assert "left out" in cli("runs", ids[0]).err
