"""A quick look at values, to choose between ways of joining shards. Nothing is judged by it."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.formats.records import Statistics, Tensor
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Chunks, Shape, whole
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View

EXPLAINED = 0.02  # a wrong layout is off by about 1
UNKNOWN = 0.1  # where nothing can be read: worse than a layout that explains, and better than a wrong one

_WHOLE_ELEMENTS = 1 << 16
_WINDOWS, _WINDOW_ELEMENTS = 12, 1 << 10
_ROUND_OFFS = 4  # copies this close agree


class Probe:
    """Samples of one tensor, to hold others against. With `thorough`, the sample is all of it."""

    def __init__(self, reference: Tensor, *, thorough: bool = False) -> None:
        self._reference, self._thorough = reference, thorough

    def error(self, tensor: Tensor) -> float:
        """The distance, as a share of how much the reference varies: a near-constant tensor hides nothing."""
        reference = self._reference
        if not (tensor.view and reference.view):
            ours, theirs = tensor.statistics, reference.statistics
            return _apart(ours, theirs) if ours and theirs else UNKNOWN
        try:
            view = reshape(tensor.view, reference.view.shape)
            with np.errstate(all="ignore"):
                if self._sample is None:
                    boxes = (box for box, _ in Chunks.of(view.shape))
                    sums = sum(_sums(_values(view, [box]), _values(reference.view, [box])) for box in boxes)
                else:
                    sums = _sums(_values(view, _windows(view.shape)), self._sample)
        except UnreadableError:  # measuring will meet it again, and report it
            return UNKNOWN
        except ValueError:
            return math.inf
        off, varied, squares, unmatched, count = np.asarray(sums).tolist()
        error = (math.sqrt(off / (varied or squares or off)) if off else 0.0) + unmatched / (count or 1)
        return math.inf if math.isnan(error) else float(error)

    @cached_property
    def _sample(self) -> Array | None:
        """None if all must be read, as when windows on a sparse tensor show nothing."""
        view = self._reference.view
        assert view is not None
        small = math.prod(view.shape) <= _WHOLE_ELEMENTS
        sample = _values(view, _windows(view.shape)) if small or not self._thorough else None
        return sample if small or (sample is not None and np.nan_to_num(sample).any()) else None


def agree(pieces: Sequence[Tensor]) -> bool:
    """Whether they are copies of each other, up to rounding."""
    first, *others = pieces
    probe, limit = Probe(first), _ROUND_OFFS * dtypes.round_off(first.dtype)
    return all(other.shape == first.shape and probe.error(other) <= limit for other in others)


def damage_of(piece: Tensor) -> str | None:
    """Also what only shows when its file is opened."""
    try:
        if piece.view:
            piece.view.read(tuple([slice(max(size - 1, 0), size) for size in piece.view.shape]))
    except UnreadableError as error:
        return str(error)
    return piece.damage


@lru_cache(maxsize=256)
def _windows(shape: Shape) -> list[Box]:
    """Boxes scattered over every dim at once, so that each shard and each pair of shards is met."""
    if math.prod(shape) <= _WHOLE_ELEMENTS:
        return [whole(shape)]
    sides, room = [], _WINDOW_ELEMENTS
    for length in reversed(shape):
        sides.append(min(length, room))
        room = max(room // sides[-1], 1)
    random = np.random.default_rng(0)
    corners = [
        random.permutation(np.linspace(0, length - side, _WINDOWS).round().astype(int)).tolist()
        for length, side in zip(shape, reversed(sides), strict=True)
    ]
    return [
        tuple([slice(at, at + side) for at, side in zip(corner, reversed(sides), strict=True)])
        for corner in zip(*corners, strict=True)
    ]


def _values(view: View, boxes: list[Box]) -> Array:
    """Flat, in float64, with NaN for masks and for what is not finite."""
    values = np.concatenate([np.asarray(view.read(box)).real.astype(np.float64).ravel() for box in boxes])
    values[np.isinf(values) | (values <= dtypes.lowest(view.dtype))] = np.nan
    return values


def _sums(values: Array, reference: Array) -> Array:
    """No dot products: BLAS would start threads for them."""
    off, kept, unmatched = values - reference, reference, 0
    if np.isnan(off.sum()):
        lacks, lacked = np.isnan(values), np.isnan(reference)
        off, kept, unmatched = off[~(lacks | lacked)], reference[~lacked], int(np.count_nonzero(lacks != lacked))
    varied = kept - kept.sum() / max(len(kept), 1)
    return np.array([*(np.einsum("i,i", terms, terms) for terms in (off, varied, kept)), unmatched, len(values)])


def _apart(ours: Statistics, theirs: Statistics) -> float:
    """The largest difference in a statistic, as a share of the extremes, or of the norm."""
    both = [(a or 0.0, b or 0.0) for a, b in zip(ours, theirs, strict=True)]
    low, high, mean, norm = [(a, b) if math.isfinite(a - b) else (0.0, 0.0) for a, b in both]
    extreme = max(map(abs, (*low, *high))) or 1.0
    return max(*(abs(a - b) / extreme for a, b in (low, high, mean)), abs(norm[0] - norm[1]) / (max(norm) or 1.0))
