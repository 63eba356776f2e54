"""Judging a run: a status for every row, and the faults. docs/diagnosis.md gives the method."""

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis import completeness, overrides, remarks
from tensordrift.diagnosis.blame import Blame
from tensordrift.diagnosis.faults import Judgement
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.signals import Findings
from tensordrift.diagnosis.statuses import statuses
from tensordrift.settings import Rules


@np.errstate(all="ignore")
def judge(tensors: pa.Table, rules: Rules) -> Judgement:
    rows = Rows(tensors)
    problems = completeness.problems(rows, rules)
    if not len(rows):
        return Judgement(tensors["status"], tensors["reason"], [], problems, [])
    run = Measured(rows, rules)
    findings, fixed = Findings(run), overrides.apply(rows, run.off, rules.overrides)
    problems += fixed.problems
    blame = Blame(run, findings.suspect & ~fixed.covered, list(fixed.failures))
    if not len(blame.order):
        # Whatever seemed to explain it, NaN or Inf on one side never passes.
        broken = np.isinf(run.off.total) & ~findings.absorbed & ~rows.is_scalar
        blame = Blame(run, blame.born, np.flatnonzero(broken)[:1].tolist())
        problems += remarks.doubts(run, findings, fixed.covered)
    problems += remarks.lone_gradients(run)
    unlimited = fixed.covered | ~rows.compared | ~np.isfinite(findings.limit) | (run.scales.share == 0)
    return Judgement(
        *statuses(run, findings, blame, fixed.covered),
        blame.faults(findings, fixed.failures),
        problems,
        [*run.noise.notes, *fixed.notes, *remarks.notes(rows, findings, blame)],
        pa.array(np.divide(findings.limit, run.scales.share, dtype=float), mask=unlimited),
    )
