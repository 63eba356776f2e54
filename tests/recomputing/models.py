"""Small PyTorch models, captured with their backward pass, and kernels that go wrong."""

import copy

import torch
from torch import nn
from torch.nn import functional as f

import tensordrift
from tests.recomputing.apis import real

TOKENS = real(2, 32, 128)


def build(*makers):
    torch.manual_seed(0)
    model = nn.Sequential(*(make() for make in makers))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def deep(layers=6):
    """Blocks of a norm, a linear layer and a GELU. Module 3n + 1 is the linear layer of block n."""
    return build(*[lambda: nn.LayerNorm(128), lambda: nn.Linear(128, 128), nn.GELU] * layers)


def write(folder, model, dtype, change=None, inputs=TOKENS, autocast=False):
    """`change(model)` plants a fault."""
    model = copy.deepcopy(model).to(dtype)
    if change:
        change(model)
    inputs = inputs.to(dtype, copy=True).requires_grad_() if inputs.is_floating_point() else inputs
    with tensordrift.capture(model, folder):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            output = model(inputs)
        (output.float() * real(*output.shape, seed=9)).sum().backward()
    return folder


def write_pair(folder, model, dtype=torch.bfloat16, change=None, inputs=TOKENS, autocast=False):
    target = write(folder / "target", model, dtype, change, inputs, autocast)
    return target, write(folder / "golden", model, torch.float32, None, inputs)


def kernel(function, *places):
    """Return a change that gives the modules at these places, or all linear ones, `function(module, x)` as forward.

    Their gradients stay those of the right forward.
    """

    def change(model):
        for module in [model[at] for at in places] or [each for each in model if isinstance(each, nn.Linear)]:

            def forward(x, module=module, right=module.forward):
                with torch.no_grad():
                    wrong = function(module, x)
                return _Swapped.apply(right(x), wrong)

            module.forward = forward

    return change


class _Swapped(torch.autograd.Function):
    @staticmethod
    def forward(_, right, wrong):
        return wrong.to(right.dtype).clone()

    @staticmethod
    def backward(_, gradient):
        return gradient, None


def exact(module, x):
    return f.linear(x.float(), module.weight.float(), module.bias.float())


def with_bits(x, bits, truncates=False):
    dropped = 23 - bits
    return ((x.float().view(torch.int32) + (not truncates) * (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)


def tf32(truncates=False):
    """Ties round away from zero, as on NVIDIA's GPUs."""
    return lambda m, x: f.linear(with_bits(x, 10, truncates), with_bits(m.weight, 10, truncates), m.bias)


def summed_in(dtype, block):
    def linear(module, x):
        total = torch.zeros((), dtype=dtype)
        for left, right in zip(x.split(block, -1), module.weight.split(block, -1), strict=True):
            total = total + f.linear(left.float(), right.float()).to(dtype)
        return total + module.bias.to(dtype)

    return linear


def fp8_input(module, x):
    return exact(module, x.to(torch.float8_e4m3fn))


def int8_input(module, x):
    step = x.float().abs().amax(-1, keepdim=True) / 127
    return exact(module, (x / step).round() * step)


def faults_of(result):
    return [(row.op, row.kind, row.kind_detail) for row in result.faults.itertuples()]
