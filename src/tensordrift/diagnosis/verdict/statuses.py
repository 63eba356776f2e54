"""The columns that judging fills in `tensors`, once the faults are known."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis.allowances.small import negligible
from tensordrift.diagnosis.allowances.values import absorbed_overflow
from tensordrift.diagnosis.arrays import Flags, Indices
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.findings import CODES, Findings
from tensordrift.diagnosis.measures.own_errors import OwnErrors
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.tolerance import Tolerance
from tensordrift.diagnosis.verdict.blame import Blame
from tensordrift.vocabulary import Check, Status


def judged_columns(
    run: Facts, tolerance: Tolerance, findings: Findings, blame: Blame, tipped: Flags, overridden: Flags
) -> dict[str, pa.Array]:
    """Return each row's status, reason, limit, failed check and allowance."""
    rows, identical = run.rows, run.errors.identical
    failed, allowance = np.full(len(rows), -1, np.int8), np.where(overridden, np.int8(-1), findings.allowance)
    failed[blame.shown], allowance[blame.shown] = blame.failed[blame.order], allowance[blame.order]
    faulty, absorbed, too_small = failed >= 0, tolerance.rows(absorbed_overflow), tolerance.rows(negligible)
    after_fault = (findings.failed >= 0) | _is_far_off_after_fault(run, blame, harmless=absorbed | too_small)
    inherited = rows.misshapen | (after_fault & rows.compared & rows.is_ordered & ~overridden & bool(blame.first))
    # Shapes that follow from a tipped choice are no fault, and the status of a shape would count as one.
    is_of_shape = blame.born & rows.misshapen & (failed != CODES[Check.LOCAL_ERROR])
    mismatched = rows.misshapen & run.whole.any("a fault of shape", is_of_shape.any())
    failed[mismatched], allowance[mismatched] = CODES[Check.SHAPE], -1
    status: dict[str | None, Flags] = {
        Status.SHAPE_MISMATCH: mismatched,
        Status.SKIPPED: rows.unrelated,
        Status.FAULT: faulty,
        Status.IDENTICAL: identical,
        Status.INHERITED: inherited,
        Status.OK: rows.compared,
    }
    reason = {
        "error is born here: the view `faults` gives the evidence": faulty,
        "the two kernels end in different autograd nodes": rows.unrelated,
        "rounding can tip the choice made here": tipped,
        "the error comes from upstream": inherited,
        "an overflow that does no harm": absorbed,
        "a plain value differs, with no effect above noise": rows.is_scalar & ~identical,
        "too small beside the others to matter": too_small & ~identical,
        None: rows.compared,
    }
    judged = rows.compared | rows.unrelated
    unlimited = overridden | ~rows.compared | ~np.isfinite(findings.limit) | (tolerance.share == 0)
    unlimited |= run.own.is_cleared & (tolerance.error > findings.limit)
    return {
        "status": _reworded(rows, "status", status, judged | rows.misshapen | faulty),
        "reason": _reworded(rows, "reason", reason, judged),
        "limit_rel_l2": pa.array(np.divide(findings.limit, tolerance.share, dtype=float), mask=unlimited),
        "failed_check": _words(failed, list(Check)),
        "allowance": _words(allowance, findings.allowances),
        "local_ratio": ratio_column(run.own),
    }


def ratio_column(own: OwnErrors) -> pa.Array:
    unknown = np.isnan(own.ratio)
    return pa.nulls(len(unknown), pa.float64()) if unknown.all() else pa.array(own.ratio.astype(float), mask=unknown)


def _is_far_off_after_fault(run: Facts, blame: Blame, harmless: Flags) -> Flags:
    """Return the rows that are far off after a fault: in its rank-step, on a rank it reaches, or in a later step."""
    rows, calls, faults, found = run.rows, run.calls, blame.order, np.zeros(len(run.rows), bool)
    if not blame.first:
        return found
    rank_steps, times = calls.rank_step_of_row, blame.timeline.shared(faults)
    began, size = np.full(len(calls.first_op), np.inf), np.full(len(calls.first_op), np.inf, np.float32)
    np.minimum.at(began, rank_steps[faults], times)
    np.minimum.at(size, rank_steps[faults], run.errors.total[faults] / 2)
    is_large = run.errors.total > np.clip(size[rank_steps], 2 * run.noise.floor, run.noise.bound)
    large = np.flatnonzero(is_large & ~harmless)
    time, steps = blame.timeline.shared(large), rows["step"]
    first_step, first_time = blame.first
    reached = calls.in_rank_step_of(rows.has("communication"))[large] & (time > first_time)
    found[large] = (time >= began[rank_steps[large]]) | reached | (steps[large] > first_step)
    return found


def _reworded(rows: Rows, name: str, choices: Mapping[str | None, Flags], allowed: Flags) -> pa.Array:
    """Return the column, in which each allowed row takes the first word whose flag is set, if any is."""
    codes, words = rows.codes(name)
    chosen = codes.astype(np.int32)
    for code, flags in reversed(list(enumerate(choices.values(), len(words)))):
        np.copyto(chosen, code, where=flags & allowed)
    return _words(chosen, [*words, *choices])


def _words(codes: Indices, words: Sequence[str | None]) -> pa.Array:
    return pa.array(words, pa.string()).take(pa.array(codes, mask=codes < 0))
