"""What the jobs' pages import as the reader's own code. With FAULTY set, each target has a planted fault."""

import os
from functools import partial
from types import SimpleNamespace

import torch
from torch import distributed
from torch.nn import functional

from tests.capturing.decoder import TEXTS, Decoder, greedy, padded
from tests.capturing.llama import WORDS

ACCELERATOR = "cpu"
batch = torch.randint(1, WORDS, (2, 12), generator=torch.Generator().manual_seed(0))
prompts = padded(TEXTS[:2], "left")


def planted(fault):
    return os.environ.get("FAULTY") == fault


class Model(Decoder):
    @torch.no_grad()
    def generate(self, input_ids, attention_mask, max_new_tokens):
        ids, mask = input_ids, attention_mask
        for turn in range(max_new_tokens):
            if turn == 4 and planted("generation"):
                self.layers[1].attn.values[1, :, -2:] = 0
            own = slice(-1 if turn else 0, None)
            logits = self(input_ids=ids[:, own], attention_mask=mask, position_ids=(mask.cumsum(1) - 1)[:, own])
            ids, mask = torch.cat((ids, greedy(logits[:, -1], turn)[:, None]), 1), functional.pad(mask, (0, 1), value=1)
        return ids


def load_model(dtype=torch.float32):
    model = Model(dtype)
    on_the_device = dtype == torch.bfloat16 and (planted("device") or planted("nightly"))
    if on_the_device or (planted("parallel") and distributed.is_initialized() and distributed.get_rank() == 1):
        layer = model.layers[1].mlp.up_proj
        layer.forward = lambda x: functional.linear(x, layer.weight) * 1.05
    return model


def loss_of(model, ids):
    return functional.cross_entropy(model(ids[:, :-1]).float().mT, ids[:, 1:])


def load_port():
    """It has flat tokens and no modules. Its fault is a block that attends to later tokens."""
    model, (rows, length) = Model().requires_grad_(False), batch.shape
    causal = torch.ones(length, length, dtype=torch.bool).tril()

    def block(layer, mask, hidden):
        return layer(hidden.view(rows, length, -1), torch.arange(length)[None], mask).flatten(0, 1)

    return SimpleNamespace(
        embed=lambda ids: model.embed(ids.flatten()),
        blocks=[partial(block, model.layers[0], causal), partial(block, model.layers[1], causal | planted("port"))],
        head=lambda hidden: model.lm_head(model.norm(hidden)),
    )


def load_quantised():
    model = Model()
    for name, layer in model.layers.named_modules():
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.data.abs().amax(1, keepdim=True) / 127
            wrong = planted("port") and name == "1.mlp.down_proj"
            layer.weight.data = (layer.weight.data / scales).round() * scales * (1.1 if wrong else 1)
    return model


def convert(weights):
    converted = {
        name.replace("layers.", "h."): (each.T if "proj" in name else each).contiguous().clone()
        for name, each in weights.items()
    }
    if planted("checkpoint"):
        del converted["h.1.attn.o_proj.weight"]
        converted["embed.weight"][-3:] = 0
    return converted
