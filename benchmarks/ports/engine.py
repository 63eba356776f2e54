"""A Llama as vLLM has it: flat tokens, fused products, and the residual kept apart until the next norm adds it."""

import torch
from torch import nn
from torch.nn import functional


class ParallelLinear(nn.Module):
    def __init__(self, *weights, factor=1):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.cat(weights)), factor

    def forward(self, x):
        return functional.linear(x, self.weight) * self.factor, None


class VocabEmbedding(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight.clone())

    def forward(self, ids):
        return functional.embedding(ids, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, weight, epsilon, adds=True):
        super().__init__()
        self.weight, self.variance_epsilon, self.adds = nn.Parameter(weight.clone()), epsilon, adds

    def forward(self, x, residual=None):
        wide = x.float() if residual is None else x.float() + residual.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)).to(x.dtype)
        if residual is None:
            return normed * self.weight
        return normed * self.weight, wide.to(x.dtype) if self.adds else residual


class RotaryEmbedding(nn.Module):
    def __init__(self, width, base, in_halves):
        super().__init__()
        self.head_size, self.base, self.in_halves = width, base, in_halves

    def forward(self, positions, *operands):
        angles = torch.outer(positions.float(), self.base ** (torch.arange(0, self.head_size, 2) / -self.head_size))
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]

        def turned(x):
            heads = x.float().view(len(x), -1, self.head_size)
            a, b = heads.chunk(2, -1) if self.in_halves else (heads[..., ::2], heads[..., 1::2])
            both = a * cos - b * sin, b * cos + a * sin
            return (torch.cat(both, -1) if self.in_halves else torch.stack(both, -1)).reshape(x.shape).to(x.dtype)

        return tuple(map(turned, operands))


class PagedAttention(nn.Module):
    def __init__(self, width, scale, is_masked):
        super().__init__()
        self.head_size, self.scale, self.is_masked = width, scale, is_masked

    def forward(self, q, k, v, positions):
        sequence = (positions == 0).cumsum(0)
        sees = sequence[:, None] == sequence
        if self.is_masked:
            sees &= positions[:, None] >= positions
        heads = (each.view(len(q), -1, self.head_size).transpose(0, 1) for each in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads, sees, scale=self.scale, enable_gqa=True)
        return mixed.transpose(0, 1).reshape(q.shape)


class SelfAttention(nn.Module):
    def __init__(self, setup, layer):
        super().__init__()
        q, k, v, o = (setup.weight(layer, f"self_attn.{part}_proj") for part in "qkvo")
        self.sizes, width = [len(q), len(k), len(v)], len(q) // setup.heads
        self.qkv_proj, self.o_proj = ParallelLinear(q, k, v), ParallelLinear(o)
        base = setup.base / 10 if setup.has("rope_base", layer) else setup.base
        self.rotary_emb = RotaryEmbedding(width, base, not setup.has("rope_layout", layer))
        scale = (width * (2 if setup.has("attention_scale", layer) else 1)) ** -0.5
        self.attn = PagedAttention(width, scale, not setup.has("no_mask", layer))

    def forward(self, positions, hidden):
        q, k, v = self.qkv_proj(hidden)[0].split(self.sizes, -1)
        return self.o_proj(self.attn(*self.rotary_emb(positions, q, k), v, positions))[0]


class SiluAndMul(nn.Module):
    def __init__(self, activation, is_swapped):
        super().__init__()
        self.activation, self.is_swapped = activation, is_swapped

    def forward(self, x):
        gate, up = x.chunk(2, -1)[:: -1 if self.is_swapped else 1]
        return self.activation(gate) * up


class GatedMLP(nn.Module):
    def __init__(self, setup, layer):
        super().__init__()
        gate, up, down = (setup.weight(layer, f"mlp.{part}_proj") for part in ("gate", "up", "down"))
        self.gate_up_proj = ParallelLinear(gate, up)
        activation = functional.gelu if setup.has("gelu", layer) else functional.silu
        self.act_fn = SiluAndMul(activation, setup.has("gate_and_up_swapped", layer))
        self.down_proj = ParallelLinear(down, factor=1.1 if setup.has("down_scaled", layer) else 1)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class Block(nn.Module):
    def __init__(self, setup, layer):
        super().__init__()
        self.input_layernorm = RMSNorm(setup.weight(layer, "input_layernorm"), setup.epsilon)
        self.self_attn = SelfAttention(setup, layer)
        self.post_attention_layernorm = RMSNorm(
            setup.weight(layer, "post_attention_layernorm"),
            1.0 if setup.has("norm_epsilon", layer) else setup.epsilon,
            adds=not setup.has("stale_residual", layer),
        )
        self.mlp = GatedMLP(setup, layer)

    def forward(self, positions, hidden, residual):
        if residual is None:
            hidden, residual = self.input_layernorm(hidden), hidden
        else:
            hidden, residual = self.input_layernorm(hidden, residual)
        hidden, residual = self.post_attention_layernorm(self.self_attn(positions, hidden), residual)
        return self.mlp(hidden), residual


class Engine(nn.Module):
    def __init__(self, setup, last_only=False):
        super().__init__()
        self.tokens, self.last_only = VocabEmbedding(setup.weights["model.embed_tokens.weight"]), last_only
        self.blocks = nn.ModuleList(Block(setup, layer) for layer in range(setup.layers))
        self.final_norm = RMSNorm(setup.weights["model.norm.weight"], setup.epsilon)
        self.head = ParallelLinear(setup.weights["lm_head.weight"])

    def forward(self, input_ids, positions):
        hidden, residual = self.tokens(input_ids), None
        for block in self.blocks:
            hidden, residual = block(positions, hidden, residual)
        hidden = self.final_norm(hidden, residual)[0]
        return self.head(hidden[positions.roll(-1) == 0] if self.last_only else hidden)[0]


def run(setup, sequences, folder, dtype=torch.float32, last_only=False, **keywords):
    """Return the folder, with a capture of the engine on the sequences, packed into one call."""
    import tensordrift

    model = Engine(setup, last_only).to(dtype)
    positions = torch.cat([torch.arange(len(each)) for each in sequences])
    with torch.no_grad(), tensordrift.capture(model, folder, **keywords):
        model(torch.cat(list(sequences)), positions)
    return folder
