"""A small Llama as Hugging Face writes it, for tests that have no `transformers`."""

import torch
from torch import nn
from torch.nn import functional

import tensordrift
from benchmarks.ports.setup import Setup

WORDS, WIDTH, HEADS, KV_HEADS, BASE, EPSILON = 101, 48, 6, 2, 100.0, 1e-5
HEAD = WIDTH // HEADS


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        widths = WIDTH, KV_HEADS * HEAD, KV_HEADS * HEAD, WIDTH
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, each, bias=False) for each in widths)

    def forward(self, x):
        q, k, v = (
            each(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        angles = torch.outer(torch.arange(x.shape[1]), BASE ** (torch.arange(0, HEAD, 2) / -HEAD)).repeat(1, 2)
        q, k = (
            y * angles.cos() + torch.cat((-y[..., HEAD // 2 :], y[..., : HEAD // 2]), -1) * angles.sin() for y in (q, k)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, 128, bias=False) for _ in range(2))
        self.act_fn, self.down_proj = nn.SiLU(), nn.Linear(128, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(WIDTH, EPSILON) for _ in range(2))
        self.self_attn, self.mlp = SelfAttention(), MLP()

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, layers=4, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.model = nn.ModuleDict({"embed_tokens": nn.Embedding(WORDS, WIDTH), "norm": nn.RMSNorm(WIDTH, EPSILON)})
        self.model["layers"] = nn.ModuleList(DecoderLayer() for _ in range(layers))
        self.lm_head = nn.Linear(WIDTH, WORDS, bias=False)
        for name, weight in self.named_parameters():
            nn.init.normal_(
                weight, *((1, 0.2) if "norm" in name else (0, 1 if "embed" in name else weight.shape[1] ** -0.5))
            )

    def forward(self, input_ids):
        x = self.model["embed_tokens"](input_ids)
        for layer in self.model["layers"]:
            x = layer(x)
        return self.lm_head(self.model["norm"](x))

    def setup(self):
        return Setup(self.state_dict(), len(self.model["layers"]), HEADS, KV_HEADS, BASE, EPSILON)


def tokens(seed=0, shape=(1, 14)):
    return torch.randint(WORDS, shape, generator=torch.Generator().manual_seed(seed))


def run(model, ids, folder, **keywords):
    """Return the folder, with a capture of any model on the ids."""
    with torch.no_grad(), tensordrift.capture(model, folder, **keywords):
        model(ids)
    return folder
