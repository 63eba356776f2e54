"""The zoo's sharded pairs: real collectives, in bf16 on a 2 x 2 mesh."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("zoo")
    root = Path(__file__).resolve().parents[3]
    subprocess.run([sys.executable, "-m", "benchmarks.zoo.parallel", folder], check=True, cwd=root, timeout=300)
    return folder


@pytest.mark.parametrize("infer", [False, True], ids=["declared", "auto"])
def test_each_fault_is_found_and_the_healthy_run_passes(zoo, compare, infer):
    pairs = json.loads((zoo / "pairs.json").read_text())
    assert len(pairs) > 1
    for pair in pairs:
        result = compare(zoo / pair["target"], zoo / pair["golden"], shards="auto" if infer else zoo / pair["shards"])
        if truth := pair["fault"]:
            assert (result.first_fault.op in truth["accept"], result.first_fault.rank) == (True, truth["rank"]), result
        else:
            assert result.verdict == "pass", result
