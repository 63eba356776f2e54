"""Where error is born: the rows that are further off than anything upstream explains."""

import numpy as np

from tensordrift.diagnosis import arguments, carrying, overflows
from tensordrift.diagnosis.arrays import Flags
from tensordrift.diagnosis.flips import Flips
from tensordrift.diagnosis.limits import RISE, Limits
from tensordrift.diagnosis.measured import Measured


class Findings:
    """Arrays with an item a row.

    `explained` is the error upstream, and `limit` what that allows. `suspect` rows fail a test, `flipped` ones hold a
    choice that rounding tipped, and `absorbed` ones an overflow that did no harm.
    """

    def __init__(self, run: Measured) -> None:
        rows = run.rows
        self._run, self.limits, self._flips = run, Limits(run), Flips(run)
        self.absorbed, idle = overflows.absorbed(run), arguments.have_no_effect(rows, run.calls, run.off.identical)
        self._carried = carrying.downstream(run, self.absorbed, idle)
        self._direct = carrying.to_own_op(run, self.absorbed)
        self.explained = run.upstream(self._carried, self._direct)
        self.limit = self.limits.of_size(self.explained)

        # A flip is judged by the rounding error before it, and then excuses whatever follows from the other choice.
        self._may_flip = self._flips.possible(self.explained)
        is_over = run.scales.error > np.fmin(self.limit, self.limits.of_noise_run())
        self.flipped: Flags = self._may_flip & (rows.misshapen | is_over)
        parted = rows.misshapen | (rows.is_discrete & (run.scales.error > 0)) | (self.flipped & ~rows.is_backward)
        follows = run.upstream.any(parted)
        unrelated = self._excuse(parted, follows) if follows.any() else follows

        if rows.has("noise_rel_l2").any():
            self._hold_to_noise_run(parted)
        fails = ~(run.scales.error <= self.limit) & ~self.flipped  # so that a limit of NaN excuses nothing
        if rows.by_values.any():
            fails |= self._have_a_pattern(unrelated)
        harmless = run.off.identical | run.scales.negligible | self.absorbed | idle
        self.suspect: Flags = (fails & rows.compared & ~harmless) | (rows.misshapen & ~self.flipped & ~follows)

    def _excuse(self, parted: Flags, follows: Flags) -> Flags:
        """Raise the limits of what follows where the runs parted. It returns the rows that may hold other tokens."""
        run, flips = self._run, self._flips
        unrelated = follows & flips.may_be_unrelated(parted)
        unrelated |= self.flipped & run.rows.is_input & ~run.rows.is_backward
        # Tokens in other rows are no error that their module could pass on.
        self._carried[unrelated & flips.within] = 0
        self.explained = np.maximum(run.upstream(self._carried, self._direct), unrelated)
        self.limit = self.limits.of_size(self.explained)
        self._may_flip |= follows & flips.have_the_shape
        self.flipped |= self._may_flip & (run.scales.error > self.limit)
        return unrelated

    def _hold_to_noise_run(self, parted: Flags) -> None:
        """Measured noise is the limit for the first rise above it. After one, the gain tells born from inherited."""
        run, measured = self._run, self.limits.of_noise_run()
        first_limit = np.where(np.isnan(measured), self.limit, measured)
        has_risen = run.upstream.any(parted | (run.scales.error > first_limit))
        self.limit = np.where(has_risen, np.fmax(self.limit, measured), first_limit)

    def _have_a_pattern(self, unrelated: Flags) -> Flags:
        run = self._run
        # Rows that are nearly zero inflate the error by row, and cannot bias the whole.
        of_whole = np.maximum(run.upstream(np.minimum(self._carried, run.scales.error), self._direct), unrelated)
        localised = self.limits.has_bad_elements(self.explained) & ~self._flips.can_occur
        localised |= self.limits.has_bad_rows(self.explained)
        found = self.limits.is_biased(of_whole) | (localised & ~self._may_flip)
        return found & ~(run.off.total <= RISE * run.rows["noise_rel_l2"])
