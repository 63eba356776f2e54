"""What values cannot tell of a learnt mapping: a converter's mistake looks to them just like another convention.

So a check under `--mapping auto` passes only where names, shapes and the other layers bear each rule out.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from tensordrift.pairing.mapping.entries import Source, Step, TensorRule
from tensordrift.pairing.weight_words import weight_words
from tensordrift.tensors.boxes import Shape

_LAYER = re.compile(r"(?<=[._/])[0-9]+(?=[./])")
_SHOWN = 4
_NUMBER = re.compile(r"[0-9]+")


class Applied(NamedTuple):
    """A learnt rule, with its first pair of keys."""

    rule: TensorRule
    target: str
    golden: str
    shape: Shape
    is_general: bool  # it pairs several keys

    @property
    def steps(self) -> list[Step]:
        return [*self.rule.target.steps, *self.rule.golden.steps]

    @property
    def words(self) -> tuple[set[str], set[str]]:
        return _words(self.target, self.rule.target), _words(self.golden, self.rule.golden)

    def __str__(self) -> str:
        return f"{self.target} (against {self.golden})"


def doubts(rules: Sequence[Applied], target: Sequence[str], golden: Sequence[str]) -> list[str]:
    """Return the first doubts of each kind, in words. `target` and `golden` are the names of all keys."""
    kinds = _of_layers(rules, target, golden), _of_names(rules), _of_transposes(rules), _of_rotations(rules)
    found = (list(islice(kind, _SHOWN + 1)) for kind in kinds)
    return ["; ".join(each[:_SHOWN]) + "; and there are more" * (len(each) > _SHOWN) for each in found if each]


def _of_layers(rules: Sequence[Applied], target: Sequence[str], golden: Sequence[str]) -> Iterator[str]:
    ours, theirs = (Counter(map(_of_any_layer, names)) for names in (target, golden))
    firsts: dict[tuple[str, str], Applied] = {}
    for each in rules:
        own, other = _of_any_layer(each.target), _of_any_layer(each.golden)
        is_alone = not each.is_general and min(ours[own], theirs[other]) > 1
        if is_alone or firsts.setdefault((own, other), each).steps != each.steps:
            yield f"{each} needs a rule that the other layers do not follow"


def _of_any_layer(name: str) -> str:
    return _LAYER.sub("*", name, count=1)


def _of_names(rules: Sequence[Applied]) -> Iterator[str]:
    """Yield two rules of one shape whose names would fit as well the other way round."""
    alike = defaultdict(list)
    for each in rules:
        alike[each.shape].append((each, *each.words))
    for (one, a, b), (other, c, d) in (pair for group in alike.values() for pair in combinations(group, 2)):
        is_tied = one.golden == other.golden and not one.rule.golden.steps
        if len(a & b) + len(c & d) <= len(a & d) + len(c & b) and not is_tied:
            yield f"the names do not rule out that {one} and {other} were swapped"


def _of_transposes(rules: Sequence[Applied]) -> Iterator[str]:
    """Yield a square matrix that is not laid out as the layers' other matrices are. Its shape would not show that."""
    matrices = [
        (each, any(step.transpose is not None for step in each.steps)) for each in rules if len(each.shape) == 2
    ]
    squares = [(each, is_turned) for each, is_turned in matrices if each.shape[0] == each.shape[1]]
    others = [pair for pair in matrices if pair not in squares]
    usual = {is_turned for each, is_turned in others if each.is_general} or {is_turned for _, is_turned in others}
    for each, is_turned in squares:
        if usual - {is_turned} if usual else is_turned:
            yield f"{each} is square and {'' if is_turned else 'not '}transposed, unlike other matrices"


def _of_rotations(rules: Sequence[Applied]) -> Iterator[str]:
    """Yield a reordering for RoPE that is not the same in every Q and K, or is in another weight too."""
    orders = [{step.rotary.head_width for step in each.steps if step.rotary} for each in rules]
    ways = [
        {(step.rotary.to == "halves") == (step in each.rule.target.steps) for step in each.steps if step.rotary}
        for each in rules
    ]
    for each, width, way in zip(rules, orders, ways, strict=True) if any(orders) else ():
        is_turned = bool({"q", "k"} & set.union(*each.words)) and "norm" not in each.words[1]
        if bool(width) != is_turned or (width and (width, way) != (set().union(*orders), set().union(*ways))):
            yield f"{each} is not reordered for RoPE as Q and K alone, and both alike, should be"


def _words(name: str, source: Source) -> set[str]:
    """Return a name's words, and its numbers, each with its place among them."""
    parts = next(((len(step.split.sizes), step.split.part) for step in source.steps if step.split), ())
    return {*weight_words(name, *parts), *(f"{at}:{number}" for at, number in enumerate(_NUMBER.findall(name)))}
