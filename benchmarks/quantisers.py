"""Ways to quantise a model's linear layers, and bugs to plant in one of them."""

from functools import partial

import torch


def fake(weight, kind, group=0, zero_points=False, wider=1.0, applied=lambda *parts: parts):
    """Return the weight rounded to a grid. `applied` may change its codes, scales and zero points."""
    blocks = weight.reshape(-1, group or weight.shape[-1])
    low, high = blocks.aminmax(dim=1, keepdim=True)
    if kind == "fp8":
        scales, zeros = torch.maximum(high, -low) / 448 * wider, 0
        codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).to(weight.dtype)
    else:
        most = 2 ** (int(kind[-1]) - 1)
        scales = ((high - low) / (2 * most - 1) if zero_points else torch.maximum(high, -low) / (most - 1)) * wider
        zeros = (-low / scales).round() - most if zero_points else 0
        codes = ((blocks / scales).round() + zeros).clamp(-most, most - 1)
    codes, scales, zeros = applied(codes, scales, zeros)
    return ((codes - zeros) * scales).reshape(weight.shape)


def _by_hand(layer, bug, rounds_input=False, **grid):
    if rounds_input:
        layer.forward = lambda x, plain=layer.forward: plain(fake(x, "int8", zero_points=True))
    is_transposed = not isinstance(layer, torch.nn.Linear)  # as Hugging Face's Conv1D is
    weight = fake(layer.weight.T if is_transposed else layer.weight, **grid, **WEIGHT_BUGS.get(bug, {}))
    layer.weight = torch.nn.Parameter(weight.T.contiguous() if is_transposed else weight, requires_grad=False)


def _by_torchao(layer, bug, config):
    import torchao.quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    int4 = torch.int4, ao.PerGroup(32)
    configs = {
        "int8": ao.Int8WeightOnlyConfig,
        "int4": partial(ao.IntxWeightOnlyConfig, *int4, mapping_type=ao.MappingType.ASYMMETRIC),
        "packed int4": partial(PrototypeInt4WeightOnlyConfig, group_size=32),
        "fp8": ao.Float8WeightOnlyConfig,
        "dynamic int8": ao.Int8DynamicActivationInt8WeightConfig,
        "dynamic int4": partial(ao.Int8DynamicActivationIntxWeightConfig, *int4),
    }
    ao.quantize_(layer, configs[config]())
    weight, changes = layer.weight, WEIGHT_BUGS.get(bug, {})
    if changes and config == "packed int4":
        parts = changes["applied"](weight.qdata, weight.scale_and_zero[..., 0], 0)
        weight.scale_and_zero[..., 0] = parts[1]
    elif changes:
        codes, scales, _ = changes["applied"](weight.qdata.float(), weight.scale, 0)
        weight.qdata.copy_(codes)
        weight.scale.copy_(scales)


# Each quantises one layer, with a bug or None.
FORMS = {
    "fake int8": partial(_by_hand, kind="int8"),
    "fake int4": partial(_by_hand, kind="int4", group=32),
    "fake int4, zero points": partial(_by_hand, kind="int4", group=64, zero_points=True),
    "fake fp8": partial(_by_hand, kind="fp8"),
    "fake int8, activations too": partial(_by_hand, kind="int8", rounds_input=True),
    **{
        f"torchao {config}": partial(_by_torchao, config=config)
        for config in ("int8", "int4", "packed int4", "fp8", "dynamic int8", "dynamic int4")
    },
}
WEIGHT_BUGS = {
    "scales 10% high": {"applied": lambda codes, scales, zeros: (codes, scales * 1.1, zeros)},
    "scales shifted": {"applied": lambda codes, scales, zeros: (codes, scales.roll(1), zeros)},
    "scales not loaded": {"applied": lambda codes, scales, zeros: (codes, torch.ones_like(scales), zeros)},
    "zero points off by one": {"applied": lambda codes, scales, zeros: (codes, scales, zeros + 1)},
    "nibbles swapped": {
        "applied": lambda codes, scales, zeros: (codes.reshape(-1, 2).flip(1).reshape(codes.shape), scales, zeros)
    },
    "clipped at half": {"wider": 0.5},
    "half the codes": {"wider": 2},
}
OP_BUG = "result 10% high"


def quantise(model, form, bug=None, at=None):
    """Return the model with every linear layer but its head quantised, and with the bug in the layer named `at`."""
    for name, layer in model.named_modules():
        if type(layer).__name__ in ("Linear", "Conv1D") and not name.endswith("head"):
            with torch.no_grad():
                FORMS[form](layer, bug if name == at else None)
            if bug == OP_BUG and name == at:
                layer.register_forward_hook(lambda _layer, _inputs, result: result * 1.1)
    return model
