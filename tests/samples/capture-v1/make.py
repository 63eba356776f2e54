"""How the captures beside it were written, by the release of capture format 1. They must never be written again."""

import torch
from torch import nn

import tensordrift


def train(folder, dtype, scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 11))
    model[2].register_forward_hook(lambda _, __, output: output * scale)
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), lr=0.1)
    with tensordrift.capture(model, folder) as run:
        for ids in torch.randint(11, (2, 2, 6)):
            nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step()


if __name__ == "__main__":
    train("golden", torch.float32, 1)
    train("faulty", torch.bfloat16, 1.2)
