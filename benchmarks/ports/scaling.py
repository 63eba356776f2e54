"""Time the pairing of `--mapping auto` as the number of tensors grows: python -m benchmarks.ports.scaling [LAYERS ...].

All tensors have one shape, which is the worst case: each could be any other's partner.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensordrift
from tensordrift.formats.discovery import discover
from tensordrift.pairing.values.pairing import AutoMapping
from tensordrift.settings import load_settings
from tensordrift.vocabulary import Side

PARTS = ["norm", "q", "k", "v", "attn", "o", "mid", "gate", "up", "out"]
NAMES = {
    "by layer": lambda layer, at: f"block_{layer + 1}/{PARTS[at]}_out",
    "by a counter": lambda layer, at: f"node_{layer * len(PARTS) + at}",
}


def recorded(folder, layers, name, noise):
    values, errors = np.random.default_rng(0), np.random.default_rng(1)
    with tensordrift.record(folder) as run:
        for layer in range(layers):
            for at in range(len(PARTS)):
                array = values.standard_normal((16, 64)) + noise * errors.standard_normal((16, 64))
                run.add(name(layer, at), array.astype(np.float32))
    return discover(str(folder), Side.TARGET, load_settings(None)).parts[0].read()


for layers in map(int, sys.argv[1:] or (100, 1000, 5000)):
    with tempfile.TemporaryDirectory() as scratch:
        golden = recorded(Path(scratch, "golden"), layers, lambda layer, at: f"layers.{layer}.{PARTS[at]}", 0)
        for naming, name in NAMES.items():
            target, start = recorded(Path(scratch, naming), layers, name, 0.01), time.process_time()
            paired = AutoMapping()(target, golden)
            pairs = sum(all(pair) for op in paired.ops for pair in op.tensors)
            seconds, rules = time.process_time() - start, len(paired.learnt.rules)
            print(f"{len(target.ops):,} tensors named {naming}: {pairs:,} paired by {rules:,} rules in {seconds:.1f} s")
