import math

import numpy as np
import pytest

import tensordrift
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import open_run
from tensordrift.pipeline.stages.discover import discover
from tensordrift.pipeline.stages.pair import pair
from tensordrift.pipeline.stages.split import split
from tensordrift.runtime import budget
from tensordrift.runtime.batches import Batch, in_step
from tensordrift.settings import load_settings
from tests.dumps import normal, write_npy


@pytest.fixture
def sides(tmp_path):
    golden = {"big": normal(3000, 1000), **{f"small_{chr(97 + n)}": normal(50, seed=n) for n in range(12)}}
    target = {name: array.astype(np.float16) for name, array in golden.items()}
    target["big"][2900, 5] += 3
    return write_npy(tmp_path / "t", target), write_npy(tmp_path / "g", golden)


def test_small_tensors_are_packed_and_a_big_one_is_spread(sides):
    with open_run(Request.of(*sides, config={"resources": {"workers": 0, "memory_mb": 8}})) as run:
        batches = split(run, pair(run, discover(run)))
        jobs = [batch.pieces()["job"].tolist() for batch in batches]
    assert sum(0 in batch for batch in jobs) == 3
    assert max(map(len, jobs)) > 5
    assert max(batch.bytes for batch in batches) <= 8 << 20
    assert sum(batch.bytes for batch in batches) == 6 * (3_000_000 + 12 * 50)


def test_results_do_not_depend_on_workers_or_memory(sides, compare):
    alone = compare(*sides).tensors.drop(columns="run_id")
    spread = tensordrift.compare(*sides, config={"resources": {"workers": 2, "memory_mb": 8}}).tensors
    assert alone.equals(spread.drop(columns="run_id"))
    assert alone.worst_index[0] == 2_900_005


def test_memory_limits_the_workers():
    resources = load_settings({"resources": {"memory_mb": 300}}).resources
    assert budget.budget_for(resources).workers == 1


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/job/task", {"job/task/memory.max": "max", "job/memory.max": "1000"}, 1000),
        ("0::/", {"memory.max": "2000\n"}, 2000),
        ("5:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {}, math.inf),
    ],
)
def test_the_lowest_cgroup_limit_counts(tmp_path, membership, files, limit):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert budget.cgroup_limit(tmp_path, membership) == limit


def test_later_stages_follow_the_first_through_the_dumps(tmp_path):
    def stage(name, *sizes):
        return [Batch(tmp_path / name, f"{name}{at}", size) for at, size in enumerate(sizes)]

    order = in_step([stage("read", 9, 9, 9), stage("ops", 20, 20, 20), [], stage("rest", 0)])
    assert " ".join(batch.name for batch in order) == "read0 ops0 read1 ops1 rest0 read2 ops2"
