"""Each row's status, with its reason, once the faults are known."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis.blame import Blame
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags
from tensordrift.diagnosis.signals import Findings
from tensordrift.vocabulary import Status


def statuses(run: Measured, findings: Findings, blame: Blame, overridden: Flags) -> tuple[pa.Array, pa.Array]:
    rows, off = run.rows, run.off
    faulty = np.zeros(len(rows), bool)
    faulty[blame.shown_at[blame.order]] = True
    inherited = rows.misshapen | (_is_inherited(run, findings, blame) & ~overridden)
    status = _first_of(
        {
            # Shapes that follow from a tipped choice are no fault, and the status of a shape would count as one.
            Status.SHAPE_MISMATCH: rows.misshapen & (blame.born & rows.misshapen).any(),
            Status.SKIPPED: rows.unrelated,
            Status.FAULT: faulty,
            Status.IDENTICAL: off.identical,
            Status.INHERITED: inherited,
            Status.OK: rows.compared,
        }
    )
    reason = _first_of(
        {
            "error is born here: the view `faults` gives the evidence": faulty,
            "the two kernels end in different autograd nodes": rows.unrelated,
            "rounding can tip the choice made here": findings.flipped,
            "the error comes from upstream": inherited,
            "an overflow that does no harm": findings.absorbed,
            "a plain value differs, with no effect above noise": rows.is_scalar & ~off.identical,
            "too small beside the others to matter": run.scales.negligible & ~off.identical,
        }
    )
    reason = pc.if_else(pa.array(rows.compared | rows.unrelated), reason, rows.table["reason"])
    return pc.coalesce(status, rows.table["status"]), reason


def _is_inherited(run: Measured, findings: Findings, blame: Blame) -> Flags:
    """Far off, and after a fault: in its own rank and step, on a rank that it can reach, or in a later step."""
    rows, units, faults = run.rows, run.calls.unit_of_row, blame.order
    if not len(faults):
        return np.zeros(len(rows), bool)
    began, size = np.full((2, units[-1] + 1), np.inf)
    np.minimum.at(began, units[faults], blame.time[faults])
    np.minimum.at(size, units[faults], run.off.total[faults] / 2)
    large = run.off.total > np.clip(size[units], 2 * run.noise.floor, run.noise.bound)
    reached = np.isin(units, units[rows.has("communication")]) & (blame.time > blame.time[faults[0]])
    after = (blame.time >= began[units]) | reached | (rows["step"] > rows["step"][faults[0]])
    harmless = run.scales.negligible | findings.absorbed
    inherited: Flags = rows.compared & rows.is_ordered & (findings.suspect | (after & large & ~harmless))
    return inherited


def _first_of(choices: Mapping[str, Flags]) -> pa.Array:
    """For each row, the first word whose flag is set; NULL if none is."""
    chosen = np.select(list(choices.values()), range(len(choices)), len(choices))
    return pa.array([*map(str, choices), None], pa.string()).take(pa.array(chosen, pa.int64()))
