"""Telling a loss from a difference. A few tensors may lack partners, unless a dump shows that it may have lost them."""

from collections.abc import Iterator

from tensordrift.formats.records import Trace
from tensordrift.pairing.traces import Paired
from tensordrift.vocabulary import Side


def losses(target: Trace, golden: Trace, paired: Paired) -> Iterator[str]:
    """A problem for each sign of a loss that no row shows."""
    yield from _damaged_copies(golden, paired)[:1]
    for side, own, other in ((Side.TARGET, target, golden), (Side.GOLDEN, golden, target)):
        lacked = _lacked(paired, side) if own.gap or own.last else []
        if lacked and own.gap:
            yield f"The {side} has no {lacked[0]}, and may have lost it: {own.gap}. Dump or copy it again."
        elif lacked and _last(other) in lacked:
            yield (
                f"The {side} ends before the other side does: it has nothing for {_last(other)}. "
                "It may be cut short: dump or copy it again. If not, `ignore` that tensor in a --mapping."
            )


def _damaged_copies(golden: Trace, paired: Paired) -> list[str]:
    """The golden's further copies get no rows, and a sound one may have stood in for one that is damaged."""
    damage = {name: copy.damage for name, pairs in golden.checks.items() for copy, _ in pairs if copy.damage}
    tensors = (tensor for op in paired.ops for _, tensor in op.tensors if tensor) if damage else ()
    return [f"Unreadable: {damage[t.name]}" for t in tensors if t.name in damage and not (t.skip or t.damage)]


def _lacked(paired: Paired, side: Side) -> list[str]:
    pairs = (pair if side is Side.TARGET else pair[::-1] for op in paired.ops for pair in op.tensors)
    return [theirs.name for ours, theirs in pairs if theirs and theirs.shape is not None and not (ours or theirs.skip)]


def _last(trace: Trace) -> str | None:
    if trace.last or not trace.ordered:
        return trace.last
    return next((op.tensors[-1].name for op in reversed(trace.ops) if op.tensors), None)
