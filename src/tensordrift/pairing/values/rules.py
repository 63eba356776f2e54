"""The rules that the matches vote for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

from tensordrift.pairing.values.families import Families, Line, Series, Skeleton
from tensordrift.pairing.values.forms import Form
from tensordrift.pairing.values.nearest import Match
from tensordrift.pairing.values.sketches import End

_STRIDES = 3  # that are tried between two series, beside 1

_Group = tuple[Series, Series, Form, Form]


class Rule(NamedTuple):
    """It pairs two lines; or two nested families, by equal numbers; or two names."""

    ours: Line | Skeleton | str
    theirs: Line | Skeleton | str
    forms: tuple[Form, Form]
    is_forced: bool = False  # it keeps the layers' order, whatever the values say


class Rules:
    def __init__(self, ours: Families, theirs: Families, keeps_order: bool) -> None:
        """`keeps_order` is for weights alone: there, layers that match out of order have been mixed up."""
        self.ours, self.theirs, self._keeps_order = ours, theirs, keeps_order
        self._nested = cache(ours.nested), cache(theirs.nested)
        self._whole = cache(ours.whole_line), cache(theirs.whole_line)
        self._keys = cache(self._nested_keys)

    def votes(self, matches: Sequence[Match]) -> dict[Rule, list[Match]]:
        """Return each rule that would pair some of the matches, with those."""
        found: dict[Rule, list[Match]] = defaultdict(list)
        groups: dict[_Group, list[tuple[int, int, Match]]] = defaultdict(list)
        for match in matches:
            forms = match.ours.form, match.theirs.form
            for rule in self._whole_rules(match):
                found[rule].append(match)
            for (own, number), (other, partner) in self._places(match):
                groups[own, other, *forms].append((number, partner, match))
        for (own, other, *_), points in groups.items():
            points.sort()
            steps = Counter((c - a, d - b) for (a, b, _), (c, d, _) in pairwise(points) if c > a and d > b)
            for strides in dict.fromkeys([(1, 1), *(each for each, _ in steps.most_common(_STRIDES))]):
                for number, partner, match in points:
                    back = min(number // strides[0], partner // strides[1])
                    lines = (
                        Line(own, strides[0], number - back * strides[0]),
                        Line(other, strides[1], partner - back * strides[1]),
                    )
                    found[Rule(*lines, (match.ours.form, match.theirs.form))].append(match)
        for match in matches:
            found[Rule(match.ours.name, match.theirs.name, (match.ours.form, match.theirs.form))].append(match)
        return found

    def members(self, rule: Rule) -> Iterator[tuple[End, End]]:
        """Yield the pairs that the rule makes."""
        names: Iterator[tuple[str | None, str | None]]
        if isinstance(rule.ours, Line) and isinstance(rule.theirs, Line):
            first = max(self.ours.first_on(rule.ours), self.theirs.first_on(rule.theirs))
            names = zip(self.ours.along(rule.ours, first), self.theirs.along(rule.theirs, first), strict=False)
        elif isinstance(rule.ours, str) and isinstance(rule.theirs, str):
            names = iter([(rule.ours, rule.theirs)])
        else:
            theirs = self._nested[1](rule.theirs)
            names = ((name, theirs.get(key)) for key, name in self._nested[0](rule.ours).items())
        return ((End(own, rule.forms[0]), End(other, rule.forms[1])) for own, other in names if own and other)

    def _whole_rules(self, match: Match) -> Iterator[Rule]:
        """Yield the rule between two nested families; and, if the order is to be kept, those of equally long series."""
        forms, (own, other) = (match.ours.form, match.theirs.form), self._families(match)
        ours, theirs, are_alike = self._keys(own, other)
        is_forced = self._keeps_order and are_alike
        if is_forced or ours.get(match.ours.name, 0) == theirs.get(match.theirs.name):
            yield Rule(own, other, forms, is_forced)
        for (series, _), (partners, _) in self._places(match) if self._keeps_order and not is_forced else ():
            lines = self._whole[0](series), self._whole[1](partners)
            if lines[0] and lines[1] and len(self.ours.series[series]) == len(self.theirs.series[partners]):
                yield Rule(lines[0], lines[1], forms, is_forced=True)

    def _nested_keys(self, own: Skeleton, other: Skeleton) -> tuple[dict[str, object], dict[str, object], bool]:
        """Return the varying numbers of each family's names, and whether both have just the same."""
        ours, theirs = self._nested[0](own), self._nested[1](other)
        are_alike = bool(ours) and ours.keys() == theirs.keys()
        return {name: key for key, name in ours.items()}, {name: key for key, name in theirs.items()}, are_alike

    def _families(self, match: Match) -> tuple[Skeleton, Skeleton]:
        return self.ours.parsed[match.ours.name][0], self.theirs.parsed[match.theirs.name][0]

    def _places(self, match: Match) -> Iterator[tuple[tuple[Series, int], tuple[Series, int]]]:
        return product(self.ours.places(match.ours.name), self.theirs.places(match.theirs.name))
