"""Ops that exchange tensors between ranks. The k-th call of a kind in a group is one operation on all its ranks."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.rows import Indices, Numbers, Rows

_SEND, _RECV = "send", "recv"


class Exchanges:
    def __init__(self, rows: Rows, calls: Calls) -> None:
        self._calls = calls
        self.ops: Indices = np.flatnonzero(rows.has("communication")[calls.first_row])
        names = ("step", "model", "rank", "communication", "group_ranks", "peer_rank")
        counts: Counter[Hashable] = Counter()
        numbers: dict[Hashable, int] = {}
        operations = []
        for step, model, rank, kind, group, peer in zip(
            *(rows.take(name, calls.first_row[self.ops]) for name in names), strict=True
        ):
            route = (rank, peer) if kind == _SEND else (peer, rank) if kind == _RECV else (kind, tuple(group or ()))
            if kind in (_SEND, _RECV) and peer is None:
                route = ("any", None)
            channel = step, model, route
            counts[channel, rank, kind] += 1
            operations.append(numbers.setdefault((channel, counts[channel, rank, kind]), len(numbers)))
        self._operation = np.array(operations, int)
        self._sends = rows.among("communication", _SEND)[calls.first_row[self.ops]]

    def pooled(self, values: Numbers) -> Numbers:
        """A value an op, where each exchange takes the largest among all that take part in it."""
        largest, pooled = np.zeros(len(self.ops)), values.copy()
        np.maximum.at(largest, self._operation, values[self.ops])
        pooled[self.ops] = largest[self._operation]
        return pooled

    def delays(self) -> Numbers:
        """For each op, how long its rank has waited for others by then, in ops. It puts all ranks on one clock."""
        calls, waited = self._calls, np.zeros(len(self._calls))
        members: dict[int, list[int]] = defaultdict(list)
        queues: dict[int, list[int]] = defaultdict(list)
        for index in reversed(range(len(self.ops))):
            members[self._operation[index]].append(index)
            queues[calls.unit[self.ops[index]]].append(index)
        behind, arrived = dict.fromkeys(queues, 0.0), dict[int, float]()
        ready = list(queues)
        while ready:
            unit = ready.pop()
            while queue := queues[unit]:
                index, op = queue[-1], self.ops[queue[-1]]
                others = members[self._operation[index]]
                if index not in arrived:
                    arrived[index] = calls.position[op] + behind[unit]
                    if all(other in arrived for other in others):
                        ready += [calls.unit[self.ops[other]] for other in others]
                if not self._sends[index]:  # a send waits for nobody
                    if not all(other in arrived for other in others):
                        break
                    behind[unit] = max(arrived[other] for other in others) - calls.position[op]
                waited[op] = behind[unit]
                queue.pop()
        span = waited.max(initial=0) + 1
        so_far: Numbers = np.maximum.accumulate(waited + calls.unit * span) - calls.unit * span
        return so_far
