"""level="functions": what runs between and inside modules."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensordrift
from tests.capturing.llama import HEADS, LENGTH, Llama, batch, rotate_by_roll, rotate_pairs, train


def decode(folder, *, autocast=False, level="functions", **options):
    model, ids = Llama(**options), batch()
    with tensordrift.capture(model, folder, level=level), torch.autocast("cpu", enabled=autocast), torch.no_grad():
        model(ids[:, :10])
        model(ids[:, 10:11], 10)
    return folder


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return decode(tmp_path_factory.mktemp("golden"))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def of_functions(tmp_path, compare):
    def call(*functions):
        for side, function in zip("tg", functions, strict=True):
            torch.manual_seed(0)
            with tensordrift.capture(model := Function(function), tmp_path / side, level="functions"):
                model(*torch.randn(4, 16, 32))
        return compare(tmp_path / "t", tmp_path / "g")

    return call


@pytest.mark.parametrize(
    "options",
    [
        {"autocast": True},
        {"fused": False},
        {"fused": False, "rotate": rotate_by_roll, "autocast": True},
        {"level": "modules"},
    ],
)
def test_other_code_for_the_same_thing_passes(tmp_path, compare, golden, options):
    result = compare(decode(tmp_path / "t", **options), golden)
    assert (result.verdict, {"only_target", "only_golden"} & {*result.counts}) == ("pass", set())


@pytest.mark.parametrize("other_code", [{}, {"fused": False, "autocast": True}])
@pytest.mark.parametrize(
    ("fault", "op", "line", "words"),
    [
        ({"rotate": rotate_pairs}, "Tensor.neg", "x[..., 1::2]", "the golden's by Tensor.chunk"),
        ({"base": 5e5}, "Tensor.__rpow__", "self.base **", "500000.0 against 10000.0"),
        ({"masked": False}, ("Functional.scaled_dot", "Tensor.matmul"), "q", "is_causal"),
        ({"keeps_rotated": False}, "Torch.cat", "earlier[0]", "the golden's by Tensor.add"),
    ],
)
def test_a_fault_is_blamed_on_a_function_and_its_line(
    tmp_path, compare_only, golden, fault, op, line, words, other_code
):
    found = compare_only(decode(tmp_path / "t", **fault, **other_code), golden).first_fault
    assert (found.op.startswith(op), found.module[:30]) == (True, "Module.layers.0.attn.Attention")
    assert line in found.source
    assert words in found.detail


def test_training_passes_and_functions_are_recomputed(tmp_path, compare):
    golden = train(tmp_path / "g", steps=2, level="functions")
    result = compare(train(tmp_path / "t", Llama(fused=False), steps=2, level="functions", autocast=True), golden)
    assert result.verdict == "pass"
    recomputed = set(result.tensors.op_type[result.tensors.local_ratio.notna()])
    assert {"Tensor.softmax", "Tensor.matmul", "Functional.silu", "Functional.cross_entropy"} <= recomputed


def test_a_faulty_kernel_that_only_the_target_has_is_found_by_its_own_error(tmp_path, compare, golden):
    class Faulty(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 1.0002 if function is torch.Tensor.softmax else result

    with Faulty():
        target = decode(tmp_path / "t", fused=False)
    fault = compare(target, golden).first_fault
    assert (fault.op, fault.kind) == ("Tensor.softmax.0.forward", "scaled")


def test_the_same_functions_on_other_tensors_are_no_partners(of_functions):
    assert of_functions(lambda a, b, c, d: a * b + c * d, lambda a, b, c, d: c * d + a * b).verdict == "pass"


@pytest.mark.parametrize(
    ("ours", "theirs", "op", "instead"),
    [
        (nn.functional.gelu, nn.functional.silu, "Functional.gelu.0.forward", "Functional.silu"),
        (nn.GELU(), nn.SiLU(), "Module.act.GELU.forward.0", "SiLU"),
        (nn.GELU(), nn.functional.silu, "Module.act.GELU.forward.0", "Functional.silu"),
        (nn.SiLU(), nn.functional.silu, None, None),
    ],
)
def test_a_swapped_activation_is_blamed(tmp_path, compare_only, ours, theirs, op, instead):
    class Gate(nn.Module):
        def forward(self, a, b):
            return self.act(a + 1) * b

    for side, activation in ("t", ours), ("g", theirs):
        model = Gate()
        model.act = activation
        torch.manual_seed(0)
        with tensordrift.capture(model, tmp_path / side, level="functions"):
            model(*torch.randn(2, 16, 32))
    fault = compare_only(tmp_path / "t", tmp_path / "g").first_fault
    assert (fault and fault.op) == op
    assert not op or f"the golden goes on with {instead}" in fault.detail


def test_a_step_that_the_target_lacks_is_named(of_functions):
    fault = of_functions(lambda a, *_: a.tanh(), lambda a, *_: a.tanh().relu()).first_fault
    assert "the target lacks what the golden does to it first: Tensor.relu" in fault.detail


def test_a_cast_that_loses_digits_is_named(of_functions):
    fault = of_functions(lambda a, *_: a.sin().to(torch.float8_e5m2).float() + a, lambda a, *_: a.sin() + a).first_fault
    assert fault.op == "Tensor.to.0.forward"


@pytest.mark.parametrize(("row", "op"), [(3, None), (4, "Tensor.__setitem__.1.forward")])
def test_writes_in_place_are_recorded_and_unwritten_memory_is_not(of_functions, row, op):
    def fill(row, leftover):
        def function(a, b, *_):
            scratch = torch.empty_like(a)
            scratch.numpy()[:] = leftover
            scratch[:8] = a[:8]
            cache = torch.zeros_like(a)
            cache[row] = b[0]
            return cache.add_(1)[:8] + scratch[:8]

        return function

    fault = of_functions(fill(row, float("nan")), fill(3, 7)).first_fault
    assert (fault and fault.op) == op


@pytest.mark.parametrize("level", ["modules", "functions"])
def test_inspect_shows_the_error_by_head_and_by_token(tmp_path, compare_only, cli, level):
    def run(side, is_faulty):
        model = Llama()

        def spoil(_, __, output):
            output[:, 8:, 16:24] *= 1 + is_faulty

        model.layers[0].attn.v_proj.register_forward_hook(spoil)
        return train(tmp_path / side, model, steps=1, level=level)

    compare_only(run("t", True), run("g", False))
    names = ["Module.layers.0.attn.o_proj.Linear.forward.0.input.0"]
    names += ["Functional.scaled_dot_product_attention.0.forward.output.0", "Tensor.view.2.forward"] * (
        level != "modules"
    )
    for name in names:
        found = cli("inspect", name, "--json").json
        assert [each > 0 for each in found["by_head"]] == [head == 2 for head in range(HEADS)]
        assert [each > 0 for each in found["by_token"]] == [token >= 8 for token in range(LENGTH)]
    assert "Error by head" in cli("inspect", names[0]).out
    assert cli("inspect", "Module.head.Linear.forward.0.output.0", "--json").json["by_head"] is None


def test_inspect_takes_the_function_that_was_blamed(tmp_path, compare_only, cli, golden):
    fault = compare_only(decode(tmp_path / "t", rotate=rotate_pairs), golden).first_fault
    assert cli("inspect", fault.op, "--json").json["name"] == fault.tensor
