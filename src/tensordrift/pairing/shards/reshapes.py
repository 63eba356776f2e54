"""Carrying a layout through a reshape in which no rank's data moves."""

import math

from tensordrift.pairing.shards.dim_trans import propagate
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.placements import Layout, Mesh, Shard

_Shards = list[tuple[str, Shard]]


def carry(layout: Layout, source: Shape, target: Shape, sizes: Mesh) -> Layout | None:
    """The layout of the reshaped whole; None where none describes what the ranks then hold."""
    shards = [(axis, placement) for axis, placement in layout if isinstance(placement, Shard)]
    if 0 in source or any(shard.sections or shard.zigzag for _, shard in shards):
        return None
    carried = _by_paddle(shards, source, target, sizes) or exactly(shards, source, target, sizes)
    return None if carried is None else (*carried, *(entry for entry in layout if entry not in shards))


def exactly(shards: _Shards, source: Shape, target: Shape, sizes: Mesh) -> _Shards | None:
    """The exact rule, for even shards.

    Each mesh axis has a weight w: the element at flat index f lives at coordinate ⌊f / w⌋ mod p. A reshape keeps flat
    indices, and so weights. An axis then cuts the dim whose stride divides w, in as many groups as w·p goes into it.
    """
    weights = _weights(shards, source, sizes)
    if weights is None:
        return None
    left = [math.prod(target[dim:]) for dim in range(len(target))]  # of each dim and the later ones, after its cuts
    carried = []
    for axis in sorted(weights, key=weights.__getitem__, reverse=True):
        weight, size = weights[axis], sizes[axis]
        dim = next((dim for dim in range(len(target)) if weight % math.prod(target[dim + 1 :]) == 0), None)
        if dim is None or left[dim] % (weight * size):
            return None
        carried.append((axis, Shard(dim, left[dim] // (weight * size))))
        left[dim] //= size
    return carried


def _by_paddle(shards: _Shards, source: Shape, target: Shape, sizes: Mesh) -> _Shards | None:
    """Paddle's answer, where it can be trusted: in the co-shard variant, when it leaves the input as it is."""
    if not all(shard.is_plain for _, shard in shards):
        return None
    mapping = tuple(
        tuple(number for number, (_, shard) in enumerate(shards) if shard.dim % len(source) == dim)
        for dim in range(len(source))
    )
    moved, output = propagate(source, target, mapping, tuple(sizes[axis] for axis, _ in shards), co_shard=True)
    if moved != mapping:
        return None
    return [(shards[number][0], Shard(dim)) for dim, numbers in enumerate(output) for number in numbers]


def _weights(shards: _Shards, shape: Shape, sizes: Mesh) -> dict[str, int] | None:
    lengths, weights = list(shape), {}
    earlier: list[list[tuple[int, int]]] = [[] for _ in shape]  # each dim's cuts: the run that a rank took, and p
    for axis, shard in shards:
        dim, size = shard.dim % len(shape), sizes[axis]
        run, rest = divmod(lengths[dim], shard.groups * size)
        if rest:
            return None
        weight = run
        for other_run, other_size in reversed(earlier[dim]):  # from a piece's indices back to those of the whole
            if weight % other_run == 0:
                weight *= other_size
            elif other_run % (weight * size):
                return None
        earlier[dim].append((run, size))
        lengths[dim] //= size
        weights[axis] = weight * math.prod(shape[dim + 1 :])
    return weights
