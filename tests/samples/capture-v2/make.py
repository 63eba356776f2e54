"""How the captures beside it were written, in capture format 2. They must never be written again.

It ran outside any repository, and its folder was then taken out of each `source`.
"""

import torch
from torch import nn

import tensordrift


def train(folder, weight_decay):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 16), nn.LayerNorm(16), nn.Linear(16, 11))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=weight_decay)
    with tensordrift.capture(model, folder, level="functions", optimizer=optimizer) as run:
        for ids in torch.randint(11, (2, 2, 6)):
            nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step()


if __name__ == "__main__":
    train("golden", 0.1)
    train("faulty", 0.0)
