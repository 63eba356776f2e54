"""A large run is judged in slices of ranks, and must come out as if it had been judged at once."""

import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from tensordrift.diagnosis import whole
from tensordrift.pipeline import rejudge
from tensordrift.pipeline.stages import slices
from tensordrift.reports.stored import stored_summary
from tensordrift.store import parquet
from tests.dumps import BF16, forward, normal, write_msprobe
from tests.nightly.sites import Site

SAMPLE = Path(__file__).parents[2] / "data/sample"
GROUP = {"type": "torch.ProcessGroup", "group_ranks": [0, 1, 2]}


@pytest.fixture
def rank_by_rank(monkeypatch):
    def begin():
        monkeypatch.setattr(slices, "MOST_AT_ONCE", 0)
        monkeypatch.setattr(slices, "SLICE_ROWS", 0)

    return begin


def write_run(folder, dtype, wrong=None, steps=2, ranks=(0, 1, 2)):
    """A product on each rank, and their sum. `wrong` is the step and the rank of a product that is scaled."""
    for step in range(steps):
        given = [
            (normal(16, 32, seed=step + rank).astype(dtype), normal(8, 32, seed=9).astype(dtype)) for rank in range(3)
        ]
        parts = [
            x.astype("f4") @ w.astype("f4").T * (1.5 if wrong == (step, at) else 1) for at, (x, w) in enumerate(given)
        ]
        parts = [part.astype(dtype) for part in parts]
        total = sum(part.astype("f4") for part in parts).astype(dtype)
        for rank in ranks:
            ops = {"Functional.linear.0.forward": forward(list(given[rank]), parts[rank])}
            ops["Distributed.all_reduce.0.forward"] = forward([parts[rank], GROUP], total)
            write_msprobe(folder / f"step{step}/rank{rank}", ops)
    return folder


def assert_same(at_once, sliced, store):
    for name in "tensors", "faults":
        pd.testing.assert_frame_equal(*(getattr(each, name).drop(columns="run_id") for each in (at_once, sliced)))
    first, second = (stored_summary(store, each.run_id) for each in (at_once, sliced))
    assert first == replace(second, run_id=first.run_id, seconds=first.seconds)


def test_the_sample_has_one_fault_and_would_have_more_if_ranks_kept_to_themselves(
    compare, store, rank_by_rank, monkeypatch
):
    at_once = compare(SAMPLE / "target", SAMPLE / "golden")
    rank_by_rank()
    assert_same(at_once, compare(SAMPLE / "target", SAMPLE / "golden", config={"resources": {"workers": 2}}), store)
    monkeypatch.setattr(whole.Slice, "largest", lambda self, question, keys, values: values)
    assert len(compare(SAMPLE / "target", SAMPLE / "golden").faults) > len(at_once.faults) == 1


@pytest.mark.parametrize("wrong", [None, (0, 2), (1, 1)])
def test_steps_and_a_noise_run(tmp_path, compare, store, rank_by_rank, wrong):
    sides = write_run(tmp_path / "target", BF16, wrong), write_run(tmp_path / "golden", np.float32)
    noise = write_run(tmp_path / "noise", BF16)
    at_once = compare(*sides, noise_run=noise)
    assert [(fault.step, fault.rank) for fault in at_once.faults.itertuples()] == [wrong] * bool(wrong)
    rank_by_rank()
    assert_same(at_once, compare(*sides, noise_run=noise), store)


@pytest.mark.parametrize("wrong", [None, (1, 1)])
def test_a_stored_run_is_judged_again_in_slices(tmp_path, compare, cli, sql, rank_by_rank, monkeypatch, wrong):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 4)  # so that ranks lie across row groups
    sides = write_run(tmp_path / "target", BF16, wrong), write_run(tmp_path / "golden", np.float32)
    first = compare(*sides, config={"rules": {"overrides": [{"match": "*", "rel_l2": 10}]}})
    (tmp_path / "rules.yaml").write_text("rules: {overrides: []}")
    assert first.verdict == "pass"

    def judged(name):
        assert cli("judge", first.run_id, "--config", tmp_path / "rules.yaml", "--name", name).code == bool(wrong)
        of_run = f"WHERE run_id = (SELECT run_id FROM runs WHERE name = '{name}') ORDER BY step, rank, seq"
        return [sql(f"SELECT * EXCLUDE (run_id) FROM {table} {of_run}") for table in ("tensors", "faults")]

    at_once = judged("whole")
    rank_by_rank()
    monkeypatch.setattr(rejudge, "_judge", None)
    assert judged("sliced") == at_once
    for suffix in "csv", "parquet", "duckdb":
        assert cli("export", "--out", tmp_path / f"out.{suffix}").code == 0
    with duckdb.connect(tmp_path / "out.duckdb") as database:
        exported = [database.sql("FROM tensors").df(), pd.read_csv(tmp_path / "out.csv")]
    for rows in *exported, pd.read_parquet(tmp_path / "out.parquet"):
        assert list(rows["name"]) == [row["name"] for row in at_once[0]]


def test_what_is_lost_on_one_rank_keeps_the_run_from_passing(tmp_path, compare, rank_by_rank):
    rank_by_rank()
    golden = write_run(tmp_path / "golden", np.float32, steps=1)
    target = write_run(tmp_path / "target", BF16, steps=1)
    next(target.glob("step0/rank2/*/*linear*output*")).write_bytes(b"cut")
    result = compare(target, golden)
    assert (result.verdict, "Unreadable" in result.problems[0], "rank 2" in result.problems[0]) == (
        "incomplete",
        True,
        True,
    )
    for side in target, golden:
        shutil.rmtree(side / "step0/rank1")
    assert any("No dump has rank 1" in problem for problem in compare(target, golden).problems)


def test_a_night_has_its_noise_and_its_ops(tmp_path, cli, sql, rank_by_rank):
    rank_by_rank()
    site = Site(tmp_path / "site", cli)
    site.configure(site.job(golden="trusted", done=None, noise_nights=1))
    write_run(site.folder / "trusted", np.float32)
    for night, wrong in enumerate([None, (1, 2)]):
        write_run(site.folder / f"dumps/{night}", BF16, wrong)
        outcome = site.outcome()
    assert (outcome["code"], outcome["first_fault"]["rank"]) == (1, 2)
    assert sql("SELECT op FROM changes") == [{"op": "Functional.linear.0.forward"}]
    assert sql("SELECT count(DISTINCT (step, rank)) AS n FROM tensors WHERE noise_rel_l2 > 0") == [{"n": 6}]
