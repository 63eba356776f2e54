"""From the rows where error is born to the list of faults: one an op, in the order in which they happened."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from tensordrift.diagnosis import result_names
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.faults import Fault
from tensordrift.diagnosis.findings import CODES, Findings
from tensordrift.diagnosis.graph.timeline import Timeline
from tensordrift.diagnosis.overrides import Fixed
from tensordrift.diagnosis.rows import Row
from tensordrift.diagnosis.tolerance import Tolerance
from tensordrift.diagnosis.verdict import wording
from tensordrift.diagnosis.verdict.makers import maker
from tensordrift.diagnosis.verdict.own_faults import alike, describe_own, rank_of, rounded_buffer, without_echoes
from tensordrift.vocabulary import Check, Kind


class Blame:
    """`born` marks the rows that are faults. `order` lists them, earliest first, and `shown` the rows to name."""

    def __init__(self, run: Facts, tolerance: Tolerance, findings: Findings, fixed: Fixed) -> None:
        rows, calls = run.rows, run.calls
        self._run, self._rows, self._calls = run, rows, calls
        self._tolerance, self._findings, self._overridden = tolerance, findings, fixed.failures
        suspects, forced = (findings.failed >= 0) & ~fixed.covered, list(fixed.failures)
        own = suspects & (findings.failed == CODES[Check.LOCAL_ERROR])
        self.timeline, self.born, self._is_data = Timeline(rows, calls, run.exchanges), suspects.copy(), suspects.copy()
        innermost: dict[int, int] = {}
        if suspects.any():
            again, origins = self.timeline.seen_again(suspects)
            self.born[again] = False
            other_samples = rows.is_finding & rows.among("check_kind", Kind.INPUTS_DIFFER)
            self._is_data = self.born & (self._comes_from_outside() | other_samples)
            self.born &= ~self._follows(self.born) & ~own
            # An op's own error is a fault whatever came before, unless its result is an earlier fault's.
            own[again[(self.born | own)[origins]]] = False
            self.born |= without_echoes(own, self.born & rows.is_output, calls)
            # A wrong input is seen by every module on its way in. The innermost is the one to name.
            inner = rows.is_input[again] & (self.born & rows.is_input & ~self._is_data)[origins]
            inner &= (again < origins) & ~np.isin(origins, forced)
            innermost = dict(zip(origins[inner][::-1].tolist(), again[inner][::-1].tolist(), strict=True))
        self.failed: Indices = findings.failed.copy()
        self.born[forced], self.failed[forced] = True, CODES[Check.OVERRIDE]
        if not run.whole.any("a fault", self.born.any()):
            # Whatever seemed to explain it, NaN or Inf on one side never passes.
            broken = np.flatnonzero(np.isinf(run.errors.total) & ~tolerance.waives(Check.NONFINITE) & ~rows.is_scalar)
            self.born[broken[:1]], self.failed[broken[:1]] = True, CODES[Check.NONFINITE]
        found = np.flatnonzero(self.born)
        times = self.timeline.shared(found) if len(found) else np.zeros(0)
        when = np.stack([rows["step"][found], ~self._is_data[found], run.leads_nowhere[found], times], 1)
        when = np.column_stack([when, ~rows.is_cross_check[found]])
        order = np.lexsort((calls.rank_step_of_row[found], *when.T[::-1]))
        self.order, self._when = found[order], when[order]
        # The step of the run's first fault, and its time on the clock of all ranks.
        first = run.whole.agreed("the first fault", _earliest, [tuple(each) for each in self._when[:1].tolist()])
        self.first: tuple[float, float] | None = (first[0], first[3]) if first else None
        self.shown: Indices = np.array([innermost.get(row, row) for row in self.order.tolist()], int)

    def faults(self) -> list[Fault]:
        """Return a fault for each op in which error is born, the first fault first."""
        firsts = np.sort(np.unique(self._calls.of_row[self.shown], return_index=True)[1])
        leading = self.order[firsts]
        own_errors = leading[self.failed[leading] == CODES[Check.LOCAL_ERROR]]
        same, words = alike(self._rows, self._run.own, own_errors, self._run.whole)
        firsts = firsts[~np.isin(leading, same[1:])]
        leading, rows = self.order[firsts], self._records(self.shown[firsts])
        arguments, faults = self._differing_arguments(leading), []
        for at, row, when in zip(leading.tolist(), rows, self._when[firsts].tolist(), strict=True):
            fault = replace(self._fault(at, row, arguments[self._calls.of_row[at]]), when=tuple(when))
            is_alike = at in same[:1]
            faults.append(replace(fault, detail=f"{words}: {fault.detail}", family="products") if is_alike else fault)
        return faults

    def _fault(self, at: int, row: Row, arguments: list[Row]) -> Fault:
        """Return the fault that is born in row `at`, under the name of `row`."""
        run, findings = self._run, self._findings
        error, upstream, limit = (
            float(each[at]) for each in (run.errors.total, self._tolerance.upstream, findings.limit)
        )
        made = row["maker_detail"] or (maker(run.rows, run.calls, at, row) if run.rows.is_input[at] else "")
        context = wording.Context(error, upstream, limit, run.upstream.is_gap[at], arguments, run.ranks, made)
        op, rank, place, allowance = row["op"], row["rank"], (row["source"], row["parent"]), findings.allowance[at]
        if self.failed[at] == CODES[Check.LOCAL_ERROR]:
            compared = wording.describe(row, context) if run.rows.by_values[at] else None
            (kind, detail, words), rank = describe_own(row, run.own, at, compared), rank_of(row)
        else:
            kind, detail, words = wording.describe(row, context)
            if row["maker_op"]:
                op, place = row["maker_op"], (row["maker_source"], row["maker_parent"])
            if kind is Kind.UNEXPLAINED and (buffer := self._rounded_buffers.get(self._calls.of_row[at])):
                kind, words = Kind.PRECISION, rounded_buffer(buffer)
        if at in self._overridden:
            detail, allowance = f"{self._overridden[at]}; {detail}", -1
        elif run.rows.is_finding[at]:
            op, kind, detail, words = None, Kind(row["check_kind"]), row["check_detail"], None
        elif self._is_data[at]:
            op, kind, detail, words, place = None, Kind.INPUTS_DIFFER, wording.different_inputs(row), None, (None, None)
        elif row["check_kind"]:
            kind, detail, rank = Kind(row["check_kind"]), f"{row['check_detail']}: {detail}", row["check_rank"]
        pattern = None if at in self._overridden else findings.patterns.get(at)
        check = wording.failed_check(
            list(Check)[self.failed[at]], pattern, findings.allowances[allowance] if allowance >= 0 else None
        )
        return Fault(row["step"], rank, op, row["name"], kind, detail, *place, row["model"], row["seq"], words, check)

    @cached_property
    def _rounded_buffers(self) -> dict[int, str]:
        """The name of each op's rotary frequencies, if they were rounded."""
        where = np.flatnonzero(self._run.own.is_rounded_buffer)
        return dict(zip(self._calls.of_row[where].tolist(), self._rows.take("name", where), strict=True))

    def _differing_arguments(self, faults: Indices) -> dict[int, list[Row]]:
        """Return the plain arguments that differ, by op, for the ops of these rows."""
        rows, ops, found = self._rows, self._calls.of_row, defaultdict(list)
        differing = np.flatnonzero(rows.is_scalar & rows.is_input & (self._run.errors.total > 0))
        differing = differing[np.isin(ops[differing], ops[faults])]
        for at, row in zip(differing, self._records(differing), strict=True):
            found[ops[at]].append(row)
        return found

    def _records(self, where: Indices) -> Iterator[Row]:
        for _, block in self._rows.only(where).blocks() if len(where) else ():
            yield from block.arrow.to_pylist()

    def _comes_from_outside(self) -> Flags:
        """Return the rows that enter the model: integers, the very first tensor, and all inputs of a root module."""
        rows, calls = self._rows, self._calls
        outermost, tensors = (
            ~rows.has("parent") & ~rows.is_backward,
            rows.is_input & ~rows.is_scalar & ~rows.is_cross_check,
        )
        outer = outermost & tensors & rows.is_ordered & rows.compared & ~rows.has("producers")
        candidates = np.flatnonzero(tensors & rows.has("shape") & calls.in_rank_step_of(outer & self.born))
        first = np.zeros(len(rows), bool)
        first[self.timeline.earliest(candidates, calls.rank_step_of_row[candidates])] = True
        has_root = len(rows.words("op_type", outermost & ~(rows.is_api & rows.has("producers")))) == 1
        fed = rows.named(rows.is_loose & rows.is_discrete & rows.compared & self.born, result_names.INPUTS)
        return fed | (outer & (rows.is_discrete | first | (has_root & calls.has_children[calls.of_row])))

    def _follows(self, born: Flags) -> Flags:
        """Return the rows that an earlier fault excuses, though it does not lie upstream of them."""
        rows, calls, steps = self._rows, self._calls, self._rows["step"]
        # With other inputs, only the parameters still compare.
        whole = self._run.whole
        follows = (
            np.isin(steps, whole.agreed("steps with other inputs", _union, np.unique(steps[self._is_data])))
            & ~self._is_data
            & ~rows.is_parameter
        )
        # A fault spoils the next update.
        spoilt = whole.agreed("the first step with a suspect", min, steps[born & rows.is_ordered].min(initial=np.inf))
        follows |= rows.is_parameter & (steps > spoilt)
        # A loss that is weighted wrongly spoils every gradient.
        follows |= (
            rows.is_backward & ~rows.is_finding & self._calls.in_rank_step_of(born & rows.is_finding & rows.is_backward)
        )
        # What is wrong with the batching is wrong in each step.
        if len(findings := np.flatnonzero(born & rows.is_finding)):
            firsts = np.unique(rows.codes("name")[0][findings], return_index=True)[1]
            follows[np.delete(findings, firsts)] = True
        # Replicas that have parted stay apart.
        checks = np.flatnonzero(born & rows.is_cross_check & ~rows.is_finding & ~rows.is_parameter & rows.is_ordered)
        rank_steps, first_check = calls.rank_step_of_row[checks], np.full(len(calls.first_op), len(calls))
        np.minimum.at(first_check, rank_steps, calls.of_row[checks])
        follows[checks] |= calls.of_row[checks] > first_check[rank_steps]
        return follows


def _earliest(slices: list[list[tuple[float, ...]]]) -> tuple[float, ...] | None:
    return min(chain.from_iterable(slices), default=None)


def _union(slices: list[Numbers]) -> Numbers:
    return np.unique(np.concatenate(slices))
