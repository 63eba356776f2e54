"""From the rows where error is born to the list of faults: one an op, in the order in which they happened."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tensordrift.diagnosis import wording
from tensordrift.diagnosis.arrays import Flags, Indices
from tensordrift.diagnosis.faults import Fault, Kind
from tensordrift.diagnosis.kinds import Row
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.signals import Findings
from tensordrift.diagnosis.timeline import Timeline


class Blame:
    """`born` marks the rows that are faults. `order` lists them, earliest first, and `shown` the rows to name."""

    def __init__(self, run: Measured, suspects: Flags, forced: list[int]) -> None:
        """`forced` rows are faults whatever came before them."""
        rows, calls = run.rows, run.calls
        self._run, self._rows, self._calls = run, rows, calls
        self.timeline, self.born, self._is_data = Timeline(run), suspects.copy(), suspects.copy()
        innermost: dict[int, int] = {}
        if suspects.any():
            again, origins = self.timeline.seen_again(suspects)
            self.born[again] = False
            self._is_data = self.born & self._comes_from_outside()
            self.born &= ~self._follows(self.born)
            # A wrong input is seen by every module on its way in. The innermost is the one to name.
            inner = rows.is_input[again] & (self.born & rows.is_input & ~self._is_data)[origins]
            inner &= (again < origins) & ~np.isin(origins, forced)
            innermost = dict(zip(origins[inner][::-1].tolist(), again[inner][::-1].tolist(), strict=True))
        self.born[forced] = True
        self.order = found = np.flatnonzero(self.born)
        if len(found):
            ties = calls.unit_of_row[found], ~rows.is_check[found]
            when = self.timeline.shared(found), ~self._is_data[found], rows["step"][found]
            self.order = found[np.lexsort((*ties, *when))]
        self.shown: Indices = np.array([innermost.get(row, row) for row in self.order.tolist()], int)

    def faults(self, findings: Findings, overridden: dict[int, str]) -> list[Fault]:
        run, calls = self._run, self._calls
        firsts = np.sort(np.unique(calls.of_row[self.shown], return_index=True)[1])
        leading = self.order[firsts]
        arguments, ranks, faults = self._differing_arguments(leading), len(run.rows.codes("rank")[1]), []
        for at, row in zip(leading.tolist(), self._records(self.shown[firsts]), strict=True):
            error, explained, limit = (float(each[at]) for each in (run.off.total, findings.explained, findings.limit))
            differing = arguments[calls.of_row[at]]
            context = wording.Context(error, explained, limit, run.upstream.is_gap[at], differing, ranks)
            kind: str
            kind, detail = wording.describe(row, context)
            op, rank, place = row["op"], row["rank"], (row["source"], row["parent"])
            if at in overridden:
                detail = f"{overridden[at]}; {detail}"
            elif self._is_data[at]:
                op, kind, detail, place = None, Kind.INPUTS_DIFFER, wording.different_inputs(row), (None, None)
            elif row["check_kind"]:
                kind, detail, rank = row["check_kind"], f"{row['check_detail']}: {detail}", row["check_rank"]
            faults.append(Fault(row["step"], rank, op, row["name"], kind, detail, *place, row["model"], row["seq"]))
        return faults

    def _differing_arguments(self, faults: Indices) -> dict[int, list[Row]]:
        """By op."""
        rows, ops, found = self._rows, self._calls.of_row, defaultdict(list)
        differing = np.flatnonzero(rows.is_scalar & rows.is_input & (self._run.off.total > 0))
        differing = differing[np.isin(ops[differing], ops[faults])]
        for at, row in zip(differing, self._records(differing), strict=True):
            found[ops[at]].append(row)
        return found

    def _records(self, where: Indices) -> Iterator[Row]:
        for _, block in self._rows.only(where).blocks() if len(where) else ():
            yield from block.arrow.to_pylist()

    def _comes_from_outside(self) -> Flags:
        """What comes into the model from outside: integers, the very first tensor, and all inputs of a root module."""
        rows, calls = self._rows, self._calls
        outermost, tensors = ~rows.has("parent") & ~rows.is_backward, rows.is_input & ~rows.is_scalar & ~rows.is_check
        outer = outermost & tensors & rows.is_ordered & rows.compared & ~rows.has("producers")
        candidates = np.flatnonzero(tensors & rows.has("shape") & calls.in_unit_of(outer & self.born))
        first = np.zeros(len(rows), bool)
        first[self.timeline.earliest(candidates, calls.unit_of_row[candidates])] = True
        has_root = len(rows.words("op_type", outermost)) == 1
        return outer & (rows.is_discrete | first | (has_root & calls.has_children[calls.of_row]))

    def _follows(self, born: Flags) -> Flags:
        """Rows that no test can excuse, but an earlier fault does."""
        rows, calls, steps = self._rows, self._calls, self._rows["step"]
        # With other inputs, only the parameters still compare.
        follows = np.isin(steps, np.unique(steps[self._is_data])) & ~self._is_data & ~rows.is_parameter
        # A fault spoils the next update.
        follows |= rows.is_parameter & (steps > steps[born & rows.is_ordered].min(initial=np.inf))
        # Replicas that have parted stay apart.
        checks = np.flatnonzero(born & rows.is_check & ~rows.is_parameter & rows.is_ordered)
        units, first_check = calls.unit_of_row[checks], np.full(len(calls.first_op), len(calls))
        np.minimum.at(first_check, units, calls.of_row[checks])
        follows[checks] |= calls.of_row[checks] > first_check[units]
        return follows
