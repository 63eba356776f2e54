"""A seeded Llama-like model whose layers are cut as Megatron's are, on a mesh of data- and tensor-parallel ranks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

BYTES = 256


@dataclass(frozen=True)
class Shards:
    """This rank's place in its tensor-parallel group. The default is one process."""

    size: int = 1
    rank: int = 0
    group: Any = None

    def of(self, whole: Tensor, dim: int, groups: int = 1) -> nn.Parameter:
        pieces = [part.chunk(self.size, dim)[self.rank] for part in whole.chunk(groups, dim)]
        return nn.Parameter(torch.cat(pieces, dim))

    def total(self, term: Tensor) -> Tensor:
        total = term.clone()
        if self.size > 1:
            distributed.all_reduce(total, group=self.group)
        return total


class _Exchange(torch.autograd.Function):
    """An all-reduce of the values, or else of their gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, shards: Shards, of_values: bool) -> Tensor:
        context.shards, context.of_values = shards, of_values
        return shards.total(x) if of_values else x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if context.of_values else context.shards.total(gradient), None, None


class ParallelLinear(nn.Module):
    """Column-parallel if its weight is cut along dim 0, and row-parallel if along dim 1."""

    def __init__(self, inputs: int, outputs: int, shards: Shards, dim: int, groups: int = 1) -> None:
        super().__init__()
        self.whole = torch.randn(outputs, inputs) / inputs**0.5
        self.local = nn.Linear(1, 1, bias=False)
        self.local.weight = shards.of(self.whole, dim, groups)
        self.shards, self.dim, self.reduces = shards, dim, True

    def forward(self, x: Tensor) -> Tensor:
        shards = self.shards if self.reduces else Shards()
        if self.dim == 0:
            return self.local(_Exchange.apply(x, shards, False))
        return _Exchange.apply(self.local(x), shards, True)


class SwiGLU(nn.Module):
    def forward(self, fused: Tensor) -> Tensor:
        gate, up = fused.chunk(2, -1)
        return functional.silu(gate) * up


class Attention(nn.Module):
    def __init__(self, width: int, shards: Shards, head: int = 16) -> None:
        super().__init__()
        self.qkv = ParallelLinear(width, 3 * width, shards, 0, groups=3)
        self.out = ParallelLinear(width, width, shards, 1)
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, self.head)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, shards: Shards) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.attention = Attention(width, shards)
        self.gate_up = ParallelLinear(width, 6 * width, shards, 0, groups=2)
        self.act = SwiGLU()
        self.down = ParallelLinear(3 * width, width, shards, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.gate_up(self.norm2(x))))


class ParallelModel(nn.Module):
    def __init__(self, shards: Shards, layers: int = 3, width: int = 64) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(Block(width, shards) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-6), nn.Linear(width, BYTES, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
