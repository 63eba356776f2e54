"""When each tensor was there, and which rows hold one that was seen before."""

from functools import cached_property

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, changes, fingerprints, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.graph.exchanges import Exchanges
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table

_SIDES = ("target", "golden")
_TELLING = (*(f"{side}_{name}" for side in _SIDES for name in ("norm", "min", "max")), "l2_dist")
_DIGITS = 1e5  # the order of a sum moves the rest


class Timeline:
    """Times are counted in ops. Only a run with a fault needs them, so they are worked out when first asked for."""

    def __init__(self, rows: Rows, calls: Calls, exchanges: Exchanges) -> None:
        self._rows, self._calls, self._exchanges = rows, calls, exchanges

    def local(self, where: Indices) -> Numbers:
        """Return the rows' times on their own rank's clock: when its op begins for an input, and ends for an output."""
        ops, (starts, ends) = self._calls.of_row[where], self._spans
        return np.where(self._rows.is_output[where], ends[ops], starts[ops])

    def shared(self, where: Indices) -> Numbers:
        """Return the rows' times on the one clock of all ranks."""
        return self.local(where) + self._delays[self._calls.of_row[where]]

    def earliest(self, where: Indices, groups: Indices) -> Indices:
        """Return the earliest row of each group, by rising group."""
        order = np.lexsort((self.local(where), groups))
        return where[order][changes(groups[order])]

    def seen_again(self, chosen: Flags) -> tuple[Indices, Indices]:
        """Return the later sightings of the chosen rows' tensors, and the first sighting of each."""
        rows = self._rows
        marked = (
            rows.compared
            & rows.is_ordered
            & ~rows.is_cross_check
            & rows.has("golden_norm")
            & (rows["golden_norm"] != 0)
        )
        rank_steps, keys = self._calls.rank_step_of_row, np.zeros(len(rows), np.int64)
        marked &= self._calls.in_rank_step_of(chosen)
        for where, block in rows.blocks():
            if marked[where].any():
                checksums = (rows.codes(f"{side}_checksum")[0][where] for side in _SIDES)
                keys[where] = fingerprints([_marks(block), rows.size[where], rank_steps[where], *checksums])
        wanted = np.unique(keys[marked & chosen])
        sightings = np.flatnonzero(marked & (looked_up(wanted, np.searchsorted(wanted, keys)) == keys))
        tensors = np.searchsorted(wanted, keys[sightings])
        origins = self.earliest(sightings, tensors)[tensors]
        return sightings[sightings != origins], origins[sightings != origins]

    @cached_property
    def _spans(self) -> tuple[Numbers, Numbers]:
        return self._calls.spans()

    @cached_property
    def _delays(self) -> Numbers:
        return self._exchanges.delays()


def _marks(rows: Table) -> Indices:
    """Return a hash of each row's norms and extremes, which identify a pair of tensors and survive a transpose."""
    logs = (np.nan_to_num(np.log(np.abs(rows[name])), posinf=1e3, neginf=-1e3) for name in _TELLING)
    return fingerprints([*((each * _DIGITS).round() for each in logs), np.nan_to_num(rows["n_nonfinite_diff"])])
