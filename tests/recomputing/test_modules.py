"""Modules are known by what they compute, forward and backward, with their attributes or without."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tensordrift.recomputing import blocks, contractions
from tests.recomputing.apis import IMAGE, noisy, real, rotary_mul
from tests.recomputing.models import TOKENS, build, deep, write, write_pair


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(real(128, 128) / 11), nn.Parameter(torch.zeros(128))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).view_as(x)


class Mystery(nn.Module):
    """An RMS norm times 1 + weight, under names that say nothing."""

    def __init__(self):
        super().__init__()
        self.g = nn.Parameter(torch.zeros(128))

    def forward(self, x):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-3).rsqrt()).to(x.dtype) * (1 + self.g)


def made_of(function):
    return type("Custom", (nn.Module,), {"forward": lambda _, x: function(x)})


def plain_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = "ReLU ReLU6 LeakyReLU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh Sigmoid Tanh ELU Softplus Identity"
OF_TOKENS = [
    lambda: nn.Linear(128, 128),
    Conv1D,
    lambda: nn.LayerNorm(128),
    lambda: nn.RMSNorm(128, 1e-6),
    Mystery,
    *(getattr(nn, name) for name in ACTIVATIONS.split()),
    made_of(plain_gelu),
    made_of(lambda x: f.silu(x[..., :64]) * x[..., 64:]),
    nn.GLU,
    lambda: nn.Softmax(-1),
    lambda: nn.LogSoftmax(1),
    lambda: nn.Conv1d(32, 32, 4, padding=3, groups=32),
]
OF_IMAGES = [
    lambda: nn.Conv2d(8, 16, 3, padding=1),
    lambda: nn.Conv2d(8, 16, 1, 2),
    lambda: nn.Conv2d(8, 16, 3, 2, 2, 2, groups=2),
    lambda: nn.Conv2d(8, 16, 4, 4),
    lambda: nn.ConvTranspose2d(8, 16, 4, 2, 1),
    lambda: nn.GroupNorm(4, 8),
    lambda: nn.InstanceNorm2d(8, affine=True),
    lambda: nn.BatchNorm2d(8),
    lambda: nn.BatchNorm2d(8).eval(),
]


class Each(nn.Sequential):
    def forward(self, x):
        return torch.cat([module(x * 2).flatten() for module in self])


def results(result):
    return result.tensors.query("role in ('output', 'gradient') and op_type != 'Each'")


def without_attributes(folder):
    manifest = json.loads((path := folder / "step0/rank0/capture.json").read_text())
    manifest["ops"] = [{key: op[key] for key in op if key != "attributes"} for op in manifest["ops"]]
    path.write_text(json.dumps(manifest))


@pytest.fixture(params=["tokens", "images"])
def subject(request):
    makers, inputs = (OF_TOKENS, TOKENS) if request.param == "tokens" else (OF_IMAGES, IMAGE)
    return Each(*build(*makers)), inputs


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32", "autocast"])
def test_every_result_of_a_healthy_module_is_certified(tmp_path, compare, subject, precision, recorded):
    dtype = getattr(torch, precision.replace("autocast", "float32"))
    pair = write_pair(tmp_path, subject[0], dtype, None, subject[1], precision == "autocast")
    for folder in () if recorded else pair:
        without_attributes(folder)
    rows = results(result := compare(*pair))
    assert list(rows.name[(rows.local_basis != "golden") | ~(rows.local_ratio < 2.5)]) == []
    assert result.verdict == "pass"


def test_a_fault_in_each_gradient_is_found(tmp_path, compare, subject):
    def plant(model):
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: noisy(gradient, 0.08))
        for module in model:

            def forward(x, right=module.forward):
                (x := x.view_as(x)).register_hook(lambda gradient: noisy(gradient, 0.04))
                return right(x).clone()

            module.forward = forward

    rows = results(compare(*write_pair(tmp_path, subject[0], torch.bfloat16, plant, subject[1])))
    assert list(rows.name[(rows.failed_check == "local_error") != (rows.phase == "backward")]) == []


def test_tiles_of_any_size_give_the_same_errors(tmp_path, compare, subject, monkeypatch):
    pair = write_pair(tmp_path, subject[0], torch.bfloat16, None, subject[1])
    whole = results(compare(*pair))
    for module, name in (blocks, "_BLOCK"), (contractions, "_TILE"):
        monkeypatch.setattr(module, name, 700)
    assert list(results(compare(*pair)).local_rel_l2) == pytest.approx(list(whole.local_rel_l2), rel=1e-2)
    monkeypatch.setattr(contractions, "_SIDE", 24)  # which draws other probes
    assert list(results(compare(*pair)).local_rel_l2) == pytest.approx(list(whole.local_rel_l2), rel=0.3)


def test_results_do_not_depend_on_the_workers(tmp_path, compare):
    pair = write_pair(tmp_path, deep())
    tables = [compare(*pair, {"resources": {"workers": count, "memory_mb": 8}}).tensors for count in (0, 2)]
    assert tables[0].filter(like="local_").equals(tables[1].filter(like="local_"))


class Odd(nn.Linear):
    def forward(self, x):
        result = super().forward(x)
        result[0, 0] += self.training  # in one token, which a sample does not see
        return result


def test_an_op_that_no_formula_fits_is_left_to_the_golden(tmp_path, compare):
    model = build(lambda: Odd(128, 4096))
    healthy = compare(*(pair := write_pair(tmp_path, model)))
    assert healthy.verdict == "pass"
    assert results(healthy).query("phase == 'forward'").formula.isna().all()
    # This target does what a linear layer does, and its golden does not.
    assert compare(write(tmp_path / "plain", model, torch.bfloat16, nn.Module.eval), pair[1]).verdict == "fail"


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 10_000 ** -(torch.arange(64) / 64), persistent=False)

    def forward(self, x, positions):
        angles = (positions[:, None] * self.inv_freq.float()).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Rotate(nn.Module):
    mode = "half"

    def forward(self, x, cos, sin):
        return rotary_mul(x, cos, sin, self.mode)


class Rotary(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.start, self.tables, self.rotate, self.after = start, Tables(), Rotate(), nn.Linear(128, 128)

    def forward(self, x):
        return self.after(self.rotate(x, *self.tables(x, self.start + torch.arange(x.shape[1]) // 8)))


def with_exact_frequencies(model):
    model.tables.inv_freq = Tables().inv_freq


def test_rotary_frequencies_that_were_rounded_are_named(tmp_path, compare, sql):
    healthy = compare(*write_pair(tmp_path / "twin", Rotary(500), change=with_exact_frequencies))
    assert (healthy.verdict, sql("SELECT notes FROM runs")) == ("pass", [{"notes": []}])
    assert {"rotary table", "rotary embedding"} <= {*healthy.tensors.formula}

    fault = compare(*write_pair(tmp_path / "long", Rotary(500))).first_fault
    assert (fault.op, fault.kind) == ("Module.tables.Tables.forward.0", "precision")
    assert "its buffer inv_freq was rounded to 16 bits, as model.to(dtype) does" in fault.detail

    short = compare(*write_pair(tmp_path / "short", Rotary(0)))
    [run] = sql(f"SELECT verdict, notes FROM runs WHERE run_id = '{short.run_id}'")
    assert (run["verdict"], "inv_freq was rounded" in run["notes"][0]) == ("pass", True)


def test_another_rotary_layout_is_named(tmp_path, compare):
    def change(model):
        with_exact_frequencies(model)
        model.rotate.mode = "interleave"

    detail = compare(*write_pair(tmp_path, Rotary(5), change=change)).first_fault.detail
    assert "computes a rotation of neighbouring channels; the golden a rotation of the two halves" in detail
