"""FSDP2, DDP and DTensor on two gloo ranks, compared with no flag; and gradients that lie in `main_grad`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensordrift
from tests.capturing.llama import train

pytestmark = pytest.mark.xdist_group("parallel captures")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("parallel"), Path(__file__).parents[2]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.capturing.parallel"]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=loopback, cwd=root) for rank in (0, 1)]
    try:
        train(folder / "single", steps=2)
        train(folder / "unclipped", steps=1, clip=None, level="functions")
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize(
    ("target", "golden"),
    [
        ("fsdp", "single"),
        ("single", "fsdp"),
        ("fsdp_bfloat16", "single"),
        ("fsdp_functions", "unclipped"),
        ("tp", "unclipped"),
        ("own_fsdp", "own_ddp"),
        ("own_ddp", "own_fsdp"),
        ("fsdp/step0/rank1", "single/step0/rank0"),
    ],
)
def test_a_healthy_layout_passes_with_everything_paired(dumps, compare_only, target, golden):
    result = compare_only(dumps / target, dumps / golden)
    assert (result.verdict, set(result.counts) - {"identical", "ok", "skipped"}) == ("pass", set())
    assert not result.tensors.name.str.contains("FSDP").any()


@pytest.mark.parametrize(
    ("target", "golden", "op", "words"),
    [
        ("fsdp_clipped_by_rank", "single", ".update.0", "gradients were clipped by 0."),
        ("fsdp_summing", "unclipped", ".reduced_grad.0", "scaled by 2.00"),
        ("fsdp_scaled", "unclipped", "1.mlp.up_proj.Linear.forward.0", "rank 1's copy differs"),
        ("tp_scaled", "unclipped", "1.mlp.up_proj.Linear.forward.0", "scaled by 1.01"),
        ("own_unreduced", "own_ddp", ".reduced_grad.0", "gradients were not reduced over the ranks"),
    ],
)
def test_a_fault_is_named(dumps, compare, target, golden, op, words):
    fault = compare(dumps / target, dumps / golden, steps=0).first_fault
    assert fault.op.endswith(op)
    assert words in fault.detail


@pytest.mark.parametrize("target", ["passes_fsdp", "passes_no_sync"])
def test_gradients_add_up_alike_however_often_they_are_reduced(dumps, compare, target):
    result = compare(dumps / target, dumps / "passes_ddp")
    of_last_pass = result.tensors[result.tensors.name.str.contains("parameters_grad.2.weight")]
    assert (result.verdict, len(of_last_pass), of_last_pass.rel_l2.max() < 1e-5) == ("pass", 8, True)


@pytest.mark.parametrize(("target", "step", "words"), [("unzeroed", 1, "is missing"), ("zeroed", 0, "comes too early")])
def test_a_misplaced_zero_grad_is_named(dumps, compare_only, target, step, words):
    fault = compare_only(dumps / f"passes_{target}", dumps / "passes_ddp").first_fault
    assert (fault.step, fault.kind) == (step, "optimizer")
    assert fault.detail.startswith(f"zero_grad() {words}")


@pytest.mark.parametrize(("target", "dtype"), [("passes_fp16", "float16"), ("passes_bf16", "bfloat16")])
def test_a_compressed_reduction_passes_with_a_note(dumps, compare_only, sql, target, dtype):
    result = compare_only(dumps / target, dumps / "passes_ddp")
    assert (result.verdict, "narrow_reduction" in set(result.tensors.allowance)) == ("pass", True)
    assert f"reduced over the ranks in {dtype}," in str(sql("SELECT notes FROM runs"))


@pytest.mark.parametrize(("target", "rules"), [("passes_too_large", {}), ("passes_bf16", {"precision": "float32"})])
def test_a_compressed_reduction_fails_if_it_is_wrong_or_unwanted(dumps, compare_only, target, rules):
    fault = compare_only(dumps / target, dumps / "passes_ddp", {"rules": rules}, steps=0).first_fault
    assert (".reduced_grad." in fault.op, "scaled by 1.1" in fault.detail) == (True, not rules)


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@pytest.mark.parametrize(
    ("classes", "first"),
    [
        (["Float16Module", "DistributedDataParallel"], "Module.0.Linear"),
        (["DeepSpeedEngine"], "Module.0.Linear"),
        (["WithLoss"], "Module.module.0.Linear"),
    ],
)
def test_only_a_frameworks_wrapper_adds_nothing_to_names(tmp_path, compare_only, classes, first):
    model = nn.Sequential(nn.Linear(8, 8))
    for name in classes:
        model = type("Derived", (type(name, (Holder,), {}),), {})(model)
    with tensordrift.capture(model, tmp_path / "t"):
        model(torch.ones(8))
    ops = set(compare_only(tmp_path / "t", tmp_path / "t").tensors.op)
    assert (f"{first}.forward.0" in ops, "Module.Derived.forward.0" in ops) == (True, classes == ["WithLoss"])


def test_placements_and_the_kind_of_parallelism_are_recorded(dumps, compare_only, sql):
    compare_only(dumps / "fsdp", dumps / "single", steps=0)
    assert sql("SELECT target_environment['parallelism'] AS kind FROM runs") == [{"kind": "FSDP2 2"}]
    query = "SELECT DISTINCT placement FROM tensors WHERE name LIKE '%.after.%' AND check_kind IS NULL"
    assert sql(query) == [{"placement": "mesh0: shard 0"}]


class FusedLinear(torch.autograd.Function):
    """Adds the weight's gradient to `main_grad`, and hands autograd what Megatron's kernel does."""

    @staticmethod
    def forward(context, x, weight, scale, dummy):
        context.save_for_backward(x)
        context.given = weight, scale, dummy
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        (x,), (weight, scale, dummy) = context.saved_tensors, context.given
        weight.main_grad += scale * gradient.T @ x
        if hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
        return gradient @ weight, None if dummy is None else torch.full_like(weight, dummy), None, None


@pytest.mark.parametrize(("dummy", "has_flag"), [(float("nan"), True), (0, True), (None, False), (7, False)])
@pytest.mark.parametrize("scale", [1, 2])
def test_a_fused_gradient_is_taken_from_main_grad(tmp_path, compare_only, dummy, has_flag, scale):
    for side in "target", "golden":
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, 16))
        if side == "target":
            weight = model[0].weight
            weight.main_grad = torch.zeros_like(weight)
            vars(weight).update({"grad_added_to_main_grad": False} if has_flag else {})
            model[0].forward = lambda x, weight=weight: FusedLinear.apply(x, weight, scale, dummy)
        with tensordrift.capture(model, tmp_path / side):
            for x in torch.randn(2, 8, 16):
                model(x).square().sum().backward()
    result = compare_only(tmp_path / "target", tmp_path / "golden")
    found = result.first_fault and (result.first_fault.op, result.first_fault.kind)
    assert (result.verdict, found) == (
        ("pass", None) if scale == 1 else ("fail", ("Module.0.Linear.parameters_grad.0", "scaled"))
    )
