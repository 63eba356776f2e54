"""Small models with seeded weights: a mixture of experts and an LSTM, both over bytes, and a U-Net."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES = 256


class Attention(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.heads = heads
        self.scaling = (width // heads) ** -0.5
        self.fused = False

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, attention_mask, scale=self.scaling)
        else:
            scores = torch.matmul(query, key.mT) * self.scaling
            mixed = torch.matmul(functional.softmax(scores.masked_fill(~attention_mask, -torch.inf), dim=-1), value)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Router(nn.Module):
    """Gives each token a weight for every expert: zero for all but its top k."""

    def __init__(self, width: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts, bias=False)
        self.top_k = top_k

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.gate(tokens)
        best, chosen = torch.topk(logits, self.top_k)
        return torch.zeros_like(logits).scatter(-1, chosen, functional.softmax(best, dim=-1).to(logits.dtype))


class Experts(nn.Module):
    """Sends each expert only its own tokens, so a routing flip changes the shapes that the experts see."""

    def __init__(self, width: int, experts: int = 4, top_k: int = 2) -> None:
        super().__init__()
        self.router = Router(width, experts, top_k)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(experts)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights = self.router(tokens)
        total = torch.zeros_like(tokens)
        for expert, weight in zip(self.experts, weights.unbind(-1), strict=True):
            rows = weight.nonzero().squeeze(-1)
            total = total.index_add(0, rows, (expert(tokens[rows]) * weight[rows, None]).to(total.dtype))
        return total.view_as(x)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width)
        self.norm2, self.moe = nn.LayerNorm(width), Experts(width)

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), attention_mask=attention_mask)
        return x + self.moe(self.norm2(x))


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(BYTES, width), nn.Embedding(64, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, BYTES)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        length = input_ids.shape[1]
        visible = torch.ones(length, length, dtype=torch.bool).tril() & attention_mask.bool()[:, None, None]
        x = self.embedding(input_ids) + self.positions(torch.arange(length))
        for block in self.blocks:
            x = block(x, visible)
        return {"logits": self.head(self.norm(x))}


class Recurrent(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.lower, self.upper = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.dropout, self.norm = nn.Dropout(0.1), nn.LayerNorm(width)
        self.mix, self.activation, self.head = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, BYTES)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        x, _ = self.lower(self.embedding(input_ids))
        x, _ = self.upper(self.dropout(x))
        x = self.norm(x) * attention_mask[..., None]
        return {"logits": self.head(self.activation(self.mix(x)))}


class Stage(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1, self.act1 = nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1), nn.InstanceNorm2d(width, affine=True)
        self.act2 = nn.LeakyReLU(0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act1(self.norm1(self.conv1(x)))
        return self.act2(x + self.norm2(self.conv2(x)))


class UNet(nn.Module):
    def __init__(self, classes: int, width: int = 16) -> None:
        super().__init__()
        self.down = nn.ModuleList([Stage(3, width), Stage(width, 2 * width)])
        self.pool, self.middle = nn.MaxPool2d(2), Stage(2 * width, 4 * width)
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([Stage(4 * width, 2 * width), Stage(3 * width, width)])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        x, skipped = pixel_values, []
        for stage in self.down:
            skipped.append(stage(x))
            x = self.pool(skipped[-1])
        x = self.middle(x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([grow(x), skipped.pop()], dim=1))
        return {"logits": self.head(x).movedim(1, -1)}
