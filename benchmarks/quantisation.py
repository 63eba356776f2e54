"""Quantised forms of a pretrained model: `python -m benchmarks.quantisation [MODEL [WORD...]]`. It needs transformers.

Each form is compared with the float32 model, healthy and with each bug. WORDs choose the lines to run.
"""

import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import torch
import transformers as hf

import tensordrift
from benchmarks.quantisers import FORMS, OP_BUG, WEIGHT_BUGS, quantise

# Each with the layer that gets the bugs.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.layers.17.mlp.down_proj",
    "distilbert/distilgpt2": "transformer.h.3.mlp.c_proj",
}
TEXT = "The river rose all night, and by morning the lower town had moved its boats into the market square."
ROPE = "RoPE base"


def cases(name):
    """Yield each form, dtype and bug."""
    has_linears = "gpt2" not in name  # torchao quantises no Conv1D
    forms = [form for form in FORMS if has_linears or form.startswith("fake")]
    healthy = product(forms, ("float32", "bfloat16"), [None])
    yield from (each for each in healthy if each[:2] != ("torchao packed int4", "float32"))  # that kernel is slow
    yield from product(["fake int8", "fake int4"], ["bfloat16"], [*WEIGHT_BUGS, OP_BUG, *[ROPE] * has_linears])
    yield from product(
        ["fake fp8", *(form for form in forms if "torchao" in form or "activations" in form)],
        ["bfloat16"],
        ["scales 10% high", OP_BUG],
    )


def captured(folder, name, form=None, dtype="float32", bug=None):
    config = hf.AutoConfig.from_pretrained(name)
    if bug == ROPE:
        config.rope_parameters["rope_theta"] /= 10
    model = hf.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=getattr(torch, dtype), use_kernels=False)
    model = quantise(model, form, bug, MODELS[name]) if form else model
    with torch.no_grad(), tensordrift.capture(model, folder):
        model(hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids, use_cache=False)
    return folder


def main(name=None, *words):
    name = name or next(iter(MODELS))
    with tempfile.TemporaryDirectory() as scratch:
        golden = captured(Path(scratch, "golden"), name)
        for form, dtype, bug in cases(name):
            if not all(word in (line := f"{form} | {dtype} | {bug or 'healthy'}") for word in words or [""]):
                continue
            with tempfile.TemporaryDirectory() as own:
                target, began = captured(Path(own, "target"), name, form, dtype, bug), time.monotonic()
                result = tensordrift.compare(target, golden, store=Path(own, "store"))
                seconds, rows, faults = time.monotonic() - began, result.tensors, result.faults
            logits, ratio = rows.rel_l2[rows.softmax_kl.notna()].max(), rows.grid_ratio.max()
            figures = f"logits {logits:.1%} off | grid_ratio {ratio:.2f} | local_ratio {rows.local_ratio.max():.2f}"
            first = f"{len(faults)}, first {faults.op[0]}: {faults.detail[0]}" if len(faults) else result.problems
            print(f"{line} | {result.verdict} | {figures} | {seconds:.0f} s | {first}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
