"""A small Llama with a cache, and a training loop as people write it. Options plant faults, or change only the code."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional

import tensordrift

WORDS, WIDTH, HEADS, LENGTH = 61, 32, 4, 12


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rotate_by_roll(x):
    """The same, with other functions."""
    return x.roll(x.shape[-1] // 2, -1) * torch.tensor([-1, 1]).repeat_interleave(x.shape[-1] // 2)


def rotate_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


class Attention(nn.Module):
    def __init__(self, fused=True, rotate=rotate_halves, base=10000.0, masked=True, keeps_rotated=True):
        super().__init__()
        self.fused, self.rotate, self.base, self.masked, self.keeps_rotated = fused, rotate, base, masked, keeps_rotated
        self.head_dim, self.cache = WIDTH // HEADS, None
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, start):
        batch, length, _ = x.shape
        q, k, v = (
            each(x).view(batch, length, HEADS, -1).transpose(1, 2) for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        frequencies = self.base ** (torch.arange(0, self.head_dim, 2) / -self.head_dim)
        angles = torch.outer(torch.arange(start, start + length), frequencies).repeat(1, 2)
        cos, sin, plain = angles.cos().to(q.dtype), angles.sin().to(q.dtype), k
        q, k = (each * cos + self.rotate(each) * sin for each in (q, k))
        earlier, self.cache = self.cache, (k if self.keeps_rotated else plain, v)
        if start:
            k, v = torch.cat((earlier[0], k), 2), torch.cat((earlier[1], v), 2)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.masked and not start)
        else:
            scores = q @ k.transpose(2, 3) / self.head_dim**0.5
            if self.masked and not start:
                scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), float("-inf"))
            mixed = scores.softmax(-1).to(v.dtype) @ v
        return self.o_proj(mixed.transpose(1, 2).reshape(batch, length, WIDTH))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.input_norm, self.attn, self.post_norm, self.mlp = RMSNorm(), Attention(**options), RMSNorm(), MLP()

    def forward(self, x, start):
        x = x + self.attn(self.input_norm(x), start)
        return x + self.mlp(self.post_norm(x))


class Llama(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Layer(**options) for _ in range(2))
        self.norm, self.head = RMSNorm(), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids, start=0):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, start)
        return self.head(self.norm(x))


def batch(number=0):
    return torch.randint(WORDS, (2, LENGTH + 1), generator=torch.Generator().manual_seed(number))


def loss_of(model, ids):
    return functional.cross_entropy(model(ids[:, :-1]).float().flatten(0, 1), ids[:, 1:].flatten())


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)


def adamw(parameters, **settings):
    return torch.optim.AdamW(parameters, **{"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1, **settings})


def train(
    folder, model=None, *, make=adamw, clip=clip, steps=3, autocast=False, recorded=True, stepping=True, **keywords
):
    """Return the folder. `recorded` says whether the capture is given the optimizer."""
    model, first_batch = Llama() if model is None else model, keywords.pop("first_batch", 0)
    zeroing = keywords.pop("zeroing", True)
    optimizer = make(model.parameters())
    with tensordrift.capture(model, folder, optimizer=optimizer if recorded else None, **keywords) as run:
        for step in range(steps):
            with torch.autocast("cpu") if autocast else nullcontext():
                loss = loss_of(model, batch(first_batch + step))
            loss.backward()
            if clip:
                clip(model)
            if stepping:
                optimizer.step()
            if zeroing:
                model.zero_grad()
            run.step()
    return folder
