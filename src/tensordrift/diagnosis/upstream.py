"""What lies upstream of each row: the tensors whose error could have become its own."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, gathered, looked_up, narrow
from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.exchanges import Exchanges
from tensordrift.diagnosis.rows import Rows

_RECENT = 64  # ops: code that was not dumped works on recent tensors, and an old error must not excuse it for ever
_NESTING = 3  # modules with unknown inputs, inside each other, through which the level is handed down


class Upstream:
    """Called with a number a row, it gives each row the largest of those upstream of it.

    An output comes from its op's inputs and parameters, and from the ops inside it. Where inputs are not known, and for
    an input itself, anything recent in the same module counts: the *level*.
    """

    def __init__(self, rows: Rows, calls: Calls, exchanges: Exchanges) -> None:
        self._rows, self._calls, self._exchanges = rows, calls, exchanges
        self._feeds = ~rows.is_output & ~rows.is_check

        is_tensor = rows.has("shape") | rows.has("golden_shape")
        known = rows.compared & is_tensor & ~rows.is_check
        fed = calls.any(known & rows.is_input)
        fed[calls.consumers[calls.any(known & rows.is_output)[calls.producers]]] = True
        # Statistics show only a part of an input's error, and an input that was not compared shows none.
        unseen = rows.is_input & is_tensor & (rows.by_statistics | ~rows.compared)
        encloses = calls.has_children | looked_up(calls.has_children, calls.forward)
        self._by_level: Flags = ~fed | calls.any(unseen) | (calls.is_backward & encloses)
        self.is_gap: Flags = rows.is_input | (self._by_level | encloses)[calls.of_row]

        # Ops follow each other inside a module; backward ops, and statistics, along the whole step.
        self._parent: Indices = np.where(calls.any(rows.by_statistics), -1, calls.parent)
        scope = np.where(self._parent >= 0, self._parent, -1 - calls.unit).astype(np.int32)
        starts, ends = calls.spans()
        self._order: Indices = np.lexsort((np.where(calls.any(rows.is_output), ends, starts), scope))
        self._scope = scope[self._order]

    def __call__(self, values: Numbers, direct: Numbers | None = None) -> Numbers:
        """`direct` has an item an op. Where it is larger, it counts for that op's own outputs alone."""
        rows, calls = self._rows, self._calls
        of_inputs, of_outputs = self._of_ops(narrow(values))
        if direct is not None:
            np.maximum(of_outputs, direct, out=of_outputs)
        self._exchanges.pool(of_outputs)
        found = np.where(rows.is_input, of_inputs[calls.of_row], of_outputs[calls.of_row])
        found[rows.is_parameter | rows.is_check | ~rows.is_ordered] = 0
        return found

    def any(self, chosen: Flags) -> Flags:
        return self(chosen.astype(np.float32)) > 0 if chosen.any() else chosen

    def _of_ops(self, values: Numbers) -> tuple[Numbers, Numbers]:
        """What is upstream of each op's inputs, and of its outputs."""
        rows, calls = self._rows, self._calls
        made, produced = calls.largest(values, rows.is_output & ~rows.is_check), np.zeros(len(calls), values.dtype)
        np.maximum.at(produced, calls.consumers, made[calls.producers])
        fed = np.maximum(calls.largest(values, self._feeds), produced)
        own = np.maximum(fed, made)
        inside = gathered(own, calls.parent)
        # A backward op also works on what its forward op saved, and on the gradients that arrive there.
        saved = np.maximum(own, inside)
        by_forward = looked_up(np.maximum(saved, gathered(fed, calls.forward)), calls.forward)
        level = self._level(fed, own, saved)
        of_outputs = np.maximum(np.maximum(fed, inside), np.maximum(by_forward, np.where(self._by_level, level, 0)))
        return np.maximum(level, produced), of_outputs

    def _level(self, fed: Numbers, own: Numbers, saved: Numbers) -> Numbers:
        calls = self._calls
        # Code between backward ops works on what its whole module saved.
        module = looked_up(calls.parent, calls.forward, -1)
        whole_pass = np.maximum.reduceat(np.where(calls.is_backward, 0, own), calls.first_op)[calls.unit]
        around = np.where(calls.is_backward, np.where(module >= 0, saved[module], whole_pass), 0)
        level: Numbers = np.maximum(self._recent(own), around)
        entry = fed
        if (self._parent < 0).all():
            return level
        for _ in range(_NESTING):
            entry = np.maximum(fed, np.where(self._by_level, np.maximum(level, looked_up(entry, self._parent)), 0))
        np.maximum(level, looked_up(entry, self._parent), out=level)
        return level

    def _recent(self, values: Numbers) -> Numbers:
        """For each op, the largest value among the ops just before it in its scope."""
        scope, level, reach = self._scope, np.zeros_like(values), 1
        level[1:] = np.where(scope[1:] == scope[:-1], values[self._order[:-1]], 0)
        while reach < _RECENT:
            level[reach:] = np.maximum(level[reach:], np.where(scope[reach:] == scope[:-reach], level[:-reach], 0))
            reach *= 2
        found = np.empty_like(level)
        found[self._order] = level
        return found
