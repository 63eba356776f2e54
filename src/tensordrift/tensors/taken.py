"""Views of values that are in memory, and of those that an index picks: a table's rows, a convolution's windows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View

_GAP = 8  # indices that lie further apart than this are read apart


@dataclass(frozen=True)
class Held(View):
    values: Array = field(compare=False)

    def read(self, box: Box) -> Array:
        return self.values[box] if box else self.values

    def reshaped(self, shape: Shape) -> View:
        return Held(self.dtype, shape, self.values.reshape(shape))

    def paths(self) -> Iterator[str]:
        return iter(())


@dataclass(frozen=True)
class Taken(Derived):
    axis: int
    index: Array = field(compare=False)
    fill: float
    only_moves = True

    def read(self, box: Box) -> Array:
        before, after = box[: self.axis], box[self.axis + self.index.ndim :]
        wanted = self.index[box[self.axis : self.axis + self.index.ndim]]
        needed = np.sort(wanted[wanted >= 0])
        if not len(needed):
            return np.full(extent(box), self.fill, dtypes.to_numpy(self.dtype))
        cuts = np.flatnonzero(np.diff(needed) > _GAP) + 1
        runs = [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(needed, cuts)]
        pieces = [self.source.read((*before, run, *after)) for run in runs]
        held = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        values = (np.concatenate(pieces, self.axis) if len(pieces) > 1 else pieces[0]).take(
            np.searchsorted(held, wanted), self.axis
        )
        if (outside := wanted < 0).any():
            np.copyto(values, values.dtype.type(self.fill), where=outside.reshape(*outside.shape, *[1] * len(after)))
        return values

    def spelled(self, save: Callable[[View], str]) -> str:
        return f"take({self.source.spelled(save)}, {self.axis}, {save(held(self.index))}, {self.fill})"


def held(values: Array) -> View:
    """Return a view of an array."""
    return Held(values.dtype.name, values.shape, values)


def take(view: View, axis: int, index: Array, fill: float = 0) -> View:
    """Return the view with the axes of `index` in the place of one of its own. An index outside it gives `fill`."""
    inside = np.where((index >= 0) & (index < view.shape[axis]), index, -1)
    return Taken(view.dtype, (*view.shape[:axis], *index.shape, *view.shape[axis + 1 :]), view, axis, inside, fill)
