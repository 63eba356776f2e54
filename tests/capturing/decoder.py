"""A small decoder with a mask, positions and a cache, and the ways in which people batch for it."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import tensordrift
from tests.capturing.llama import HEADS, MLP, WIDTH, WORDS, RMSNorm, rotate_halves

LENGTHS, NEW, SPARE = (5, 9, 7, 11), 6, 3
TEXTS = [torch.randint(1, WORDS, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in LENGTHS]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.keys = self.values = None

    def forward(self, x, positions, mask):
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj))
        angles = (positions[:, None, :, None] * 100 ** -torch.linspace(0, 1, q.shape[-1] // 2)).repeat(1, 1, 1, 2)
        q, k = (
            3 * each * angles.cos().to(x.dtype) + 3 * rotate_halves(each) * angles.sin().to(x.dtype) for each in (q, k)
        )
        if mask.shape[-1] > x.shape[1]:
            k, v = torch.cat((self.keys, k), 2), torch.cat((self.values, v), 2)
        self.keys, self.values = k.detach(), v.detach()
        return self.o_proj(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_norm, self.attn, self.post_norm, self.mlp = RMSNorm(), Attention(), RMSNorm(), MLP()

    def forward(self, x, positions, mask):
        x = x + self.attn(self.input_norm(x), positions=positions, mask=mask)
        return x + self.mlp(self.post_norm(x))


class Decoder(nn.Module):
    """With positions and no mask, a text begins at each position 0."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Layer() for _ in range(2))
        self.norm, self.lm_head = RMSNorm(), nn.Linear(WIDTH, WORDS, bias=False)
        self.to(dtype)

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, keep=0, inputs_embeds=None):
        x = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        rows, columns, _ = x.shape
        if attention_mask is not None and attention_mask.ndim == 4:  # as for a static cache
            attention_mask = attention_mask[:, 0, -1, :-SPARE] == 0
        length = columns if attention_mask is None else attention_mask.shape[1]
        keys, queries = torch.arange(length), torch.arange(length - columns, length)[:, None]
        positions = queries.T.expand(rows, -1) if position_ids is None else position_ids
        if attention_mask is None:
            texts = (positions == 0).cumsum(1)
            seen = texts[:, None] == texts[:, :, None]
        else:
            seen = attention_mask.bool()[:, None]
        mask = ((seen & (keys <= queries)) | (keys == queries))[:, None]
        for layer in self.layers:
            x = layer(x, positions=positions, mask=mask)
        return self.lm_head(self.norm(x)[:, -keep:])


def padded(texts, side="right"):
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), True, 0, side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def packed(texts):
    positions = torch.cat([torch.arange(len(text)) for text in texts])
    return {"input_ids": torch.cat(list(map(torch.tensor, texts)))[None], "position_ids": positions[None]}


@torch.no_grad()
def run(folder, *batches, model=None, **keywords):
    """Return the folder, with one pass over each batch."""
    model = Decoder() if model is None else model
    with tensordrift.capture(model, folder, **keywords):
        for batch in batches:
            model(**batch)
    return folder


def greedy(logits, _):
    return logits[:, 1:].argmax(1) + 1


@torch.no_grad()
def generate(folder, model, texts=TEXTS, *, choose=greedy, before=None, as_steps=False, **keywords):
    """Return the texts with their new tokens. `before` may change each call's inputs, or the model."""
    ids, mask = padded(texts, "left").values()
    with tensordrift.capture(model, folder, **keywords) as capture:
        for turn in range(NEW):
            own = slice(-1 if turn else 0, None)
            inputs = {"input_ids": ids[:, own], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1)[:, own]}
            if before:
                before(model, inputs, turn)
            chosen = choose(model(**inputs, keep=1)[:, -1], turn)
            ids, mask = torch.cat((ids, chosen[:, None]), 1), functional.pad(mask, (0, 1), value=1)
            if as_steps:
                capture.step()
    return [row[row > 0].tolist() for row in ids]


def train(folder, model, parts, *, ranks=1, loss="tokens", synced=True, clip=None, recorded=True, zeroing=False):
    """Return the folder. `parts` has the numbers of the texts in each of this rank's micro-batches."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    share = (sum(LENGTHS) - len(LENGTHS)) / ranks
    with tensordrift.capture(model, folder, optimizer=optimizer if recorded else None) as capture:
        for _ in range(2):
            for part in parts:
                if zeroing:
                    optimizer.zero_grad()
                waits = hasattr(model, "no_sync") and not (synced and part is parts[-1])
                with model.no_sync() if waits else nullcontext():
                    batch = padded([TEXTS[at] for at in part])
                    logits, labels = model(**batch)[:, :-1].float(), batch["input_ids"][:, 1:]
                    total = functional.cross_entropy(logits.mT, labels, ignore_index=0, reduction="sum")
                    divisors = {
                        "tokens": share,
                        "undivided": share / len(parts),
                        "means": (labels > 0).sum() * len(parts),
                    }
                    (total / divisors[loss]).backward()
            (clip or partial(nn.utils.clip_grad_norm_, max_norm=0.3))(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
            capture.step()
    return folder
