"""What is known of a run before any limit is set."""

from functools import cached_property

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.graph.exchanges import Exchanges
from tensordrift.diagnosis.graph.upstream import Upstream
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.measures.grids import Grids
from tensordrift.diagnosis.measures.noise import noise
from tensordrift.diagnosis.measures.own_errors import OwnErrors
from tensordrift.diagnosis.measures.peers import Peers
from tensordrift.diagnosis.measures.recomputed import Recomputed
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.whole import AT_ONCE, Whole
from tensordrift.ops.spec import Trait
from tensordrift.settings import Rules

_CLEAN_AFTER, _CLEANER = 8, 10  # tensors, and times


class Facts:
    """What every check and allowance is given, as `run`."""

    def __init__(self, rows: Rows, rules: Rules, reduced: float = 0, whole: Whole = AT_ONCE) -> None:
        """`reduced` is the round-off of the gradients' reduction over the ranks, if it was in 16 bits."""
        self.rows, self.rules, self.whole = rows, rules, whole
        self.ranks = whole.agreed("the number of ranks", sum, len(rows.codes("rank")[1]))
        self.calls = Calls(rows)
        self.exchanges = Exchanges(rows, self.calls, whole)
        self.upstream = Upstream(rows, self.calls, self.exchanges)
        self.errors = Errors(rows)
        self.peers = Peers(rows, self.calls, self.errors)
        recomputed = Recomputed(rows, rules)
        self.noise = noise(rows, self.calls, self.errors, rules, recomputed, reduced, whole)
        self.own = OwnErrors(rows, self.calls, recomputed, rules, self.noise.of_any_op, whole)
        self.grids = Grids(rows, self.calls, rules)
        self.attends = self.calls.any(rows.is_listed(Trait.ATTENDS, rules.ops.attending))  # an item an op

    @cached_property
    def rounded_rmse(self) -> Numbers:
        """The absolute error of each real tensor once an op has rounded it: at least half a round-off of its size."""
        rounded = np.maximum(self.errors.golden_rms * (self.noise.floor / 2), self.errors.rmse)
        return np.where(self.rows.is_real, rounded, 0)

    @cached_property
    def leads_nowhere(self) -> Flags:
        """The loose tensors that are far off, though none of the next few is.

        A hook on a module that is called twice keeps the place of its first call, and the values of its last.
        """
        rows, errors, rank_steps = self.rows, self.errors.total, self.calls.rank_step_of_row
        found: Flags = rows.is_loose & rows.is_ordered & rows.is_real & ~rows.is_backward & (errors > self.noise.bound)
        where = np.flatnonzero(found)[:, None]
        after = np.minimum(where + np.arange(1, _CLEAN_AFTER + 1), len(rows) - 1)
        is_clean = rows.is_real[after] & rows.is_ordered[after] & (rank_steps[after] == rank_steps[where])
        found[where[:, 0]] = (is_clean & (errors[after] < errors[where] / _CLEANER)).all(1)
        return found

    @cached_property
    def is_blind(self) -> Flags:
        """The rows whose error nothing predicts: no real numbers come before them, or the dump leaves ops out."""
        rows, calls = self.rows, self.calls
        left_out = rows.has("parent") & (calls.parent < 0)[calls.of_row] & rows.is_input & ~rows.is_backward
        if (hides := calls.any(rows.has("hides"))).any():  # compiled code, or modules that were left out
            around = looked_up(
                hides, np.where(calls.is_backward, looked_up(calls.parent, calls.forward, -1), calls.parent)
            )
            left_out |= np.where(rows.is_input, around[calls.of_row], hides[calls.of_row] & rows.is_output)
        blind: Flags = left_out | ~self.upstream.any(
            "real numbers", rows.compared & ~rows.is_discrete & ~rows.is_scalar
        )
        return blind
