"""Ops whose error may rightly exceed their inputs', each beside a twin that is a fault."""

import numpy as np
import pytest

from tests.diagnosis.models import first_op, write_ops
from tests.dumps import BF16, forward, normal, write_msprobe

X = normal(32, 64)


@pytest.mark.parametrize(
    ("api", "expected"), [("Tensor.__sub__", "pass"), ("Tensor.__mul__", "Tensor.__mul__.0.forward")]
)
def test_a_difference_keeps_the_absolute_error_of_its_terms(tmp_path, compare, api, expected):
    def ops(dtype, *_):
        a, b = (X + 100).astype(dtype), np.full_like(X, 100).astype(dtype)
        return {f"{api}.0.forward": forward([a, b], a - b)}

    assert first_op(compare(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(1, "pass"), (32, "Module.gate.Router.forward.0")])
def test_a_router_may_flip_at_a_near_tie(tmp_path, compare, tokens, expected):
    def ops(dtype, is_target, _):
        gates = np.eye(4, dtype=dtype)[np.arange(32) % 4]
        gates[:tokens] = np.roll(gates[:tokens], is_target, 1)
        chosen = X[: 8 + is_target].astype(dtype)
        return {
            "Module.gate.Router.forward.0": forward([X.astype(dtype)], gates),
            "Module.experts.0.Linear.forward.0": forward([chosen], chosen * dtype(2)),
        }

    result = compare(*write_ops(tmp_path, ops))
    assert first_op(result) == expected
    assert ("shape_mismatch" in result.counts) == (expected != "pass")


def test_a_shape_that_no_choice_explains_is_a_fault(tmp_path, compare):
    def ops(dtype, is_target, _):
        cut = X[: 8 + is_target].astype(dtype)
        return {
            "Module.a.Crop.forward.0": forward([X.astype(dtype)], cut),
            "Module.b.Neg.forward.0": forward([cut], -cut),
        }

    result = compare(*write_ops(tmp_path, ops))
    assert (list(result.faults.kind), first_op(result)) == (["shape"], "Module.a.Crop.forward.0")
    assert result.counts["shape_mismatch"] == 3


@pytest.mark.parametrize(("kind", "expected"), [("ReLU", "pass"), ("Linear", "Module.a.Linear.backward.0")])
def test_the_gradient_of_a_kink_may_flip(tmp_path, compare_only, kind, expected):
    def ops(dtype, is_target, _):
        arriving = normal(32, 64, seed=1).astype(dtype)
        return {
            f"Module.a.{kind}.forward.0": forward([X.astype(dtype)], np.maximum(X, 0).astype(dtype)),
            f"Module.a.{kind}.backward.0": {"input": [arriving], "output": [arriving * (0.01 * is_target < X)]},
        }

    assert first_op(compare_only(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("api", "expected"), [("Torch.tanh", "pass"), ("Torch.neg", "Torch.pow.0.forward")])
def test_an_overflow_that_is_absorbed_is_only_noted(tmp_path, compare, api, expected):
    for side, dtype in ("target", np.float16), ("golden", np.float32):
        with np.errstate(all="ignore"):
            x = (X * 15).astype(dtype)
            cube = x**3
        result = np.tanh(cube) if api == "Torch.tanh" else -cube
        write_msprobe(
            tmp_path / side, {"Torch.pow.0.forward": forward([x], cube), f"{api}.0.forward": forward([cube], result)}
        )
    assert first_op(compare(tmp_path / "target", tmp_path / "golden")) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "factor", "kind"),
    [
        (1e-6, 1e-5, 1, "argument"),
        (-1, 1, 1, None),
        (-1, 0, -1, "argument"),
        (float(np.finfo(np.float16).min), float(np.finfo(np.float32).min), 1, None),
        (2**-7, 2**-23, 1, None),  # each dtype's epsilon
    ],
)
def test_arguments_that_differ(tmp_path, compare, ours, theirs, factor, kind):
    def ops(dtype, is_target, _):
        output = (X * 3 * (factor if is_target else 1)).astype(dtype)
        return {"Functional.norm.0.forward": forward([X.astype(dtype), ours if is_target else theirs], output)}

    fault = compare(*write_ops(tmp_path, ops)).first_fault
    assert (fault and fault.kind) == kind
    assert not fault or f"input.1 is {ours} against {theirs}" in fault.detail


def rounded_products(folder, bits, layers=range(6)):
    """Float32 throughout, but some products round their operands, as tensor cores do."""

    def cut(values, layer):
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.round(fraction * 2**bits) / 2**bits, exponent) if layer in layers else values

    ops, x = {}, X
    for layer in range(6):
        weight = normal(64, 64, seed=layer + 1) / 8
        ops[f"Module.{layer}.Linear.forward.0"] = forward([x], x := cut(x, layer) @ cut(weight, layer), weight=weight)
    return write_msprobe(folder, ops)


def test_the_working_precision_is_estimated_or_set(tmp_path, compare, sql):
    golden, tf32 = rounded_products(tmp_path / "golden", 24), rounded_products(tmp_path / "tf32", 11)
    assert compare(tf32, golden).verdict == "pass"
    assert "tfloat32" in sql("SELECT notes FROM runs")[0]["notes"][0]
    assert compare(tf32, golden, {"rules": {"precision": "float32"}}).verdict == "fail"
    for layer in 0, 3:
        once = rounded_products(tmp_path / f"once{layer}", 11, [layer])
        assert first_op(compare(once, golden)) == f"Module.{layer}.Linear.forward.0"
        assert compare(once, golden, {"rules": {"precision": "TF32"}}).verdict == "pass"


def test_error_that_creeps_up_without_a_culprit_does_not_pass(tmp_path, compare_only):
    def ops(dtype, is_target, _):
        values = [(X + is_target * normal(32, 64, seed=at + 1) * 0.002 * 2**at).astype(BF16) for at in range(11)]
        return {f"Module.{at}.Step.forward.0": forward([values[at]], values[at + 1]) for at in range(10)}

    result = compare_only(*write_ops(tmp_path, ops))
    assert result.verdict == "incomplete"
    assert "--noise-run" in result.problems[0]


@pytest.mark.parametrize(("kind", "verdict"), [("Attention", "pass"), ("Block", "incomplete")])
def test_a_fused_attention_leaves_its_apis_unpaired(tmp_path, compare, kind, verdict):
    module = f"Module.a.{kind}.forward.0"
    for side, apis in ("target", ["Functional.fused"]), ("golden", ["Torch.matmul", "Functional.softmax"]):
        inner = {f"{api}.0.forward": forward([X], X) for api in apis}
        write_msprobe(tmp_path / side, inner | {module: forward([X], X)}, parents=dict.fromkeys(inner, module))
    assert compare(tmp_path / "target", tmp_path / "golden").verdict == verdict


def test_a_tensor_that_only_shares_its_norm_with_a_sound_one_keeps_its_blame(tmp_path, compare):
    flattened = np.where(X.min() == X, -X, X)
    for side, second in ("target", flattened), ("golden", X):
        write_msprobe(tmp_path / side, {"Torch.add.0.forward": forward([X, second], X)}, mode="statistics")
    assert compare(tmp_path / "target", tmp_path / "golden").verdict == "fail"


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (2, "Module.loss.MSELoss.backward.0")])
def test_the_gradient_of_a_loss_is_checked(tmp_path, compare, factor, expected):
    def ops(dtype, is_target, _):
        x, y = X.astype(dtype), normal(32, 64, seed=1).astype(dtype)
        d = x.astype(np.float32) - y
        gradient = (2 * d / d.size * (factor if is_target else 1)).astype(dtype)
        return {
            "Module.loss.MSELoss.forward.0": forward([x, y], np.array(np.mean(d**2), dtype)),
            "Module.loss.MSELoss.backward.0": {"input": [np.array(1, dtype)], "output": [gradient]},
        }

    assert first_op(compare(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("rows_off", "expected"), [(1, "pass"), (16, "Module.moe.Moe.forward.0")])
def test_one_rerouted_token_does_not_excuse_a_whole_block(tmp_path, compare, rows_off, expected):
    block, expert = "Module.moe.Moe.forward.0", "Module.moe.0.Linear.forward.0"

    def ops(dtype, is_target, _):
        chosen, output = X[: 8 + is_target].astype(dtype), X * 3
        output[: rows_off * is_target] = 3 * normal(32, 64, seed=1)[: rows_off * is_target]
        return {expert: forward([chosen], -chosen), block: forward([X.astype(dtype)], output.astype(dtype))}

    assert first_op(compare(*write_ops(tmp_path, ops, parents={expert: block}))) == expected


@pytest.mark.parametrize("kind", ["Qwen2MoeRMSNorm", "Qwen2MoeMLP"])
def test_a_module_of_a_model_with_experts_does_not_itself_choose(tmp_path, compare, kind):
    def ops(dtype, is_target, _):
        output = X * 3
        output[:is_target] = 0
        return {f"Module.a.{kind}.forward.0": forward([X.astype(dtype)], output.astype(dtype))}

    assert compare(*write_ops(tmp_path, ops)).verdict == "fail"


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.5, "Torch.matmul.0.forward")])
def test_a_product_whose_terms_cancel_keeps_their_error(tmp_path, compare, factor, expected):
    def ops(dtype, is_target, _):
        a, b = X + 20, normal(64, 16, seed=1)
        a, b = a.astype(dtype), (b - b.mean(0)).astype(dtype)
        product = a.astype(np.float32) @ b.astype(np.float32) * (factor if is_target else 1)
        return {"Torch.matmul.0.forward": forward([a, b], product.astype(dtype))}

    assert first_op(compare(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("off", "verdict"), [(0, "pass"), (1e-5, "fail")])
def test_a_rectifier_that_is_mostly_shut_keeps_the_error_of_its_input(tmp_path, compare, off, verdict):
    for side, is_target in ("target", 1), ("golden", 0):
        x = np.where(normal(64, 256) > 1, normal(64, 256) - 1, -20) + is_target * 2.5e-6 * normal(64, 256, seed=1)
        y = np.maximum(x, 0) * (1 + is_target * off * normal(64, 256, seed=2))
        write_msprobe(tmp_path / side, {"Module.a.ReLU.forward.0": forward([x], y)})
    assert compare(tmp_path / "target", tmp_path / "golden").verdict == verdict


@pytest.mark.parametrize(("off", "expected"), [(0.02, "pass"), (0.06, "Module.a.Conv1d.forward.0")])
def test_under_autocast_a_product_rounds_its_factors_itself(tmp_path, compare, off, expected):
    def ops(dtype, is_target, _):
        output = normal(32, 64, seed=2)
        output[5] += is_target * off * normal(64, seed=3)
        return {"Module.a.Conv1d.forward.0": forward([X], output.astype(dtype), weight=normal(32, 32, 1) / 6)}

    assert first_op(compare(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("drifts", "verdict"), [([0.02, 0.03, 0.07], "pass"), ([0, 0, 0.07], "fail")])
def test_norm_layers_that_hardly_move_do_not_condemn_the_matrices(tmp_path, compare, drifts, verdict):
    def ops(dtype, is_target, _):
        records, x = {}, X.astype(dtype)
        for layer, drift in enumerate(drifts):
            gain, bias = (1 + normal(2, 64, seed=layer) / 8).astype(dtype)
            matrix = normal(64, 64, seed=layer) + is_target * drift * normal(64, 64, seed=9)
            records[f"Module.{layer}.Norm.forward.0"] = forward([x], x, weight=gain, bias=bias)
            records[f"Module.{layer}.Mix.forward.0"] = forward([x], x, weight=matrix.astype(dtype))
        return records

    assert compare(*write_ops(tmp_path, ops, places=["step2"])).verdict == verdict


@pytest.mark.parametrize(("off", "expected"), [(0.025, "pass"), (0.1, "Module.a.Linear.forward.0")])
def test_drift_below_one_round_off_still_acts_on_the_output(tmp_path, compare, off, expected):
    def ops(dtype, is_target, _):
        weight = (normal(64, 64, seed=1) + is_target * 0.003 * normal(64, 64, seed=2)) / 8
        output = normal(32, 64, seed=3) + is_target * off * normal(32, 64, seed=4)
        return {
            "Module.a.Linear.forward.0": forward([X.astype(dtype)], output.astype(dtype), weight=weight.astype(dtype))
        }

    assert first_op(compare(*write_ops(tmp_path, ops, places=["step2"]))) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.5, "Module.a.Conv2d.forward.0")])
def test_an_edge_filter_on_a_smooth_image_keeps_the_error_of_its_terms(tmp_path, compare, factor, expected):
    def ops(dtype, is_target, _):
        patches, kernel = (normal(64, 3, 4, 4) + 20).astype(dtype), normal(32, 3, 4, 4, seed=1)
        kernel = (kernel - kernel.mean((1, 2, 3), keepdims=True)).astype(dtype)
        output = np.einsum("pcij,ocij->po", patches.astype(np.float32), kernel.astype(np.float32))
        output *= factor if is_target else 1
        return {"Module.a.Conv2d.forward.0": forward([patches], output.astype(dtype), weight=kernel)}

    assert first_op(compare(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("factor", "verdict"), [(0.5, "pass"), (1e-3, "fail")])
def test_an_underflow_is_called_so(tmp_path, compare, factor, verdict):
    for side, dtype in ("target", np.float16), ("golden", np.float32):
        x, y = (X * 2e-5).astype(dtype), (X * 2e-5 * factor).astype(dtype)
        write_msprobe(tmp_path / side, {"Torch.mul.0.forward": forward([x], y)})
    result = compare(tmp_path / "target", tmp_path / "golden")
    assert result.verdict == verdict
    assert result or "below the normal range of float16" in result.first_fault.detail


@pytest.mark.parametrize(("shape", "verdict"), [((1, 1, 64), "pass"), ((8, 64), "fail")])
def test_a_learnt_token_wanders_as_a_bias_does(tmp_path, compare, shape, verdict):
    def ops(dtype, is_target, _):
        weights = [
            normal(64, 64, seed=1),
            normal(64, 64, seed=2),
            normal(*shape) + is_target * normal(*shape, seed=3) / 30,
        ]
        x = X.astype(dtype)
        return {
            f"Module.{at}.Mix.forward.0": forward([x], x, weight=each.astype(dtype)) for at, each in enumerate(weights)
        }

    assert compare(*write_ops(tmp_path, ops, places=["step1"])).verdict == verdict
