"""No limit is wider than the precision and the measured error explain. Each fault here once hid behind one."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2

from tests.diagnosis.models import first_op, write_ops
from tests.dumps import BF16, forward, normal, rows_of, write_msprobe, write_npy, write_safetensors

X = normal(32, 64)


def attention_run(folder, fused, spoilt=False):
    torch = pytest.importorskip("torch")
    from tensordrift import capture

    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (torch.nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            q, k, v = (each(x)[:, None] for each in (self.query, self.key, self.value))
            if fused:
                return x + torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
            return x + ((q @ k.mT / 8 + torch.full((16, 16), -torch.inf).triu(1)).softmax(-1) @ v)[:, 0]

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), Attention(), Attention())
    if spoilt:
        model[0].weight.register_hook(lambda gradient: gradient * (1 + torch.randn_like(gradient) / 100))
    with capture(model, folder):
        model(torch.tensor(X).view(2, 16, 64)).square().sum().backward()
    return folder


def test_a_token_whose_gradient_is_zero_but_for_rounding_excuses_nothing(tmp_path, compare_only):
    golden = attention_run(tmp_path / "golden", fused=True)
    twin = compare_only(attention_run(tmp_path / "twin", fused=False), golden)
    assert (twin.verdict, twin.tensors.max_row_err.max()) == ("pass", 1)  # the first query's
    weights = twin.tensors[twin.tensors.name.str.contains("parameters_grad.0.weight")]
    assert weights.limit_rel_l2.max() < 1e-4
    spoilt = compare_only(attention_run(tmp_path / "spoilt", fused=False, spoilt=True), golden)
    assert spoilt.first_fault.tensor == "Module.0.Linear.parameters_grad.0.weight"


def test_a_bias_gradient_that_should_be_zero_may_not_be_large(tmp_path, compare_only):
    """Its terms cancel, as they do for an attention's keys."""

    def write(name, residue):
        arriving = X - X.mean(0)
        ops = {f"Module.{at}.Linear.forward.0": forward([X], X, weight=np.eye(64, dtype="f4")) for at in "ab"}
        ops["Module.b.Linear.parameters_grad.0"] = {"weight": X.T @ arriving, "bias": residue.astype("f4")}
        ops["Module.b.Linear.backward.0"] = {"input": [arriving], "output": [arriving]}
        ops["Module.a.Linear.parameters_grad.0"] = {"weight": X.T @ arriving}
        return write_msprobe(tmp_path / name, ops)

    golden = write("golden", normal(64, seed=1) * 1e-6)
    assert compare_only(write("twin", normal(64, seed=2) * 1e-6), golden).verdict == "pass"
    assert first_op(compare_only(write("wrong", normal(64, seed=2)), golden)) == "Module.b.Linear.parameters_grad.0"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_the_gradient_of_a_mean_does_not_cancel(tmp_path, compare_only, factor, verdict):
    def ops(dtype, is_target, _):
        x, arriving = (X * 100).astype(dtype), normal(32, 1, seed=1).astype(dtype)
        spread = np.broadcast_to(arriving / 64 * (factor if is_target else 1), X.shape).astype(dtype)
        return {
            "Tensor.mean.0.forward": forward([x], x.astype("f4").mean(1, keepdims=True).astype(dtype)),
            "Tensor.mean.0.backward": {"input": [arriving], "output": [spread]},
        }

    assert compare_only(*write_ops(tmp_path, ops)).verdict == verdict


def padded(logits, fill, dtype):
    return np.concatenate([logits, np.full((len(logits), 10), fill)], 1).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("fill", [-1e9, -1e4, -1e3, -1e30, 5e4, 1e20])
def test_the_values_beside_a_shared_fill_are_judged(tmp_path, compare, cli, dtype, fill):
    def write(name, logits, dtype):
        return write_safetensors(tmp_path / f"{name}.safetensors", {"logits": padded(logits, fill, dtype)})

    golden = write("golden", X, np.float32)
    twin = compare(write("twin", X * (1 + 1e-7), dtype), golden)
    assert (twin.verdict, rows_of(twin)["logits"].n_masked) == ("pass", 320)
    unrelated = compare(write("unrelated", normal(32, 64, seed=1), dtype), golden)
    assert (unrelated.verdict, rows_of(unrelated)["logits"].rel_l2) == ("fail", pytest.approx(1.41, rel=0.05))
    assert all(element["index"][1] < 64 for element in cli("inspect", "logits", "--json").json["worst"])


def test_a_huge_value_that_the_sides_do_not_share_is_a_fault(tmp_path, compare):
    target, golden = (write_npy(tmp_path / f"{k}", {"x": padded(X, 1e6 * k, "f4")}) for k in (1.001, 1))
    assert compare(target, golden).verdict == "fail"


def test_a_fill_that_takes_whole_chunks(tmp_path, compare):
    def write(name, rows):
        return write_npy(tmp_path / name, {"x": np.concatenate([rows, np.full((20_000, 64), -1e9, "f4")])})

    assert compare(write("twin", X * np.float32(1 + 1e-7)), write("golden", X)).verdict == "pass"
    assert compare(write("wrong", X[::-1]), tmp_path / "golden").verdict == "fail"


@pytest.mark.parametrize(("factor", "op"), [(1, "pass"), (1.1, "Module.scores.Scores.forward.0")])
def test_scores_beside_an_added_mask_are_blamed_themselves(tmp_path, compare_only, factor, op):
    def ops(dtype, is_target, _):
        scores = (X * (factor if is_target else 1) + np.triu(np.full_like(X, -1e4), 1)).astype(dtype)
        return {"Module.scores.Scores.forward.0": forward([X.astype(dtype)], scores)}

    assert first_op(compare_only(*write_ops(tmp_path, ops))) == op


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize(
    ("dtype", "top", "verdict"), [(BF16, 250, "pass"), (BF16, 301, "fail"), (np.float16, 50_001, "fail")]
)
def test_ids_that_a_narrow_float_cannot_hold(tmp_path, compare_only, mode, dtype, top, verdict):
    def write(name, x, ids):
        ops = {"Module.a.A.forward.0": forward([x], x), "Module.b.Positions.forward.0": forward([x], ids)}
        return write_msprobe(tmp_path / name, ops, mode=mode)

    ids = np.arange(top + 1)
    assert compare_only(write("t", X.astype(BF16), ids.astype(dtype)), write("g", X, ids)).verdict == verdict


@pytest.mark.parametrize("names", [["x"], ["layer0", "layer1", "layer2"]], ids=["alone", "in order"])
@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2])
def test_fp8_is_held_to_the_rounding_of_its_values(tmp_path, compare, names, dtype):
    def verdict(name, last):
        arrays = dict.fromkeys(names, (X * 1.01).astype(dtype)) | {names[-1]: last.astype(dtype)}
        config = {"raw_files": [{"match": "*.npy", "side": "target", "dtype": np.dtype(dtype).name}]}
        target = write_npy(tmp_path / name, {key: array.view("V1") for key, array in arrays.items()})
        return compare(target, write_npy(tmp_path / "golden", dict.fromkeys(names, X)), config).verdict

    assert verdict("twin", X + normal(32, 64, seed=1) / 50) == "pass"
    assert verdict("zeroed", X * (np.arange(64) % 4 > 0)) == "fail"


@pytest.mark.parametrize(("size", "verdict"), [(0.1, "pass"), (0.9, "incomplete")])
def test_a_noise_run_does_not_excuse_error_too_large_to_judge(tmp_path, compare, size, verdict):
    def write(name, times, seed):
        return write_npy(tmp_path / name, {"a": X, "b": X, "c": X + times * size * normal(32, 64, seed=seed)})

    assert compare(write("t", 2.7, 1), write("g", 0, 0), noise_run=write("n", 1, 2)).verdict == verdict


@pytest.mark.parametrize(("times", "verdict"), [(2.8, "pass"), (3.5, "fail")])
def test_nothing_under_the_margin_of_a_noise_run_is_a_fault(tmp_path, compare_only, times, verdict):
    """Not even a scale, which is found at that size with no noise run."""

    def write(name, last, dtype=BF16):
        arrays = {"layer0": X, "layer1": last}
        return write_safetensors(tmp_path / f"{name}.safetensors", {k: v.astype(dtype) for k, v in arrays.items()})

    target, golden = write("t", X * (1 + times / 50)), write("g", X, np.float32)
    assert compare_only(target, golden).verdict == "fail"
    assert compare_only(target, golden, noise_run=write("n", X + normal(32, 64, seed=9) / 50)).verdict == verdict


def test_the_evidence_says_from_which_position_on_the_error_leaps(tmp_path, compare):
    golden, error = normal(2, 96, 64), normal(2, 96, 64, seed=1) * np.where(np.arange(96) < 48, 0.01, 0.3)[:, None]
    target = write_safetensors(tmp_path / "t.safetensors", {"x": (golden + error).astype(BF16)})
    fault = compare(target, write_safetensors(tmp_path / "g.safetensors", {"x": golden})).first_fault
    assert "from index 48 on, along axis 1" in fault.detail
