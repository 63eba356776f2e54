"""Aligning two sequences of ops, so that an extra or missing call does not shift every later pair."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from rapidfuzz.distance import Levenshtein

from tensordrift.formats.records import Op
from tensordrift.tensors.boxes import squeezed
from tensordrift.vocabulary import Role

Partners = dict[int, int]  # a target op's index -> a golden op's
_Key = Callable[[Op], Hashable]


def align(target: Sequence[Op], golden: Sequence[Op]) -> Partners:
    """Only ops of one signature are ever paired. Among those, place in the sequence, shapes and arguments decide."""
    if [(op.name, op.signature) for op in target] == [(op.name, op.signature) for op in golden]:
        return {index: index for index in range(len(target))}
    (ours, our_followers), (theirs, their_followers) = _leaders(target), _leaders(golden)
    partners = _Aligner(target, golden).run(ours, theirs)
    # A backward op goes where its forward op went.
    forward_partner = {target[t].name: golden[g].name for t, g in partners.items()}
    waiting = {(golden[g].signature, golden[g].forward): g for g in their_followers}
    for t in our_followers:
        key = target[t].signature, forward_partner.get(target[t].forward or "")
        if key in waiting:
            partners[t] = waiting.pop(key)
    # The gradients of parameters name the first call, which a compiled module's record need not pair with.
    left = {golden[g].name: g for g in waiting.values() if golden[g].signature.endswith(".parameters_grad")}
    for t in our_followers if left else ():
        if t not in partners and (g := left.get(target[t].name, -1)) >= 0 and (target[t].hides or golden[g].hides):
            partners[t] = g
    return partners


class _Aligner:
    def __init__(self, target: Sequence[Op], golden: Sequence[Op]) -> None:
        self._target, self._golden = target, golden
        self._partners: Partners = {}

    def run(self, ours: list[int], theirs: list[int]) -> Partners:
        self._pair_singletons(ours, theirs, _signature)
        self._pair_in_sequence(ours, theirs, [_placed, _call, _shapes, _signature])
        self._pair_moved(*self._left(ours, theirs))
        return self._partners

    def _left(self, ours: list[int], theirs: list[int]) -> tuple[list[int], list[int]]:
        taken = set(self._partners.values())
        return [t for t in ours if t not in self._partners], [g for g in theirs if g not in taken]

    def _pair_singletons(self, ours: list[int], theirs: list[int], key: _Key) -> None:
        """A key that each side has once needs no sequence."""
        goldens = _index(self._golden, theirs, key)
        for shared, found in _index(self._target, ours, key).items():
            if len(found) == len(goldens.get(shared, ())) == 1:
                self._partners[found[0]] = goldens[shared][0]

    def _pair_in_sequence(self, ours: list[int], theirs: list[int], keys: Sequence[_Key]) -> None:
        """Match by the strictest key, then look inside each gap with the next."""
        runs = matching_runs([keys[0](self._target[t]) for t in ours], [keys[0](self._golden[g]) for g in theirs])
        at_ours = at_theirs = 0
        for start, other, size in runs:
            if len(keys) > 1 and at_ours < start and at_theirs < other:
                self._pair_in_sequence(ours[at_ours:start], theirs[at_theirs:other], keys[1:])
            self._partners.update(zip(ours[start : start + size], theirs[other : other + size], strict=True))
            at_ours, at_theirs = start + size, other + size

    def _pair_moved(self, ours: list[int], theirs: list[int]) -> None:
        """Ops that ran in another order: the same call in the same module, or of the same number among as many."""
        self._pair_singletons([t for t in ours if self._target[t].parent], theirs, _placed)
        calls = Counter(map(_signature, self._target))
        calls.subtract(map(_signature, self._golden))
        ours, theirs = self._left(ours, theirs)
        balanced = [t for t in ours if not calls[self._target[t].signature]]
        self._pair_singletons(balanced, theirs, lambda op: (op.name, op.signature))


def matching_runs(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """The runs that two sequences share: a start in each, and a length. The last is empty, at both ends."""
    codes: dict[Hashable, int] = {}
    coded = [[codes.setdefault(key, len(codes)) for key in keys] for keys in (ours, theirs)]
    # The hint starts a narrow band that doubles as needed: near-linear time for sequences that are alike.
    return [(run.a, run.b, run.size) for run in Levenshtein.editops(*coded, score_hint=64).as_matching_blocks()]


def interleave(partners: Partners, targets: int, goldens: int) -> Iterator[tuple[int | None, int | None]]:
    """Every op of both sides, in the target's order. One that only the golden has follows its predecessor."""
    paired, before = set(partners.values()), -1
    extra: dict[int, list[int]] = defaultdict(list)
    for g in range(goldens):
        if g in paired:
            before = g
        else:
            extra[before].append(g)
    yield from ((None, g) for g in extra.get(-1, ()))
    for t in range(targets):
        yield t, partners.get(t)
        if t in partners:
            yield from ((None, g) for g in extra.get(partners[t], ()))


def _leaders(ops: Sequence[Op]) -> tuple[list[int], list[int]]:
    """The ops to align by themselves, and the backward ops whose forward op is there to follow."""
    names = {op.name for op in ops}
    follows = [op.forward in names for op in ops]
    return [i for i, flag in enumerate(follows) if not flag], [i for i, flag in enumerate(follows) if flag]


def _index(ops: Sequence[Op], chosen: list[int], key: _Key) -> dict[Hashable, list[int]]:
    found = defaultdict(list)
    for index in chosen:
        found[key(ops[index])].append(index)
    return found


def _signature(op: Op) -> Hashable:
    return op.signature


def _shapes(op: Op) -> Hashable:
    return op.signature, *[squeezed(tensor.shape) for tensor in op.tensors if tensor.shape is not None]


def _call(op: Op) -> Hashable:
    return _shapes(op), *[t.scalar for t in op.tensors if t.scalar and t.role is Role.INPUT and not t.skip]


def _placed(op: Op) -> Hashable:
    return _call(op), op.parent
