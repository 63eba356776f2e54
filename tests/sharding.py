"""Sharded runs for tests, cut with plain NumPy."""

import math

import numpy as np

from tensordrift.tensors.placements import Shard
from tests.dumps import forward, normal, write_msprobe


def cut(array, layout, sizes, place):
    """What the rank at `place` holds of an array, given shards by axis, the outermost first."""
    for axis, shard in layout:
        size, at, length = sizes[axis], place[axis], array.shape[shard.dim]
        shares = np.array(shard.sections or [1] * shard.groups)
        kept = []
        for run in np.split(np.arange(length), np.cumsum(shares * length // shares.sum())[:-1]):
            chunks = [at, 2 * size - 1 - at] if shard.zigzag else [at]
            step = math.ceil(len(run) / (size * len(chunks)))
            kept += [run[chunk * step : (chunk + 1) * step] for chunk in chunks]
        array = array.take(np.concatenate(kept), shard.dim)
    return array


def places(mesh):
    return [dict(zip(mesh, place, strict=True)) for place in np.ndindex(*mesh.values())]


def write_cut(folder, arrays, mesh=None, mode="tensor"):
    """A module for each name, whose output is (array, layout). With no mesh, one process holds everything."""
    for rank, place in enumerate(places(mesh or {})):
        ops = {
            f"Module.{name}.Layer.forward.0": forward([], cut(array, layout if mesh else [], mesh, place))
            for name, (array, layout) in arrays.items()
        }
        write_msprobe(folder / "step0" / f"rank{rank}", ops, mode=mode)
    return folder


def write_mlps(folder, mesh=None, *, unreduced=None, tamper=None, layers=2, batch=4, mode="tensor"):
    """Gated MLPs with residuals: the batch is cut along dp, the fused gate and up along tp, and the layers along pp.

    `unreduced` is a layer that lacks its all-reduce. `tamper(op, rank, output)` may change what a rank computes.
    """
    sizes = {"pp": 1, "dp": 1, "tp": 1} | (mesh or {})
    ranks = [{"pp": 0, "dp": 0, "tp": 0} | place for place in places(mesh or {})]
    ops, parents = [{} for _ in ranks], {}
    x = [cut(normal(batch, 6, 16), [("dp", Shard(0))], sizes, place) for place in ranks]
    for layer in range(layers):
        stage, local = divmod(layer, layers // sizes["pp"])

        def record(module, inputs, outputs, weights=None, stage=stage, local=local, layer=layer):
            outputs = [tamper(f"{layer}.{module}", r, o) if tamper else o for r, o in enumerate(outputs)]
            for rank in (rank for rank, place in enumerate(ranks) if place["pp"] == stage):
                held = {"weight": weights[rank]} if weights else {}
                ops[rank][f"Module.layers.{local}.{module}.forward.0"] = forward([inputs[rank]], outputs[rank], **held)
            return outputs

        def linear(module, inputs, weight, shard):
            weights = [cut(weight, [("tp", shard)], sizes, place) for place in ranks]
            return record(module, inputs, [v @ w.T for v, w in zip(inputs, weights, strict=True)], weights)

        normed = record("norm.Norm", x, [v / np.sqrt((v * v).mean(-1, keepdims=True)) for v in x])
        fused = linear("gate_up.Linear", normed, normal(48, 16, seed=layer + 1) / 4, Shard(0, groups=2))
        gated = record("act.SwiGLU", fused, [np.tanh(gate) * up for gate, up in (np.split(v, 2, -1) for v in fused)])
        terms = linear("down.local.Linear", gated, normal(16, 24, seed=layer + 50) / 5, Shard(1))
        groups = [[r for r, other in enumerate(ranks) if other | {"tp": 0} == place | {"tp": 0}] for place in ranks]
        sums = terms if layer == unreduced else [sum(terms[rank] for rank in group) for group in groups]
        x = [v + y for v, y in zip(x, record("down.RowParallel", gated, sums), strict=True)]
        prefix = f"Module.layers.{local}.down"
        parents[f"{prefix}.local.Linear.forward.0"] = f"{prefix}.RowParallel.forward.0"
    for rank, place in enumerate(ranks):
        if place["pp"] == sizes["pp"] - 1:
            ops[rank]["Module.head.Head.forward.0"] = forward([x[rank]], np.tanh(x[rank]), scale=normal(16))
        if place["pp"] == 0:
            ops[rank] = {"Module.embed.Table.forward.0": forward([], normal(5, 16), table=normal(9, 16))} | ops[rank]
        write_msprobe(folder / "step0" / f"rank{rank}", ops[rank], mode=mode, parents=parents)
    return folder
