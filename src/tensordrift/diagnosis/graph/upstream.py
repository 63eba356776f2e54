"""What lies upstream of each row: the tensors whose error could have become its own."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, gathered, looked_up, narrow
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.graph.exchanges import Exchanges
from tensordrift.diagnosis.rows import Rows
from tensordrift.vocabulary import NOTHING_LIKE

_RECENT = 64  # ops: code that was not dumped works on recent tensors, and an old error must not excuse it for ever
_NESTING = 3  # modules with unknown inputs, inside each other, through which an error is handed down


class Upstream:
    """An output comes from its op's inputs and parameters, and from the ops inside it.

    Where inputs are not known, and for an input itself, code that was not dumped lies between: a *gap*. Then any recent
    tensor in the same module counts.
    """

    def __init__(self, rows: Rows, calls: Calls, exchanges: Exchanges) -> None:
        self._rows, self._calls, self._exchanges = rows, calls, exchanges
        self._feeds = ~rows.is_output & ~rows.is_cross_check

        is_tensor = rows.has("shape") | rows.has("golden_shape")
        known = rows.compared & is_tensor & ~rows.is_cross_check
        fed = calls.any(known & rows.is_input)
        fed[calls.consumers[calls.any(known & rows.is_output)[calls.producers]]] = True
        # Statistics show only a part of an input's error, and an input that was not compared shows none.
        unseen = rows.is_input & is_tensor & (rows.by_statistics | ~rows.compared)
        encloses = calls.has_children | looked_up(calls.has_children, calls.forward)
        self._after_gap: Flags = ~fed | calls.any(unseen) | (calls.is_backward & encloses)
        self.is_gap: Flags = rows.is_input | (self._after_gap | encloses)[calls.of_row]

        # Ops follow each other inside a module; backward ops, and statistics, along the whole step.
        self._parent: Indices = np.where(calls.any(rows.by_statistics), -1, calls.parent)
        chain = calls.rank_step + np.cumsum(~rows.is_ordered[calls.first_row])  # an op of unknown place begins one
        scope = np.where(self._parent >= 0, self._parent, -1 - chain).astype(np.int32)
        # Functions with no partner, and the inner ops of the finer dump, must not crowd out the rest.
        if (made_alone := rows.has("maker_detail") | rows.among("reason", NOTHING_LIKE)).any():
            is_skipped = ~calls.any(rows.compared | rows.misshapen) & calls.any(calls.in_rank_step_of(made_alone))
            scope[is_skipped] = np.iinfo(np.int32).min
        starts, ends = calls.spans()
        self._order: Indices = np.lexsort((np.where(calls.any(rows.is_output), ends, starts), scope))
        self._scope = scope[self._order]

    def __call__(self, what: str, values: Numbers, direct: Numbers | None = None) -> Numbers:
        """Return, for each row, the largest of the values upstream of it.

        `what` names them, the same in every slice of the run. `direct` has an item an op. Where it is larger, it
        counts for that op's own outputs alone.
        """
        rows, calls = self._rows, self._calls
        of_inputs, of_outputs = self._of_ops(what, narrow(values))
        if direct is not None:
            np.maximum(of_outputs, direct, out=of_outputs)
        self._exchanges.pool(of_outputs, what)
        found = np.where(rows.is_input, of_inputs[calls.of_row], of_outputs[calls.of_row])
        found[rows.is_parameter | rows.is_cross_check | ~rows.is_ordered] = 0
        return found

    def any(self, what: str, chosen: Flags) -> Flags:
        """Return the rows that have a chosen row upstream."""
        may_have = chosen.any() or self._exchanges.reach_other_slices
        return self(what, chosen.astype(np.float32)) > 0 if may_have else chosen

    def _of_ops(self, what: str, values: Numbers) -> tuple[Numbers, Numbers]:
        """Return the largest value upstream of each op's inputs, and of its outputs."""
        rows, calls = self._rows, self._calls
        made, produced = (
            calls.largest(values, rows.is_output & ~rows.is_cross_check),
            np.zeros(len(calls), values.dtype),
        )
        np.maximum.at(produced, calls.consumers, made[calls.producers])
        fed = np.maximum(calls.largest(values, self._feeds), produced)
        own = np.maximum(fed, made)
        self._exchanges.hand_on(own, what)
        inside = gathered(own, calls.parent)
        # A backward op also works on what its forward op saved, and on the gradients that arrive there.
        saved = np.maximum(own, inside)
        by_forward = looked_up(np.maximum(saved, gathered(fed, calls.forward)), calls.forward)
        nearby = self._through_gap(fed, own, saved)
        of_outputs = np.maximum(np.maximum(fed, inside), np.maximum(by_forward, np.where(self._after_gap, nearby, 0)))
        return np.maximum(nearby, produced), of_outputs

    def _through_gap(self, fed: Numbers, own: Numbers, saved: Numbers) -> Numbers:
        """Return, for each op, the largest value that could reach it through a gap."""
        calls = self._calls
        # Code between backward ops works on what its whole module saved.
        module = looked_up(calls.parent, calls.forward, -1)
        whole_pass = np.maximum.reduceat(np.where(calls.is_backward, 0, own), calls.first_op)[calls.rank_step]
        around = np.where(calls.is_backward, np.where(module >= 0, saved[module], whole_pass), 0)
        nearby: Numbers = np.maximum(self._recent(own), around)
        entry = fed
        if (self._parent < 0).all():
            return nearby
        for _ in range(_NESTING):
            entry = np.maximum(fed, np.where(self._after_gap, np.maximum(nearby, looked_up(entry, self._parent)), 0))
        np.maximum(nearby, looked_up(entry, self._parent), out=nearby)
        return nearby

    def _recent(self, values: Numbers) -> Numbers:
        """Return, for each op, the largest value among the ops just before it in its scope."""
        scope, nearby, reach = self._scope, np.zeros_like(values), 1
        nearby[1:] = np.where(scope[1:] == scope[:-1], values[self._order[:-1]], 0)
        while reach < _RECENT:
            nearby[reach:] = np.maximum(nearby[reach:], np.where(scope[reach:] == scope[:-reach], nearby[:-reach], 0))
            reach *= 2
        found = np.empty_like(nearby)
        found[self._order] = nearby
        return found
