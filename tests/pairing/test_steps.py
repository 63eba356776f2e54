import re

import numpy as np
import pytest

from tensordrift.errors import InputError
from tests.dumps import normal, write_npy

Q, K, V = normal(32, 6, seed=1), normal(16, 6, seed=2), normal(16, 6, seed=3)  # 4 and 2 heads of width 8
BY_GROUP = np.concatenate([part.reshape(2, -1, 6) for part in (Q, K, V)], axis=1).reshape(-1, 6)
INTERLEAVED = Q[[head * 8 + at for head in range(4) for at in (0, 4, 1, 5, 2, 6, 3, 7)]]


@pytest.fixture
def mapped(tmp_path, compare):
    def call(target, golden, *rules):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        sides = write_npy(folder / "target", target), write_npy(folder / "golden", golden)
        (folder / "mapping.yaml").write_text(f"tensors: [{', '.join(rules)}]")
        return compare(*sides, mapping=folder / "mapping.yaml")

    return call


def rule(step, golden="w"):
    return f"{{target: {{name: w, steps: {{{step}}}}}, golden: {golden}}}"


@pytest.mark.parametrize("sizes", ["[2, 1, 1]", "[32, 16, 16]"])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_fused_tensor_is_split_in_its_own_layout_only(mapped, sizes, groups):
    rules = [rule(f"split: {{axis: 0, sizes: {sizes}, part: {at}, groups: {groups}}}", x) for at, x in enumerate("qkv")]
    fused = {1: np.concatenate([Q, K, V]), 2: BY_GROUP}
    assert mapped({"w": fused[groups]}, {"q": Q, "k": K, "v": V}, *rules).counts == {"identical": 3}
    assert mapped({"w": fused[3 - groups]}, {"q": Q, "k": K, "v": V}, *rules).verdict == "fail"


@pytest.mark.parametrize("axis", [0, -1])
def test_the_rotary_permutation_goes_both_ways(mapped, axis):
    halves, interleaved = ({"w": x.T if axis else x} for x in (Q, INTERLEAVED))
    forth, back = (rule(f"rotary: {{axis: {axis}, head_width: 8, to: {to}}}") for to in ("interleaved", "halves"))
    assert mapped(halves, interleaved, forth).counts == mapped(interleaved, halves, back).counts == {"identical": 1}
    assert mapped(halves, interleaved, back).verdict == "fail"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("split: {axis: 0, sizes: [1, 2], part: 0}", "an axis of 32 cannot be split into parts like [1, 2]"),
        ("split: {axis: 0, sizes: [1, 1], part: 0, groups: 3}", "into 3 groups"),
        ("rotary: {axis: 0, head_width: 6, to: halves}", "whole heads of width 6"),
    ],
)
def test_a_step_that_does_not_fit_never_passes(mapped, step, message):
    result = mapped({"w": Q}, {"w": Q}, rule(step))
    assert result.verdict == "incomplete"
    assert message in result.problems[0]


def test_a_part_that_is_not_there_is_refused(mapped):
    with pytest.raises(InputError, match=re.escape("2 sizes have no part 2")):
        mapped({"w": Q}, {"w": Q}, rule("split: {axis: 0, sizes: [1, 1], part: 2}"))
