"""Taking the order of execution from the golden, where it knows more of it than the target does."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensordrift.formats.records import Op, Trace
from tensordrift.pairing.traces import OpPair, Paired
from tensordrift.vocabulary import Role


def in_best_order(paired: Paired, target: Trace, golden: Trace) -> Paired:
    """Return the pairs in the order of the side that records one, or else whose names place more of them."""
    if not golden.ordered or (paired.ordered and not target.by_names) or not target.ops:
        return paired
    times = _times(golden.ops)
    found = [next((times[g.name] for _, g in pair.tensors if g and g.name in times), None) for pair in paired.ops]
    both = [(pair.target, time[1]) for pair, time in zip(paired.ops, found, strict=True) if pair.target and time]
    ours, theirs = (sum(_sureness(ops[side]) for ops in both) for side in (0, 1))
    if not theirs or (paired.ordered and (theirs < ours or (theirs == ours and golden.by_names))):
        return paired
    names = {
        time[1].name: pair.target.name for pair, time in zip(paired.ops, found, strict=True) if pair.target and time
    }
    timed = sorted(zip(paired.ops, found, strict=True), key=lambda each: each[1][0] if each[1] else math.inf)
    return replace(paired, ops=[_placed_as(pair, time and time[1], names) for pair, time in timed], ordered=True)


def _times(ops: Sequence[Op]) -> dict[str, tuple[float, Op]]:
    """Return when each tensor was there, and its op. A module's inputs come before the ops inside it."""
    starts: dict[str | None, float] = {}
    times: dict[str, tuple[float, Op]] = {}
    for end, op in enumerate(ops):
        start = starts.get(op.name, end) - 1 / len(ops)
        starts.setdefault(op.parent, start)
        times |= {tensor.name: (start if tensor.role is Role.INPUT else end, op) for tensor in op.tensors}
    return times


def _sureness(op: Op) -> int:
    return op.is_placed * (1 if op.may_precede else 2)


def _placed_as(pair: OpPair, golden: Op | None, names: dict[str, str]) -> OpPair:
    if pair.target is None:
        return pair
    doubted = golden and golden.may_precede and names.get(golden.may_precede, golden.may_precede)
    return pair._replace(target=pair.target._replace(is_placed=bool(golden and golden.is_placed), may_precede=doubted))
