"""Rules for single tensors: pairing them by name, whatever their ops, after the steps that make them alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from tensordrift import patterns
from tensordrift.formats.records import Tensor
from tensordrift.pairing.mapping import numbers
from tensordrift.pairing.mapping.entries import Slice, Source, Split, TensorRule
from tensordrift.pairing.mapping.steps import apply_steps
from tensordrift.pairing.traces import OpPair, TensorPair

_Made = tuple[tuple[str, ...], tuple[Slice | Split, ...]]  # the names that a side of a rule takes, and its slices


class _ByName(dict[str, Tensor]):
    def named(self, source: Source, words: Mapping[str, str]) -> list[str]:
        """Return the source's names for these words. A number may have other leading zeros here."""
        names = [numbers.filled(name, words) for name in source.name]
        return [
            name if name in self or not words else self._by_numbers.get(numbers.without_zeros(name), name)
            for name in names
        ]

    @cached_property
    def _by_numbers(self) -> dict[str, str]:
        return {numbers.without_zeros(name): name for name in self}


class _Claims:
    """What earlier rules took of one side. A slice of a tensor, or a join of several, is a tensor of its own."""

    def __init__(self) -> None:
        self.used: dict[str, str | None] = {}  # by name: the row that it went into; None if it is that row's own
        self._made: set[_Made] = set()

    def add(self, names: Sequence[str], source: Source, row: str) -> None:
        self._made.add(_as_made(names, source))
        self.used |= {name: self.used.get(name, row) for name in names[1:]} | {names[0]: None}

    def holds(self, names: Sequence[str], source: Source) -> bool:
        """Return whether a rule has made the same tensor; or has had the whole of it, or a part of this whole."""
        made = _as_made(names, source)
        if len(names) > 1:
            return made in self._made
        whole_one: _Made = (made[0], ())
        return names[0] in self.used if made == whole_one else made in self._made or whole_one in self._made


def _as_made(names: Sequence[str], source: Source) -> _Made:
    return tuple(names), tuple(step.cut for step in source.steps if step.cut)


class _Rearranger:
    def __init__(self, ops: Sequence[OpPair]) -> None:
        self._targets = _ByName({t.name: t for op in ops for t, _ in op.tensors if t and not t.is_unwanted})
        self._goldens = _ByName({g.name: g for op in ops for _, g in op.tensors if g and not g.is_unwanted})
        self._ours, self._theirs = _Claims(), _Claims()
        self._pairs: dict[str, list[TensorPair]] = defaultdict(list)  # by the target's name

    def apply(self, rule: TensorRule) -> bool:
        """Make the rule's pairs, of tensors that no earlier rule has claimed. Return whether it made any."""
        is_shared = all(map(numbers.is_literal, rule.golden.name))  # named in full, as for tied weights
        fitting = []
        for found in _matches(rule.target.name[0], self._targets):
            ours, theirs = self._targets.named(rule.target, found), self._goldens.named(rule.golden, found)
            is_there = all(name in self._targets for name in ours) and all(name in self._goldens for name in theirs)
            is_taken = self._ours.holds(ours, rule.target) or (
                not is_shared and self._theirs.holds(theirs, rule.golden)
            )
            if is_there and not is_taken:
                fitting.append((ours, theirs))
        for ours, theirs in fitting:
            target = _made([self._targets[name] for name in ours], rule.target)
            self._pairs[ours[0]].append((target, _made([self._goldens[name] for name in theirs], rule.golden)))
            self._ours.add(ours, rule.target, ours[0])
            self._theirs.add(theirs, rule.golden, ours[0])
        return bool(fitting)

    def rows(self, old: TensorPair) -> Iterator[TensorPair]:
        """Yield the pairs that take the place of one that the alignment made. No tensor is left without a row."""
        (target, golden), ours, theirs = old, self._ours.used, self._theirs.used
        if not ((target and target.name in ours) or (golden and golden.name in theirs)):
            yield old
            return
        if target and target.name in self._pairs:
            yield from self._pairs[target.name]
        elif target:
            yield _part_of(target, ours[target.name]) if target.name in ours else target, None
        if golden and golden.name not in theirs:
            yield None, golden
        elif golden and (row := theirs[golden.name]):
            yield None, _part_of(golden, row)


def rearrange(ops: Sequence[OpPair], rules: Sequence[TensorRule], idle: list[str]) -> list[OpPair]:
    """Return the pairs as the rules make them. Those that pair nothing are added to `idle`, in words."""
    rearranger = _Rearranger(ops)
    idle += [f"tensors {rule.target.name[0]!r}" for rule in rules if not rearranger.apply(rule)]
    return [op._replace(tensors=[pair for old in op.tensors for pair in rearranger.rows(old)]) for op in ops]


def _matches(pattern: str, names: _ByName) -> Iterator[dict[str, str]]:
    if numbers.is_literal(pattern):  # a data mapping has a rule a tensor
        return iter([{}] * (pattern in names))
    matched = filter(None, map(patterns.whole_name(numbers.plain(pattern)).fullmatch, names))
    return (words for found in matched if (words := numbers.solved(pattern, found.groupdict())) is not None)


def _part_of(tensor: Tensor, row: str | None) -> Tensor:
    return tensor._replace(skip=f"compared as a part of {row}")


def _made(tensors: Sequence[Tensor], source: Source) -> Tensor:
    first = tensors[0]
    if not source.steps:
        return first
    bare = first._replace(view=None, statistics=None, checksum=None)
    views = [tensor.view for tensor in tensors if tensor.view]
    if len(views) < len(tensors):
        damage = next((tensor.damage for tensor in tensors if tensor.damage), None)
        return bare._replace(damage=damage or f"the mapping rearranges {first.name}, but the dump lacks its values")
    try:
        view = apply_steps(views, source.steps)
    except ValueError as error:
        return bare._replace(damage=f"the mapping's steps do not fit {first.name}: {error}")
    return bare._replace(view=view, dtype=view.dtype, shape=view.shape)
