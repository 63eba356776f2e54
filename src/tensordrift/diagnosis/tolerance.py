"""How far off each row may be: the error upstream of it, and what the allowances add."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers
from tensordrift.diagnosis.facts import Facts
from tensordrift.vocabulary import Check


class Allowed(NamedTuple):
    """What an allowance gives the rows that it covers. An array of numbers has an item for each of those rows."""

    rows: Flags
    explains: Numbers | float = 0  # a relative error that counts as if it lay upstream
    limit: Numbers | float = 0  # a relative error that passes, whatever lies upstream
    scale: Numbers | float = 0  # a root mean square to measure the error against, where the tensor's own is smaller
    factors: Mapping[Check, float] = {}  # on the limits of these checks; see `waived`
    hands_on: Numbers | None = None  # the error that the rows pass downstream, in place of their own


Allowance = Callable[[Facts, "Tolerance"], Allowed]  # its function's name is the one that `tensors.allowance` shows


def waived(*checks: Check) -> dict[Check, float]:
    """Return the factors with which no value fails these checks."""
    return dict.fromkeys(checks, math.inf)


class Tolerance:
    """Arrays with an item a row. Each allowance sees what those before it gave."""

    def __init__(self, run: Facts, allowances: Iterable[Allowance]) -> None:
        self._run, self.kind = run, "with allowances"
        self._reset()
        for allowance in allowances:
            self.begin(allowance.__name__)
            self.allow(allowance.__name__, allowance(run, self))

    def begin(self, stage: str) -> None:
        """Name the step of the method that comes next. The slices of a run pool their errors anew for each."""
        self._stage = stage
        for name in ("upstream", "upstream_of_whole", "expected") if self._run.exchanges.reach_other_slices else ():
            vars(self).pop(name, None)

    def _reset(self) -> None:
        self.error: Numbers = self._run.errors.total.copy()  # relative to the tensor's size, or to an allowed scale
        self.share: Numbers = np.ones_like(self.error)  # of the plain relative error that `error` keeps
        self.explains, self.limit = np.zeros((2, len(self.error)), np.float32)
        self.allowed: list[tuple[str, Allowed]] = []

    def allow(self, name: str, allowed: Allowed) -> None:
        """Add what an allowance gives. Of two numbers for a row the larger counts, and factors multiply."""
        where, errors = np.flatnonzero(allowed.rows), self._run.errors
        if not len(where):
            return
        self.allowed.append((name, allowed))
        self.explains[where] = np.maximum(self.explains[where], allowed.explains)
        self.limit[where] = np.maximum(self.limit[where], allowed.limit)
        if np.any(allowed.scale):
            self.share[where] = np.minimum(self.share[where], errors.golden_rms[where] / allowed.scale)
            self.error[where] = np.minimum(self.error[where], errors.rmse[where] / allowed.scale)
        vars(self).pop("expected", None)
        if np.any(allowed.scale) or allowed.hands_on is not None:
            vars(self).pop("upstream", None)

    def without_allowances(self) -> "Tolerance":
        """Return the tolerance that gives each row the same error upstream, and nothing more."""
        plain = copy(self)
        plain.upstream, plain.upstream_of_whole = self.upstream, self.upstream_of_whole
        plain.kind = "with no allowance"
        plain._reset()
        vars(plain).pop("expected", None)
        return plain

    def rows(self, allowance: Allowance) -> Flags:
        """Return the rows that an allowance covers; none if it is turned off."""
        return self._any(allowed.rows for name, allowed in self.allowed if name == allowance.__name__)

    def waives(self, check: Check) -> Flags:
        """Return the rows that cannot fail a check."""
        return self._any(allowed.rows for _, allowed in self.allowed if allowed.factors.get(check) == math.inf)

    def widened(self, check: Check, limit: Numbers) -> Numbers:
        """Return a check's limit, times the factors that the allowances give it."""
        for _, allowed in self.allowed:
            if 1 < (factor := allowed.factors.get(check, 1)) < math.inf:
                limit = np.where(allowed.rows, factor * limit, limit)
        return limit

    def widest(self, failed: Indices, limit: Numbers) -> tuple[Indices, list[str]]:
        """Return the allowance that gives each row the most room, as an index into a list of names, or -1.

        `failed` is the check that the row fails with no allowance, as an index into Check or -1, and `limit` its limit.
        """
        run, most, found = self._run, np.ones(len(failed), np.float32), np.full(len(failed), -1, np.int8)
        for number, (_, allowed) in enumerate(self.allowed):
            where, own = np.flatnonzero(allowed.rows), self._run.noise.floor[allowed.rows] / 2
            times = np.array([allowed.factors.get(check, 1) for check in Check])[failed[where]]
            times = np.fmax(times, (allowed.explains + own) / (self.upstream[where] + own))
            times = np.fmax(times, np.fmax(allowed.limit / limit[where], allowed.scale / run.errors.golden_rms[where]))
            wider = (times > most[where]) & (failed[where] >= 0)
            most[where[wider]], found[where[wider]] = times[wider], number
        return found, [name for name, _ in self.allowed]

    @cached_property
    def expected(self) -> Numbers:
        """The error that lies upstream or that an allowance explains, and the half round-off that the op adds."""
        return np.maximum(self.upstream, self.explains) + self._run.noise.floor / 2

    @cached_property
    def upstream(self) -> Numbers:
        """The largest error that reaches each row."""
        return self._run.upstream(f"error, for {self._stage}", *self._handed_on())

    @cached_property
    def upstream_of_whole(self) -> Numbers:
        """The same, of each tensor as a whole. Tokens near zero inflate the error by token, and can bias nothing."""
        if not self._run.rows.by_values.any():
            return self.upstream
        downstream, to_own_op = self._handed_on()
        return self._run.upstream(
            f"error of the whole, for {self._stage}", np.minimum(downstream, self.error), to_own_op
        )

    def _handed_on(self) -> tuple[Numbers, Numbers]:
        """Return the error that each row hands downstream, and the error that each op is handed by its own rows."""
        rows, calls = self._run.rows, self._run.calls
        # A few huge tokens hide the error of the others, until a norm layer brings it out. So pass on the larger.
        downstream = np.maximum(self.error, self._run.errors.of_ordinary_tokens() * self.share)
        downstream[rows.is_discrete | (rows.is_scalar & rows.is_input) | self._run.leads_nowhere] = 0
        for _, allowed in self.allowed:
            if allowed.hands_on is not None:
                downstream[allowed.rows] = allowed.hands_on
        direct = _direct_errors(self._run)
        np.copyto(direct, downstream, where=np.isinf(direct))  # an overflow that is allowed for is none to its op
        return downstream, calls.largest(direct, ~rows.is_output & ~rows.is_cross_check)

    def _any(self, chosen: Iterable[Flags]) -> Flags:
        found = np.zeros(len(self.error), bool)
        for flags in chosen:
            found |= flags
        return found


def _direct_errors(run: Facts) -> Numbers:
    """Return the error that each row brings into its own op, which may scale up a tensor that is near zero."""
    rows, calls, errors = run.rows, run.calls, run.errors
    direct, weights = np.where(rows.is_real, errors.total, 0), np.flatnonzero(rows.is_weight)
    ops, error = calls.of_row[weights], errors.total[weights]
    # But a bias is only added, and a lookup may take just the worst rows of its table.
    is_bias = (rows.axes[weights] == 1) & (weights > calls.first_row[ops])
    added = errors.rmse[weights] / calls.largest(errors.golden_rms, rows.is_output)[ops]
    is_table = calls.any(rows.is_input & rows.is_discrete)[ops]
    of_table = np.maximum(error, errors.worst_token[weights])
    direct[weights] = np.select([is_bias, is_table], [np.fmin(error, added), of_table], error)
    return direct
