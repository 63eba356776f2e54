import pytest

from tensordrift import InputError
from tests.dumps import normal, write_npy


@pytest.fixture
def tree(tmp_path):
    return lambda name, *places: write_npy(tmp_path / name, {f"{place}/x": normal(9) for place in places})


def places(result):
    rows = result.tensors[result.tensors.status == "identical"]
    return [tuple(map(int, row)) for row in rows[["step", "rank", "golden_step", "golden_rank"]].to_numpy()]


def test_ranks_pair_by_number_and_a_missing_one_is_named(tree, compare):
    result = compare(tree("t", "step0/rank0", "step0/rank1"), tree("g", "step0/rank1", "step0/rank5"))
    assert (result.verdict, places(result)) == ("incomplete", [(0, 1, 0, 1)])
    assert "target is missing rank 5 of step 0" in result.problems[0]
    assert "golden is missing rank 0 of step 0" in result.problems[1]


def test_one_missing_step_among_many_does_not_pass(tree, compare):
    steps = [f"step{number}" for number in range(30)]
    result = compare(tree("t", *steps[:-1]), tree("g", *steps))
    assert (result.verdict, "step 29" in result.problems[0]) == ("incomplete", True)


def test_a_golden_with_no_ranks_serves_every_rank(tree, compare):
    result = compare(tree("t", "step3/rank0", "step3/rank1"), tree("g", "step3"))
    assert (result.verdict, places(result)) == ("pass", [(3, 0, 3, 0), (3, 1, 3, 0)])


def test_a_target_with_no_ranks_is_only_rank_0(tree, compare):
    assert compare(tree("t", "step0"), tree("g", "step0/rank0", "step0/rank1")).verdict == "incomplete"


def test_two_paths_into_steps_and_ranks_pair_whatever_their_numbers(tree, compare):
    target, golden = tree("t", "step1/rank2"), tree("g", "step7/rank0")
    assert places(compare(target / "step1/rank2", golden / "step7/rank0")) == [(1, 2, 7, 0)]
    assert compare(target, golden).verdict == "incomplete"


def test_a_path_into_one_step_chooses_it_on_the_other_side(tree, compare):
    target, golden = tree("t", "step0/rank0", "step1/rank0"), tree("g", "step0/rank0", "step1/rank0")
    for result in compare(target / "step1", golden), compare(target, golden / "step1"):
        assert (result.verdict, places(result)) == ("pass", [(1, 0, 1, 0)])


def test_choosing_steps_and_ranks(tree, compare):
    target, golden = tree("t", "step0/rank0", "step1/rank0"), tree("g", "step0/rank0", "step1/rank0", "step1/rank1")
    result = compare(target, golden, steps=[1], ranks=[0])
    assert (result.verdict, places(result)) == ("pass", [(1, 0, 1, 0)])
    with pytest.raises(InputError, match=r"Neither dump has step 4\. They hold step 0-1"):
        compare(target, golden, steps=[1, 4])
