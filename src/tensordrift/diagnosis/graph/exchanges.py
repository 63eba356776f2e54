"""Ops that exchange tensors between ranks. The k-th call of a kind in a group is one operation on all its ranks."""

from collections import defaultdict

import numpy as np

from tensordrift import columns
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, changes, fingerprints, turns
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.diagnosis.whole import AT_ONCE, Whole, like

_COLUMNS = "step", "model", "rank", "communication", "group_ranks", "peer_rank", "channel"
_Arrivals = tuple[Indices, Indices, Indices, Flags]  # of each exchange: its operation, rank-step, position; if it sends


class Exchanges:
    def __init__(self, rows: Rows, calls: Calls, whole: Whole = AT_ONCE) -> None:
        self._calls, self._whole = calls, whole
        self.ops: Indices = np.flatnonzero(rows.has("communication")[calls.first_row])
        self.reach_other_slices = whole.is_slice and len(self.ops) > 0
        own = rows.only(calls.first_row[self.ops], *_COLUMNS)
        self._sends, receives = own.among("communication", "send"), own.among("communication", "recv")
        kind = own.hashes("communication")
        rank, peer = (np.nan_to_num(own[name], nan=-1) for name in ("rank", "peer_rank"))
        ends = fingerprints([np.where(self._sends, rank, peer), np.where(self._sends, peer, rank)])
        route = np.where(self._sends | receives, ends * (peer >= 0), fingerprints([kind, _groups(own)]))
        channel: Indices = fingerprints([own["step"], own.hashes("model"), route])
        parted = fingerprints([channel, own.hashes("channel")])
        used = [np.unique(np.stack([channel, parted], 1)[end], axis=0) for end in (self._sends, receives)]
        channel = np.where(np.isin(channel, whole.agreed("unparted routes", _unparted, used)), channel, parted)
        self._keys = fingerprints([channel, turns(fingerprints([channel, rank, kind]))])  # of each one's operation
        self._distinct, self._operation = np.unique(self._keys, return_inverse=True)
        self._is_unseen = ~self._sends
        if len(self.ops):
            self._is_unseen &= calls.any(rows.is_output & rows.has("shape") & ~rows.compared)[self.ops]
        self._has_unseen = whole.any("an exchange's result was not compared", self._is_unseen.any())

    def pool(self, values: Numbers, what: str) -> None:
        """Give each exchange the largest value among all that take part in it. `values` has an item an op."""
        values[self.ops] = self._largest(values, f"pooled: {what}")

    def hand_on(self, values: Numbers, what: str) -> None:
        """Do the same for those alone whose result was not compared: what the others sent stands for what came."""
        if self._has_unseen:
            values[self.ops[self._is_unseen]] = self._largest(values, f"sent: {what}")[self._is_unseen]

    def delays(self) -> Numbers:
        """Return, for each op, how many ops its rank has waited for others by then. It puts all ranks on one clock."""
        calls = self._calls
        rank_steps, waited = calls.rank_step[self.ops], np.zeros(len(calls))
        own: _Arrivals = self._keys, rank_steps, self.ops - calls.first_op[rank_steps], self._sends
        waited[self.ops] = self._whole.ask("waits", _waits_of_slices, own)
        offsets = calls.rank_step * (waited.max() + 1)  # so that each rank-step starts afresh
        so_far: Numbers = np.maximum.accumulate(waited + offsets) - offsets
        return so_far

    def _largest(self, values: Numbers, question: str) -> Numbers:
        largest = np.zeros(len(self._distinct), values.dtype)
        np.maximum.at(largest, self._operation, values[self.ops])
        return self._whole.largest(question, self._distinct, largest)[self._operation]


def _waits_of_slices(parts: list[_Arrivals]) -> list[Numbers]:
    keys, rank_steps, positions, sends = (np.concatenate(each) for each in zip(*parts, strict=True))
    slices = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
    starts = np.flatnonzero(changes(slices, rank_steps)).tolist()
    operations = np.unique(keys, return_inverse=True)[1]
    return like(parts, _waits(operations, starts, positions, sends))


def _waits(operations: Indices, starts: list[int], positions: Indices, sends: Flags) -> Numbers:
    """Return the wait at each exchange. A rank goes on until it must wait for another; a send never waits.

    The exchanges of each rank-step begin at one of `starts`.
    """
    waits, absent = np.zeros(len(operations)), np.bincount(operations).tolist()
    operation_of, position_of, is_send, wait_at = (each.data for each in (operations, positions, sends, waits))
    reached, ends, latest = list(starts), [*starts[1:], len(operations)], [0.0] * len(absent)
    behind, ready = [0.0] * len(starts), list(range(len(starts)))
    waiting: dict[int, list[int]] = defaultdict(list)
    has_arrived = [False] * len(starts)  # at the exchange that it has reached
    while ready:
        rank_step = ready.pop()
        while (index := reached[rank_step]) < ends[rank_step]:
            operation = operation_of[index]
            if not has_arrived[rank_step]:
                latest[operation] = max(latest[operation], position_of[index] + behind[rank_step])
                absent[operation] -= 1
                ready += () if absent[operation] else waiting.pop(operation, ())
            if not is_send[index]:
                if absent[operation]:
                    has_arrived[rank_step] = True
                    waiting[operation].append(rank_step)
                    break
                behind[rank_step] = latest[operation] - position_of[index]
            wait_at[index], reached[rank_step], has_arrived[rank_step] = behind[rank_step], index + 1, False  # type: ignore[call-overload]
    return waits


def _unparted(parts: list[list[Indices]]) -> Indices:
    """Return the routes whose two ends do not name the same channels. A part has those that send, and that receive."""
    sent, received = (np.concatenate(each) for each in zip(*parts, strict=True))
    both = np.concatenate([sent, received])
    return np.unique(both[~np.isin(both[:, 1], np.intersect1d(sent[:, 1], received[:, 1])), 0])


def _groups(exchanges: Table) -> Indices:
    """Return a number for each set of ranks."""
    found = np.zeros(len(exchanges), np.int64)
    for where, block in exchanges.blocks():
        sizes, ranks = block.flattened("group_ranks")
        sums, ends = np.append(0, np.cumsum(fingerprints([columns.numbers(ranks) + 1]))), np.cumsum(sizes)
        found[where] = sums[ends] - sums[ends - sizes]
    return found
