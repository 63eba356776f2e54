"""Score `--mapping auto` on ports of SmolLM2: python -m benchmarks.ports [--small] [PORT or BUG ...].

It needs `transformers` and `jax`; with --small, a random model and NumPy take their places.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
import torch

import tensordrift
from benchmarks.ports import arrays, engine, reference
from benchmarks.ports.setup import BUGS, Setup, is_found

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs far away into the dark forest to sleep."


def pretrained():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False).eval()
    config, ids = model.config, AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    sizes = config.num_hidden_layers, config.num_attention_heads, config.num_key_value_heads
    return model, Setup(model.state_dict(), *sizes, config.rope_parameters["rope_theta"], config.rms_norm_eps), ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("only", nargs="*")
    options = parser.parse_args()
    if options.small:
        model, numpy = reference.Llama(), np
        healthy, ids = model.setup(), reference.tokens()
    else:
        import jax.numpy as numpy

        model, healthy, ids = pretrained()
    ports = {
        "engine32": lambda setup, folder: engine.run(setup, ids, folder),
        "engine16": lambda setup, folder: engine.run(setup, ids, folder, torch.bfloat16),
        "arrays32": lambda setup, folder: arrays.run(numpy, setup, ids, folder),
        "arrays16": lambda setup, folder: arrays.run(numpy, setup, ids, folder, "bfloat16"),
    }
    bugs = [bug for bug in BUGS if bug in options.only] or BUGS
    setups = [healthy, *(replace(healthy, bug=bug, where=at) for bug in bugs for at in (0, healthy.layers // 2, None))]
    with tempfile.TemporaryDirectory() as scratch:
        golden, target = reference.run(model, ids, Path(scratch, "golden")), Path(scratch, "target")
        for port in [port for port in ports if port in options.only] or ports:
            score = Counter()
            for setup in setups:
                ports[port](setup, target)
                found = tensordrift.compare(
                    target, golden, mapping="auto", store=Path(scratch, "store"), config={"resources": {"workers": 0}}
                )
                first = found.first_fault and found.first_fault.tensor
                if not setup.bug:
                    outcome = f"healthy: {found.verdict}"
                else:
                    outcome = (
                        ("named first" if is_found(setup, first) else "named otherwise") if first else found.verdict
                    )
                score[str(outcome)] += 1
                if outcome not in ("named first", "healthy: pass"):
                    print(
                        f"  {setup.bug} in {'all' if setup.where is None else setup.where}: {outcome} {first or ''}",
                        flush=True,
                    )
                shutil.rmtree(target)
            print(port, dict(score), flush=True)


if __name__ == "__main__":
    main()
