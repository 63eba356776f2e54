"""What `capture` costs in time and disk: `python -m benchmarks.capturing`. The ways of recording take turns."""

import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import tensordrift

WORDS, WIDTH, HEADS, LAYERS, TOKENS = 49_152, 576, 9, 4, 256  # as four layers of SmolLM2-135M
STEPS, ROUNDS = 3, 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * 1536, bias=False), nn.Linear(1536, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.attn_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return functional.cross_entropy(self.head(self.layers(self.embed(ids)))[0, :-1], ids[0, 1:])


def cost(model, optimizer, keywords, trains):
    """Return the seconds and megabytes of one step."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with nullcontext() if keywords is None else tensordrift.capture(model, folder, **keywords) as run:
            for ids in torch.randint(WORDS, (STEPS, 1, TOKENS)):
                with torch.set_grad_enabled(trains):
                    loss = model(ids)
                if trains:
                    loss.backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
                    optimizer.zero_grad()
                if run:
                    run.step()
        seconds = time.perf_counter() - began
        return seconds / STEPS, sum(each.stat().st_size for each in Path(folder).rglob("*.*")) / STEPS / 1e6


def main():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    ways = {
        "training, no capture": (None, True),
        "training": ({}, True),
        "training, functions": ({"level": "functions"}, True),
        "training, optimizer": ({"optimizer": optimizer}, True),
        "training, optimizer, no embed or head": ({"optimizer": optimizer, "exclude": ["embed", "head"]}, True),
        "training, no weights": ({"exclude": "*.weight"}, True),
        "training, one layer": ({"include": "layers.3"}, True),
        "inference, no capture": (None, False),
        "inference": ({}, False),
    }
    cost(model, optimizer, {}, True)
    rounds = [{name: cost(model, optimizer, *way) for name, way in ways.items()} for _ in range(ROUNDS)]
    print(f"{sum(each.numel() for each in model.parameters()) * 4 / 1e6:.0f} MB of weights; a step takes")
    for name in ways:
        seconds, megabytes = (statistics.median(each[name][at] for each in rounds) for at in (0, 1))
        print(f"{name:40} {seconds:6.2f} s {megabytes:6.0f} MB")


if __name__ == "__main__":
    main()
