"""One weight against its grid. Each fault is planted in a quantiser that passes without it."""

import ml_dtypes
import numpy as np
import pytest

from tensordrift.metrics.grids import fit
from tensordrift.tensors.quantised import dequantised, on_grid
from tensordrift.tensors.transforms import crop, permute
from tests.dumps import BF16, normal, view_of

# Rows differ in size and have outliers, as trained ones do.
GOLDEN = (0.05 * normal(96, 320) * np.exp(0.4 * normal(96, 320, seed=1) + 0.5 * normal(96, 1, seed=2))).astype("f4")


def quantised(kind, group, zero=None, wider=1.0):
    """Return codes, scales and zero points, with a row a block. `zero` is None, "whole" or "real"."""
    blocks = GOLDEN.reshape(-1, group)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    if "float" in kind:
        most = float(ml_dtypes.finfo(kind).max)
        scales = np.maximum(high, -low) / most * wider
        return np.clip(blocks / scales, -most, most).astype(kind).astype("f4"), scales, 0 * scales
    top = 2 ** int(kind[-1]) - 1
    scales = ((high - low) / top if zero else np.maximum(high, -low) / (top // 2)) * wider
    zeros = {None: 0 * low + top // 2 + 1, "whole": np.rint(-low / scales), "real": -low / scales}[zero]
    return np.clip(np.rint(blocks / scales + zeros), 0, top), scales, zeros


def values(codes, scales, zeros):
    return ((codes - zeros) * scales).reshape(GOLDEN.shape).astype("f4")


def declared(codes, scales, zeros, kind):
    views = map(view_of, (codes.reshape(GOLDEN.shape).astype("f4"), scales, zeros))
    return dequantised(*views, block=(1, codes.shape[1]), kind=kind)


@pytest.mark.parametrize("dtype", ["float32", BF16, "float16"])
@pytest.mark.parametrize(
    ("kind", "group", "zero", "words"),
    [
        ("int8", GOLDEN.size, None, "by tensor"),
        ("int8", 320, None, "by channel"),
        ("int8", 320, "whole", "by channel"),
        ("int8", 32, None, "in groups of 32"),
        ("int4", 320, None, "by channel"),
        ("int4", 32, None, "in groups of 32"),
        ("int4", 64, "whole", "in groups of 64"),
        ("int4", 64, "real", "in groups of 64"),
        ("int4", 128, None, "in groups of 128"),  # they run on from row to row
        ("int3", 32, "whole", "in groups of 32"),
        ("float8_e4m3fn", GOLDEN.size, None, "by tensor"),
        ("float8_e4m3fn", 320, None, "by channel"),
        ("float8_e5m2", 64, None, "in groups of 64"),
    ],
)
def test_recognises_a_grid_and_passes_it(kind, group, zero, words, dtype):
    target = values(*quantised(kind, group, zero)).astype(dtype)
    found = fit(view_of(target), view_of(GOLDEN))
    assert (found.grid, found.grid_declared, found.grid_cause) == (f"{kind} {words}", False, None)
    error = np.linalg.norm(target.astype("f4") - GOLDEN) / np.linalg.norm(GOLDEN)
    assert found.grid_ratio <= 1
    assert 0.5 < error / found.grid_rel_l2 < 1.1


def test_recognises_a_transposed_weight_and_a_plain_cast():
    assert fit(view_of(values(*quantised("int4", 32)).T), view_of(GOLDEN.T)).grid == "int4 in groups of 32"
    found = fit(view_of(GOLDEN.astype(ml_dtypes.float8_e4m3fn).astype("f4")), view_of(GOLDEN))
    assert (found.grid, found.grid_cause) == ("float8_e4m3fn with no scale", None)


@pytest.mark.parametrize("dtype", ["float32", BF16, "float16"])
@pytest.mark.parametrize("size", [0, 0.002, 0.05])
def test_noise_as_small_as_a_grids_lies_on_none(size, dtype):
    assert fit(view_of((GOLDEN * (1 + size * normal(96, 320, seed=3))).astype(dtype)), view_of(GOLDEN)) is None


def one_block(codes, scales, zeros):
    return codes, scales * np.where(np.arange(len(scales))[:, None] == 41, 1.15, 1), zeros


def swapped(codes, scales, zeros):
    return codes.reshape(-1, 2)[:, ::-1].reshape(codes.shape), scales, zeros


FAULTS = {
    "too small": (0.6, lambda *own: own, "clipped"),
    "too large": (1.7, lambda *own: own, "too large"),
    "applied wrongly": (1, lambda codes, scales, zeros: (codes, scales * 1.05, zeros), "1.05"),
    "shifted": (1, lambda codes, scales, zeros: (codes, np.roll(scales, 1), zeros), "other scales"),
    "never loaded": (1, lambda codes, scales, zeros: (codes, 0 * scales + 1, zeros), "other scales"),
    "zeros": (1, lambda codes, scales, zeros: (codes, 0 * scales, zeros), "zeros"),
    "one block": (1, one_block, "other scales"),
    "zero points": (1, lambda codes, scales, zeros: (codes, scales, zeros + 1), "zero points"),
    "nibbles": (1, swapped, "nibbles"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("kind", "group", "zero"), [("int8", 320, None), ("int4", 32, None), ("int4", 64, "whole")])
def test_finds_a_wrong_grid_declared_or_not(kind, group, zero, fault):
    wider, change, words = FAULTS[fault]
    assert fit(declared(*quantised(kind, group, zero), kind), view_of(GOLDEN)).grid_ratio <= 1
    parts = change(*quantised(kind, group, zero, wider))
    found = fit(permute(declared(*parts, kind), (1, 0)), view_of(GOLDEN.T))
    assert found.grid_ratio > 1
    assert words in found.grid_cause
    assert fit(on_grid(view_of(values(*parts)), kind, (1, group)), view_of(GOLDEN)).grid_ratio > 1
    bare = fit(view_of(values(*parts)), view_of(GOLDEN))
    assert bare is None or bare.grid_ratio > 1 or not bare.grid.startswith(("int4", "int8"))


@pytest.mark.parametrize("fault", ["too small", "applied wrongly", "shifted", "never loaded", "one block"])
def test_finds_wrong_scales_of_fp8(fault):
    wider, change, _ = FAULTS[fault]
    assert fit(view_of(values(*change(*quantised("float8_e4m3fn", 320, None, wider)))), view_of(GOLDEN)).grid_ratio > 1


def test_the_codes_of_a_bias_need_not_fill_their_range():
    bias, scale = GOLDEN[0], np.float32(1e-3)
    for factor, passes in (1, True), (1.1, False):
        view = dequantised(view_of(np.rint(bias / scale).astype("i4")), view_of(scale * factor), block=(320,))
        assert (fit(view, view_of(bias)).grid_ratio <= 1) == passes


def test_a_scale_may_be_rounded_to_a_code_of_its_runs_largest():
    golden = GOLDEN.reshape(-1, 8, 32) * np.float32([30, *[1] * 7])[:, None]
    scales = np.abs(golden).max(-1, keepdims=True) / 7
    unit = scales.max(1, keepdims=True) / 63
    scales = np.maximum(np.rint(scales / unit), 1) * unit
    target = np.clip(np.rint(golden / scales), -8, 7) * scales

    def ratio(runs):
        return fit(on_grid(view_of(target), "int4", (1, 1, 32), runs), view_of(golden)).grid_ratio

    assert ratio((8, 63)) <= 1 < ratio(None)
    target[3, 0] *= 1.15
    assert ratio((8, 63)) > 1


def test_no_grid_excuses_a_weight_that_it_has_wrecked():
    golden = GOLDEN.copy()
    golden[0, 0] = 14 * np.sqrt(np.square(GOLDEN).mean()) * 4
    step = golden.max() / 7
    view = dequantised(view_of(np.rint(golden / step)), view_of(step), block=golden.shape, kind="int4")
    assert "little is left" in fit(view, view_of(golden)).grid_cause


def test_a_part_of_a_fused_weight_is_held_to_the_scale_of_the_whole():
    part = (slice(0, 8), slice(0, 320))
    assert np.abs(GOLDEN[part]).max() < 0.6 * np.abs(GOLDEN).max()

    def ratio(wider=1.0, factor=1.0):
        fused = values(*quantised("int8", GOLDEN.size, wider=wider)) * np.float32(factor)
        found = fit(crop(view_of(fused), part), view_of(GOLDEN[part]))
        return found.grid, found.grid_ratio <= 1

    assert ratio() == ("int8 by tensor", True)
    assert ratio(factor=1.1) == ("int8 by tensor", False)
    assert ratio(wider=2)[0] == "int7 by tensor"
