"""The zoo's kept measurements, judged against their known answers."""

from collections import Counter

import pytest

from benchmarks import zoo_tables

pytestmark = pytest.mark.xdist_group("zoo")

# What the judge is known to get wrong. Remove a line when it is mended; a new one needs a reason in docs/diagnosis.md.
SHORTFALLS = {
    "resnet50/capture-autocast-training": "incomplete",
}


@pytest.fixture(scope="module")
def zoo():
    return list(zoo_tables.read())


def test_faulty_pairs_name_their_op_and_healthy_ones_pass(zoo):
    outcomes = {pair["name"]: zoo_tables.judged(pair, tensors) for pair, tensors in zoo}
    assert {name: outcome for name, outcome in outcomes.items() if outcome not in ("right", "quiet")} == SHORTFALLS
    assert Counter(outcomes.values()) == {"right": 119, "quiet": 94, "incomplete": 1}


def test_the_zoo_shows_what_an_allowance_buys(zoo):
    others = [allowance for allowance in zoo_tables.ALLOWANCES if allowance.__name__ != "near_tie"]
    healthy = [(pair, tensors) for pair, tensors in zoo if not pair["fault"] and "moe" in pair["name"]]
    assert "false alarm" in [zoo_tables.judged(pair, tensors, others) for pair, tensors in healthy]
