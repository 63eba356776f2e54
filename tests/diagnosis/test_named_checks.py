"""Which check a row failed, and which allowance gave it room, are stored and shown."""

import re
from pathlib import Path

import numpy as np
import pytest

from tensordrift.diagnosis import checks
from tensordrift.diagnosis.allowances import ALLOWANCES
from tensordrift.diagnosis.judge import judge
from tensordrift.diagnosis.updates import reductions
from tensordrift.diagnosis.updates.findings import CHECKS as UPDATE_CHECKS
from tensordrift.settings import load_settings
from tensordrift.store import parquet
from tensordrift.vocabulary import Check
from tests.diagnosis.models import changed, write_ops, write_pair
from tests.dumps import forward, normal, rows_of, write_npy

X = normal(32, 64)


def failed_checks(sql):
    query = "SELECT status, failed_check FROM tensors WHERE status = 'fault' OR failed_check IS NOT NULL GROUP BY ALL"
    return [tuple(row.values()) for row in sql(query)]


@pytest.mark.parametrize(
    ("faults", "mode", "check"),
    [
        ({(2, "output"): lambda y: y + normal(32, 64, seed=9) / 10}, "tensor", "growth"),
        ({(2, "output"): lambda y: y * 1.015}, "tensor", "bias"),
        ({(2, "output"): changed(0, np.inf)}, "tensor", "nonfinite"),
        ({(2, "output"): lambda y: y * 1.5}, "statistics", "statistics"),
        ({(2, "weight"): lambda w: w + normal(64, 64, seed=9) / 100}, "tensor", "parameter"),
        ({"tokens": changed(0, 1)}, "tensor", "exact"),
    ],
)
def test_a_fault_names_its_check(tmp_path, compare_only, faults, mode, check):
    result = compare_only(*write_pair(tmp_path, faults, mode=mode))
    assert rows_of(result)[result.first_fault.tensor].failed_check == check
    assert re.search(rf"\(check: {check}[,)]", result.first_fault.detail)


def test_only_faults_have_a_failed_check(tmp_path, compare_only, sql):
    assert compare_only(*write_pair(tmp_path / "twin"))
    assert failed_checks(sql) == []
    assert compare_only(*write_pair(tmp_path, {(2, "output"): lambda y: y * 2})).counts["inherited"]
    assert failed_checks(sql) == [("fault", "growth")]


def test_a_fixed_limit_and_the_bound_of_loose_files_are_checks_too(tmp_path, compare):
    target, golden = write_npy(tmp_path / "t", {"x": X * 1.01}), write_npy(tmp_path / "g", {"x": X})
    assert list(compare(target, golden).tensors.failed_check) == ["bound"]
    rules = {"rules": {"overrides": [{"match": "x", "rel_l2": 0.001}]}}
    assert list(compare(target, golden, rules).tensors.failed_check) == ["override"]


def difference(factor):
    def ops(dtype, is_target, _):
        a, b = (X + 100).astype(dtype), np.full_like(X, 100).astype(dtype)
        return {"Tensor.__sub__.0.forward": forward([a, b], (a - b) * dtype(factor if is_target else 1))}

    return ops


@pytest.mark.parametrize(("factor", "check"), [(1, None), (4, "growth")])
def test_the_allowance_is_in_the_table_in_inspect_and_in_the_evidence(tmp_path, compare_only, cli, sql, factor, check):
    result, name = compare_only(*write_ops(tmp_path, difference(factor))), "Tensor.__sub__.0.forward.output.0"
    expected = {"name": name, "failed_check": check, "allowance": "cancellation"}
    assert sql("SELECT name, failed_check, allowance FROM tensors WHERE allowance IS NOT NULL") == [expected]
    assert expected.items() <= cli("inspect", name, "--json").json.items()
    shown = " ".join(cli("inspect", name).out.split())
    assert "Allowance cancellation" in shown
    assert ("Failed check growth" in shown) == bool(check)
    assert not check or result.first_fault.detail.endswith("(check: growth, with the wider limit for 'cancellation')")
    assert not check or result.first_fault.detail in shown


def test_a_pass_names_the_allowances_that_it_rests_on(tmp_path, cli):
    command = "compare", *write_ops(tmp_path, difference(1)), "--direct", "--no-recompute"
    assert "harmless cause: cancellation (1 tensor)" in cli(*command).out


def test_a_check_of_pattern_gives_its_own_value_and_limit(tmp_path, compare_only):
    detail = compare_only(*write_pair(tmp_path, {(2, "output"): lambda y: y * 1.015})).first_fault.detail
    value, limit = map(float, re.search(r"check: bias, (.*)% against a limit of (.*)%", detail).groups())
    assert limit < value == 1.5


@pytest.mark.parametrize("is_faulty", [False, True])
def test_only_the_bias_of_a_product_sums_the_gradients_that_arrive(tmp_path, compare, is_faulty):
    def ops(dtype, is_target, _):
        gradient = normal(64, seed=2)[:: -1 if is_target and is_faulty else 1]
        return {
            "Module.a.Scan.forward.0": forward([X.astype(dtype)], X.astype(dtype), decay=X[0].astype(dtype)),
            "Module.a.Scan.parameters_grad.0": {"decay": gradient.astype(dtype)},
            "Module.a.Scan.backward.0": {"input": [(20 * X).astype(dtype)], "output": [(20 * X).astype(dtype)]},
        }

    assert bool(compare(*write_ops(tmp_path, ops))) != is_faulty


def optimizer_step(dtype, is_target, is_faulty):
    """Adam's first step is ±lr whatever the gradient's size, so a gradient near zero moves a bias either way."""
    bias, gradient = np.zeros(256, np.float32), normal(256)
    gradient[:16] = 1e-4 * normal(16, seed=1 + is_target)
    moved = bias - 0.01 * np.sign(gradient) * (30 if is_faulty else 1)
    return {
        "Tensor.addcdiv_.0.forward": forward(
            [each.astype(dtype) for each in (bias, gradient, abs(gradient))], moved.astype(dtype)
        )
    }


def few_elements(dtype, is_target, is_faulty):
    output = normal(4, seed=1) * (1 + is_target * (0.3 if is_faulty else 0.025) * np.array([1, -1, 1, -1]))
    return {"Module.a.Head.forward.0": forward([X.astype(dtype)], output.astype(dtype))}


def near_zero(dtype, is_target, is_faulty):
    residue = normal(32, 64, seed=1 + is_target) * (0.1 if is_faulty else 1e-6)
    return {
        **{f"Module.{at}.Step.forward.0": forward([X.astype(dtype)], (X * at).astype(dtype)) for at in (2, 3)},
        "Module.a.Centre.forward.0": forward([X.astype(dtype)], residue.astype(dtype)),
    }


@pytest.mark.parametrize("make", [optimizer_step, few_elements, near_zero])
def test_an_allowance_is_needed_and_still_finds_a_fault(tmp_path, compare, store, make):
    def compared(is_faulty):
        pair = write_ops(tmp_path / str(is_faulty), lambda dtype, ours, _: make(dtype, ours, ours and is_faulty))
        return compare(*pair)

    healthy = compared(False)
    assert (healthy.verdict, set(healthy.tensors.allowance.dropna())) == ("pass", {make.__name__})
    others = [allowance for allowance in ALLOWANCES if allowance.__name__ != make.__name__]
    assert judge(parquet.read(store, healthy.run_id, "tensors"), load_settings().rules, others).faults
    assert compared(True).verdict == "fail"


def test_the_manual_lists_every_check_and_allowance():
    page = (Path(__file__).parents[2] / "docs/diagnosis.md").read_text()

    def listed(heading):
        section = page.split(f"\n## {heading}\n")[1].split("\n#")[0]
        return set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE))

    functions = (*checks.OF_SIZE, *checks.OF_FORM, *checks.OF_OP, *checks.OF_PATTERN, checks.noise_run)
    assert listed("The checks") == set(Check) == {*UPDATE_CHECKS, *(function.__name__ for function in functions)}
    assert listed("The allowances") == {
        "divergence",
        reductions.NAME,
        *(allowance.__name__ for allowance in ALLOWANCES),
    }
