"""The method, from top to bottom. docs/diagnosis.md gives its numbers, and docs/architecture.md its words.

Two healthy runs differ by rounding, and that error grows from op to op. So a tensor is not a fault for being far off,
but for being much further off than what lies upstream of it explains.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis import overrides
from tensordrift.diagnosis.allowances import ALLOWANCES
from tensordrift.diagnosis.divergence import excuse_divergence
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.faults import Judgement
from tensordrift.diagnosis.findings import apply_checks
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.tolerance import Allowance, Tolerance
from tensordrift.diagnosis.updates.judging import with_updates
from tensordrift.diagnosis.updates.zeroing import with_zeroing
from tensordrift.diagnosis.verdict import completeness, remarks
from tensordrift.diagnosis.verdict.asked import NOTHING_ASKED, Asked
from tensordrift.diagnosis.verdict.blame import Blame
from tensordrift.diagnosis.verdict.statuses import judged_columns
from tensordrift.diagnosis.whole import AT_ONCE, Whole
from tensordrift.settings import Rules


@np.errstate(all="ignore")
def judge(
    tensors: pa.Table,
    rules: Rules,
    allowances: Sequence[Allowance] = ALLOWANCES,
    asked: Asked = NOTHING_ASKED,
    whole: Whole = AT_ONCE,
) -> Judgement:
    """Return the faults, a status for each row, and the problems.

    A run with a fault fails. One with no fault but a problem is incomplete. Any other passes.
    `whole` answers for the other ranks, if these are only a slice of the run.
    """
    # The passes come first. Then each update is held to the error of its gradients, and may explain later faults.
    return with_updates(tensors, rules, whole, partial(_judge_passes, rules, allowances, asked, whole))


def _judge_passes(
    rules: Rules, allowances: Sequence[Allowance], asked: Asked, whole: Whole, tensors: pa.Table, reduced: float
) -> Judgement:
    rows = Rows(tensors)
    if not len(rows):
        return Judgement({}, [], [completeness.NOTHING], [])

    # 1. Work out what feeds what, each row's error, and the rounding noise of the precision that the run computes in.
    # An op that was recomputed from its own inputs also has its own error, which owes nothing to what lies upstream.
    run = Facts(rows, rules, reduced, whole)

    # 2. Was enough compared? An unreadable file, a missing rank and results with no partner are problems.
    left_out = completeness.of_comparison(rows, run.calls, rules, asked, whole)

    # 3. A row may have the error upstream of it, and more where an allowance knows a healthy cause.
    tolerance = Tolerance(run, allowances)

    # 4. Once the runs differ in a shape, an index or a near tie, what follows may hold other tokens, and is excused.
    divergence = excuse_divergence(run, tolerance)

    # 5. Hold each row to the checks of form, to one of its error's size, and to those of the error's pattern.
    # A recomputed op answers for its own error. If that is only rounding, it is cleared of the other two.
    findings = apply_checks(run, tolerance, divergence.began)

    # 6. The user's fixed limits take the place of the checks, for the names that they match.
    fixed = overrides.apply(rows, run.errors, rules.overrides, whole)

    if not whole.has_answers:  # without the other slices' errors, this one would blame the wrong rows
        run.exchanges.delays()  # it asks for the ranks' clock
        return Judgement({}, [], [], [])

    # 7. Of the rows that failed, those where error is born are the faults, earliest first.
    # Rows that are far off after a fault are `inherited`, whether or not they failed a check.
    blame = Blame(run, tolerance, findings, fixed)

    # 8. Finding no fault means little if the error has grown so large that it would hide one: a problem too.
    doubts = [] if blame.first else remarks.doubts(run, tolerance, divergence.tipped, fixed.covered)

    notes = remarks.notes(run, tolerance, divergence.tipped, has_fault=bool(blame.first))
    judged = Judgement(
        columns=judged_columns(run, tolerance, findings, blame, divergence.tipped, fixed.covered),
        faults=blame.faults(),
        problems=[*left_out.problems, *fixed.problems, *doubts],
        notes=[*left_out.notes, *run.noise.notes, *fixed.notes, *notes],
    )

    # 9. Gradients that only one side had zeroed are one fault, and no op's.
    return with_zeroing(tensors, judged)
