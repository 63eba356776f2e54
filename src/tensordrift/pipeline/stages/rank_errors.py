"""Jobs for the table `rank_errors`: the error of each rank's part of an output that was joined from several."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensordrift.metrics import kernel, sums
from tensordrift.pairing.traces import Paired
from tensordrift.tensors.boxes import Box, Chunks, extent, squeezed
from tensordrift.tensors.transforms import crop, reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Role


class RanksJob(NamedTuple):
    row: int
    target: View
    golden: View
    boxes: Sequence[tuple[int, Box]]  # each with its rank

    @property
    def bytes(self) -> int:
        return self.target.nbytes + self.golden.nbytes

    def measure(self) -> dict[str, Any]:
        records = defaultdict(list)
        for rank, box in (each for each in self.boxes if math.prod(extent(each[1]))):
            chunks = Chunks.of(extent(box))
            records[rank].append(
                kernel.measure(crop(self.target, box), crop(self.golden, box), chunks, range(chunks.count))
            )
        errors = [_error(sums.combine(np.concatenate(own), np.zeros(1, np.intp))[0]) for own in records.values()]
        return {"rank_errors": {"rank": pa.array(list(records), pa.int64()), "rel_l2": pa.array(errors, pa.float64())}}


def rank_jobs(paired: Paired) -> Iterator[RanksJob]:
    rows = (pair for op in paired.ops for pair in op.tensors) if paired.owners else ()
    for row, (ours, theirs) in enumerate(rows):
        if not (ours and theirs and ours.view and theirs.view) or ours.skip or theirs.skip or ours.check:
            continue
        boxes, shape = paired.owners.get(ours.name, ()), ours.view.shape
        # A mapping may have rearranged it since.
        fits = all(len(box) == len(shape) for _, box in boxes) and shape == tuple(
            max(each) for each in zip(*([side.stop for side in box] for _, box in boxes), strict=True)
        )
        if boxes and fits and ours.role is Role.OUTPUT and squeezed(shape) == squeezed(theirs.view.shape):
            yield RanksJob(row, ours.view, reshape(theirs.view, shape), boxes)


def _error(record: np.void) -> float:
    if record["n_nonfinite_diff"] or (record["l2_dist"] and not record["golden_norm"]):
        return math.inf
    return float(record["l2_dist"] / record["golden_norm"]) if record["l2_dist"] else 0.0
