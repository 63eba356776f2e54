"""Calls of APIs, carried out by PyTorch and dumped as msprobe does. Ascend's are written from their definitions."""

import numpy as np
import torch
from torch.nn import functional as f

from tests.dumps import BF16, normal, write_msprobe


def real(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed + len(shape)))


X, Y, IMAGE = real(2, 24, 64), real(2, 24, 64, seed=1), real(2, 8, 11, 12)
W, B, GAIN = real(48, 64, seed=2) / 8, real(48, seed=3), 1 + real(64, seed=4) / 4
Q, K, V = (real(2, 4, 24, 16, seed=seed) for seed in (5, 6, 7))
LABELS, SEEN = torch.arange(48) * 5 % 64, torch.ones(24, 24, dtype=torch.bool).tril(2)
COS, SIN = (wave(real(1, 1, 24, 8)).repeat(1, 1, 1, 2) for wave in (torch.cos, torch.sin))
POSITIVE = X.abs() + 0.5


def rms(x, weight, epsilon=1e-6):
    return f.rms_norm(x, weight.shape, weight, epsilon)


def swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return f.silu(gate) * up


def rotary_mul(x, cos, sin, rotary_mode="half"):
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def fusion_attention(q, k, v, heads, layout, pse=None, atten_mask=None, scale=1.0, sparse_mode=0):
    order = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}[layout]
    width = q.shape[-1] // heads if "H" in layout else q.shape[-1]
    q, k, v = (each.unflatten(-1, (-1, width)) if "H" in layout else each for each in (q, k, v))
    dtype, (q, k, v) = q.dtype, (each.permute(order).float() for each in (q, k, v))
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT + (0 if pse is None else pse)) * scale
    rows, keys = scores.shape[-2:]
    if sparse_mode > 1:
        atten_mask = torch.ones(rows, keys, dtype=torch.bool).triu(1 + (keys - rows) * (sparse_mode == 3))
    weights = (scores if atten_mask is None else scores.masked_fill(atten_mask, -torch.inf)).softmax(-1)
    result = (weights.to(dtype).float() @ v).to(dtype).permute(*np.argsort(order).tolist())
    return result.flatten(-2) if "H" in layout else result


NPU = {
    "npu_linear": f.linear,
    "npu_rms_norm": rms,
    "npu_add_rms_norm": lambda x, other, weight, epsilon: rms(x + other, weight, epsilon),
    "npu_swiglu": swiglu,
    "npu_fast_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "npu_geglu": lambda x: f.gelu(x.chunk(2, -1)[1], approximate="tanh") * x.chunk(2, -1)[0],
    "npu_rotary_mul": rotary_mul,
    "npu_apply_rotary_pos_emb": lambda q, k, cos, sin: (rotary_mul(q, cos, sin), rotary_mul(k, cos, sin)),
    "npu_scaled_masked_softmax": lambda x, mask, scale: (x * scale).masked_fill(mask, -1e4).softmax(-1),
    "npu_fusion_attention": fusion_attention,
}


def call(api, *arguments, **keywords):
    return api, arguments, keywords


_UNARY = "relu relu6 gelu silu mish hardswish hardsigmoid hardtanh elu softplus leaky_relu glu"
_TRIANGLE = torch.ones(32, 32, dtype=torch.bool).triu(1)
_BSH = [each.transpose(1, 2).flatten(2) for each in (Q, K[:, :2], V[:, :2])]
CALLS = [
    call("Functional.linear", X, W, B),
    call("Functional.linear", X[0, :1], W),
    call("Torch.matmul", Q, K[:1].mT),
    call("Tensor.__matmul__", X, GAIN),
    call("Torch.mm", X[0], W.T),
    call("Torch.bmm", X, Y.mT),
    call("Torch.addmm", B, X[0], W.T, alpha=0.5, beta=2),
    call("Torch.baddbmm", real(2, 1, 24), X, Y.mT, alpha=0.125),
    call("Torch.einsum", "bhqd,bhkd->hbqk", Q, K),
    call("Functional.conv1d", X, real(12, 24, 5), B[:12], 2, 1),
    call("Functional.conv2d", IMAGE, real(12, 4, 3, 2), B[:12], (2, 1), (1, 2), (1, 2), 2),
    call("Functional.conv2d", IMAGE, real(8, 1, 3, 3), padding="same", groups=8),
    call("Functional.conv3d", IMAGE[:, None], real(4, 1, 2, 3, 3)),
    call("Functional.conv_transpose2d", IMAGE, real(8, 3, 4, 3), B[:6], 2, 1, 1, 2),
    call("Functional.embedding", LABELS[:40] % 48, W),
    call("Functional.layer_norm", X + 3, (64,), GAIN, GAIN - 1, 1e-3),
    call("Functional.layer_norm", IMAGE, (11, 12)),
    call("Functional.rms_norm", X, (64,), GAIN),
    call("Functional.group_norm", IMAGE, 2, GAIN[:8], B[:8]),
    call("Functional.batch_norm", IMAGE, B[:8], GAIN[:8], GAIN[8:16], B[8:16]),
    call("Functional.batch_norm", IMAGE, None, None, GAIN[:8], B[:8], training=True),
    call("Functional.softmax", X, dim=1),
    call("Functional.log_softmax", X * 3, -1),
    call("Functional.cross_entropy", X.flatten(0, 1), LABELS, reduction="none", ignore_index=5),
    call("Functional.cross_entropy", X.flatten(0, 1), LABELS, label_smoothing=0.1, ignore_index=5),
    *(call(f"Functional.{name}", X * 2) for name in _UNARY.split()),
    call("Functional.gelu", X, approximate="tanh"),
    call("Functional.leaky_relu", X, 0.3),
    *(
        call(f"Torch.{name}", X)
        for name in ["tanh", "sigmoid", "exp", "expm1", "sin", "cos", "neg", "abs", "square", "erf"]
    ),
    *(call(f"Torch.{name}", POSITIVE) for name in ["sqrt", "rsqrt", "log", "log1p", "reciprocal"]),
    *(call(f"Torch.{name}", X, POSITIVE) for name in ["add", "sub", "mul", "div", "maximum", "minimum"]),
    call("Torch.add", X, GAIN, alpha=0.3),
    call("Tensor.__rsub__", X, 1.1),
    call("Tensor.__truediv__", X, 3.3),
    call("Torch.pow", X, 3),
    call("Torch.addcmul", X, Y, GAIN, value=0.1),
    call("Torch.addcdiv", X, Y, POSITIVE, value=-0.1),
    call("Torch.lerp", X, Y, 0.1),
    call("Torch.clamp", X, min=-0.5),
    call("Torch.sum", IMAGE, (0, 2)),
    call("Tensor.mean", POSITIVE, -1, keepdim=True),
    call("Tensor.mean", POSITIVE),
    *(call(f"Torch.{name}", X, dim=-1) for name in ["var", "std", "norm", "amax", "amin", "logsumexp"]),
    call("Functional.max_pool2d", IMAGE, 3, 2, 1, ceil_mode=True),
    call("Functional.avg_pool2d", IMAGE, 3, 2, 1, True),
    call("Functional.avg_pool1d", X, 4, padding=2, count_include_pad=False),
    call("Functional.adaptive_avg_pool2d", IMAGE, (4, 5)),
    call("Functional.adaptive_max_pool1d", X, 10),
    call("Functional.scaled_dot_product_attention", Q, K, V),
    call("Functional.scaled_dot_product_attention", Q, K[:, :2], V[:, :2], is_causal=True, enable_gqa=True),
    call("Functional.scaled_dot_product_attention", Q, K, V, SEEN & (torch.arange(24) > 2)[:, None], scale=0.4),
    call("Functional.scaled_dot_product_attention", Q, K, V, attn_mask=real(4, 24, 24).masked_fill(~SEEN, -1e4)),
    call("NPU.npu_linear", X[0], W, B),
    call("NPU.npu_rms_norm", Y, GAIN),
    call("NPU.npu_add_rms_norm", X, Y, GAIN, epsilon=1e-2),
    *(call(f"NPU.{name}", X) for name in ("npu_swiglu", "npu_fast_gelu", "npu_geglu")),
    call("NPU.npu_rotary_mul", Q, COS, SIN),
    call("NPU.npu_rotary_mul", Q, COS, SIN, "interleave"),
    call("NPU.npu_apply_rotary_pos_emb", V, K, COS, SIN),
    call("NPU.npu_scaled_masked_softmax", real(2, 4, 24, 24), ~SEEN, 0.5),
    call("NPU.npu_fusion_attention", Q, K, V, 4, "BNSD", pse=real(1, 4, 24, 24), atten_mask=~SEEN, scale=0.25),
    call("NPU.npu_fusion_attention", *_BSH, 4, "BSH", atten_mask=_TRIANGLE, scale=0.25, sparse_mode=2),
    call("NPU.npu_fusion_attention", *(each.transpose(0, 1) for each in _BSH), 4, "SBH", scale=0.25),
    call("NPU.npu_fusion_attention", Q[:, :, :9], K, V, 4, "BNSD", atten_mask=_TRIANGLE, scale=0.25, sparse_mode=3),
]


def as_dumped(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().clone(memory_format=torch.contiguous_format)
        return value.float().numpy().astype(BF16) if value.dtype == torch.bfloat16 else value.numpy()
    return list(value) if isinstance(value, tuple) else value


def write_calls(folder, dtype, calls, kernel=None):
    """`kernel(function, *arguments, **keywords)` makes each call, in the place of the plain function."""

    def cast(value):
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    ops = {}
    for number, (api, arguments, keywords) in enumerate(calls):
        family, name = api.split(".")
        function = NPU.get(name) or getattr({"Functional": f, "Torch": torch, "Tensor": torch.Tensor}[family], name)
        arguments, keywords = list(map(cast, arguments)), {key: cast(value) for key, value in keywords.items()}
        result = (kernel or (lambda own, *given, **named: own(*given, **named)))(function, *arguments, **keywords)
        ops[f"{api}.{number}.forward"] = {
            "input_args": list(map(as_dumped, arguments)),
            "input_kwargs": {key: as_dumped(value) for key, value in keywords.items()},
            "output": list(map(as_dumped, result if isinstance(result, tuple) else [result])),
        }
    return write_msprobe(folder, ops)


def noisy(tensor, size):
    """Each element is off by a random share of itself; a lone one, whose rounding is chance, by more."""
    noise = real(*tensor.shape, seed=11) if tensor.dim() else 4
    return (tensor.double() * (1 + size * noise)).to(tensor.dtype)


def with_noise(size):
    def kernel(function, *arguments, **keywords):
        result = function(*arguments, **keywords)
        return tuple(noisy(each, size) for each in result) if isinstance(result, tuple) else noisy(result, size)

    return kernel
