"""A whole tensor as a lazy view over what the ranks of one mesh axis hold, and the inverse: what one rank holds.

The functions raise ValueError when the shapes do not allow the placement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from tensordrift.tensors.boxes import Box, Shape, whole
from tensordrift.tensors.placements import Partial, Shard
from tensordrift.tensors.transforms import Combined, Derived, add, concatenate, crop, normal_axis, reshape
from tensordrift.tensors.views import Array, View

_FEW_GROUPS = 64  # are cropped one by one: through a reshape, a box that touches two groups reads both in full


@dataclass(frozen=True)
class _Divided(Derived):
    divisor: int

    def read(self, box: Box) -> Array:
        return self.source.read(box) / self.divisor


@dataclass(frozen=True)
class _Extreme(Combined):
    largest: bool

    def read(self, box: Box) -> Array:
        return np.asarray(reduce(np.maximum if self.largest else np.minimum, (part.read(box) for part in self.parts)))


def unshard(parts: Sequence[View], placement: Shard | Partial) -> View:
    """`parts` are in the order of their coordinates."""
    shape = joined_shape([part.shape for part in parts], placement)
    if isinstance(placement, Partial):
        if placement.reduction in ("max", "min"):
            return _Extreme(parts[0].dtype, shape, tuple(parts), placement.reduction == "max")
        total = add(parts)
        return _Divided(total.dtype, shape, total, len(parts)) if placement.reduction == "mean" else total
    dim = placement.dim % len(shape)
    if placement.is_plain:
        return concatenate(parts, dim)
    if placement.groups <= _FEW_GROUPS or placement.zigzag:
        return concatenate(_in_order(parts, placement, dim), dim)
    # Groups may be thousands, as when heads are folded behind the batch: give them an axis of their own.
    before, groups, after = shape[:dim], placement.groups, shape[dim + 1 :]
    grouped = [reshape(part, (*before, groups, part.shape[dim] // groups, *after)) for part in parts]
    return reshape(concatenate(grouped, dim + 1), shape)


def joined_shape(shapes: Sequence[Shape], placement: Shard | Partial) -> Shape:
    first = shapes[0]
    if isinstance(placement, Shard):
        dim = normal_axis(placement.dim, first)
        if all(len(s) == len(first) and s[:dim] == first[:dim] and s[dim + 1 :] == first[dim + 1 :] for s in shapes):
            for length in {shape[dim] for shape in shapes}:
                _local_runs(placement, length)
            return (*first[:dim], sum(shape[dim] for shape in shapes), *first[dim + 1 :])
    elif len(set(shapes)) == 1:
        return first
    raise ValueError(f"shapes {[list(shape) for shape in dict.fromkeys(shapes)]} cannot be joined as '{placement}'")


def held(shape: Shape, cuts: Sequence[tuple[Shard | Partial, int, int]]) -> list[list[range]]:
    """For each dim, the indices that a rank holds. A cut is a placement, its axis's size, and the rank's coordinate.

    An uneven cut gives ⌈n / p⌉ to each rank for as long as they last, as PyTorch and Paddle do.
    """
    indices = [[range(length)] for length in shape]
    for placement, size, coordinate in cuts:
        if isinstance(placement, Shard):
            dim = normal_axis(placement.dim, shape)
            chunks = (coordinate, 2 * size - 1 - coordinate) if placement.zigzag else (coordinate,)
            runs = _spans(placement.runs(sum(map(len, indices[dim]))))
            wanted = [_chunk(run, chunk, size * len(chunks)) for run in runs for chunk in chunks]
            indices[dim] = [taken for span in wanted for taken in _take(indices[dim], span)]
    return indices


def _in_order(parts: Sequence[View], placement: Shard, dim: int) -> list[View]:
    """The runs of every part, in the order that they have in the whole."""
    cropped = [
        [
            crop(part, (*whole(part.shape[:dim]), slice(run.start, run.stop), *whole(part.shape[dim + 1 :])))
            for run in _spans(_local_runs(placement, part.shape[dim]))
        ]
        for part in parts
    ]
    return [
        view
        for number, views in enumerate(zip(*cropped, strict=True))
        for view in (reversed(views) if placement.zigzag and number % 2 else views)
    ]


def _local_runs(placement: Shard, length: int) -> list[int]:
    runs = placement.runs(length)
    if not placement.zigzag:
        return runs
    if any(run % 2 for run in runs):
        raise ValueError(f"a length of {length} does not hold the two equal chunks of '{placement}'")
    return [run // 2 for run in runs for _ in range(2)]


def _spans(lengths: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def _chunk(run: range, number: int, count: int) -> range:
    step = -(-len(run) // count)
    return run[number * step : (number + 1) * step]


def _take(runs: Sequence[range], span: range) -> list[range]:
    """The items at these positions of runs laid end to end."""
    places = zip(runs, _spans([len(run) for run in runs]), strict=True)
    taken = (run[max(span.start - at.start, 0) : max(span.stop - at.start, 0)] for run, at in places)
    return [run for run in taken if run]
