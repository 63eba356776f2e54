"""Each row's status, with its reason, once the faults are known."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis.arrays import Flags
from tensordrift.diagnosis.blame import Blame
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.signals import Findings
from tensordrift.vocabulary import Status


def statuses(run: Measured, findings: Findings, blame: Blame, overridden: Flags) -> tuple[pa.Array, pa.Array]:
    rows, off = run.rows, run.off
    faulty = np.zeros(len(rows), bool)
    faulty[blame.shown] = True
    inherited = rows.misshapen | (_is_inherited(run, findings, blame) & ~overridden)
    status: dict[str | None, Flags] = {
        # Shapes that follow from a tipped choice are no fault, and the status of a shape would count as one.
        Status.SHAPE_MISMATCH: rows.misshapen & (blame.born & rows.misshapen).any(),
        Status.SKIPPED: rows.unrelated,
        Status.FAULT: faulty,
        Status.IDENTICAL: off.identical,
        Status.INHERITED: inherited,
        Status.OK: rows.compared,
    }
    reason = {
        "error is born here: the view `faults` gives the evidence": faulty,
        "the two kernels end in different autograd nodes": rows.unrelated,
        "rounding can tip the choice made here": findings.flipped,
        "the error comes from upstream": inherited,
        "an overflow that does no harm": findings.absorbed,
        "a plain value differs, with no effect above noise": rows.is_scalar & ~off.identical,
        "too small beside the others to matter": run.scales.negligible & ~off.identical,
        None: rows.compared,
    }
    judged = rows.compared | rows.unrelated
    return _reworded(rows, "status", status, judged | rows.misshapen), _reworded(rows, "reason", reason, judged)


def _is_inherited(run: Measured, findings: Findings, blame: Blame) -> Flags:
    """Far off, and after a fault: in its own rank and step, on a rank that it can reach, or in a later step."""
    rows, calls, faults = run.rows, run.calls, blame.order
    if not len(faults):
        return np.zeros(len(rows), bool)
    units, times = calls.unit_of_row, blame.timeline.shared(faults)
    began, size = np.full(len(calls.first_op), np.inf), np.full(len(calls.first_op), np.inf, np.float32)
    np.minimum.at(began, units[faults], times)
    np.minimum.at(size, units[faults], run.off.total[faults] / 2)
    harmless = run.scales.negligible | findings.absorbed
    large = np.flatnonzero((run.off.total > np.clip(size[units], 2 * run.noise.floor, run.noise.bound)) & ~harmless)
    time, steps = blame.timeline.shared(large), rows["step"]
    reached = calls.in_unit_of(rows.has("communication"))[large] & (time > times[0])
    inherited = findings.suspect.copy()
    inherited[large] |= (time >= began[units[large]]) | reached | (steps[large] > steps[faults[0]])
    return inherited & rows.compared & rows.is_ordered


def _reworded(rows: Rows, name: str, choices: Mapping[str | None, Flags], allowed: Flags) -> pa.Array:
    """The column, in which each allowed row takes the first word whose flag is set, if any is."""
    codes, words = rows.codes(name)
    chosen = codes.astype(np.int32)
    for code, flags in reversed(list(enumerate(choices.values(), len(words)))):
        np.copyto(chosen, code, where=flags & allowed)
    return pa.array([*words, *choices], pa.string()).take(pa.array(chosen))
