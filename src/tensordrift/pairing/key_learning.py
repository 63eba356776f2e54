"""`checkpoint --mapping auto`: rules for the keys that the user's own rules leave, and the reasons to doubt them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tensordrift.formats.checkpoints.keys import Checkpoint
from tensordrift.pairing.key_doubts import Applied, doubts
from tensordrift.pairing.key_mapping import Row, as_trace, mapped_rows, takes
from tensordrift.pairing.mapping.entries import TensorRule
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.values.learning import Learnt, learn
from tensordrift.tensors.transforms import scale
from tensordrift.tensors.views import View

_WAY_OUT = "Check each rule of the learnt mapping against the target's code, then give it in the place of auto."


class Learning(NamedTuple):
    rows: list[Row]
    notes: list[str]
    problems: list[str]
    learnt: Learnt | None


def learnt_rows(mapping: NameMapping, target: Checkpoint, golden: Checkpoint) -> Learning:
    """Return the rows under the user's rules and the learnt ones. Keys that would load as they are learn nothing."""
    rows, notes = mapped_rows(mapping, target, golden)
    wanted = [row for row in rows if not any(each and each.skip for each in row)]
    if all(ours and theirs and ours.key.shape == theirs.key.shape for ours, theirs in wanted):
        return Learning(rows, [*notes, "All keys pair by name and shape, so no other layout was looked for."], [], None)
    free = [row for row in wanted if not (row[0] and any(takes(rule.target, row[0].name) for rule in mapping.tensors))]
    ours, theirs = _only(target, free, 0), _only(golden, free, 1)
    learnt = learn(as_trace(ours), as_trace(theirs))
    rules = learnt.mapping.tensors
    rows, notes = mapped_rows(mapping, target, golden, rules)
    found = doubts(list(_applied(rules, rows)), list(ours.keys), list(theirs.keys))
    problems = [f"A learnt rule may hide a converter's mistake: {doubt}. {_WAY_OUT}" for doubt in found]
    return Learning(rows, [*notes, *learnt.notes, *_steps_note(rules)], problems, learnt)


def _only(checkpoint: Checkpoint, rows: Sequence[Row], at: int) -> Checkpoint:
    """Return the keys that these rows name. Tied ones get views of their own, so that each gets a rule."""
    names, keys, seen = {each.name for row in rows if (each := row[at])}, {}, set[View]()
    for name, key in checkpoint.keys.items():
        while key.view in seen:
            key = key._replace(view=key.view and scale(key.view, 1))
        if name in names and key.view:
            keys[name] = key
            seen.add(key.view)
    return replace(checkpoint, keys=keys)


def _applied(rules: Sequence[TensorRule], rows: Sequence[Row]) -> Iterator[Applied]:
    pairs = [(ours.name, theirs.name, theirs.key.shape or ()) for ours, theirs in rows if ours and theirs]
    for rule in rules:
        made = (pair for pair in pairs if takes(rule.target, pair[0]) and takes(rule.golden, pair[1]))
        if first := list(islice(made, 2)):
            yield Applied(rule, *first[0], is_general=len(first) > 1)


def _steps_note(rules: Sequence[TensorRule]) -> list[str]:
    steps = (step for rule in rules for step in (*rule.target.steps, *rule.golden.steps))
    kinds = sorted({name for step in steps for name, value in step if value is not None})
    how = f"with the steps {', '.join(kinds)}" if kinds else "with no change of layout"
    return [f"The keys were paired {how}. Whether the target's code expects just that was not checked."]
