"""Applying the checks: which one each row fails, and which allowance gave it room."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis import checks
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers
from tensordrift.diagnosis.checks import Outcome
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Tolerance
from tensordrift.vocabulary import Check

CODES = {check: code for code, check in enumerate(Check)}
_OF_PATTERN = {check.__name__ for check in checks.OF_PATTERN}

Patterns = dict[int, tuple[float, float]]  # for each row that fails a check of pattern, its value and its limit


class Findings(NamedTuple):
    """Arrays with an item a row. An index is -1 where there is none."""

    failed: Indices  # the first check that the row fails, as one of CODES
    limit: Numbers  # of its check of size
    patterns: Patterns
    allowance: Indices  # into `allowances`, for a row that would fail without any: the one that gave it the most room
    allowances: list[str]


def apply_checks(run: Facts, tolerance: Tolerance, diverged: Flags) -> Findings:
    """Return what the checks find. `diverged` marks the rows where the runs diverged."""
    tolerance.begin("the checks")
    plain, plain_limit, _ = _failures(run, tolerance.without_allowances(), diverged)
    return Findings(*_failures(run, tolerance, diverged), *tolerance.widest(plain, plain_limit))


def size_limits(run: Facts, tolerance: Tolerance) -> tuple[Indices, Numbers, Numbers]:
    """Return each row's check of size and its limit, and the limit that a noise run gives it, or NaN."""
    chosen, limits = np.full(len(run.rows), -1, np.int8), np.zeros(len(run.rows), np.float32)
    for function in checks.OF_SIZE:
        check, (applies, _, limit) = Check(function.__name__), function(run, tolerance)
        if applies.any():
            chosen[applies] = CODES[check]
            np.copyto(limits, tolerance.widened(check, limit), where=applies)
    applies, _, limit = checks.noise_run(run, tolerance)
    measured = np.where(applies, tolerance.widened(Check.NOISE_RUN, limit), np.nan)
    return chosen, np.maximum(limits, tolerance.limit), measured


def _failures(run: Facts, tolerance: Tolerance, diverged: Flags) -> tuple[Indices, Numbers, Patterns]:
    """Return the first three fields of Findings."""
    chosen, limit, measured = size_limits(run, tolerance)
    if (is_measured := ~np.isnan(measured)).any():
        # Measured noise is the limit up to the first rise above it. After one, growth tells born from inherited.
        has_risen = run.upstream.any(
            f"a rise, {tolerance.kind}", diverged | (tolerance.error > np.where(is_measured, measured, limit))
        )
        is_measured &= ~(has_risen & (limit > measured))
        chosen[is_measured], limit[is_measured] = CODES[Check.NOISE_RUN], measured[is_measured]

    def outcomes() -> Iterator[tuple[Check, Outcome]]:
        differs = run.rows.compared & ~run.errors.identical
        yield from ((Check(check.__name__), check(run, tolerance)) for check in (*checks.OF_FORM, *checks.OF_OP))
        # Measured noise still holds for a cleared op: it shows where a small fault in undumped code first tells.
        is_open = ~run.own.is_cleared
        for check in Check:
            applies = differs & (chosen == CODES[check]) & (is_open | (check is Check.NOISE_RUN))
            yield check, Outcome(applies, tolerance.error, limit)
        for function in checks.OF_PATTERN if run.rows.by_values.any() else ():
            check, (applies, value, most) = Check(function.__name__), function(run, tolerance)
            yield check, Outcome(applies & is_open, value, tolerance.widened(check, most))

    failed, patterns = np.full(len(run.rows), -1, np.int8), Patterns()
    for check, (applies, value, most) in outcomes():
        if applies.any():
            where = np.flatnonzero(applies & ~(value <= most) & (failed < 0) & ~tolerance.waives(check))
            failed[where] = CODES[check]
            if check in _OF_PATTERN:
                patterns |= {row: (float(value[row]), float(most[row])) for row in where.tolist()}
    return failed, limit, patterns
