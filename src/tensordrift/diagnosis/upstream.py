"""What lies upstream of each row: the tensors whose error could have become its own."""

import numpy as np
import pyarrow.compute as pc

from tensordrift import columns
from tensordrift.diagnosis.calls import Calls, gathered, looked_up
from tensordrift.diagnosis.exchanges import Exchanges
from tensordrift.diagnosis.rows import Flags, Indices, Numbers, Rows

_RECENT = 64  # ops: code that was not dumped works on recent tensors, and an old error must not excuse it for ever


class Upstream:
    """Called with a number a row, it gives each row the largest of those upstream of it.

    An output comes from its op's inputs and parameters, and from the ops inside it. Where inputs are not known, and for
    an input itself, anything recent in the same module counts: the *level*.
    """

    def __init__(self, rows: Rows, calls: Calls, exchanges: Exchanges) -> None:
        self._rows, self._calls, self._exchanges = rows, calls, exchanges
        self._feeds = ~rows.is_output & ~rows.is_check
        producers = rows.table["producers"].take(calls.first_row)
        lengths = columns.numbers(pc.list_value_length(producers), null=0).astype(int)
        consumers = np.repeat(np.arange(len(calls)), lengths)
        sources = calls.named(pc.list_flatten(producers), consumers)
        self._edges = consumers[sources >= 0], sources[sources >= 0]

        is_tensor = rows.has("shape") | rows.has("golden_shape")
        known = rows.compared & is_tensor & ~rows.is_check
        fed = calls.any(known & rows.is_input)
        fed[self._edges[0][calls.any(known & rows.is_output)[self._edges[1]]]] = True
        # Statistics show only a part of an input's error, and an input that was not compared shows none.
        unseen = rows.is_input & is_tensor & (rows.by_statistics | ~rows.compared)
        self._by_level: Flags = ~fed | calls.any(unseen)
        encloses = calls.has_children | looked_up(calls.has_children, calls.forward)
        self._by_level |= calls.is_backward & encloses
        self.is_gap: Flags = rows.is_input | (self._by_level | encloses)[calls.of_row]

        # Ops follow each other inside a module; backward ops, and statistics, along the whole step.
        self._parent: Indices = np.where(calls.any(rows.by_statistics), -1, calls.parent)
        scope = np.where(self._parent >= 0, self._parent, -1 - calls.unit)
        self._order: Indices = np.lexsort((calls.largest(calls.time), scope))
        self._scope = scope[self._order]

    def __call__(self, values: Numbers, direct: Numbers | None = None) -> Numbers:
        """`direct`, where it is larger, counts for the outputs of the row's own op alone."""
        rows, calls = self._rows, self._calls
        made, produced = calls.largest(values, rows.is_output & ~rows.is_check), np.zeros(len(calls))
        np.maximum.at(produced, self._edges[0], made[self._edges[1]])
        fed = np.maximum(calls.largest(values, self._feeds), produced)
        own = np.maximum(fed, made)
        inside = gathered(own, calls.parent)
        # A backward op also works on what its forward op saved. Code between backward ops, on its whole module's.
        saved = np.maximum(own, inside)
        in_forward = looked_up(saved, calls.forward)
        module = looked_up(calls.parent, calls.forward, -1)
        whole_pass = gathered(np.where(calls.is_backward, 0, own), calls.unit)[calls.unit]
        around = np.where(calls.is_backward, np.where(module >= 0, looked_up(saved, module), whole_pass), 0)
        arriving = looked_up(gathered(fed, calls.forward), calls.forward)

        level = np.maximum(self._recent(own), around)
        entry = fed
        for _ in range(3):  # a module whose inputs are not known takes the level around it
            entry = np.maximum(fed, np.where(self._by_level, np.maximum(level, looked_up(entry, self._parent)), 0))
        level = np.maximum(level, looked_up(entry, self._parent))
        of_op = np.maximum.reduce([fed, inside, in_forward, arriving, np.where(self._by_level, level, 0)])
        if direct is not None:
            of_op = np.maximum(of_op, calls.largest(direct, self._feeds))
        of_op = self._exchanges.pooled(of_op)
        found = np.where(rows.is_input, np.maximum(level, produced)[calls.of_row], of_op[calls.of_row])
        return np.where(rows.is_parameter | rows.is_check | ~rows.is_ordered, 0.0, found)

    def any(self, chosen: Flags) -> Flags:
        return self(chosen.astype(float)) > 0 if chosen.any() else chosen

    def _recent(self, values: Numbers) -> Numbers:
        """For each op, the largest value among the ops just before it in its scope."""
        scope, level, reach = self._scope, values[self._order], 1
        level = np.append(0, np.where(scope[1:] == scope[:-1], level[:-1], 0))
        while reach < _RECENT:
            level[reach:] = np.maximum(level[reach:], np.where(scope[reach:] == scope[:-reach], level[:-reach], 0))
            reach *= 2
        found = np.empty(len(level))
        found[self._order] = level
        return found
