"""What dumps of statistics show of other machines and releases, and the faults that are still found beside that."""

import numpy as np
import pytest

from tests.diagnosis.models import first_op
from tests.dumps import forward, normal, rows_of, write_msprobe


def write_sides(folder, make, mode="statistics", steps=1):
    for side in "target", "golden":
        for step in range(steps):
            write_msprobe(folder / side / f"step{step}/rank0", make(side == "target", step), mode=mode)
    return folder / "target", folder / "golden"


def leaf(size, norm, scale=1.0):
    described = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [size]}
    return described | {"Max": 5 * scale, "Min": -5 * scale, "Mean": 0.0, "Norm": float(norm) * scale}


def chain(leaves):
    return {f"Torch.neg.{at}.forward": forward([leaves[at]], leaves[at + 1]) for at in range(len(leaves) - 1)}


@pytest.mark.parametrize("scale", [1, 1.0005])
@pytest.mark.parametrize("kind", ["normal", "constant", "strided"])
def test_the_norm_of_a_large_tensor_as_a_cpu_sums_it(tmp_path, compare, kind, scale):
    torch = pytest.importorskip("torch")
    x = torch.randn(1 << 23, generator=torch.Generator().manual_seed(0))
    x = {"normal": x, "constant": torch.full_like(x, 1.1), "strided": x[::2]}[kind]

    def ops(is_target, _):
        norm = x.double().norm() if is_target else torch.norm(x)
        return chain([leaf(len(x), norm, scale if is_target and at > 2 else 1.0) for at in range(6)])

    assert first_op(compare(*write_sides(tmp_path, ops))) == ("pass" if scale == 1 else "Torch.neg.2.forward")


@pytest.mark.parametrize(
    ("others", "lost", "found"), [(0, 0, False), (0, 0.001, True), (0.002, 0.001, False), (0.002, 0.1, True)]
)
def test_a_norm_alone_is_held_tightly_where_both_sides_sum_alike(tmp_path, compare, others, lost, found):
    """Some rows were zeroed, which leaves the extremes as they were."""

    def ops(is_target, _):
        return chain([leaf(1 << 25, 5000 * (1 - is_target * (others + lost * (at == 5)))) for at in range(6)])

    assert first_op(compare(*write_sides(tmp_path, ops))) == ("Torch.neg.4.forward" if found else "pass")


def tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def network(change):
    """Ten layers. `change(layer, x, weight)` gives the target's product."""

    def ops(is_target, _):
        x, records = normal(64, 64), {}
        for layer in range(10):
            weight = normal(64, 64, seed=1 + layer) / 6
            y = change(layer, x, weight) if is_target else x @ weight
            records[f"Torch.matmul.{layer}.forward"] = forward([x, weight], y)
            records[f"Torch.relu.{layer}.forward"] = forward([y], x := np.maximum(y, 0))
        return records

    return ops


@pytest.mark.parametrize(
    ("change", "right"),
    [
        (lambda at, x, w: tf32(x) @ tf32(w), None),
        (lambda at, x, w: tf32(x) @ tf32(w) if at else x @ w, None),
        (lambda at, x, w: tf32(x) @ tf32(w) * np.float32(1.03 if at == 6 else 1), 6),
        (lambda at, x, w: x @ w * np.float32(1.0002 if at == 0 else 1), 0),
        (lambda at, x, w: tf32(x) @ tf32(w) if at == 5 else x @ w, 5),
        (lambda at, x, w: x @ w + normal(64, 64, seed=99) * np.float32(0.03 if at == 0 else 0), 0),
    ],
    ids=["tf32", "first_exact", "fault_in_tf32", "small_scale", "one_late_product", "larger_noise"],
)
def test_tf32_is_told_from_a_fault_by_the_extremes(tmp_path, compare, sql, change, right):
    pair = write_sides(tmp_path, network(change))
    assert first_op(compare(*pair)) == ("pass" if right is None else f"Torch.matmul.{right}.forward")
    assert any("tfloat32" in note for note in sql("SELECT notes FROM runs")[0]["notes"]) == (right in (None, 6))


def test_a_declared_precision_overrules_what_the_extremes_show(tmp_path, compare):
    pair = write_sides(tmp_path, network(lambda at, x, w: tf32(x) @ tf32(w) if at else x @ w))
    assert first_op(compare(*pair, {"rules": {"precision": "float32"}})) == "Torch.matmul.1.forward"


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize("kind", ["SiLU", "MyKernel"])
@pytest.mark.parametrize("fault", [None, "scaled", "skipped"])
def test_an_input_that_one_release_records_after_it_was_overwritten(tmp_path, compare, fault, kind, mode):
    def ops(is_target, _):
        x = normal(32, 64)
        y = {"scaled": 1.1 * x / (1 + np.exp(-x)), "skipped": x}.get(is_target and fault, x / (1 + np.exp(-x)))
        return {
            "Module.first.Identity.forward.0": forward([x], x),
            f"Module.act.{kind}.forward.0": forward([y if is_target else x], y),
        }

    result = compare(*write_sides(tmp_path, ops, mode))
    assert first_op(result) == (f"Module.act.{kind}.forward.0" if fault else "pass")
    assert rows_of(result)["Module.first.Identity.forward.0.input.0"].status != "skipped"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_gradients_that_one_release_counts_on_from_step_to_step(tmp_path, compare, is_faulty):
    def ops(is_target, step):
        records = {}
        for batch in range(2):
            x, factor = normal(8, 8, seed=batch), 2 if is_faulty and is_target and step and batch else 1
            records[f"Module.fc.Layer.forward.{batch}"] = forward([x], x + x)
            records[f"Module.fc.Layer.parameters_grad.{batch + 2 * step * is_target}"] = {"weight": x * factor}
        return records

    result = compare(*write_sides(tmp_path, ops, steps=2))
    assert first_op(result) == ("Module.fc.Layer.parameters_grad.3" if is_faulty else "pass")
    assert not result.problems


@pytest.mark.parametrize(
    ("gradient_error", "rate", "verdict"),
    [(0.025, 1, "pass"), (0.025, 2, "fail"), (0.025, 0, "fail"), (0, 1.025, "fail")],
)
def test_a_large_update_carries_the_error_of_its_gradients_and_no_more(
    tmp_path, compare, gradient_error, rate, verdict
):
    """The first layer's update is as large as its weight, and the others hardly move."""

    def ops(is_target, step):
        x, records = normal(32, 64), {}
        gradients = [normal(64, 64, seed=10 + at) * (1 + is_target * gradient_error) for at in range(5)]
        for at, gradient in enumerate(gradients):
            update = gradient * (1e-5 if at else rate if is_target else 1)
            records[f"Module.{at}.Layer.forward.0"] = forward(
                [x], x, weight=normal(64, 64, seed=1 + at) - step * update
            )
        return records | {f"Module.{at}.Layer.parameters_grad.0": {"weight": each} for at, each in enumerate(gradients)}

    pair = write_sides(tmp_path, ops, steps=2)
    result = compare(*pair, {"rules": {"precision": "bfloat16"}})
    row = result.tensors.query("step == 1 and name == 'Module.0.Layer.forward.0.parameters.weight'").iloc[0]
    assert (result.verdict, row.status) == (verdict, "ok" if verdict == "pass" else "fault")
    assert verdict == "fail" or row.allowance == "large_update"
