"""Quantised safetensors: real values on a grid, and codes with their scales."""

import ml_dtypes
import numpy as np
import pytest

from tests.dumps import BF16, normal

WEIGHT = normal(192, 256).astype(BF16)
FP8 = ml_dtypes.float8_e4m3fn


def by_channel(largest=127):
    scales = np.abs(WEIGHT.astype("f4")).max(1, keepdims=True) / largest
    return {"w.weight": np.rint(WEIGHT / scales).astype("i1"), "w.weight_scale": scales}


def in_tiles():
    """As DeepSeek-V3 keeps them: a scale for each 128 by 128 elements, or for what is left of them."""
    largest = np.maximum.reduceat(np.maximum.reduceat(np.abs(WEIGHT.astype("f4")), [0, 128], 0), [0, 128], 1)
    scales = largest / 448
    return {"w.weight": (WEIGHT / scales.repeat([128, 64], 0).repeat(128, 1)).astype(FP8), "w.weight_scale_inv": scales}


@pytest.mark.parametrize("quantised", [by_channel(), in_tiles()])
def test_codes_are_held_to_the_golden_with_their_scales(check, quantised):
    found = check(quantised, {"w.weight": WEIGHT})
    assert (found.code, found.rows["w.weight"]["allowance"]) == (0, "grid")
    [name] = quantised.keys() - {"w.weight"}
    wrong = quantised[name].copy()
    wrong[1, 0] *= 1.2
    assert check(quantised | {name: wrong}, {"w.weight": WEIGHT}).rows["w.weight"]["failed_check"] == "grid"
    assert check({"w.weight": quantised["w.weight"]}, {"w.weight": WEIGHT}).code == 1
    assert [*check(quantised | {name: wrong}, quantised).faults] == [name]


def test_fake_quantisation_is_recognised(check):
    def faked(largest=127, shift=0):
        codes, scales = by_channel(largest).values()
        return {"w": (codes * np.roll(scales, shift)).astype(BF16)}

    found = check(faked(), {"w": WEIGHT})
    assert (found.code, "int8 by channel (recognised)" in found.text) == (0, True)
    assert check(faked(shift=1), {"w": WEIGHT}).code == 1
    assert "rules.grids does not list" in check(faked(largest=31), {"w": WEIGHT}).text
