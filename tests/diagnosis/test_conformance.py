"""The verdicts of msprobe's own dumps. Some are kept in tests/samples, and the others are conformance cases."""

import json

import pytest

from tests.dumps import SAMPLES, unpack_sample

FAULTY = ["md5_fault", "nan_mid_model", "ranks4_allreduce", "statistics_fault", "tensor_fault_bf16", "two_steps"]
HEALTHY = ["debug_points", "shifted_counters", "statistics_ranks2", "tensor_healthy_bf16"]
HEALTHY += [f"{release}_{what}" for release in ("v1_2_1", "v8_3_3") for what in ("modules", "statistics", "tensor")]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folders = unpack_sample("msprobe/verdicts", tmp_path_factory.mktemp("msprobe")), SAMPLES / "msprobe"
    return {path.name: path for folder in folders for path in folder.iterdir()}


@pytest.fixture
def case(kept, request):
    return lambda name: kept.get(name) or request.getfixturevalue("cases") / "msprobe" / name


@pytest.fixture
def run(case, compare):
    return lambda name, **options: compare(case(name) / "target", case(name) / "golden", **options)


@pytest.mark.parametrize("name", FAULTY)
def test_the_planted_fault_is_the_first(case, run, name):
    planted, found = json.loads((case(name) / "case.json").read_text())["fault"], run(name).first_fault
    assert found.op in planted["accept"]
    assert (found.step, found.rank) == (planted["step"], planted["rank"])


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_pass(run, name):
    assert run(name).verdict == "pass"


@pytest.mark.parametrize("name", ["edge_values", "edge_values_statistics"])
def test_edge_values_fail(run, name):
    assert run(name).verdict == "fail"


def test_renamed_modules_need_their_mapping(cases, run):
    assert run("renamed_modules").verdict == "incomplete"
    assert run("renamed_modules", mapping=cases / "msprobe/renamed_modules/cell_mapping.yaml").verdict == "pass"
