"""Holding a quantised weight to what rounding the golden's weight to its grid gives.

A block's step is its largest golden value over the largest code. Every element must be the golden's, rounded by such a
step; only the block's extremes may be clipped a little, as by a quantiser that searches for its scale.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.grid_finding import held_in, recognised, recognised_in_whole, whole_of
from tensordrift.tensors.quantised import Codes, Grid, grid_of
from tensordrift.tensors.views import Array, View

# In steps. Rounding gives a half, and llama.cpp's searched scales 0.57.
_ROUNDED, _CLIPPED, _CLIPPED_FLOAT = 0.6, 1.5, 1.05
_CLIPPED_SHARE = 1 / 3  # of a block's range, where the scales are rounded to a few bits themselves, as GGUF's are
_WHOLE = 1.25  # times the expected error, which is step / √12
_WRECKED = 0.7  # a relative error that no grid excuses
_FINEST = 0.05  # of the typical block's step: quantisers keep the scales of dead blocks from zero
_ROUNDINGS = 4  # of a quantiser that works in 16 bits
_OF_SUMS = 16  # bits: wider codes are an accumulator's, whose scale does not come from their own range
_CLEARLY = 0.8  # a cause must leave less than this share of the error
_TILE = 1 << 16


class Fit(NamedTuple):
    """The columns of `tensors` that have these names."""

    grid: str  # such as "int4 in groups of 32"
    grid_declared: bool  # by the dump; or else it was recognised
    grid_rel_l2: float  # the error that the grid is expected to give
    grid_ratio: float  # the worst error over the most that the grid explains. Over 1, the weight is wrong
    grid_cause: str | None  # what is wrong with it


class _Blocks(NamedTuple):
    """Arrays with an item a block."""

    reach: Array  # the golden's largest absolute value
    low: Array  # the target's extremes
    high: Array


class _Tile(NamedTuple):
    """Arrays with an item an element."""

    target: Array
    golden: Array
    block: Array
    step: Array  # that the golden's range gives
    expected: Array  # the error, times √12
    limit: Array
    is_clipped: Array


@np.errstate(all="ignore")
def fit(target: View, golden: View) -> Fit | None:
    """Return how well a weight's grid explains its error, or None if it lies on none. The views have one shape."""
    declared, is_scaled = grid_of(target), True
    if not declared and (found := recognised_in_whole(target) or recognised(target)):
        target, is_scaled = found
    if not (grid := grid_of(target)) or not (codes := Codes.of(grid.codes)) or not math.prod(target.shape):
        return None
    held = target.dtype, golden.dtype, "float32" if declared else held_in(target)
    round_off = min(max(map(dtypes.round_off, held)), dtypes.round_off("bfloat16"))
    blocks = _blocks(target, golden, grid)
    if (fused := whole_of(target)) is not target and (of_whole := grid_of(fused)):
        # A scale may serve the other parts of a fused weight too, which answer for their own values.
        shared = _blocks(fused, fused, of_whole)
        is_beyond = (shared.high > blocks.high) | (shared.low < blocks.low)
        np.maximum(blocks.reach, shared.reach, out=blocks.reach, where=is_beyond & (blocks.low <= blocks.high))
    if not is_scaled:
        blocks.reach[:], round_off = codes.largest, dtypes.round_off(golden.dtype)
    is_searched = bool(declared) and not grid.scales and 0 < codes.bits < 8
    sums, worst, worst_tile = np.zeros(3), 0.0, None
    for tile in _tiles(target, golden, grid, codes, blocks, round_off, is_searched):
        error = tile.target - tile.golden
        sums += [np.vdot(each, each) for each in (error, tile.expected, tile.golden)]
        ratio = float(np.nan_to_num(np.max(np.abs(error) / tile.limit), nan=np.inf, posinf=np.inf))
        if ratio >= worst:
            worst, worst_tile = ratio, tile
    error, expected, size = np.sqrt(sums / [1, 12, 1]).tolist()
    whole = error / expected / (_WHOLE + 2 / math.sqrt(math.prod(target.shape))) if expected else 0
    cause = _cause(worst_tile) if max(worst, whole) > 1 and worst_tile else None
    if not cause and error > _WRECKED * size:
        worst, cause = error / size / _WRECKED if size else math.inf, "its grid is so coarse that little is left of it"
    words = f"{grid.codes} {_layout(grid, target) if is_scaled else 'with no scale'}"
    return Fit(words, bool(declared), expected / size if size else 0, max(worst, whole), cause)


def _read(grid: Grid, *views: View) -> Iterator[list[Array]]:
    for box, _ in Chunks.of(grid.blocks.shape, _TILE):
        values = (np.ascontiguousarray(view.read(box), np.float32) for view in views)
        yield [np.ascontiguousarray(grid.blocks.read(box)), *values]


def _blocks(target: View, golden: View, grid: Grid) -> _Blocks:
    found = _Blocks(*(np.full(grid.block_count, start, np.float32) for start in (0, np.inf, -np.inf)))
    for arrays in _read(grid, target, golden):
        block, ours, theirs = map(np.ravel, arrays)
        np.maximum.at(found.reach, block, np.abs(theirs))
        np.minimum.at(found.low, block, ours)
        np.maximum.at(found.high, block, ours)
    return found


def _tiles(
    target: View, golden: View, grid: Grid, codes: Codes, blocks: _Blocks, round_off: float, is_searched: bool
) -> Iterator[_Tile]:
    finest = max(_FINEST * float(np.median(blocks.reach[blocks.low <= blocks.high])), 1e-30)
    of_runs = _of_runs(blocks.reach, *grid.runs) if grid.runs else None
    for block, ours, theirs, *scales in _read(grid, target, golden, *filter(None, [grid.scales])):
        reach, size = np.maximum(blocks.reach[block], finest), np.abs(theirs)
        widest = step = codes.step(reach, theirs)
        if codes.bits and scales:  # with zero points, the step is finer
            step = np.abs(scales[0]) if codes.bits > _OF_SUMS else np.minimum(step, np.abs(scales[0]))
        is_clipped = ours == np.where(theirs > ours, blocks.high[block], blocks.low[block])
        of_clipped = step * (_CLIPPED if codes.bits else _CLIPPED_FLOAT)
        if is_searched:
            of_clipped = np.maximum(of_clipped, _CLIPPED_SHARE * reach)
        # A zero point is added in 16 bits too, which rounds even a small value as coarsely as the largest.
        slack = round_off * (_ROUNDINGS * size + reach * bool(codes.bits))
        slack += 0 if of_runs is None else of_runs[block]
        limit = np.where(is_clipped, of_clipped, _ROUNDED * step) + slack + 1e-30
        yield _Tile(ours, theirs, block, widest, step + round_off * size, limit, is_clipped)


def _of_runs(reach: Array, length: int, codes: int) -> Array:
    """Return each block's error from a scale that is itself rounded, to a code of the largest in its run."""
    return np.repeat(np.maximum.reduceat(reach / codes, np.arange(0, len(reach), length)), length)


def _cause(tile: _Tile) -> str:
    """Return what would bring the elements of the worst tile back within their limits, in a few words."""
    ours, theirs, limit = tile.target.astype(float), tile.golden.astype(float), tile.limit
    error = ours - theirs
    is_off = ~(np.abs(error) <= limit)
    if not np.isfinite(ours).all():
        return "it holds NaN or Inf"
    if not ours[is_off].any() and np.abs(theirs[is_off]).max(initial=0) == np.abs(theirs).max():
        return "it holds zeros where the golden is largest"
    if tile.is_clipped[is_off].all():
        return "its largest values are clipped, as by scales that are too small"
    # Only the blocks with an element that is off are asked.
    asked = np.isin(tile.block, tile.block[is_off])
    number = np.unique(tile.block[asked], return_inverse=True)[1]

    def mean(values: Array) -> Array:
        return np.asarray(np.bincount(number, values[asked]) / np.bincount(number))

    def mends(values: Array) -> bool:
        left = np.linalg.norm(values - theirs[asked])
        return bool(left <= _WHOLE * np.linalg.norm(np.maximum(tile.step, tile.expected)[asked]) / math.sqrt(12))

    for axis in (axis for axis, size in enumerate(ours.shape) if size % 2 == 0):
        if mends(ours.take(np.arange(ours.shape[axis]) ^ 1, axis)[asked]):
            return "neighbouring codes are swapped, as by the other order of nibbles"
    factors, offsets = mean(ours * theirs) / mean(theirs * theirs), mean(error)
    by_factors, by_offsets = ours[asked] / factors[number], ours[asked] - offsets[number]
    if mends(by_offsets) and not mends(ours[asked]) and not mends(by_factors):
        return "whole blocks are offset, as by wrong zero points"
    common = np.vdot(ours, theirs) / np.vdot(theirs, theirs)
    if (np.abs(ours / common - theirs) <= np.maximum(limit, _ROUNDED * tile.step)).all():
        return f"its scales are {common:.3g} times those that its codes were made with"
    if mends(by_factors) and np.linalg.norm(by_factors - theirs[asked]) < _CLEARLY * np.linalg.norm(error[asked]):
        return "some blocks have other scales than those that their codes were made with"
    return "it is more than one rounding off: its scales are too large, or its codes are wrong"


def _layout(grid: Grid, weight: View) -> str:
    """Return which elements share a scale, in a few words."""
    if grid.block_count == 1:
        return "by tensor"
    # The first block's length along each axis.
    lengths = []
    for axis, size in enumerate(weight.shape):
        line = grid.blocks.read(tuple(slice(0, size if at == axis else 1) for at in range(len(weight.shape)))).ravel()
        lengths.append(int(np.argmax(line != line[0])) or size)
    if all(length in (1, size) for length, size in zip(lengths, weight.shape, strict=True)):
        return "by channel"
    return f"in groups of {'x'.join(str(length) for length in lengths if length > 1)}"
