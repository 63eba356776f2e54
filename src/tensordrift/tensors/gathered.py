"""A tensor whose rows are picked from many others, as a sequence's tokens are from the calls that decoded them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tensordrift import storage
from tensordrift.files import RandomAccess
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import CHUNK_ELEMENTS, Box, Shape, extent, row_major_strides, whole
from tensordrift.tensors.regions import FileRegion, cut_short
from tensordrift.tensors.taken import take
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, Stored, View


class _InFiles(NamedTuple):
    """Where each part's bytes begin. A thousand views would take longer to pickle than to read."""

    paths: tuple[str, ...]
    file: Array
    offset: Array


@dataclass(frozen=True, eq=False)
class Gathered(View):
    """Its last axes are a row, and its first `lead` axes count the rows. All of those but one have length 1."""

    lead: int
    parts: tuple[View, ...] | _InFiles
    part: Array  # of each row
    row: Array  # in that part

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def key(self) -> object:
        """Equal for views of the same bytes; or None."""
        if not isinstance(self.parts, _InFiles):
            return None
        arrays = self.parts.file, self.parts.offset, self.part, self.row
        return self.dtype, self.shape, self.parts.paths, *(each.tobytes() for each in arrays)

    def read(self, box: Box) -> Array:
        if 0 in extent(box):
            return np.empty(extent(box), dtypes.to_numpy(self.dtype))
        part, row = (each.reshape(self.shape[: self.lead])[box[: self.lead]].ravel() for each in (self.part, self.row))
        if isinstance(self.parts, _InFiles):
            return self._from_files(self.parts, part, row)[(slice(None), *box[self.lead :])].reshape(extent(box))
        found = None
        for number in np.unique(part).tolist():
            chosen, source = part == number, self.parts[number]
            rows = take(source, 0, row[chosen]).read((slice(0, np.count_nonzero(chosen)), *box[self.lead :]))
            if chosen.all():
                return rows.reshape(extent(box))
            found = np.empty((len(part), *rows.shape[1:]), rows.dtype) if found is None else found
            found[chosen] = rows
        assert found is not None
        return found.reshape(extent(box))

    def paths(self) -> Iterator[str]:
        if isinstance(self.parts, _InFiles):
            return iter(self.parts.paths)
        return (path for part in self.parts for path in part.paths())

    def _from_files(self, files: _InFiles, part: Array, row: Array) -> Array:
        """Return whole rows. Those that lie side by side in a file are read at once."""
        features, dtype = self.shape[self.lead :], dtypes.to_numpy(self.dtype)
        width = math.prod(features) * dtype.itemsize
        file, offset = files.file[part], files.offset[part] + row * width
        order = np.lexsort((offset, file))
        file, offset = file[order], offset[order]
        starts = np.flatnonzero(np.append(True, (np.diff(file) != 0) | (np.diff(offset) != width)))
        counts = np.diff(starts, append=len(part)) * width
        runs = zip(
            [files.paths[n] for n in file[starts].tolist()], offset[starts].tolist(), counts.tolist(), strict=True
        )
        pieces = []
        for path, own in groupby(storage.ahead(runs, lambda run: [run]), itemgetter(0)):
            with RandomAccess(path) as opened:
                for _, position, count in own:
                    pieces.append(opened.read(position, count))
                    if len(pieces[-1]) < count:
                        raise cut_short(path, opened.size, position + count)
        rows = np.frombuffer(b"".join(pieces), dtype).reshape(len(part), *features)
        return rows if (np.diff(order) == 1).all() else rows[np.argsort(order)]


def gather(parts: Sequence[View], part: Array, row: Array, lead: Shape, features: Shape) -> View:
    """Return the rows `row` of the parts `part`, in the shape `lead + features`. A part's last axes are its rows."""
    # From files, a row is read whole. That is wasteful where it is as large as an image.
    is_narrow = math.prod(features) <= CHUNK_ELEMENTS
    held = (_in_files(parts) if is_narrow else None) or tuple([reshape(each, (-1, *features)) for each in parts])
    return Gathered(parts[0].dtype, (*lead, *features), len(lead), held, part, row)


def _in_files(parts: Sequence[View]) -> _InFiles | None:
    paths: dict[str, int] = {}
    files, offsets, strides = [], [], dict[Shape, tuple[int, ...]]()
    for part in parts:
        if type(part) is not Stored or type(part.region) is not FileRegion or part.big_endian:
            return None
        if part.strides != (strides.get(part.shape) or strides.setdefault(part.shape, row_major_strides(part.shape))):
            return None
        files.append(paths.setdefault(part.region.path, len(paths)))
        offsets.append(part.region.start + part.offset)
    return _InFiles(tuple(paths), np.array(files, np.int32), np.array(offsets, np.int64))


def rows_of(view: View, count: int, chosen: Array) -> Array:
    """Return some of a view's `count` rows, flat, in float64."""
    picked = take(reshape(view, (count, -1)), 0, chosen)
    return picked.read(whole(picked.shape)).astype(np.float64)
