"""Judging a run: a status for every row, and the faults. docs/diagnosis.md gives the method."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis import completeness, overrides, signals
from tensordrift.diagnosis.blame import Blame
from tensordrift.diagnosis.faults import Judgement
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Rows
from tensordrift.diagnosis.statuses import statuses
from tensordrift.settings import Rules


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
        problems += [
            f"No op stands out, but by {name} the error has grown so large that it would hide a fault. "
            "Give a --noise-run, or compare in a finer precision."
            for name in _first(rows, findings.crept & ~fixed.covered)
        ]
    unlimited = fixed.covered | ~rows.compared | ~np.isfinite(findings.limit)
    return Judgement(
        *statuses(run, findings, blame, fixed.covered),
        blame.faults(findings, fixed.failures),
        problems,
        [*run.noise.notes, *fixed.notes, *_notes(rows, findings, blame)],
        pa.array(findings.limit / run.scales.share, mask=unlimited | (run.scales.share == 0)),
    )


def _notes(rows: Rows, findings: signals.Findings, blame: Blame) -> Iterator[str]:
    if len(blame.order) > 1 and not rows.is_ordered[blame.order[0]]:
        yield "The dumps give no order of execution. Faults are listed by name, and none is known to be the first."
    for name in _first(rows, findings.flipped & ~rows.is_backward):
        yield f"The runs chose differently at a near tie, in {name}. What follows from it is judged leniently."
    for name in _first(rows, findings.absorbed):
        yield f"{name} overflows, and an op soon after brings it back in range with no harm done."


def _first(rows: Rows, chosen: Flags) -> list[str]:
    """The name of the first chosen row, if there is one."""
    return rows.take("name", np.flatnonzero(chosen)[:1])
