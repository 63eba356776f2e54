"""Run by the Python of an environment that has only the writer, an old torch and JAX. It writes into a folder."""

import importlib.util
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tensordrift_capture
import torch

assert not any(map(importlib.util.find_spec, ("tensordrift", "prefect", "duckdb", "numba", "safetensors")))
sys.modules["tensordrift"] = tensordrift_capture  # as llama.py calls it

from llama import Llama, adamw, rotate_pairs, train  # noqa: E402

folder, x, weight = Path(sys.argv[1]), *np.random.default_rng(0).normal(size=(2, 32, 32)).astype(np.float32) / 6
torch.set_num_threads(1)
for name, model, options in (
    ("healthy", Llama(fused=False), {"autocast": True}),
    ("rotated", Llama(rotate=rotate_pairs), {}),
    ("undecayed", Llama(), {"make": partial(adamw, weight_decay=0)}),
):
    train(folder / name, model, steps=2, level="functions", **options)
# From here on, this torch runs no hooks of any optimizer.
train(folder / "compiled", torch.compile(Llama(), backend="eager"), steps=2, level="functions")

with tensordrift_capture.record(folder / "torch") as run:
    hidden = run.add("first", torch.tensor(x) @ torch.tensor(weight))
    run.add("codes", run.add("second", hidden.tanh()))

for name, activation in ("jax", jnp.tanh), ("jax_faulty", jax.nn.sigmoid):
    with tensordrift_capture.record(folder / name) as run:

        @jax.jit
        def rest(hidden, run=run, activation=activation):
            jax.debug.callback(partial(run.add, "second"), activation(hidden), ordered=True)
            return activation(hidden).astype(jnp.float8_e4m3fn)

        codes = rest(run.add("first", jnp.asarray(x, jnp.bfloat16) @ jnp.asarray(weight, jnp.bfloat16)))
        jax.effects_barrier()
        run.add("codes", codes)
        try:
            jax.jit(partial(run.add, "traced"))(x)
        except TypeError as error:
            print(error)
