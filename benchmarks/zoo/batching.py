"""Add the pairs that are batched differently to the fault zoo: a Llama of transformers, with its own `generate`.

    PYTHONPATH=src python -m benchmarks.zoo.batching OUT

The golden is one float32 pass over the whole batch, unless a pair names another. No pair needs a flag.
"""

import argparse
import json
import os
import shutil
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from tensordrift.capturing import capture

from .samples import TEXT

LENGTHS, NEW, PAD = (9, 14, 11, 16), 12, 0
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
ATTENDED = "Module.model.layers.{}.self_attn.o_proj.Linear.forward.0"


def model_in(dtype, attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=3, initializer_range=0.1, attn_implementation=attention, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    for weight in model.parameters():  # as loading does: the rotary frequencies stay float32
        weight.data = weight.data.to(dtype)
    return model


def texts():
    return [list(TEXT.encode())[20 * at : 20 * at + length] for at, length in enumerate(LENGTHS)]


def padded(rows, side="right"):
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, PAD, side)
    mask = nn.utils.rnn.pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], True, 0, side)
    return {"input_ids": ids, "attention_mask": mask}


def generate(model):
    options = {"max_new_tokens": NEW, "do_sample": False, "pad_token_id": PAD, "eos_token_id": None}
    found = model.generate(**padded(texts(), "left"), **options)
    return [[*text, *row[-NEW:].tolist()] for text, row in zip(texts(), found, strict=True)]


# Inference. Each is given a float32 or bfloat16 model, and returns what the golden is to be fed.


def decoding(model, folder, plant=None, as_steps=False):
    if plant:
        plant(model)
    with capture(model, folder) as run:
        if as_steps:  # it runs after the capture's own hooks
            model.generate = partial(model.generate, stopping_criteria=[lambda ids, _: run.step() or ids[:, 0] < 0])
        return generate(model)


def overwrite_a_slot(model):
    def spoil(_, __, keywords):
        if keywords["attention_mask"].shape[1] == max(LENGTHS) + 5:
            values = keywords["cache"].layers[1].values
            values[2, :, -2] = values[2, :, -9]

    model.register_forward_pre_hook(spoil, with_kwargs=True)


def count_pads_as_positions(model):
    def shift(_, given, keywords):
        if keywords["input_ids"].shape[1] == 1:
            keywords["position_ids"] = torch.full((len(LENGTHS), 1), keywords["attention_mask"].shape[1] - 1)
        return given, keywords

    model.register_forward_pre_hook(shift, with_kwargs=True)


def forward(model, folder, batches, rows=None):
    with capture(model, folder), torch.no_grad():
        for batch in batches(rows or texts()):
            model(**batch, use_cache=False)
    return texts()


def left_padded(rows, masked=True):
    batch = padded(rows[::-1], "left")
    return [batch if masked else {"input_ids": batch["input_ids"]}]


def packed(rows, apart=True):
    ids, positions = torch.tensor([sum(rows, [])]), torch.cat([torch.arange(len(row)) for row in rows])[None]  # noqa: RUF017
    return [{"input_ids": ids, "position_ids": positions} | ({} if apart else {"attention_mask": torch.ones_like(ids)})]


def singly(rows):
    return [padded([row]) for row in rows]


# Training


def loss_of(model, rows, tokens):
    """Return the rows' summed loss over `tokens`, or else their mean loss."""
    batch = padded(rows)
    logits, labels = (
        model(**batch, use_cache=False).logits,
        batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100),
    )
    total = functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return total / (tokens or sum(len(row) - 1 for row in rows))


def train(model, folder, parts, *, weigh="tokens", ranks=1, clip=None):
    """Take two steps. `parts` are the rows of each micro-batch of this rank."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    tokens = (sum(LENGTHS) - len(LENGTHS)) / ranks
    with capture(model, folder, optimizer=optimizer) as run:
        for _ in range(2):
            for at, part in enumerate(parts):
                is_last = at == len(parts) - 1
                with (
                    model.no_sync()
                    if hasattr(model, "no_sync") and (weigh == "unsynced" or not is_last)
                    else nullcontext()
                ):
                    own = {"means": None, "undivided": tokens / len(parts)}.get(weigh, tokens)
                    loss = loss_of(model, [texts()[row] for row in part], own)
                    (loss / len(parts) if weigh == "means" else loss).backward()
            (clip or partial(nn.utils.clip_grad_norm_, max_norm=1))(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
            run.step()


def clip_by_rank(weights):
    gradients = [each.grad.to_local() for each in weights]
    factor = (1 / torch.cat([each.flatten() for each in gradients]).float().norm()).clamp(max=1)
    for each in gradients:
        each.mul_(factor)


def on_two_ranks(model, folder, parts, sharded=False, **options):
    def work(rank, meeting):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
        for module in (*model.model.layers, model) if sharded else ():
            fully_shard(module)
        train(model if sharded else nn.parallel.DistributedDataParallel(model), folder, parts[rank], ranks=2, **options)
        distributed.barrier()

    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(work, (meeting,), 2, start_method="fork")


def _of_weights(record):
    """Return the ops of all modules with weights. Such a fault is in each of them."""
    modules = [(name, module) for name, module in model_in(torch.float32).named_modules() if hasattr(module, "weight")]
    return [f"Module.{name}.{type(module).__name__}.{record}.0" for name, module in modules]


HALVES, QUARTERS = [[[0, 2]], [[1, 3]]], [[[0], [2]], [[1], [3]]]
# A name: how the target runs; the kind of its fault, and the ops that may be named. A fault of no op has None.
PAIRS = {
    "decoding": (decoding, None),
    "decoding-as-steps": (partial(decoding, as_steps=True), None),
    "decoding-cache_slot": (partial(decoding, plant=overwrite_a_slot), ("cache_slot", [ATTENDED.format(1)])),
    "decoding-positions": (partial(decoding, plant=count_pads_as_positions), ("positions", [ATTENDED.format(0)])),
    "left-padded": (partial(forward, batches=left_padded), None),
    "left-padded-unmasked": (
        partial(forward, batches=partial(left_padded, masked=False)),
        ("pads", [ATTENDED.format(0)]),
    ),
    "packed": (partial(forward, batches=packed), None),
    "packed-together": (partial(forward, batches=partial(packed, apart=False)), ("packing", [ATTENDED.format(0)])),
    "singly": (partial(forward, batches=singly), None),
    "accumulated": (partial(train, parts=[[0, 2], [1, 3]]), None),
    "accumulated-undivided": (partial(train, parts=[[0, 2], [1, 3]], weigh="undivided"), ("undivided", [None])),
    "accumulated-means": (partial(train, parts=[[0, 2], [1, 3]], weigh="means"), ("mean_of_means", [None])),
    "ddp": (partial(on_two_ranks, parts=QUARTERS), None),
    "ddp-unsynced": (partial(on_two_ranks, parts=HALVES, weigh="unsynced"), ("unsynced", _of_weights("reduced_grad"))),
    "ddp-means": (partial(on_two_ranks, parts=HALVES, weigh="means"), ("mean_of_means", [None])),
    "ddp-same_sample": (partial(on_two_ranks, parts=[[[0, 2]], [[0, 3]]]), ("same_sample", [None])),
    "fsdp": (partial(on_two_ranks, parts=QUARTERS, sharded=True), None),
    "fsdp-clipped_by_rank": (
        partial(on_two_ranks, parts=HALVES, sharded=True, clip=clip_by_rank),
        ("clipping", _of_weights("update")),
    ),
}


def make_pair(out, name, precision):
    run, fault = PAIRS[name]
    whole = f"batching/{name}-{precision}"
    target, golden = out / whole, out / f"{whole}-golden"
    for folder in target, golden:
        shutil.rmtree(folder, ignore_errors=True)
    rows, reference = run(model_in(DTYPES[precision]), target), model_in(torch.float32, "eager")
    if rows:
        forward(reference, golden, lambda rows: [padded(rows)], rows)
    else:
        train(reference, golden, [range(len(LENGTHS))])
    pair = {"name": whole, "architecture": "batching", "split": "calibration", "dumper": "capture", "mode": "tensor"}
    pair |= {"level": "L0", "target": whole, "golden": f"{whole}-golden", "about": f"{name}; {precision} against fp32"}
    return pair | {
        "fault": fault and {"kind": fault[0], "step": 0, "rank": None, "op": fault[1][0], "accept": fault[1]}
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    index = parser.parse_args().out.resolve() / "pairs.json"
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    made = [make_pair(index.parent, name, precision) for name in PAIRS for precision in DTYPES]
    pairs = [*(json.loads(index.read_text()) if index.exists() else []), *made]
    index.write_text(json.dumps(list({pair["name"]: pair for pair in pairs}.values()), indent=1))


if __name__ == "__main__":
    main()
