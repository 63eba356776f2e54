import numpy as np
import pytest

from tests.diagnosis.models import linear, write_pair
from tests.dumps import write_npy


def rules(**limits):
    return {"rules": {"overrides": [limits]}}


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({"rel_l2": 0.1}, "pass"),
        ({"rel_l2": 0.01}, "fail"),
        ({"cosine": 0.99}, "pass"),
        ({"cosine": 0.99999999}, "fail"),
        ({"atol": 1.0}, "pass"),
        ({"exact": True}, "fail"),
    ],
)
def test_a_fixed_limit_takes_the_place_of_the_tests(tmp_path, compare, limits, verdict):
    pair = write_pair(tmp_path, {(0, "gradient"): lambda d: d * 1.05})
    assert compare(*pair).verdict == "fail"
    result = compare(*pair, rules(match=f"{linear(0, 'backward')}.output.*", **limits))
    assert result.verdict == verdict
    assert verdict == "pass" or "by the override" in result.first_fault.detail


@pytest.mark.parametrize("atol", [0, 0.004, 0.02])
@pytest.mark.parametrize("rtol", [0.001, 0.006, 0.02])
def test_atol_and_rtol_agree_with_numpy(tmp_path, compare, atol, rtol):
    golden = np.array([0, 1, 100, -np.inf], np.float32)
    target = golden + np.array([0.003, 0.009, 0.5, 0], np.float32)
    sides = write_npy(tmp_path / "t", {"x": target}), write_npy(tmp_path / "g", {"x": golden})
    result = compare(*sides, rules(match="x", atol=atol, rtol=rtol))
    assert result.verdict == ("pass" if np.allclose(target, golden, rtol, atol) else "fail")


def test_a_limit_that_cannot_be_checked_does_not_pass(tmp_path, compare):
    result = compare(*write_pair(tmp_path, mode="statistics"), rules(match="*", cosine=0.9))
    assert result.verdict == "incomplete"
    assert "cannot be checked" in result.problems[0]


def test_an_override_that_matches_nothing_is_noted(tmp_path, compare, sql):
    compare(*write_pair(tmp_path), rules(match="lm_head", exact=True))
    assert "'lm_head' matches no tensor" in sql("SELECT notes FROM runs")[0]["notes"][0]
