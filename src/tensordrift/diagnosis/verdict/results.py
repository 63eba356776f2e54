"""The model's results, and whether they were checked.

An inner tensor may lack a partner, since its error would show in what is compared after it. Nothing stands in for a
loss, or for what comes after the last compared output of a pass.
"""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis import result_names
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.vocabulary import HOLDS_NONE, Side, Status

_NAMED_SLOT = r"\.output\.(\d+\.)*[A-Za-z_]"


class Found(NamedTuple):
    at_end: Flags  # of a pass
    named: Flags  # as a loss or a result
    unplaced: Flags  # in a dump with no order: they may be results

    @property
    def results(self) -> Flags:
        return self.at_end | self.named


class Results:
    """Finds the results among rows that were not compared."""

    def __init__(self, rows: Rows, calls: Calls) -> None:
        self._rows, self._calls = rows, calls
        self._compared = (rows.compared | rows.misshapen | rows.unrelated) & rows.is_output & ~rows.is_cross_check
        self._is_idle = rows.is_a("bookkeeping", "cast", "view", "allocation", "fill")  # it computes nothing
        if not (self._compared & rows.has("communication")).any():  # the other side is a single process
            self._is_idle = self._is_idle | rows.has("communication")
        # The ones that seed a backward pass, or a flag, show no error of what came before.
        low, high = rows["target_min"], rows["target_max"]
        self._shows = self._compared & ~rows.is_scalar & ~(self._is_idle & (low == high) & np.isin(low, (0, 1)))

    def among(self, unchecked: Flags, side: Side) -> Found:
        """Return those of one side's unchecked rows that are results."""
        rows = self._rows
        unchecked = unchecked & rows.is_output & ~rows.is_cross_check
        if not unchecked.any():
            return Found(unchecked, unchecked, unchecked)
        is_tensor = unchecked & rows.has("golden_shape" if side is Side.GOLDEN else "shape")
        named, unplaced = self._by_names(is_tensor & (self._places(side) < 0), side)
        at_end = self._ending(is_tensor, side)
        logits = rows.named(is_tensor & ~rows.is_backward & ~rows.has("op_type"), result_names.LOGITS)
        return Found(self._less_harmless(at_end, side), named | self._losses(unchecked) | logits, unplaced)

    def _places(self, side: Side) -> Numbers:
        """Return each row's place in that side's order; -1 where that is unknown."""
        rows = self._rows
        is_given = self._calls.in_rank_step_of(rows.has(f"{side}_place"))
        return np.where(is_given, rows[f"{side}_place"], np.where(rows.is_ordered, np.arange(len(rows)), -1))

    def _ending(self, unchecked: Flags, side: Side) -> Flags:
        """Return the outputs after the last compared one of their rank-step, or of its first forward pass."""
        rows, rank_step, place = self._rows, self._calls.rank_step_of_row, self._places(side)
        unchecked = unchecked & rows.is_output & ~self._is_idle
        starts = self._calls.first_row[self._calls.first_op]

        def last(chosen: Flags) -> Numbers:
            found: Numbers = np.fmax.reduceat(np.where(chosen, place, -1), starts)[rank_step]
            return found

        # A parameter's gradient may be recorded right after its forward op.
        goes_back = rows.is_backward & ~rows.is_gradient & (place >= 0)
        turn = np.fmin.reduceat(np.where(goes_back, place, np.inf), starts)[rank_step]
        forward = ~rows.is_backward & ~(place > turn)
        return unchecked & ((place > last(self._shows)) | (forward & (place > last(self._shows & forward))))

    def _less_harmless(self, at_end: Flags, side: Side) -> Flags:
        """Return the rows, less those that only show how the two sides' code differs."""
        rows, calls = self._rows, self._calls
        if not at_end.any():
            return at_end
        # Beside a compared result, an op may give more on request: attention weights, or a cache.
        is_extra = rows.among("reason", *HOLDS_NONE.values()) | rows.named(at_end, _NAMED_SLOT)
        at_end = at_end & ~(is_extra & calls.any(self._shows)[calls.of_row])
        at_end &= ~rows.named(at_end & ~rows.has("op_type"), result_names.INPUTS)
        # The other side never ran the forward op, so it has not stopped short of the backward one.
        own = rows.among("status", Status.ONLY_TARGET if side is Side.TARGET else Status.ONLY_GOLDEN)
        never_ran = own & ~rows.is_backward & ~calls.any(self._compared)[calls.of_row]
        if len(backward := np.flatnonzero(at_end & rows.is_backward)) and never_ran.any():
            ops = set(self._keys(np.flatnonzero(never_ran), "op"))
            at_end[backward] = [key not in ops for key in self._keys(backward, "forward_op")]
        return at_end & ~self._is_relayed(at_end, side)

    def _is_relayed(self, at_end: Flags, side: Side) -> Flags:
        """Return the rows that both sides have, under other names: each gives the same compared tensor again."""
        rows, found = self._rows, np.zeros(len(at_end), bool)
        other, status = (Side.GOLDEN, Status.ONLY_GOLDEN) if side is Side.TARGET else (Side.TARGET, Status.ONLY_TARGET)
        theirs, where = np.flatnonzero(self._ending(rows.among("status", status), other)), np.flatnonzero(at_end)
        if len(theirs) and len(where):
            same, alone = (
                np.flatnonzero(self._shows & self._calls.in_rank_step_of(at_end)),
                {*self._marks(theirs, other)},
            )
            both = zip(self._marks(same, side), self._marks(same, other), strict=True)
            relayed = {ours for ours, partner in both if partner in alone}
            found[where] = [mark in relayed for mark in self._marks(where, side)]
        return found

    def _losses(self, unchecked: Flags) -> Flags:
        """Return the losses. One that an op gives is checked by a compared module around it, or by another loss."""
        rows, calls = self._rows, self._calls
        losses = rows.named(unchecked & ~rows.is_backward, result_names.LOSS)
        if (of_ops := losses & rows.has("op_type")).any():
            compared = rows.named(self._shows & ~rows.is_backward, result_names.LOSS)
            is_inside = looked_up(calls.any(self._shows), calls.parent)[calls.of_row]
            losses &= ~(of_ops & (is_inside | calls.in_rank_step_of(compared)))
        return losses

    def _by_names(self, unchecked: Flags, side: Side) -> tuple[Flags, Flags]:
        """Return the rows of an unordered dump that are results, and those that may be."""
        rows, calls = self._rows, self._calls
        found = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        where = np.flatnonzero((unchecked | self._compared) & calls.in_rank_step_of(unchecked))
        names = np.array(rows.take("golden_name" if side is Side.GOLDEN else "name", where), object)
        cuts = np.flatnonzero(np.diff(calls.rank_step_of_row[where])) + 1
        for own, its_names in zip(np.split(where, cuts), np.split(names, cuts), strict=True):
            is_left = unchecked[own]
            chosen = result_names.among_unordered(list(its_names[is_left]), set(its_names[~is_left]))
            for flags, wanted in zip(found, map(set, chosen), strict=True):
                flags[own] = is_left & np.array([name in wanted for name in its_names], bool)
        return found

    def _keys(self, where: Indices, column: str) -> list[tuple[int, str]]:
        return list(zip(self._calls.rank_step_of_row[where].tolist(), self._rows.take(column, where), strict=True))

    def _marks(self, where: Indices, side: Side) -> list[tuple[float, ...]]:
        """Return what tells tensors apart. NaN, where a dump has no statistics, equals nothing."""
        marks = (self._calls.rank_step_of_row, *(self._rows[f"{side}_{name}"] for name in ("min", "max")))
        return list(zip(*(mark[where].tolist() for mark in marks), strict=True))
