"""Which weights are quantised as they should be, and how much error that brings into the run."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, constant
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.ops.onnx import QUANTISER
from tensordrift.settings import Rules


class Grids:
    """Arrays with an item a row."""

    def __init__(self, rows: Rows, calls: Calls, rules: Rules) -> None:
        self.is_on_grid: Flags = rows.has("grid") & rows.by_values
        self.ratio: Numbers = rows["grid_ratio"]
        self.is_sound, self.error = self.is_on_grid, constant(0, len(rows))
        self.is_quantised = rows.among("formula", QUANTISER)  # its rank-step has such an op, or a sound weight
        if not (self.is_on_grid | self.is_quantised).any():
            return
        # Scales that are twice too large make a sound grid of one bit less, so only some widths are believed.
        is_listed = rows.mapped("grid", lambda grid: bool(grid) and grid.split()[0] in rules.grids, bool)
        self.ratio = np.where(is_listed | (rows["grid_declared"] == 1), self.ratio, np.inf)
        self.is_sound = self.is_on_grid & (self.ratio <= 1)
        self.is_quantised = calls.in_rank_step_of(self.is_sound | self.is_quantised)
        self.error = np.where(self.is_sound, rows["rel_l2"], 0)
