"""When each tensor was there, and which rows hold one that was seen before."""

from functools import cached_property

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, changes, fingerprints, looked_up
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.table import Table

_SIDES = ("target", "golden")
_TELLING = (*(f"{side}_{name}" for side in _SIDES for name in ("norm", "min", "max")), "l2_dist")
_DIGITS = 1e5  # the order of a sum moves the rest


class Timeline:
    """Times are counted in ops. Only a run with a fault needs them, so they are worked out when first asked for."""

    def __init__(self, run: Measured) -> None:
        self._run = run

    def local(self, where: Indices) -> Numbers:
        """On its own rank's clock, an input is there when its op begins, and an output when it ends."""
        ops, (starts, ends) = self._run.calls.of_row[where], self._spans
        return np.where(self._run.rows.is_output[where], ends[ops], starts[ops])

    def shared(self, where: Indices) -> Numbers:
        """On the one clock of all ranks."""
        return self.local(where) + self._delays[self._run.calls.of_row[where]]

    def earliest(self, where: Indices, groups: Indices) -> Indices:
        """The earliest row of each group, by rising group."""
        order = np.lexsort((self.local(where), groups))
        return where[order][changes(groups[order])]

    def seen_again(self, chosen: Flags) -> tuple[Indices, Indices]:
        """The later sightings of the chosen rows' tensors, and the first sighting of each."""
        rows = self._run.rows
        marked = rows.compared & rows.is_ordered & ~rows.is_check & rows.has("golden_norm") & (rows["golden_norm"] != 0)
        units, keys = self._run.calls.unit_of_row, np.zeros(len(rows), np.int64)
        marked &= self._run.calls.in_unit_of(chosen)
        for where, block in rows.blocks():
            if marked[where].any():
                checksums = (rows.codes(f"{side}_checksum")[0][where] for side in _SIDES)
                keys[where] = fingerprints([_marks(block), rows.size[where], units[where], *checksums])
        wanted = np.unique(keys[marked & chosen])
        sightings = np.flatnonzero(marked & (looked_up(wanted, np.searchsorted(wanted, keys)) == keys))
        tensors = np.searchsorted(wanted, keys[sightings])
        origins = self.earliest(sightings, tensors)[tensors]
        return sightings[sightings != origins], origins[sightings != origins]

    @cached_property
    def _spans(self) -> tuple[Numbers, Numbers]:
        return self._run.calls.spans()

    @cached_property
    def _delays(self) -> Numbers:
        return self._run.exchanges.delays()


def _marks(rows: Table) -> Indices:
    """Norms and extremes tell a pair of tensors, and survive a transpose."""
    logs = (np.nan_to_num(np.log(np.abs(rows[name])), posinf=1e3, neginf=-1e3) for name in _TELLING)
    return fingerprints([*((each * _DIGITS).round() for each in logs), np.nan_to_num(rows["n_nonfinite_diff"])])
