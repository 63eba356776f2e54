"""Telling a loss from a difference. A few tensors may lack partners, unless a dump shows that it may have lost them."""

from collections.abc import Iterator

from tensordrift.formats.records import Trace
from tensordrift.pairing.traces import Paired
from tensordrift.vocabulary import Side


def losses(target: Trace, golden: Trace, paired: Paired) -> Iterator[str]:
    """A problem for each sign of a loss that no row shows."""
    yield from _damaged_copies(golden, paired)[:1]
    for side, own in zip(Side, (target, golden), strict=True):
        if own.gap and (lacked := _lacked(paired, side)):
            yield f"The {side} has no {lacked[0]}, and may have lost it: {own.gap}. Dump or copy it again."


def _damaged_copies(golden: Trace, paired: Paired) -> list[str]:
    """The golden's further copies get no rows, and a sound one may have stood in for one that is damaged."""
    damage = {name: copy.damage for name, pairs in golden.checks.items() for copy, _ in pairs if copy.damage}
    tensors = (tensor for op in paired.ops for _, tensor in op.tensors if tensor) if damage else ()
    return [f"Unreadable: {damage[t.name]}" for t in tensors if t.name in damage and not (t.skip or t.damage)]


def _lacked(paired: Paired, side: Side) -> list[str]:
    pairs = (pair if side is Side.TARGET else pair[::-1] for op in paired.ops for pair in op.tensors)
    return [theirs.name for ours, theirs in pairs if theirs and theirs.shape is not None and not (ours or theirs.skip)]
