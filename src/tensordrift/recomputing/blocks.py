"""Carrying out a Blockwise computation, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from tensordrift.ops.computations import Blockwise
from tensordrift.ops.rounded import Rounded, Values, value_of
from tensordrift.recomputing.drift import Drift
from tensordrift.recomputing.precision import Precision
from tensordrift.recomputing.tally import Slices, Tally
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent, middle, place, tile_shape, tiles, whole
from tensordrift.tensors.transforms import crop
from tensordrift.tensors.views import Array, View

_BLOCK = 1 << 15  # elements: a formula's steps each make an array, and all should stay in the CPU's cache
_NONE = np.zeros(())
_ones = lru_cache(maxsize=16)(np.ones)


def add_blocks(tally: Tally, work: Blockwise, precision: Precision, is_plain: bool) -> None:
    """Add the computation's error to the tally; and with `is_plain`, the rounding of a plain implementation."""
    shape = work.observed.shape
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
    for box, observed, expected, spread in evaluate(work, precision, is_plain):
        error = observed - expected
        squares = [np.square(error, out=error), np.square(expected), precision.steps(observed), *[spread] * is_plain]
        if not (math.isfinite(squares[0].sum()) and expected.min() > dtypes.MASK):
            masked = (expected < dtypes.MASK) & (np.abs(observed / expected - 1) < 2 * precision.round_off)
            kept = np.isfinite(observed) & np.isfinite(expected) & ~masked
            tally.unexplained += int(np.count_nonzero(np.isfinite(observed) & ~np.isfinite(expected)))
            squares = [np.where(kept, each, 0) for each in squares]
        width = extent(box)[last] if box else 1
        errors, sizes, *roundings = [each.reshape(-1, width) for each in squares]
        found = []
        for index, axes in (0, slice(last)), (1, slice(last, last + 1)):
            ones = _ones(errors.shape[1 - index], errors.dtype)
            error, once, *plain = [(each.T if index else each) @ ones for each in (errors, *roundings)]
            of_plain = precision.relative * plain[0].astype(float) if plain else None
            found.append(
                Slices(error, precision.once * once, of_plain, len(ones), partial(place, box[axes], shape[axes]))
            )
        tally.add(float(found[0].error.sum()), float(sizes.sum()), *found)


def rough_blocks(work: Blockwise, precision: Precision) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of the observed result and of the right one, which is NaN in a block that holds a mask."""
    for _, observed, expected, _ in evaluate(work, precision, is_plain=False):
        yield observed, expected if expected.min() > dtypes.MASK else expected * np.nan


def evaluate(work: Blockwise, precision: Precision, is_plain: bool) -> Iterator[tuple[Box, Array, Array, Array]]:
    """Yield boxes of the result, each with its observed values, the right ones, and their spread if `is_plain`."""
    steps = _steps(work.shape, work.whole, _BLOCK // work.work)
    outer = tuple([size if axis in work.summed else steps[axis] for axis, size in enumerate(work.shape)])
    for box in [whole(outer)] if outer == work.shape else tiles(whole(work.shape), outer):
        if work.summed:
            found = _summed(work, (_block(work, inner, precision, is_plain) for inner in tiles(box, steps)), precision)
        else:
            found = _block(work, box, precision, is_plain)
        own = _within(work.observed, box, (*work.whole, *work.summed))
        observed = np.atleast_1d(work.observed.read(own).astype(precision.wide))
        spread = np.where(np.isfinite(found.spread), found.spread, 0) if isinstance(found, Rounded) else 0
        expected = np.asarray(value_of(found), precision.wide)
        yield own, observed, _spread_over(expected, observed), _spread_over(spread, observed) if is_plain else _NONE


def sample_of_blocks(work: Blockwise, elements: int) -> Blockwise:
    """Return the computation of about so many elements, from the middle of the result."""
    steps = _steps(work.shape, (*work.whole, *work.summed), elements // work.work)
    box = middle(work.shape, steps)
    if extent(box) == work.shape:
        return work
    operands = [view and crop(view, _within(view, box, work.whole)) for view in work.operands]
    observed = crop(work.observed, _within(work.observed, box, (*work.whole, *work.summed)))
    return replace(work, operands=operands, observed=observed, shape=extent(box))


@lru_cache(maxsize=1024)  # many ops have few shapes
def _steps(shape: Shape, uncut: tuple[int, ...], most: int) -> Shape:
    """Return the shape of a block that has at most so many indices on the axes that may be cut."""
    steps = tile_shape(tuple(1 if axis in uncut else size for axis, size in enumerate(shape)), max(most, 1))
    return tuple(size if axis in uncut else steps[axis] for axis, size in enumerate(shape))


def _spread_over(values: Values, like: Array) -> Array:
    return values if np.shape(values) == like.shape else np.broadcast_to(values, like.shape)


def _within(view: View, box: Box, uncut: tuple[int, ...]) -> Box:
    """Return the part of a view that broadcasts to the box."""
    return tuple([slice(0, size) if size == 1 or axis in uncut else box[axis] for axis, size in enumerate(view.shape)])


def _block(work: Blockwise, box: Box, precision: Precision, is_plain: bool) -> Values:
    def operand(view: View) -> Values:
        values = view.read(_within(view, box, work.whole)).astype(precision.wide, copy=False)
        if not is_plain or dtypes.is_discrete(view.dtype):
            return values
        is_finer = dtypes.round_off(view.dtype) < precision.round_off  # so the op may begin by rounding it
        return Rounded(values, precision.arithmetic.rounding(values) if is_finer else 0, precision.arithmetic)

    return work.function(*(view and operand(view) for view in work.operands), **work.settings)


def _summed(work: Blockwise, blocks: Iterator[Values], precision: Precision) -> Values:
    total = squares = spread = alike = np.zeros(())
    count = math.prod(work.shape[axis] for axis in work.summed)
    running = min(work.running, count) if precision.arithmetic.is_narrow else 1
    drift = Drift.of(work, precision) if work.running >= count > 1 else None
    for block in blocks:
        total = total + value_of(block).sum(work.summed, float, keepdims=True)
        if isinstance(block, Rounded):
            squares = squares + np.square(block.value).sum(work.summed, float, keepdims=True)
            spread = spread + block.spread.sum(work.summed, float, keepdims=True)
            if drift:
                drift.add(block.value)
            if running > 1:
                steps = np.abs(block.value - np.roll(block.value, 1, max(work.summed, key=work.shape.__getitem__)))
                is_alike = steps <= precision.round_off * np.abs(block.value)
                alike = alike + is_alike.sum(work.summed, keepdims=True) / count
    if not squares.ndim:
        return total
    # Partial sums may be rounded before they are added up.
    own = squares + precision.arithmetic.summing(count, squares, total, running)
    # A running sum rounds equal terms the same way; and if they keep one sign, it grows until it drops them.
    one_sign = np.nan_to_num(total * total / (count * squares))
    own = own + (alike * running) ** 3 * squares / 16 + np.square(one_sign * (running - 1) * total) / 8
    return Rounded(total, spread + np.maximum(own, drift.spread if drift else 0), precision.arithmetic)
