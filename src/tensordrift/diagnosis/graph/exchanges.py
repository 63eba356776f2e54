"""Ops that exchange tensors between ranks. The k-th call of a kind in a group is one operation on all its ranks."""

from collections import defaultdict

import numpy as np

from tensordrift import columns
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, fingerprints, turns
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table

_COLUMNS = "step", "model", "rank", "communication", "group_ranks", "peer_rank", "channel"


class Exchanges:
    def __init__(self, rows: Rows, calls: Calls) -> None:
        self._calls = calls
        self.ops: Indices = np.flatnonzero(rows.has("communication")[calls.first_row])
        own = rows.only(calls.first_row[self.ops], *_COLUMNS)
        self._sends, receives = own.among("communication", "send"), own.among("communication", "recv")
        kind = own.codes("communication")[0]
        rank, peer = (np.nan_to_num(own[name], nan=-1) for name in ("rank", "peer_rank"))
        ends = fingerprints([np.where(self._sends, rank, peer), np.where(self._sends, peer, rank)])
        route = np.where(self._sends | receives, ends * (peer >= 0), fingerprints([kind, _groups(own)]))
        channel: Indices = fingerprints([own["step"], own.codes("model")[0], route])
        channel = _parted(channel, own.codes("channel")[0], self._sends, receives)
        turn = turns(fingerprints([channel, rank, kind]))
        self._operation: Indices = np.unique(fingerprints([channel, turn]), return_inverse=True)[1]
        self._is_unseen = ~self._sends
        if len(self.ops):
            self._is_unseen &= calls.any(rows.is_output & rows.has("shape") & ~rows.compared)[self.ops]

    def pool(self, values: Numbers) -> None:
        """Give each exchange the largest value among all that take part in it. `values` has an item an op."""
        values[self.ops] = self._largest(values)

    def hand_on(self, values: Numbers) -> None:
        """Do the same for those alone whose result was not compared: what the others sent stands for what came."""
        if self._is_unseen.any():
            values[self.ops[self._is_unseen]] = self._largest(values)[self._is_unseen]

    def delays(self) -> Numbers:
        """Return, for each op, how many ops its rank has waited for others by then. It puts all ranks on one clock."""
        calls = self._calls
        waited = np.zeros(len(calls))
        waited[self.ops] = self._waits()
        offsets = calls.rank_step * (waited.max() + 1)  # so that each rank-step starts afresh
        so_far: Numbers = np.maximum.accumulate(waited + offsets) - offsets
        return so_far

    def _largest(self, values: Numbers) -> Numbers:
        largest = np.zeros(len(self.ops), values.dtype)
        np.maximum.at(largest, self._operation, values[self.ops])
        return largest[self._operation]

    def _waits(self) -> list[float]:
        """Return the wait at each exchange. A rank goes on until it must wait for another; a send never waits."""
        rank_steps = self._calls.rank_step[self.ops]
        positions = (self.ops - self._calls.first_op[rank_steps]).tolist()
        operations, absent = self._operation.tolist(), np.bincount(self._operation).tolist()
        queues: dict[int, list[int]] = defaultdict(list)
        for index, rank_step in reversed(list(enumerate(rank_steps.tolist()))):
            queues[rank_step].append(index)
        behind, latest, waits = dict.fromkeys(queues, 0.0), [0.0] * len(absent), [0.0] * len(positions)
        present: dict[int, set[int]] = defaultdict(set)
        ready = list(queues)
        while ready:
            rank_step = ready.pop()
            while queue := queues[rank_step]:
                index, operation = queue[-1], operations[queue[-1]]
                if rank_step not in present[operation]:
                    present[operation].add(rank_step)
                    latest[operation] = max(latest[operation], positions[index] + behind[rank_step])
                    absent[operation] -= 1
                    ready += () if absent[operation] else present[operation]
                if not self._sends[index]:
                    if absent[operation]:
                        break
                    behind[rank_step] = latest[operation] - positions[index]
                waits[queue.pop()] = behind[rank_step]
        return waits


def _parted(routes: Indices, channels: Indices, sends: Flags, receives: Flags) -> Indices:
    """Return the routes, parted by channel. One stays whole if its two ends do not name the same channels."""
    parted = fingerprints([routes, channels])
    one_ended = (sends | receives) & ~np.isin(parted, np.intersect1d(parted[sends], parted[receives]))
    return np.where(np.isin(routes, routes[one_ended]), routes, parted)


def _groups(exchanges: Table) -> Indices:
    """Return a number for each set of ranks."""
    found = np.zeros(len(exchanges), np.int64)
    for where, block in exchanges.blocks():
        sizes, ranks = block.flattened("group_ranks")
        sums, ends = np.append(0, np.cumsum(fingerprints([columns.numbers(ranks) + 1]))), np.cumsum(sizes)
        found[where] = sums[ends] - sums[ends - sizes]
    return found
