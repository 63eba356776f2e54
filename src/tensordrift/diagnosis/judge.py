"""Judging a run: a status for every row, and the faults. docs/diagnosis.md gives the method."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis import completeness, overrides, signals
from tensordrift.diagnosis.blame import Blame
from tensordrift.diagnosis.calls import looked_up
from tensordrift.diagnosis.faults import Judgement
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Rows
from tensordrift.diagnosis.statuses import statuses
from tensordrift.settings import Rules
from tensordrift.vocabulary import Status


def judge(tensors: pa.Table, rules: Rules) -> Judgement:
    judgement = Judgement(tensors["status"], tensors["reason"], [], [], [])
    if len(tensors):
        with np.errstate(all="ignore"):
            judgement = _judge(Measured(tensors, rules))
    judged = tensors.set_column(tensors.schema.get_field_index("status"), "status", judgement.statuses)
    return replace(judgement, problems=[*completeness.problems(judged, rules), *judgement.problems])


def _judge(run: Measured) -> Judgement:
    rows, findings = run.rows, signals.find(run)
    fixed = overrides.apply(rows, run.off, run.rules.overrides)
    blame, problems = Blame(run, findings.suspect & ~fixed.covered, list(fixed.failures)), fixed.problems
    if not blame.born.any():
        # Whatever seemed to explain it, NaN or Inf on one side never passes.
        broken = np.isinf(run.off.total) & ~findings.absorbed & ~rows.is_scalar
        blame = Blame(run, blame.born, np.flatnonzero(broken)[:1].tolist())
        problems += _doubts(run, findings.crept & ~fixed.covered)
    problems += _lone_gradients(run)
    unlimited = fixed.covered | ~rows.compared | ~np.isfinite(findings.limit)
    return Judgement(
        *statuses(run, findings, blame, fixed.covered),
        blame.faults(findings, fixed.failures),
        problems,
        [*run.noise.notes, *fixed.notes, *_notes(rows, findings, blame)],
        pa.array(findings.limit / run.scales.share, mask=unlimited | (run.scales.share == 0)),
    )


def _doubts(run: Measured, crept: Flags) -> Iterator[str]:
    """Why finding no fault may mean little."""
    for name in _first(run.rows, crept):
        yield (
            f"No op stands out, but by {name} the error has grown so large that it would hide a fault. "
            "Give a --noise-run, or compare in a finer precision."
        )
    noise = run.rows["noise_rel_l2"][run.rows.has("noise_rel_l2") & run.rows.is_real]
    if len(noise) and np.median(noise) > signals.HOPELESS:
        yield "The noise run has little to do with the golden, and would excuse anything. Give both the same inputs."


def _lone_gradients(run: Measured) -> Iterator[str]:
    """A parameter that only one side trains, though both ran its module, and a backward pass."""
    rows, calls = run.rows, run.calls
    ran = looked_up(calls.any(rows.compared), calls.forward)
    named_otherwise = calls.any(rows.among("status", Status.ONLY_TARGET)) & calls.any(
        rows.among("status", Status.ONLY_GOLDEN)
    )
    lone = rows.is_gradient & rows.is_alone & (ran & ~named_otherwise)[calls.of_row]
    for name in _first(rows, lone & np.isin(calls.unit_of_row, calls.unit_of_row[rows.compared & rows.is_backward])):
        yield (
            f"Only one side has a gradient for {name}, and {np.count_nonzero(lone) - 1:,} more. "
            "Look for a frozen parameter or a detach, or `ignore` them in a --mapping."
        )


def _notes(rows: Rows, findings: signals.Findings, blame: Blame) -> Iterator[str]:
    if len(blame.order) > 1 and not rows.is_ordered[blame.order[0]]:
        yield "The dumps give no order of execution. Faults are listed by name, and none is known to be the first."
    for name in _first(rows, findings.flipped & ~rows.is_backward):
        yield f"The runs chose differently at a near tie, in {name}. What follows from it is judged leniently."
    for name in _first(rows, rows["golden_nan"] > 0):
        yield f"The golden itself holds NaN, first in {name}."
    for name in _first(rows, findings.absorbed):
        yield f"{name} overflows, and an op soon after brings it back in range with no harm done."


def _first(rows: Rows, chosen: Flags) -> list[str]:
    """The name of the first chosen row, if there is one."""
    return rows.take("name", np.flatnonzero(chosen)[:1])
