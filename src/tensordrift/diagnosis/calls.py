"""The ops behind the rows: their order, how they nest, and which tensors are the same one seen again."""

import numpy as np
import pyarrow.compute as pc

from tensordrift import columns
from tensordrift.diagnosis.rows import Flags, Indices, Numbers, Rows

_DEEPEST = 64


class Calls:
    """Arrays with an item an op, but for `of_row`, `unit_of_row` and `time`. An op that is not there is -1."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        new_unit = _changes(*(rows.codes(name)[0] for name in ("step", "rank", "model")))
        new_op = new_unit | _changes(np.nan_to_num(rows["op_seq"]), rows.codes("op")[0])
        self.first_row: Indices = np.flatnonzero(new_op)
        self.of_row: Indices = np.cumsum(new_op) - 1
        self.unit_of_row: Indices = np.cumsum(new_unit) - 1  # a unit is one step of one rank
        self.unit = self.unit_of_row[self.first_row]
        self.position = np.arange(len(self)) - np.searchsorted(self.unit, self.unit)  # in its unit
        self.is_backward = rows.is_backward[self.first_row]
        self.forward = self.named(self._column("forward_op"))
        # Hooks do not nest backward ops reliably, so only forward ones get a parent.
        parent = self.named(self._column("parent"))
        nested = ~self.is_backward & (parent != np.arange(len(self))) & ~self.is_backward[parent]
        self.parent: Indices = np.where(nested, parent, -1)
        self.has_children = np.bincount(self.parent + 1, minlength=len(self) + 1)[1:] > 0
        self.time = self._times()

    def __len__(self) -> int:
        return len(self.first_row)

    def largest(self, values: Numbers, chosen: Flags | bool = True) -> Numbers:
        """For each op, the largest value among its chosen rows; 0 if it has none."""
        largest = np.zeros(len(self))
        np.maximum.at(largest, self.of_row, np.where(chosen, values, 0.0))  # quicker than reduceat over short runs
        return largest

    def any(self, chosen: Flags) -> Flags:
        found = np.zeros(len(self), bool)
        found[self.of_row[chosen]] = True
        return found

    def named(self, names: columns.Column, askers: Indices | None = None) -> Indices:
        """The op of each name, in the unit of the op that asks for it."""
        own = self._column("op")
        known = pc.unique(own)
        own_codes, codes = (columns.numbers(pc.index_in(each, known), null=-1).astype(int) for each in (own, names))
        keys = self.unit * len(known) + own_codes
        wanted = (self.unit if askers is None else self.unit[askers]) * len(known) + codes
        order = np.argsort(keys, kind="stable")
        found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(self) - 1)]
        return np.where((codes >= 0) & (keys[found] == wanted), found, -1)

    def origins(self) -> Indices:
        """For each row, the earliest one that holds the same pair of tensors. Norms tell, and survive a transpose."""
        rows = self._rows
        of_sides = [f"{side}_{name}" for side in ("target", "golden") for name in ("norm", "min", "max")]
        marks: list[np.ndarray] = [_coarse(rows[name]) for name in (*of_sides, "l2_dist")]
        marks += [np.nan_to_num(rows["n_nonfinite_diff"]), rows.size, self.unit_of_row]
        marks += [rows.codes(f"{side}_checksum")[0] for side in ("target", "golden")]
        key = np.zeros(len(rows), np.uint64)
        for mark in marks:
            key = (key + mark.astype(np.int64).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
            key ^= key >> np.uint64(29)
        marked = np.flatnonzero(rows.compared & rows.is_ordered & ~rows.is_check & (rows["golden_norm"] != 0))
        marked = marked[rows.has("golden_norm")[marked]]
        order = marked[np.lexsort((self.time[marked], key[marked]))]
        first = _changes(key[order])
        origins = np.arange(len(rows))
        origins[order] = order[first][np.cumsum(first) - 1]
        return origins

    def _column(self, name: str) -> columns.Column:
        return self._rows.table[name].take(self.first_row)

    def _times(self) -> Numbers:
        """For each row, when in its unit its tensor was there: an input when the op began, an output when it ended."""
        ends = np.arange(len(self), dtype=float)
        # A parameter's gradient is made by the backward op, but recorded before it, or even right after the forward op.
        holds_gradients = self.any(self._rows.is_gradient)
        backward = np.flatnonzero(self.is_backward & ~holds_gradients & (self.forward >= 0))
        made = np.zeros(len(self) + 1)
        made[self.forward[backward]] = backward
        too_soon = (np.roll(ends, 1) == self.forward) | (made[self.forward] > ends)
        early = holds_gradients & (self.forward >= 0) & too_soon
        unit_end = np.searchsorted(self.unit, self.unit, "right") - 1
        ends[early] = np.where(made[self.forward] > 0, made[self.forward], unit_end)[early] + 0.25
        starts, children = ends.copy(), np.flatnonzero(self.parent >= 0)
        for _ in range(_DEEPEST):
            earlier = starts.copy()
            np.minimum.at(earlier, self.parent[children], starts[children] - 1 / 256)
            if np.array_equal(earlier, starts):
                break
            starts = earlier
        before = (np.arange(len(self)) - self.position)[self.of_row]
        return np.where(self._rows.is_output, ends[self.of_row] + 0.25, starts[self.of_row]) - before


def looked_up(values: np.ndarray, ops: Indices, absent: int = False) -> np.ndarray:
    """The value of each of these ops; `absent` for one that is not there."""
    return np.where(ops >= 0, values[ops], absent)


def gathered(values: Numbers, owners: Indices) -> Numbers:
    """For each owner, the largest of its values."""
    largest = np.zeros(len(values) + 1)
    np.maximum.at(largest, owners, values)  # those with no owner, at -1, fall into the spare item
    return largest[:-1]


def _changes(*keys: np.ndarray) -> Flags:
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def _coarse(values: Numbers) -> Numbers:
    """To five digits, as the order of a sum moves the rest."""
    rounded: Numbers = np.nan_to_num(np.log(np.abs(values)), posinf=1e3, neginf=-1e3) * 1e5
    return rounded.round()
