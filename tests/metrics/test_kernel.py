import math
import os
import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensordrift.metrics import kernel, sums
from tensordrift.metrics.code_cache import cached
from tensordrift.metrics.derived import metric_columns
from tensordrift.metrics.native import cache_key
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tests.dumps import BF16, normal, view_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")


def metrics(target, golden, chunk=1 << 19):
    t, g = view_of(target), view_of(golden)
    chunks = Chunks.of(t.shape, chunk)
    merged = sums.combine(kernel.measure(t, g, chunks, range(chunks.count)), np.array([0]))
    return {
        name: values[0].item() if defined[0] else None for name, (values, defined) in metric_columns(merged).items()
    }


def reference(target, golden):
    """The definitions, in whole-array float64 NumPy."""
    wide = complex if "c" in (target.dtype.kind, golden.dtype.kind) else float
    t, g = target.ravel().astype(wide), golden.ravel().astype(wide)
    masked = (t == dtypes.lowest(target.dtype.name)) & (g == dtypes.lowest(golden.dtype.name))
    finite = np.isfinite(t) & np.isfinite(g)
    unmatched = int(np.sum(~finite & ~((t == g) | (np.isnan(t) & np.isnan(g)))))
    expected = {"n_masked": masked.sum(), "n_nonfinite_diff": unmatched}
    for side, x in ("target", t), ("golden", g):
        expected |= {f"{side}_nan": np.isnan(x).sum(), f"{side}_inf": (np.isinf(x) & ~np.isnan(x)).sum()}
    kept = finite & ~masked
    t, g = t[kept], g[kept]
    d, n, norm = np.abs(t - g), len(t), np.linalg.norm
    expected |= {"n": n, "n_diff": np.count_nonzero(d) + unmatched}
    expected["rel_l2"] = math.inf if unmatched else norm(d) / norm(g) if d.any() else 0
    if unmatched or t.any() == g.any():
        expected["cosine"] = math.nan if unmatched else np.vdot(g, t).real / norm(t) / norm(g) if t.any() else 1
    else:
        expected["cosine"] = None
    if n:
        r = np.where(g == 0, 0, d / np.abs(g))
        expected |= {"l2_dist": norm(d), "rmse": norm(d) / n**0.5, "max_abs_err": d.max(), "mean_abs_err": d.mean()}
        expected |= {"max_rel_err": r.max(), "mean_rel_err": r.mean(), "sum_rel_err": r.sum()}
        for name, limit in ("within_1e3", 1e-3), ("within_5e3", 5e-3):
            expected[name] = np.mean((d == 0) | (d < limit * np.abs(g)))
        for side, x in ("target", t), ("golden", g):
            x = np.abs(x) if wide is complex else x
            expected |= {f"{side}_{k}": f(x) for k, f in {"min": np.min, "max": np.max, "norm": norm}.items()}
            expected |= {f"{side}_mean": x.mean(), f"{side}_std": x.std()}
    if d.any():
        expected["err_concentration"] = np.sum((d / norm(d)) ** 4)
    if d.any() and g.any():
        expected["err_alignment"] = np.vdot(g, t - g).real / norm(d) / norm(g)
    return expected


def assert_agrees(target, golden, chunk=1 << 19):
    found, expected = metrics(target, golden, chunk), reference(target, golden)
    for name, value in expected.items():
        side, _, statistic = name.partition("_")
        slack = {"cosine": 1e-8, "err_alignment": 1e-6}.get(name, 0)
        if statistic in ("mean", "std") and side in ("target", "golden"):
            slack = 1e-7 * max(abs(expected[f"{side}_min"]), abs(expected[f"{side}_max"]))
        elif side == "within":
            slack = 1.5 / max(expected["n"], 100)  # a ratio on the limit may round either way in float32
        relative = 2e-6 if "rel_err" in name or name == "err_concentration" else 5e-7
        assert found[name] == (None if value is None else pytest.approx(value, relative, slack, nan_ok=True)), name
    if expected["n"]:
        t, g = (complex(x.ravel()[found["worst_index"]].astype(complex)) for x in (target, golden))
        assert abs(t - g) == pytest.approx(found["max_abs_err"], 1e-12, 0)


@settings(max_examples=600)
@given(
    st.tuples(st.sampled_from(dtypes.NAMES), st.sampled_from(dtypes.NAMES))
    | st.tuples(*[st.sampled_from(["bfloat16", "float16", "float32"])] * 2),
    st.sampled_from([(), (0,), (3, 0), (1,), (7,), (3, 70), (2, 5, 33), (4100,), (3, 2049)]),
    st.sampled_from([1, 1, 30, 1e-6, 1e-12, 1e-40, 1e4, 1e20]),
    st.sampled_from([0, 1e-6, 1e-2, 1]),
    st.lists(st.tuples(*[st.sampled_from([math.nan, math.inf, -math.inf, 0, 1])] * 2), max_size=3),
    st.sampled_from([50, 2048, 1 << 19]),
    st.integers(0, 1000),
)
def test_agrees_with_float64_numpy(names, shape, scale, noise, specials, chunk, seed):
    random = np.random.default_rng(seed)
    golden = (random.standard_normal(shape) + 1j * random.standard_normal(shape)) * scale
    pair = np.array([golden * (1 + noise * random.standard_normal(shape)), golden])
    for values in specials if golden.size else ():
        pair.reshape(2, -1)[:, random.integers(golden.size)] = values
    target, golden = (_cast(np.asarray(x), name) for x, name in zip(pair, names, strict=True))
    assert_agrees(target, golden, chunk)


def _cast(values, name):
    dtype = dtypes.to_numpy(name)
    if dtype.kind in "biu":
        values = np.asarray(np.clip(np.abs(np.nan_to_num(values.real)), 0, 127))
    return (values if dtype.kind == "c" else values.real).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_16_bit_number_is_widened_exactly(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    ordinary = every[np.abs(every.astype(np.float32)) < min(1e37, -dtypes.lowest(every.dtype.name))]
    assert metrics(ordinary, ordinary.astype(np.float32))["n_diff"] == 0
    assert metrics(every, every.astype(np.float32))["n_diff"] == 0


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e20, 1e170, 1e300])
def test_squares_neither_overflow_nor_vanish(scale):
    golden = normal(500).astype(np.float64) * scale
    found = metrics(-golden, golden, chunk=64)
    assert (found["rel_l2"], found["cosine"]) == pytest.approx((2, -1))
    assert found["golden_norm"] / scale == pytest.approx(np.linalg.norm(golden / scale))


@pytest.mark.parametrize(("dtype", "base"), [(np.int64, 2**62), (np.int64, -(2**63)), (np.uint64, 2**64 - 200)])
def test_large_integers_are_subtracted_exactly(dtype, base):
    golden = np.array([base, base + 1, base + 2], dtype)
    found = metrics(golden + np.array([0, 1, 100], dtype), golden)
    assert (found["n_diff"], found["max_abs_err"], found["worst_index"]) == (2, 100, 2)


def test_a_small_spread_around_a_large_mean_is_kept():
    values = (1e6 + normal(5000)).astype(np.float32)
    assert metrics(values, values)["target_std"] == pytest.approx(values.astype(float).std(), 1e-9)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, ml_dtypes.float8_e5m2])
def test_masks_are_left_out(dtype):
    golden = normal(4, 100)
    target = golden.astype(dtype)
    target[:, :30], golden[:, :30] = dtypes.lowest(target.dtype.name), np.finfo(np.float32).min
    assert_agrees(target, golden)
    assert metrics(target, golden)["n_masked"] == 120


@pytest.mark.parametrize(
    ("target", "golden", "masked"),
    [
        (np.float16(-np.inf), np.finfo("f4").min, 1),  # a score added to float16's lowest number
        (np.float16(-65472), np.finfo("f4").min, 1),
        (np.float32(dtypes.lowest("bfloat16")), np.finfo("f4").min, 1),  # a bfloat16 mask, widened
        (np.float16(-65504), np.float32(-70000), 0),  # a saturated overflow
        (np.float16(-np.inf), np.float32(-70000), 0),
        (np.float32(0), np.finfo("f4").min, 0),  # masked on one side only
        (np.float32(np.nan), np.finfo("f4").min, 0),
    ],
)
def test_a_cast_mask_is_a_mask_and_an_overflow_is_not(target, golden, masked):
    found = metrics(np.array([target]), np.array([golden]))
    assert (found["n_masked"], found["n_diff"]) == (masked, 1 - masked)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_show_an_error_that_a_massive_row_hides(dtype):
    golden = normal(4, 128).astype(dtype)
    golden[0] *= 1e4
    target = golden.copy()
    target[2] *= 1.5
    found = metrics(target, golden)
    assert found["rel_l2"] < 1e-3
    assert (found["max_row_err"], found["mean_row_err"]) == pytest.approx((0.5, 0.125), 1e-6)


def test_is_right_on_a_plain_cpu_with_no_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "XDG_CACHE_HOME": str(tmp_path / "file"),
        "TMPDIR": str(tmp_path),
    }
    check = (
        "from tests.metrics.test_kernel import *\n"
        "from tensordrift import startup; startup.claim_process()\n"
        "for dtype in BF16, np.float16: assert_agrees(normal(9, 999).astype(dtype), normal(9, 999))"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run([sys.executable, "-c", check], env=environment, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr.partition(". ")[0]) == (
        0,
        "Compiling tensordrift for this CPU",
    ), done.stderr
    assert {path.name.partition("-")[0] for path in tmp_path.glob("*/*.o")} == {"fast", "exact_real"}


def test_machines_of_two_architectures_never_share_machine_code(monkeypatch):
    def key(triple):
        monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
        return cache_key("fast", "generic", "")

    assert key("x86_64-unknown-linux-gnu") == key("x86_64-unknown-linux-gnu") != key("aarch64-unknown-linux-gnu")


def test_damaged_machine_code_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached("key", lambda: b"first") == b"first"
    assert cached("key", lambda: b"second") == b"first"
    [path] = tmp_path.glob("tensordrift/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert cached("key", lambda: b"third") == b"third"


def test_code_is_never_kept_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "~/.cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cached("key", lambda: b"first") == cached("key", lambda: b"second")
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(("mode", "second"), [(0o700, b"first"), (0o777, b"second")])
def test_with_no_home_code_is_kept_in_a_temporary_folder_that_is_ours_alone(tmp_path, monkeypatch, mode, second):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cached("key", lambda: b"first") == b"first"
    (tmp_path / f"tensordrift-{os.getuid()}").chmod(mode)
    assert cached("key", lambda: b"second") == second
