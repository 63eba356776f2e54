"""Pairing the torch functions of two captures, by what feeds them.

Two ways to compute one thing both have their `mul` and `add`, with other values in them. So a name pairs nothing here:
two functions are partners if they do the same to tensors that are known to be partners.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from tensordrift.formats.records import Op, Tensor
from tensordrift.pairing.alignment import Partners, align, matching_runs
from tensordrift.vocabulary import Role, Side

_PLACE = re.compile(r"^.*?:\d+: (?=.)")
_KEEPING = "to type type_as float double half bfloat16 contiguous clone detach data cpu cuda npu"


def align_with_functions(target: Sequence[Op], golden: Sequence[Op]) -> Partners:
    """Return the modules' partners as `align` finds them, and those of the functions in each pair of modules."""
    ours, theirs = ([at for at, op in enumerate(ops) if not op.is_function] for ops in (target, golden))
    partners = {ours[t]: theirs[g] for t, g in align([target[t] for t in ours], [golden[g] for g in theirs]).items()}
    values = _Values()
    for t, g in partners.items():
        values.join_slots(target[t].tensors, golden[g].tensors)
    bodies = _bodies(target, Side.TARGET, values), _bodies(golden, Side.GOLDEN, values)
    parents: dict[str | None, str | None] = {
        None: None,
        **{target[t].name: golden[g].name for t, g in partners.items()},
    }

    # Where a module runs the same functions on both sides, or the same line, their plain arguments need not be equal.
    in_step: Partners = {}
    waiting: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for parent, own in bodies[0].items():
        others = bodies[1].get(parents[parent], []) if parent in parents else []
        if [action(target[t]) for t in own] == [action(golden[g]) for g in others]:
            in_step |= zip(own, others, strict=True)
        else:
            for t, g, size in matching_runs([_line(target[t]) for t in own], [_line(golden[g]) for g in others]):
                in_step |= zip(own[t : t + size], others[g : g + size], strict=True)
        for g in others:
            waiting[parent, action(golden[g])].append(g)

    for t in sorted(t for own in bodies[0].values() for t in own):
        op, left = target[t], waiting[target[t].parent, action(target[t])]
        if t in in_step and in_step[t] in left and values.may_feed_both(op, golden[in_step[t]]):
            found: int | None = in_step[t]
        else:
            found = next((g for g in left if _plain(op) == _plain(golden[g]) and values.feed_both(op, golden[g])), None)
        if found is not None:
            partners[t] = found
            left.remove(found)
            values.join_slots(op.tensors, golden[found].tensors)
    return partners


def action(op: Op) -> str:
    """Return what a function does, however it was spelled: `add` for Torch.add, Tensor.add_ and Tensor.__add__."""
    return op.signature.split(".")[-2].strip("_") if "." in op.signature else op.signature


def keeps_values(op: Op) -> bool:
    """Return whether the function is a copy, or a cast between floats, which one side may need and the other not."""
    ends = [tensor for tensor in op.tensors if tensor.slot in ("input.0", "output.0")]
    if action(op) not in _KEEPING.split() or len(ends) != 2:
        return False
    return ends[0].dtype == ends[1].dtype or all("float" in (tensor.dtype or "") for tensor in ends)


class _Values:
    """Which tensors, of either side, are meant to hold the same values."""

    def __init__(self) -> None:
        self._leaders: dict[Hashable, Hashable] = {}
        self._shared: set[Hashable] = set()  # the leaders of those that both sides have
        self.made_in: dict[Hashable, str | None] = {}  # the module whose function made a tensor

    def join(self, first: Hashable, second: Hashable, *, is_shared: bool) -> None:
        first, second = self._leader(first), self._leader(second)
        self._leaders[second] = first
        if is_shared or second in self._shared:
            self._shared.add(first)

    def join_slots(self, target: Sequence[Tensor], golden: Sequence[Tensor]) -> None:
        theirs = {tensor.slot: tensor.identity for tensor in golden if tensor.identity is not None}
        for tensor in target:
            if tensor.identity is not None and tensor.slot in theirs:
                self.join((Side.TARGET, tensor.identity), (Side.GOLDEN, theirs[tensor.slot]), is_shared=True)

    def feed_both(self, target: Op, golden: Op) -> bool:
        """Return whether each operand of one is known to be that of the other."""
        return all(ours == theirs is not None for ours, theirs in self._operands(target, golden))

    def may_feed_both(self, target: Op, golden: Op) -> bool:
        """Return whether that holds for all but operands from elsewhere, such as a cache, or that only one is given."""

        def is_stranger(leader: Hashable, op: Op) -> bool:
            return leader not in self._shared and self.made_in.get(leader, "") != op.parent

        return all(
            ours == theirs or None in (ours, theirs) or (is_stranger(ours, target) and is_stranger(theirs, golden))
            for ours, theirs in self._operands(target, golden)
        )

    def _operands(self, target: Op, golden: Op) -> Iterator[tuple[Hashable, Hashable]]:
        ours, theirs = (
            {t.slot: self._leader((side, t.identity)) for t in op.tensors if _is_operand(t)}
            for side, op in ((Side.TARGET, target), (Side.GOLDEN, golden))
        )
        return ((ours.get(slot), theirs.get(slot)) for slot in ours | theirs)

    def _leader(self, key: Hashable) -> Hashable:
        passed = []
        while (following := self._leaders.get(key, key)) != key:
            passed.append(key)
            key = following
        self._leaders.update(dict.fromkeys(passed, key))
        return key


def _bodies(ops: Sequence[Op], side: Side, values: _Values) -> dict[str | None, list[int]]:
    """Return the functions that compute something, by the module that calls them."""
    found = defaultdict(list)
    for at, op in enumerate(ops):
        if op.is_function and keeps_values(op):
            ends = [(side, tensor.identity) for tensor in op.tensors if tensor.slot in ("input.0", "output.0")]
            values.join(*ends, is_shared=False)  # type: ignore[call-arg, unused-ignore]
        elif op.is_function:
            found[op.parent].append(at)
            values.made_in |= {(side, t.identity): op.parent for t in op.tensors if t.role is Role.OUTPUT}
    return found


def _line(op: Op) -> tuple[str, str]:
    """Return a function with the code of its line, wherever that stands."""
    return action(op), _PLACE.sub("", op.source or op.name)


def _is_operand(tensor: Tensor) -> bool:
    return tensor.identity is not None and tensor.role is not Role.OUTPUT


def _plain(op: Op) -> list[tuple[str, str]]:
    return sorted((tensor.slot, tensor.scalar) for tensor in op.tensors if tensor.scalar is not None)
