"""Telling a partial sum that is meant from a missing all-reduce, which looks the same.

An inferred partial sum is followed through the ops after it. If they go on to compute the right things, something
reduced it. If they go wrong, or carry it to the end of the pass, it was used as if it were whole.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from tensordrift.formats.records import Op
from tensordrift.pairing.shards.placing import Case
from tensordrift.pairing.shards.probing import EXPLAINED, agree, damage_of
from tensordrift.tensors.placements import Partial, Shard
from tensordrift.vocabulary import Phase, Role

Placed = Sequence[tuple[Op, Sequence[Case]]]
_Chain = list[tuple[Op, Case]]  # partial sums along one axis that nothing has reduced yet

_JUMP = 10  # times the error of the partial sums


def mark_unreduced(placed: Placed, problems: list[str], notes: list[str]) -> None:
    """Partial sums that should have been whole are placed as replicas, which makes them faults."""
    inferred = [(case, axis) for _, cases in placed for case in cases for axis in _summed_axes(case)]
    for axis in dict.fromkeys(axis for _, axis in inferred):
        _Follower(placed, axis, problems, notes).run()
    if gradients := {id(case) for case, _ in inferred if case.target.lead.role is Role.GRADIENT}:
        notes.append(
            f"{len(gradients):,} parameter gradients fit as partial sums. No dump shows whether they were reduced "
            "before the optimizer's step; the next step's parameters do."
        )


class _Follower:
    def __init__(self, placed: Placed, axis: str, problems: list[str], notes: list[str]) -> None:
        self._placed, self._axis, self._problems, self._notes = placed, axis, problems, notes
        self._cases = {op.name: cases for op, cases in placed}
        self._containers = {op.parent for op, _ in placed if any(t.role is Role.OUTPUT for t in op.tensors)}

    def run(self) -> None:
        for _, one_pass in groupby(self._placed, lambda both: both[0].phase):
            chain: _Chain = []
            for op, cases in one_pass:
                if op.communication or any(case.doubt for case in cases):  # it may have reduced them
                    chain = []
                    continue
                for group in self._activations(op, cases):
                    partial = [(op, c) for c in group if self._axis in _summed_axes(c) and not c.may_be_partial]
                    if chain and any(self._is_broken(case, chain) for case in group):
                        self._blame(chain)
                        partial = []
                    chain = chain + partial if partial else []
            if chain:
                self._end(chain)

    def _activations(self, op: Op, cases: Sequence[Case]) -> Iterator[list[Case]]:
        """Its inputs, then its outputs. A container's inputs came before its children, and a loss is no activation."""
        for role in (Role.OUTPUT,) if op.name in self._containers else (Role.INPUT, Role.OUTPUT):
            tensors = ((case, case.target.lead) for case in cases if case.fitted)
            if group := [case for case, lead in tensors if lead.role is role and math.prod(lead.shape or ()) > 1]:
                yield group

    def _is_broken(self, case: Case, chain: _Chain) -> bool:
        if self._axis not in dict(case.layout):
            pieces = case.target.along(self._axis) if self._axis in case.target.grid.sizes else []
            return len(pieces) > 1 and not agree(pieces) and not any(map(damage_of, pieces))
        limit = max(EXPLAINED, _JUMP * max(earlier.error for _, earlier in chain))
        return bool(_consumers(chain)) and case.error > limit and case.target.is_complete(case.layout)

    def _end(self, chain: _Chain) -> None:
        op, last = chain[-1]
        if not last.target.is_complete(last.layout):
            return
        consumers, backward = _consumers(chain), op.phase is Phase.BACKWARD
        # A backward pass may end in a weight's gradient, handed on by ops that have no weights of their own.
        if any(not backward or self._has_parameters(consumer) for consumer in consumers):
            self._blame(chain)
        else:
            (self._notes if backward else self._problems).append(
                f"{last.target.lead.name} fits only as a partial sum, and the dump ends before anything reduces it. "
                "If that is meant, declare it in a file for --shards; if not, an all-reduce is missing."
            )

    def _has_parameters(self, op: Op) -> bool:
        return any(case.target.lead.role is Role.PARAMETER for case in self._cases.get(op.forward or "", ()))

    def _blame(self, chain: _Chain) -> None:
        """Nested modules hand on the same sum. Blame the one whose like, in another layer, gives it whole; or else the
        outermost that was given shards."""
        handed = list(takewhile(lambda at: chain[at][1].target.lead.role is Role.OUTPUT, range(len(chain))))
        whole = {
            _likeness(case)
            for _, cases in self._placed
            for case in cases
            if case.fitted and self._axis not in dict(case.layout) and case.error <= EXPLAINED
        }
        unlike = [at for at in handed if chain[at][0].name in self._containers or chain[at][0].parent]
        unlike = [at for at in unlike if _likeness(chain[at][1]) in whole]
        cutting = [at for at in handed if self._takes_shards(chain[at][0])]
        for _, case in chain[(unlike[:1] or cutting[-1:] or [0])[0] :]:
            case.layout = tuple(entry for entry in case.layout if entry[0] != self._axis)
            case.unreduced = self._axis

    def _takes_shards(self, op: Op) -> bool:
        inputs = (case for case in self._cases[op.name] if case.target.lead.role is Role.INPUT)
        return any(isinstance(dict(case.layout).get(self._axis), Shard) for case in inputs)


def _summed_axes(case: Case) -> list[str]:
    return [axis for axis, how in case.layout if isinstance(how, Partial) and axis not in dict(case.fixed)]


def _consumers(chain: _Chain) -> list[Op]:
    return [op for op, case in chain if case.target.lead.role is Role.INPUT]


def _likeness(case: Case) -> tuple[str, str]:
    lead = case.target.lead
    return re.sub(r"\d+", "", lead.name), lead.slot
