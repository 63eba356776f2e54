"""The ops behind the rows: their order, and how they nest."""

import numpy as np

from tensordrift import columns
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, changes, looked_up
from tensordrift.diagnosis.rows import Rows

_DEEPEST = 64  # modules inside each other
_NEAR = 3  # levels
_ENTERING = 1 / 256  # of an op's time: a module begins this long before the first op inside it
_RUNNING = 1 / 4  # and an op's outputs come this long after its inputs


class Calls:
    """Arrays with an item an op, but for those that end in `of_row`. An op that is not there is -1."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        op_codes, op_names = columns.codes(rows.arrow["op"])
        new_rank_step = changes(rows["step"], *(rows.codes(name)[0] for name in ("rank", "model")))
        new_op = new_rank_step | changes(np.nan_to_num(rows["op_seq"]), op_codes)
        self.first_row: Indices = np.flatnonzero(new_op)
        self.of_row: Indices = np.cumsum(new_op) - 1
        self.rank_step_of_row: Indices = np.cumsum(new_rank_step, dtype=np.int32) - 1
        self.rank_step = self.rank_step_of_row[self.first_row]
        self.first_op: Indices = np.flatnonzero(changes(self.rank_step))  # of each rank-step
        self.is_backward = rows.is_backward[self.first_row]

        directory, everyone = _Directory(op_codes[self.first_row], op_names, self.rank_step), np.arange(len(self))
        self.forward = directory.find(rows.arrow["forward_op"], self.rank_step, self.first_row)
        # Hooks do not nest backward ops reliably, so only forward ones get a parent.
        parent = directory.find(rows.arrow["parent"], self.rank_step, self.first_row)
        nested = ~self.is_backward & (parent != everyone) & ~self.is_backward[parent]
        self.parent: Indices = np.where(nested, parent, -1)
        self.has_children = np.bincount(self.parent + 1, minlength=len(self) + 1)[1:] > 0

        in_graph = np.flatnonzero(rows.has("producers")[self.first_row])
        counts, names = rows.only(self.first_row[in_graph], "producers").flattened("producers")
        consumers = np.repeat(in_graph, counts)
        producers = directory.find(names, self.rank_step[consumers])
        self.consumers, self.producers = consumers[producers >= 0], producers[producers >= 0]  # an item an edge

    def __len__(self) -> int:
        return len(self.first_row)

    def largest(self, values: Numbers, chosen: Flags) -> Numbers:
        """Return, for each op, the largest value among its chosen rows; 0 if it has none."""
        largest = np.zeros(len(self), values.dtype)
        np.maximum.at(largest, self.of_row, np.where(chosen, values, 0))  # quicker than reduceat over short runs
        return largest

    def any(self, chosen: Flags) -> Flags:
        """Return the ops that have a chosen row."""
        found = np.zeros(len(self), bool)
        found[self.of_row[chosen]] = True
        return found

    def encloses(self, chosen: Flags) -> Flags:
        """Return the ops that have a chosen op inside them, a few levels down at most."""
        found = np.zeros(len(self), bool)
        for _ in range(_NEAR):
            found[self.parent[(chosen | found) & (self.parent >= 0)]] = True
        return found

    def within(self, chosen: Flags) -> Flags:
        """Return the ops that lie inside a chosen op, a few levels down at most, and their backward ops."""
        found = np.zeros(len(self), bool)
        for _ in range(_NEAR):
            found = looked_up(chosen | found, self.parent)
        return np.where(self.forward >= 0, found[self.forward], found)

    def in_rank_step_of(self, chosen: Flags) -> Flags:
        """Return the rows that share their step and rank with a chosen one."""
        found: Flags = np.logical_or.reduceat(chosen, self.first_row[self.first_op])[self.rank_step_of_row]
        return found

    def spans(self) -> tuple[Numbers, Numbers]:
        """Return when each op began and ended, counted in ops from the start of its rank-step."""
        ends = np.arange(len(self), dtype=float)
        # A parameter's gradient is made by the backward op, but recorded before it, or even right after the forward op.
        holds_gradients = self.any(self._rows.is_gradient)
        backward = np.flatnonzero(self.is_backward & ~holds_gradients & (self.forward >= 0))
        made = np.zeros(len(self) + 1)
        made[self.forward[backward]] = backward
        gradients = np.flatnonzero(holds_gradients & (self.forward >= 0))
        early = gradients[(self.forward[gradients] == gradients - 1) | (made[self.forward[gradients]] > gradients)]
        due, last_op = made[self.forward[early]], np.append(self.first_op[1:], len(self)) - 1
        ends[early] = np.where(due > 0, due, last_op[self.rank_step[early]]) + _RUNNING
        starts, children = ends.copy(), np.flatnonzero(self.parent >= 0)
        for _ in range(_DEEPEST):
            np.minimum.at(starts, self.parent[children], starts[children] - _ENTERING)
            if (starts[self.parent[children]] <= starts[children] - _ENTERING).all():
                break
        before = self.first_op[self.rank_step]
        return starts - before, ends + _RUNNING - before


class _Directory:
    """Finds ops by their rank-step and name. Of two with one name, it finds the first."""

    def __init__(self, codes: Indices, names: list[str | None], rank_steps: Indices) -> None:
        self._codes = {name: code for code, name in enumerate(names) if name is not None}
        self._stride = np.int64(len(names) + 1)
        self._keys, self._ops = np.unique(rank_steps * self._stride + codes, return_index=True)

    def find(self, column: columns.Column, rank_steps: Indices, where: Indices | slice = np.s_[:]) -> Indices:
        """Return the op that each item of `column[where]` names, in its rank-step."""
        codes, names = columns.codes(column)
        wanted = rank_steps * self._stride + np.array([self._codes.get(name, -1) for name in names], int)[codes[where]]
        at = np.minimum(np.searchsorted(self._keys, wanted), len(self._keys) - 1)
        return np.where(self._keys[at] == wanted, self._ops[at], -1)
