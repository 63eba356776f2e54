"""Float32 files hide the arithmetic behind them. It is recognised, and no fault is taken for it."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from tests.diagnosis.models import first_op
from tests.dumps import BF16, normal, write_npy

X = normal(32, 64)


def rounded(values, dtype):
    return values.astype(dtype).astype(np.float32)


def model(folder, operands=np.float32, results=np.float32, faults=None, layers=4):
    """A file for each module's output. Products round their operands, and every module its result."""
    saved = {}

    def made(name, values):
        saved[name] = rounded((faults or {}).get(name, np.copy)(values), results)
        return saved[name]

    def product(x, seed):
        return rounded(x, operands) @ rounded(normal(64, 64, seed=seed), operands) / 8

    x = made("embed", X)
    for at in range(layers):
        normed = made(f"layers.{at}.input_norm", x / np.sqrt((x**2).mean(1, keepdims=True)))
        x = x + made(f"layers.{at}.attn", product(normed, 2 * at + 1))
        x = made(f"layers.{at}", x + made(f"layers.{at}.mlp", product(np.tanh(x), 2 * at + 2)))
    return write_npy(folder, saved)


def noisy(size):
    return lambda values: values * (1 + size * normal(*values.shape, seed=99))


@pytest.fixture
def golden(tmp_path):
    return model(tmp_path / "golden")


@pytest.mark.parametrize(
    ("operands", "results", "said"),
    [(BF16, BF16, "hold bfloat16 values"), (np.float16, "f4", "float16 or TF32"), (BF16, "f4", "products in bfloat16")],
)
def test_it_is_said_and_a_declared_precision_overrules(tmp_path, compare, cli, golden, operands, results, said):
    twin = model(tmp_path / "twin", operands, results)
    assert compare(twin, golden).verdict == "pass"
    assert said in " ".join(cli("judge").out.split())
    assert compare(twin, golden, {"rules": {"precision": "float32"}}).verdict == "fail"
    faulty = model(tmp_path / "faulty", operands, results, {"layers.2.mlp": noisy(0.1)})
    assert list(compare(faulty, golden).faults.op) == ["layers.2.mlp"]


@pytest.mark.parametrize(("size", "expected"), [(0.002, "pass"), (0.1, "layers.1.attn")])
def test_bfloat16_that_both_sides_widened(tmp_path, compare, size, expected):
    target = model(tmp_path / "t", BF16, BF16, {"layers.1.attn": noisy(size)})
    assert first_op(compare(target, model(tmp_path / "g", BF16, BF16))) == expected


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("layers.0.mlp", noisy(5e-4)),  # a product before it is exact
        ("layers.2.attn", noisy(3e-3)),
        ("layers.0.input_norm", lambda values: values * np.float32(1.0004)),  # a scale is no rounding
        ("layers.0.attn", noisy(4e-3)),  # it fades, and rounding would pile up
    ],
)
def test_a_fault_of_the_size_of_rounding_is_not_taken_for_it(tmp_path, compare, golden, name, fault):
    assert first_op(compare(model(tmp_path / "t", faults={name: fault}), golden)) == name


def test_nothing_coarser_is_assumed(tmp_path, compare, cli, golden):
    target = model(tmp_path / "t", float8_e4m3fn)
    assert compare(target, golden).verdict == "fail"
    assert "set rules.precision" in " ".join(cli("judge").out.split())
    assert compare(target, golden, {"rules": {"precision": "float8_e4m3fn"}}).verdict == "pass"


def test_whole_numbers_are_no_sign_of_16_bits(tmp_path, compare):
    pixels = np.clip(X * 100 + 128, 0, 255)
    target = write_npy(tmp_path / "t", {"image": np.clip(pixels + normal(32, 64, seed=1), 0, 255)})
    assert compare(target, write_npy(tmp_path / "g", {"image": pixels})).verdict == "fail"


@pytest.mark.parametrize(("worst", "verdict"), [(0.1, "pass"), (0.3, "fail")])
def test_gradients_under_autocast(tmp_path, compare, worst, verdict):
    """Those of the products hold bfloat16 values, and those of the norms do not. No forward pass was dumped."""
    sizes = {f"layers.{at}.{part}.weight.grad": 0.04 for at in range(3) for part in ("mlp", "input_norm")}
    sizes["norm.weight.grad"] = worst
    target = {name: rounded(noisy(size)(X), BF16 if "mlp" in name else "f4") for name, size in sizes.items()}
    assert (
        compare(write_npy(tmp_path / "t", target), write_npy(tmp_path / "g", dict.fromkeys(sizes, X))).verdict
        == verdict
    )


@pytest.mark.parametrize(("value", "verdict"), [(0.01, "pass"), (2, "fail")])
def test_a_token_that_a_relu_has_nearly_zeroed(tmp_path, compare, value, verdict):
    def write(name, dtype, value):
        rectified = np.maximum(normal(4096, 64), 0)
        rectified[7] = np.eye(64)[0] * value
        return write_npy(tmp_path / name, {"layer0": rounded(X, dtype), "layer1": rounded(rectified, dtype)})

    assert compare(write("t", BF16, value), write("g", "f4", 0.005)).verdict == verdict
