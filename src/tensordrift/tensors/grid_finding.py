"""Finding the grid that a weight's values lie on, where its dump declares none. The golden has no say in it.

A quantiser gives a block's extremes its extreme codes. So each width of codes implies a step, and the other values
must be whole steps apart. That is tried on a few blocks of each likely shape.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Chunks, Shape, middle, tile_shape
from tensordrift.tensors.quantised import TILE, Codes, block_along, on_grid
from tensordrift.tensors.transforms import Derived, crop, reshape
from tensordrift.tensors.views import Array, View

# The coarsest first, as their values lie on finer grids too.
KINDS = (*(f"int{bits}" for bits in range(2, 9)), "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz")
_GROUPS = 256, 128, 64, 32, 16
_BLOCKS, _VALUES = 12, 64  # that are sampled; and distinct ones of each block
_SEEN = 1 << 14  # elements of a block that those are chosen from
_MOST = 0.7  # of the sampled blocks must fit
_PROOF = 20  # nats: values that lie on no grid fit so well once in 5e8
_EXACT = 1e-3  # steps


class Recognised(NamedTuple):
    view: View  # the weight, with its grid
    is_scaled: bool = True  # or else its values are 8-bit floats as they are


class _Sample(NamedTuple):
    """Arrays with a row a block."""

    values: Array  # sorted
    low: Array
    high: Array


@np.errstate(all="ignore")
def recognised(weight: View) -> Recognised | None:
    """Return the weight on the grid that most of its blocks are proved to lie on, if there is one."""
    if len(weight.shape) < 2 or not math.prod(weight.shape):
        return None
    held, best, most = held_in(weight), None, _MOST
    for view, block in _layouts(weight):
        sample = _sample(view, block)
        for kind in KINDS:
            if (share := _proved_share(sample, kind, held)) > most:
                is_bare = math.prod(block) == math.prod(weight.shape) and _is_bare(sample.values, kind)
                best, most = Recognised(reshape(on_grid(view, kind, block), weight.shape), not is_bare), share
            if most == 1:
                return best
    return best


def recognised_in_whole(part: View) -> Recognised | None:
    """Return a part of a fused weight on the grid of the whole, whose extremes it may lack."""
    if (fused := whole_of(part)) is part or not (found := recognised(fused)):
        return None

    def cut(view: View) -> View:
        return replace(view, source=cut(view.source)) if view is not fused and isinstance(view, Derived) else found.view

    return found._replace(view=cut(part))


def whole_of(view: View) -> View:
    """Return the largest view that this was cut out of; or else itself."""
    if not (isinstance(view, Derived) and view.only_moves):
        return view
    return fused if math.prod((fused := whole_of(view.source)).shape) > math.prod(view.shape) else view


def held_in(weight: View) -> str:
    """Return the narrowest of its own dtype and the 16-bit ones that holds a weight's values. It may be widened."""
    values = weight.read(middle(weight.shape, tile_shape(weight.shape, _SEEN))).astype(np.float32)
    with np.errstate(all="ignore"):
        holding = (name for name in ("bfloat16", "float16") if (values.astype(dtypes.to_numpy(name)) == values).all())
        return next(holding, "float32")


def _layouts(weight: View) -> list[tuple[View, Shape]]:
    """Return the blocks that quantisers use, the largest first, each with the weight in the shape that it cuts."""
    shape, last = weight.shape, len(weight.shape) - 1
    blocks = [shape, *(block_along(shape, shape, axis) for axis in (0, last))]
    blocks += [block_along(shape, shape, axis, size) for axis in (last, last - 1) for size in (shape[axis], *_GROUPS)]
    blocks += [(*[1] * (last - 1), TILE, TILE)]
    found = [(weight, block) for block in dict.fromkeys(tuple(map(min, each, shape)) for each in blocks)]
    # Groups may also run on from row to row.
    found += [(reshape(weight, (-1,)), (size,)) for size in _GROUPS if shape[-1] % size]
    return sorted(found, key=lambda each: -math.prod(each[1]))


def _sample(view: View, block: Shape) -> _Sample:
    counts = [max(size // step, 1) for size, step in zip(view.shape, block, strict=True)]
    total, rows = math.prod(counts), []
    for number in np.unique((np.arange(_BLOCKS) * 0.618034 % 1 * total).astype(int)):
        corner = zip(np.unravel_index(number, counts), block, view.shape, strict=True)
        box: Box = tuple(slice(int(at) * step, min(int(at + 1) * step, size)) for at, step, size in corner)
        part, seen = crop(view, box), list[Array]()
        for piece, _ in Chunks.of(part.shape):
            values = part.read(piece).astype(np.float32).ravel()
            seen += [values[:: math.prod(block) // _SEEN | 1], np.array([values.min(), values.max()])]
        distinct = np.unique(np.concatenate(seen))
        few = distinct[np.linspace(0, len(distinct) - 1, _VALUES * _BLOCKS // min(total, _BLOCKS)).astype(int)]
        rows.append((few, few[:1], few[-1:]))
    return _Sample(*(np.array(each, float) for each in zip(*rows, strict=True)))


def _proved_share(sample: _Sample, kind: str, held: str) -> float:
    """Return the share of the blocks that lie on a grid of this kind; or 0 if chance could give that."""
    values, low, high = sample
    off, room = _misses(sample, kind, held)
    if not (fits := (off <= room).all(-1)).any():
        return 0
    # A value that was seen before, a zero and an extreme would lie on any grid.
    tells = (np.diff(values, prepend=low) > 0) & (values != 0) & (values < high)
    proof = np.where(fits, -np.log(np.where(tells, np.minimum(2 * room, 1), 1)).sum(-1), 0).max(0) - math.log(len(off))
    return float((proof > 0).sum() / tells.any(-1).sum()) if proof[proof > 0].sum() > _PROOF else 0


def _misses(sample: _Sample, kind: str, held: str) -> tuple[Array, Array]:
    """Return how many steps each value is from a code, and how far rounding could move it, for each way to scale."""
    codes, (values, low, high) = Codes.of(kind), sample
    assert codes
    reach, span, twice = np.maximum(high, -low), high - low, 2 * dtypes.round_off(held)
    room = twice * (np.abs(values) + dtypes.limits(held)["tiny"])  # the extreme that gives the step was rounded too
    if not codes.bits:
        scale = np.stack([reach / codes.largest, np.ones_like(reach)])  # any power of two looks like 1
        step = np.ldexp(scale, np.frexp(values / scale)[1] - codes.fraction - 1)
        places = values / step
    else:
        # An extreme may miss the last code: ranges are lopsided, and zero points and scales are rounded.
        short = np.arange(2 + (codes.bits > 6))[:, None, None]
        steps, with_zero = 2**codes.bits - 1 - short, np.maximum(high, 0) - np.minimum(low, 0)
        # Symmetric; with a zero point that is a code; and with any zero point.
        step = np.concatenate([reach / (codes.largest + 1 - short), with_zero / steps, span / steps])
        has_origin = np.arange(len(step))[:, None, None] >= 2 * len(short)
        places, room = (values - has_origin * low) / step, room + has_origin * (twice * np.maximum(span, reach))
    return np.abs(places - np.rint(places)), room / step + _EXACT


def _is_bare(values: Array, kind: str) -> bool:
    return kind in dtypes.NAMES and "float" in kind and bool((values.astype(dtypes.to_numpy(kind)) == values).all())
