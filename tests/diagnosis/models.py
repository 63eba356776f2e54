"""A small network in NumPy that dumps itself as msprobe does, with a fault planted where a test asks."""

import numpy as np

from tests.dumps import BF16, forward, normal, write_msprobe

LAYERS, TOKENS, WIDTH = 4, 32, 64
ROOT = "Module.net.Net.forward.0"


def linear(layer, record="forward"):
    return f"Module.net.{layer}.fc.Linear.{record}.0"


def network(dtype=np.float32, faults=None, *, backward=True):
    """The records, and their parents. `faults` maps "tokens", or (layer, place), to a change of that tensor."""
    ops, parents, saved = {}, {}, []

    def made(key, values):
        with np.errstate(all="ignore"):
            return np.asarray((faults or {}).get(key, lambda same: same)(np.array(values, np.float32))).astype(dtype)

    def product(a, b):
        with np.errstate(all="ignore"):
            return a.astype(np.float32) @ b.astype(np.float32)

    tokens = (faults or {}).get("tokens", np.copy)(np.arange(TOKENS) * 3)
    table = made("table", normal(100, WIDTH))
    x = table[tokens]
    ops["Module.net.embed.Embedding.forward.0"] = forward([tokens], x, weight=table)
    for layer in range(LAYERS):
        weight = made((layer, "weight"), normal(WIDTH, WIDTH, seed=layer + 1) / WIDTH**0.5)
        x = made((layer, "gap"), np.tanh(x.astype(np.float32)))
        y = made((layer, "output"), product(x, weight))
        ops[linear(layer)] = forward([x], y, weight=weight)
        saved.append((x, weight))
        x = y
    parents |= dict.fromkeys(ops, ROOT)
    ops[ROOT] = forward([tokens], x)
    arriving = made("loss", x)
    for layer in reversed(range(LAYERS * backward)):
        x, weight = saved[layer]
        ops[linear(layer, "parameters_grad")] = {"weight": made((layer, "weight_gradient"), product(x.T, arriving))}
        produced = made((layer, "gradient"), product(arriving, weight.T))
        ops[linear(layer, "backward")] = {"input": [arriving], "output": [produced]}
        with np.errstate(all="ignore"):
            arriving = made((layer, "arriving"), produced.astype(np.float32) * (1 - x.astype(np.float32) ** 2))
    return ops, parents


def write_pair(folder, faults=None, dtype=BF16, mode="tensor"):
    """A target with the faults, and a float32 golden."""
    return write_run(folder / "target", dtype, faults, mode), write_run(folder / "golden", np.float32, None, mode)


def write_run(folder, dtype, faults=None, mode="tensor"):
    ops, parents = network(dtype, faults)
    return write_msprobe(folder, ops, parents=parents, mode=mode)


def write_ops(folder, make, *, places=("",), **options):
    """Both sides of `make(dtype, is_target, place)`, which gives the records of one step and rank."""
    for side, dtype in ("target", BF16), ("golden", np.float32):
        for place in places:
            write_msprobe(folder / side / place, make(dtype, side == "target", place), **options)
    return folder / "target", folder / "golden"


def changed(index, by):
    def change(values):
        values[index] += by
        return values

    return change


def first_op(result):
    return result.first_fault.op if result.first_fault else result.verdict
