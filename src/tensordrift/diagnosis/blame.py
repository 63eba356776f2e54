"""From the rows where error is born to the list of faults: one an op, in the order in which they happened."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis import wording
from tensordrift.diagnosis.faults import Fault, Kind
from tensordrift.diagnosis.kinds import Row
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Indices
from tensordrift.diagnosis.signals import Findings

_AT_ONCE = 10_000  # rows turned into Python objects


class Blame:
    """`born` marks the rows that are faults, and `order` lists them, earliest first."""

    def __init__(self, run: Measured, suspects: Flags, forced: list[int]) -> None:
        """`forced` rows are faults whatever came before them."""
        rows, calls, everything = run.rows, run.calls, np.arange(len(run.rows))
        self._run, self._rows, self._calls = run, rows, calls
        self.born, self._is_data, self.time = suspects.copy(), suspects.copy(), calls.time
        self.shown_at = everything.copy()  # for each fault, the row to name
        if suspects.any():
            origins = calls.origins()
            self.born &= origins == everything
            self._is_data = self.born & self._comes_from_outside()
            self.born &= ~self._follows(self.born)
            self.time = calls.time + run.exchanges.delays()[calls.of_row]
            # A wrong input is seen by every module on its way in. The innermost is the one to name.
            inner = np.flatnonzero(rows.is_input & (self.born & rows.is_input & ~self._is_data)[origins])[::-1]
            self.shown_at[origins[inner]] = inner
        self.born[forced], self.shown_at[forced] = True, forced
        found = np.flatnonzero(self.born)
        keys = calls.unit_of_row, ~rows.is_check, self.time, ~self._is_data, rows["step"]
        self.order: Indices = found[np.lexsort([key[found] for key in keys])]

    def faults(self, findings: Findings, overridden: dict[int, str]) -> list[Fault]:
        run, calls = self._run, self._calls
        _, firsts = np.unique(calls.of_row[self.shown_at[self.order]], return_index=True)
        leading = self.order[np.sort(firsts)]
        arguments, ranks, faults = self._differing_arguments(leading), len(run.rows.codes("rank")[1]), []
        for at, row in zip(leading.tolist(), self._records(self.shown_at[leading]), strict=True):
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
        for start in range(0, len(where), _AT_ONCE):
            yield from self._rows.table.take(pa.array(where[start : start + _AT_ONCE], pa.int64())).to_pylist()

    def _comes_from_outside(self) -> Flags:
        """What comes into the model from outside: integers, the very first tensor, and all inputs of a root module."""
        rows, calls = self._rows, self._calls
        outer = rows.is_input & rows.is_ordered & ~rows.is_backward & ~rows.is_scalar & ~rows.is_check & rows.compared
        outer &= ~rows.has("parent") & ~rows.has("producers")
        tensors = np.flatnonzero(rows.is_input & ~rows.is_scalar & rows.has("shape") & ~rows.is_check)
        tensors = tensors[np.lexsort((calls.time[tensors], calls.unit_of_row[tensors]))]
        first = np.zeros(len(rows), bool)
        first[tensors[np.unique(calls.unit_of_row[tensors], return_index=True)[1]]] = True
        outermost = ~rows.has("parent") & ~rows.is_backward
        has_root = len(np.unique(rows.codes("op_type")[0][outermost])) == 1
        return outer & (rows.is_discrete | first | (has_root & calls.has_children[calls.of_row]))

    def _follows(self, born: Flags) -> Flags:
        """Rows that no test can excuse, but an earlier fault does."""
        rows, calls, steps = self._rows, self._calls, self._rows["step"]
        # With other inputs, only the parameters still compare.
        follows = np.isin(steps, steps[self._is_data]) & ~self._is_data & ~rows.is_parameter
        # A fault spoils the next update.
        spoiling = steps[born & rows.is_ordered]
        follows |= rows.is_parameter & (steps > spoiling.min(initial=np.inf))
        # Replicas that have parted stay apart.
        checks = born & rows.is_check & ~rows.is_parameter & rows.is_ordered
        first_check = np.full(calls.unit[-1] + 1, len(calls))
        np.minimum.at(first_check, calls.unit_of_row[checks], calls.of_row[checks])
        return follows | (checks & (calls.of_row > first_check[calls.unit_of_row]))
