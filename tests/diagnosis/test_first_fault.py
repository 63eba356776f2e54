import numpy as np
import pytest

from tests.diagnosis.models import ROOT, changed, linear, network, write_ops, write_pair, write_run
from tests.dumps import BF16, forward, normal, rows_of, write_msprobe

SHUFFLE = np.random.default_rng(0).permutation


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_a_healthy_run_passes(tmp_path, compare, dtype, mode):
    result = compare(*write_pair(tmp_path, dtype=dtype, mode=mode))
    assert result.verdict == "pass"
    assert set(result.counts) <= {"ok", "identical"}


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda y: 2 * y, "scaled", "scaled by 2.00"),
        (lambda y: 1.02 * y, "scaled", "scaled by 1.02"),
        (lambda y: y / 8, "scaled", "1 over the square root of its width, 64"),
        (lambda y: -y, "scaled", "scaled by -1.00"),
        (lambda y: y + 1, "offset", "offset by 1"),
        (lambda y: np.full_like(y, 0.5), "constant", "every element is 0.5"),
        (np.zeros_like, "constant", "every element is 0"),
        (lambda y: np.roll(y, 16, 1), "reordered", "along axis 1"),
        (lambda y: SHUFFLE(y.ravel()).reshape(y.shape), "reordered", "another order"),
        (lambda y: y.T.reshape(y.shape), "transposed", "axes 0 and 1"),
        (changed(np.s_[5], normal(64) / 8), "localised", "index 5 of axis 0"),
        (changed(np.s_[:, 48:56], normal(32, 8)), "localised", "index 48-55 of axis 1"),
        (changed(np.s_[3, 7], 4), "localised", "3 of axis 0, and 7 of axis 1"),
        (changed(np.s_[3, 7], np.nan), "nonfinite", "1 NaN"),
        (changed(..., normal(32, 64, seed=9) / 20), "unexplained", "% off, output "),
        (lambda y: normal(32, 64, seed=9) * y.std(), "unexplained", "% off, output 14"),
    ],
)
def test_a_faulty_output_is_named_with_its_kind(tmp_path, compare, change, kind, words):
    result = compare(*write_pair(tmp_path, {(2, "output"): change}))
    fault = result.first_fault
    assert (result.verdict, fault.op, fault.module, fault.kind) == ("fail", linear(2), ROOT, kind)
    assert words in fault.detail
    assert rows_of(result)[f"{linear(1)}.output.0"].status == "ok"


def test_what_follows_a_fault_inherits_it(tmp_path, compare):
    result = compare(*write_pair(tmp_path, {(1, "output"): lambda y: 2 * y}))
    rows = rows_of(result)
    assert list(result.faults.op) == [linear(1)]
    assert {rows[f"{op}.output.0"].status for op in (linear(2), linear(3), ROOT, linear(0, "backward"))} == {
        "inherited"
    }


def test_a_fault_between_ops_names_the_op_that_receives_it(tmp_path, compare):
    fault = compare(*write_pair(tmp_path, {(2, "gap"): lambda x: x * 1.5})).first_fault
    assert (fault.op, fault.tensor, fault.module) == (linear(2), f"{linear(2)}.input.0", ROOT)
    assert "it comes from code that was not dumped" in fault.detail


@pytest.mark.parametrize(
    ("change", "kind"), [(np.transpose, "transposed"), (changed(..., normal(64, 64) / 400), "parameter")]
)
def test_a_wrong_weight_is_blamed_before_the_output_that_it_spoils(tmp_path, compare, change, kind):
    result = compare(*write_pair(tmp_path, {(1, "weight"): change}))
    assert (result.first_fault.tensor, result.first_fault.kind) == (f"{linear(1)}.parameters.weight", kind)
    assert len(result.faults) == 1


def test_weights_that_all_differ_do_not_excuse_each_other(tmp_path, compare):
    others = {(layer, "weight"): changed(..., normal(64, 64, seed=9) / 200) for layer in range(4)}
    assert compare(*write_pair(tmp_path, others)).first_fault.op == linear(0)


@pytest.mark.parametrize(("drifted", "verdict"), [(range(4), "pass"), ([2], "fail")])
def test_after_updates_weights_may_drift_together(tmp_path, compare, drifted, verdict):
    drift = {(layer, "weight"): changed(..., normal(64, 64, seed=9) / 400) for layer in drifted}
    write_run(tmp_path / "target/step5", BF16, drift)
    write_run(tmp_path / "golden/step5", np.float32)
    assert compare(tmp_path / "target", tmp_path / "golden").verdict == verdict


def test_different_tokens_blame_no_op(tmp_path, compare):
    result = compare(*write_pair(tmp_path, {"tokens": changed(4, 1)}))
    assert (result.verdict, result.first_fault.kind, result.first_fault.op) == ("fail", "inputs_differ", None)
    assert "1 of 32 elements" in result.first_fault.detail
    assert len(result.faults) == 1


def test_an_overflow_is_blamed_where_it_arises(tmp_path, compare):
    large = {(1, "output"): lambda y: y * 1e5}
    target = write_run(tmp_path / "target", np.float16, large)
    result = compare(target, write_run(tmp_path / "golden", np.float32, large))
    assert (result.first_fault.op, result.first_fault.kind) == (linear(1), "nonfinite")


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize("masked", [lambda _: -np.inf, lambda dtype: np.finfo(dtype).min], ids=["inf", "lowest"])
def test_masks_on_both_sides_are_no_fault(tmp_path, compare, masked, mode):
    def side(name, dtype):
        mask = {(1, "output"): lambda y: np.where(np.tri(32, 64), y, masked(dtype))}
        with np.errstate(all="ignore"):
            return write_run(tmp_path / name, dtype, mask, mode)

    assert compare(side("target", np.float16), side("golden", np.float32)).verdict == "pass"


def test_backward_faults_are_found_in_backward_order(tmp_path, compare):
    faults = {(2, "gradient"): lambda d: d * 1.2, (0, "weight_gradient"): lambda d: d * 9}
    result = compare(*write_pair(tmp_path, faults))
    assert list(result.faults.op) == [linear(2, "backward"), linear(0, "parameters_grad")]


def test_gradients_recorded_beside_the_forward_op_come_in_their_turn(tmp_path, compare):
    """As releases 1.2.1 and 8 of msprobe write them."""

    def side(name, dtype, faults=None):
        ops, parents = network(dtype, faults)
        early = [op for layer in range(4) for op in (linear(layer), linear(layer, "parameters_grad"))]
        order = dict.fromkeys([next(iter(ops)), *early, *ops])
        return write_msprobe(tmp_path / name, {op: ops[op] for op in order}, parents=parents)

    faults = {(3, "output"): lambda y: y * 1.1, (0, "weight_gradient"): lambda d: d * 9}
    result = compare(side("target", BF16, faults), side("golden", np.float32))
    assert list(result.faults.op) == [linear(3), linear(0, "parameters_grad")]


@pytest.mark.parametrize(("size", "verdict"), [(1e-12, "pass"), (1e-4, "fail")])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_a_vanishing_gradient_may_be_three_times_off(tmp_path, compare, dtype, size, verdict):
    def sized(factor):
        usual = {(layer, "weight_gradient"): lambda d: d * 1e-2 / d.std() for layer in range(4)}
        return usual | {(1, "weight_gradient"): lambda d: d * factor * size / d.std()}

    target, golden = write_run(tmp_path / "t", dtype, sized(3)), write_run(tmp_path / "g", np.float32, sized(1))
    assert compare(target, golden).verdict == verdict


def test_statistics_show_a_large_fault(tmp_path, compare):
    fault = compare(*write_pair(tmp_path, {(2, "output"): lambda y: y * 1.3}, mode="statistics")).first_fault
    assert fault.op == linear(2)
    assert "the statistics of output.0 differ: norm" in fault.detail


def test_the_first_checksum_that_differs_is_the_fault(tmp_path, compare):
    result = compare(*write_pair(tmp_path, {(2, "output"): changed((0, 0), 1e-4)}, np.float32, "md5"))
    assert list(result.faults.op) == [linear(2)]
    assert compare(*write_pair(tmp_path / "twin", None, np.float32, "md5")).verdict == "pass"


def test_a_noise_run_sets_the_limits(tmp_path, compare_only):
    """A device may be noisier than its dtype says, and a fault may be smaller than the margins."""
    rough = {(1, "output"): changed(..., normal(32, 64, seed=9) / 30)}
    target, golden = write_pair(tmp_path, rough)
    assert compare_only(target, golden).verdict == "fail"
    assert compare_only(target, golden, noise_run=write_run(tmp_path / "rough", BF16, rough)).verdict == "pass"

    slight = write_run(tmp_path / "slight", BF16, {(0, "gradient"): lambda d: d + normal(32, 64) * d.std() / 22})
    assert compare_only(slight, golden).verdict == "pass"
    fault = compare_only(slight, golden, noise_run=write_run(tmp_path / "clean", BF16)).first_fault
    assert fault.op == linear(0, "backward")
    assert "(the noise run is " in fault.detail


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("change", [lambda d: d * 2, np.negative, changed(np.s_[-1], 9)])
def test_a_backward_fault_between_ops_is_not_excused_by_the_gradient_that_it_spoils(tmp_path, compare, dtype, change):
    fault = compare(*write_pair(tmp_path, {(2, "arriving"): change}, dtype)).first_fault
    assert fault.tensor == f"{linear(1, 'backward')}.input.0"


def test_a_gradient_that_only_one_side_has_does_not_pass(tmp_path, compare):
    ops, parents = network(BF16)
    del ops[linear(1, "parameters_grad")]
    result = compare(write_msprobe(tmp_path / "t", ops, parents=parents), write_run(tmp_path / "g", np.float32))
    assert result.verdict == "incomplete"
    assert "frozen parameter" in result.problems[0]


def test_a_noise_run_that_is_far_off_excuses_nothing(tmp_path, compare):
    other = write_run(tmp_path / "other", BF16, {"tokens": np.flip})
    target, golden = write_pair(tmp_path, {(2, "output"): lambda y: y * 2})
    assert compare(target, golden, noise_run=other).verdict != "pass"


def test_the_gain_widens_every_test(tmp_path, compare):
    faults = {(1, "output"): lambda y: y * 1.02, (3, "output"): changed(np.s_[5], normal(64) / 8)}
    pair = write_pair(tmp_path, faults)
    assert compare(*pair).verdict == "fail"
    assert compare(*pair, {"recompute": False, "rules": {"margins": {"gain": 40}}}).verdict == "pass"
    # The bad token's own error is 189 times its rounding. These gains allow 90 and 225.
    assert compare(*pair, {"rules": {"margins": {"gain": 40}}}).first_fault.op == linear(3)
    assert compare(*pair, {"rules": {"margins": {"gain": 100}}}).verdict == "pass"


@pytest.mark.parametrize(("factor", "ignore"), [(1, False), (2, False), (2, True)])
def test_an_unpaired_module_that_made_a_wrong_input_is_named(tmp_path, compare, factor, ignore):
    def ops(dtype, is_target, _):
        x = normal(32, 64).astype(dtype)
        y = np.tanh(x.astype("f4") * (factor if is_target else 1)).astype(dtype)
        ours = {"Module.act.FusedTanh.forward.0": forward([x], y)} if is_target else {}
        later = {f"Module.{at}.Pass.forward.0": forward([y], y) for at in range(12)}
        return {"Module.first.Pass.forward.0": forward([x], x), **ours, **later}

    (mapping := tmp_path / "mapping.yaml").write_text('ignore: ["*FusedTanh*"]')
    result = compare(*write_ops(tmp_path, ops), mapping=mapping if ignore else None)
    assert result.verdict == ("pass" if factor == 1 else "fail")
    assert factor == 1 or "made by Module.act.FusedTanh.forward.0, which was not compared" in result.first_fault.detail
