"""Rules for single tensors: pairing them by name, whatever their ops, after the steps that make them alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensordrift import patterns
from tensordrift.formats.records import Tensor
from tensordrift.pairing.mapping.entries import Source, Step, TensorRule
from tensordrift.pairing.traces import OpPair, TensorPair
from tensordrift.tensors import transforms
from tensordrift.tensors.boxes import whole
from tensordrift.tensors.views import View

_ByName = Mapping[str, Tensor]


@dataclass
class _Outcome:
    pairs: dict[str, list[TensorPair]] = field(default_factory=lambda: defaultdict(list))  # by the target's name
    # The tensors that went into a pair, with the name of its row; None for one that is that row's own.
    used_targets: dict[str, str | None] = field(default_factory=dict)
    used_goldens: dict[str, str | None] = field(default_factory=dict)


def rearrange(ops: Sequence[OpPair], rules: Sequence[TensorRule], notes: list[str]) -> list[OpPair]:
    targets = {t.name: t for op in ops for t, _ in op.tensors if t}
    goldens = {g.name: g for op in ops for _, g in op.tensors if g}
    outcome, idle = _Outcome(), []
    for rule in rules:
        applied = [_apply(rule, found, targets, goldens, outcome) for found in _matches(rule.target.name[0], targets)]
        if not any(applied):
            idle.append(rule.target.name[0])
    if idle:
        notes.append(
            f"{len(idle)} of the mapping's tensor rules paired nothing in some step or rank, such as {idle[0]}"
        )
    return [op._replace(tensors=[pair for old in op.tensors for pair in _rows(old, outcome)]) for op in ops]


def _matches(pattern: str, names: _ByName) -> Iterator[dict[str, str]]:
    if patterns.is_literal(pattern):  # a data mapping has a rule a tensor
        return iter([{}] * (pattern in names))
    return (found.groupdict() for found in map(patterns.whole_name(pattern).fullmatch, names) if found)


def _apply(rule: TensorRule, found: dict[str, str], targets: _ByName, goldens: _ByName, outcome: _Outcome) -> bool:
    ours, theirs = ([patterns.fill(name, found) for name in side.name] for side in (rule.target, rule.golden))
    if not (all(name in targets for name in ours) and all(name in goldens for name in theirs)):
        return False
    target, golden = _made([targets[n] for n in ours], rule.target), _made([goldens[n] for n in theirs], rule.golden)
    outcome.pairs[ours[0]].append((target, golden))
    outcome.used_targets |= dict.fromkeys(ours[1:], ours[0])
    outcome.used_goldens |= dict.fromkeys(theirs[1:], ours[0]) | {theirs[0]: None}
    return True


def _rows(old: TensorPair, outcome: _Outcome) -> Iterator[TensorPair]:
    """Yield the pairs that take the place of one that the alignment made. No tensor is left without a row."""
    target, golden = old
    if target and target.name in outcome.pairs:
        yield from outcome.pairs[target.name]
    elif target and target.name in outcome.used_targets:
        yield _part_of(target, outcome.used_targets[target.name]), None
    elif target:
        yield old
        return
    if golden and golden.name not in outcome.used_goldens:
        yield None, golden
    elif golden and (row := outcome.used_goldens[golden.name]):
        yield None, _part_of(golden, row)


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
        for step in source.steps:
            views = _step(views, step)
    except ValueError as error:
        return bare._replace(damage=f"the mapping's steps do not fit {first.name}: {error}")
    return bare._replace(view=views[0], dtype=views[0].dtype, shape=views[0].shape)


def _step(views: list[View], step: Step) -> list[View]:
    if step.concatenate is not None:
        return [transforms.concatenate(views, step.concatenate)]
    if step.sum:
        return [transforms.add(views)]
    return [_rearranged(view, step) for view in views]


def _rearranged(view: View, step: Step) -> View:
    if step.reshape is not None:
        return transforms.reshape(view, step.reshape)
    if step.slice is not None:
        axis, box = transforms.normal_axis(step.slice.axis, view.shape), list(whole(view.shape))
        size = view.shape[axis]
        start, stop = step.slice.start or 0, size if step.slice.stop is None else step.slice.stop
        box[axis] = slice(start + size * (start < 0), stop + size * (stop < 0))
        return transforms.crop(view, tuple(box))
    return transforms.permute(view, step.transpose or range(len(view.shape))[::-1])
