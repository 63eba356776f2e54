"""Which op made an input that is off, where that op was dumped but not compared."""

import numpy as np

from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Row, Rows

_MOST_LOOKED_AT = 1000  # rows before the input


def maker(rows: Rows, calls: Calls, at: int, row: Row) -> str:
    """Return a few words on what made the input in row `at`. Of ops that return the same tensor, the innermost did."""
    near = np.arange(max(at - _MOST_LOOKED_AT, 0), at)
    near = near[rows.is_output[near] & ~rows.compared[near] & (rows.is_backward[near] == rows.is_backward[at])]
    near = near[calls.rank_step_of_row[near] == calls.rank_step_of_row[at]]
    columns = "op", "shape", "target_min", "target_max"
    others = rows.only(near, *columns).arrow.to_pylist() if len(near) else []
    for other in others:
        if other["target_max"] is not None and all(other[name] == row[name] for name in columns[2:]):
            return f"it was made by {other['op']}, which was not compared"
    # An op that was ignored has no statistics to know its output by.
    for where, other in zip(near[::-1].tolist(), others[::-1], strict=True):
        is_latest = not (rows.is_output[where:at] & rows.compared[where:at]).any()
        if is_latest and other["target_max"] is None and other["shape"] == row["shape"]:
            return f"it may have been made by {other['op']}, which was not compared"
    return "it comes from code that was not dumped"
