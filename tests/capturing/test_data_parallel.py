"""Unmodified DDP and FSDP2 on two gloo ranks with samples of their own, against one process with the whole batch."""

import re
import shutil
from pathlib import Path
from shutil import ignore_patterns

import pytest

pytest.importorskip("torch")

from tests.capturing.decoder import Decoder, generate, padded, run, train
from tests.capturing.ranks import two_ranks
from tests.manual.test_docs import JOBS, blocks
from tests.manual.test_jobs import follow  # noqa: F401

pytestmark = pytest.mark.xdist_group("data-parallel captures")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data_parallel")
    (folder / "job.py").write_text(blocks(JOBS["parallel"], "python")[0])
    with two_ranks("data_parallel", folder):
        train(folder / "whole", Decoder(), [range(4)])
        train(folder / "whole_unrecorded", Decoder(), [range(4)], recorded=False)
        run(folder / "forced", padded(generate(folder / "decoded", Decoder())))
    return folder


@pytest.mark.parametrize(
    ("target", "golden"),
    [
        *((f"{kind}_{dtype}", "whole") for kind in ("ddp", "fsdp") for dtype in ("float32", "bfloat16")),
        ("whole", "ddp_float32"),
        ("unrecorded", "whole_unrecorded"),
        ("tp", "forced"),
    ],
)
def test_a_healthy_run_passes_with_everything_paired(dumps, compare, target, golden):
    result = compare(dumps / target, dumps / golden)
    assert (result.verdict, set(result.counts) - {"identical", "ok", "skipped"}) == ("pass", set()), result


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("unsynced", "gradients were not reduced over the ranks"),
        ("means", "a mean of means over unequal parts"),
        ("twice", "twice, as in row 0 of rank 0 and in row 0 of rank 1; no rank of the target took 1"),
        ("same", "all 2 ranks of the target took the same samples"),
        ("clipped_by_rank", "gradients were clipped by rank"),
    ],
)
def test_a_fault_of_data_parallelism_is_named_once(dumps, compare, target, words):
    [detail] = compare(dumps / target, dumps / "whole").faults.detail
    assert words in detail


@pytest.mark.parametrize(("target", "golden"), [("scaled", "whole"), ("tp_scaled", "forced")])
def test_sql_says_which_rank_is_worst(dumps, compare, sql, target, golden):
    fault = compare(dumps / target, dumps / golden).first_fault
    assert ("layers.1.mlp" in fault.op, fault.rank) == (True, 1), fault
    name = (
        "Module.layers.1.mlp.down_proj.Linear.forward.0.output.0"
        if target == "scaled"
        else "Module.layers.1.mlp.up_proj.Linear.forward.0.output.0"
    )
    right, wrong = sql(f"SELECT rel_l2 FROM rank_errors WHERE step = 0 AND name = '{name}' ORDER BY rank")
    assert right["rel_l2"] < 1e-5 < 5e-4 < wrong["rel_l2"]


def test_one_unreduced_gradient_is_blamed_though_clipping_scales_all(dumps, compare):
    [fault] = compare(dumps / "one_unreduced", dumps / "whole").faults.itertuples()
    assert (fault.op.split(".Linear")[0], "not reduced" in fault.detail) == ("Module.layers.1.mlp.up_proj", True)


def test_a_finding_about_samples_can_be_inspected(dumps, compare, cli):
    fault = compare(dumps / "twice", dumps / "whole").first_fault
    assert "twice" in cli("inspect", fault.tensor).out


def test_a_host_that_was_not_copied_is_missed(dumps, compare, cli, tmp_path):
    runs = []
    for rank in 0, 1:
        host = shutil.copytree(dumps / "ddp_float32", tmp_path / f"{rank}", ignore=ignore_patterns(f"rank{1 - rank}"))
        runs.append(compare(host, host))
        assert (runs[-1].verdict, f"had rank {1 - rank}," in runs[-1].problems[0]) == ("incomplete", True)
        assert compare(host, host, ranks=[rank]).verdict == "pass"
    assert cli("merge", *(run.run_id for run in runs), "--direct").code == 0
    alone = compare(dumps / "whole", dumps / "reference")
    assert (alone.verdict, any("only rank 0 of a job of 2" in note for note in alone.notes)) == ("pass", True)


def test_the_manual_s_parallel_job(dumps, follow):  # noqa: F811
    follow("parallel", dumps / "healthy_job", faulty=False)
    follow("parallel", dumps / "faulty_job", faulty=True)


def test_the_manual_s_recipes_answer(dumps, compare_only, sql):
    compare_only(dumps / "scaled", dumps / "whole", steps=0)
    manual = (Path(__file__).parents[2] / "docs/sql.md").read_text()
    ranks, tokens = map(sql, re.findall(r"```sql\n([^`]*FROM (?:tokens|rank_errors)[^`]*)```", manual))
    assert ([row["rank"] for row in ranks], tokens[0]["sequence"] in (1, 3)) == ([1, 0], True)
