"""Choosing among the rules. A rule holds for all layers, so a faulty tensor is paired though it matches nothing."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tensordrift.pairing.mapping.sightings import Sighting
from tensordrift.pairing.values.course import CLOSE, STANDS_OUT, Course, folded_weights
from tensordrift.pairing.values.families import Families, Line
from tensordrift.pairing.values.forms import SUM, Form
from tensordrift.pairing.values.nearest import EXACT, Match
from tensordrift.pairing.values.rules import Rule, Rules
from tensordrift.pairing.values.sketches import End, Sketches, distance

_QUANTISED = 0.5  # the distance that the coarsest grids give a weight


class Claims:
    """What the chosen rules have taken of one side."""

    def __init__(self, side: Sketches) -> None:
        self._side = side
        self._by_name: dict[str, set[Form]] = defaultdict(set)
        self._by_first: dict[str, set[Form]] = defaultdict(set)

    def add(self, end: End) -> None:
        self._by_name[end.name].add(end.form)
        self._by_first[self._side.sightings[end.name].first].add(end.form)

    def forms(self, name: str) -> set[Form]:
        """Return the forms in which a tensor is paired, under any of its names."""
        return self._by_first.get(self._side.sightings[name].first, set())

    def holds(self, end: End, by_any_name: bool = False) -> bool:
        taken = self.forms(end.name) if by_any_name else self._by_name.get(end.name, set())
        if end.form == SUM:
            return SUM in taken
        return end.form in taken or any(form.layout != end.form.layout for form in taken - {SUM})


class Choice:
    """The rules that were chosen, in the order in which they claim tensors."""

    def __init__(self, ours: Sketches, theirs: Sketches, matches: Sequence[Match]) -> None:
        self.ours, self.theirs, self.claims = ours, theirs, (Claims(ours), Claims(theirs))
        self.has_activations = ours.sightings.has_activations and theirs.sightings.has_activations
        self.course = Course(ours.sightings, theirs.sightings, matches)
        self._entries: list[tuple[float, dict[str, Any]]] = []
        self.pairs: list[Match] = []
        self.refuted: list[Match] = []  # the first of each rule that would pair tensors which only look alike
        self._rules = Rules(Families(ours.sightings), Families(theirs.sightings), keeps_order=not self.has_activations)
        self._matched = {match.ours: match for match in matches}, {match.theirs: match for match in matches}
        self._folded = folded_weights(ours.sightings, theirs.sightings, matches)
        self._dropped: set[tuple[End, End]] = set()

    def entries(self) -> list[dict[str, Any]]:
        """Return the rules as a mapping file has them: in the order of the run, but for those that yield to others."""
        return [entry for _, entry in sorted(self._entries, key=lambda each: each[0])]

    def fit(self, ours: End, theirs: End) -> bool:
        return 0 < self.ours.count(ours) == self.theirs.count(theirs)

    def are_free(self, ours: End, theirs: End) -> bool:
        return not (self.claims[0].holds(ours, by_any_name=True) or self.claims[1].holds(theirs, by_any_name=True))

    def free(self, at: int) -> list[Sighting]:
        """Return the tensors of the target, or of the golden, that have no partner yet."""
        sightings = (self.ours, self.theirs)[at].sightings
        firsts = (sightings[name] for name in sightings.of_first if not self.claims[at].forms(name))
        return [each for each in firsts if all(each.view.shape)]

    def partners(self) -> dict[str, set[str]]:
        """Return the golden's partners of each of the target's tensors, all by their first names."""
        found = defaultdict(set)
        for match in self.pairs:
            found[self.ours.sightings[match.ours.name].first].add(self.theirs.sightings[match.theirs.name].first)
        return found

    def match(self, ours: End, theirs: End, is_certain: bool = False) -> Match:
        return Match(ours, theirs, distance(self.ours.of(ours), self.theirs.of(theirs)), is_certain)

    def choose(self, matches: Sequence[Match], within: float = math.inf) -> None:
        """Add the rules that these matches bear out. Those with the nearest matches are the surest, and come first."""

        def strength(item: tuple[Rule, list[Match]]) -> tuple[bool, float, int]:
            return item[0].is_forced, sum((min(match.distance, 10) + EXACT) ** -4 for match in item[1]), len(item[1])

        for rule, votes in sorted(self._rules.votes(matches).items(), key=strength, reverse=True):
            if not (votes := list(filter(self._is_open, votes))):
                continue
            first = min(votes, key=lambda match: self.ours.sightings[match.ours.name].time)
            nearest = min(match.distance for match in votes)
            if nearest > within:
                continue
            if not first.is_certain and (
                self._is_other_weight(first, nearest) or self.course.is_stray(first.ours.name, nearest)
            ):
                self.refuted.append(first)
                self._dropped |= {match.ends for match in votes}
            elif borne_out := self._borne_out(rule, votes):
                self._add(rule, *borne_out)

    def add(self, match: Match) -> None:
        """Add a rule for one pair, whose golden may have other partners too."""
        self._add(Rule(match.ours.name, match.theirs.name, (match.ours.form, match.theirs.form)), [match], True)

    def _is_other_weight(self, match: Match, nearest: float) -> bool:
        """Return whether weights are far apart in every layer. If that is a fault, their ops' outputs show it."""
        is_weight = self.ours.sightings[match.ours.name].is_weight or self.theirs.sightings[match.theirs.name].is_weight
        return self.has_activations and is_weight and nearest > _QUANTISED

    def _is_open(self, match: Match) -> bool:
        if match.ours.name in self._folded[0] or match.theirs.name in self._folded[1]:
            return False
        return (match.is_certain or match.ends not in self._dropped) and self.are_free(*match.ends)

    def _borne_out(self, rule: Rule, votes: Sequence[Match]) -> tuple[list[Match], bool] | None:
        """Return the rule's pairs, and whether it has no exception; or None if more speaks against it than for it."""
        voted, pairs, against, is_whole = {each.ends: each for each in votes}, [], 0, True
        is_strided = (
            isinstance(rule.ours, Line) and isinstance(rule.theirs, Line) and rule.ours.stride * rule.theirs.stride > 1
        )
        if is_strided and len(votes) < 3 and not rule.is_forced:  # a line goes through any two points
            return None
        for ours, theirs in self._rules.members(rule):
            if self.claims[0].holds(ours) or self.claims[1].holds(theirs):
                against += 1
            elif match := voted.get((ours, theirs)):
                pairs.append(match)
            elif not self.fit(ours, theirs):
                against, is_whole = against + 1, False
            else:
                match = self.match(ours, theirs)
                if not (pairs or rule.is_forced) and match.distance > 1 and min(v.distance for v in votes) > CLOSE:
                    return None  # what resembles another after a fault says nothing of the layers before
                is_elsewhere = self._is_elsewhere(match)
                against += 2 if is_elsewhere else self.course.is_stray(ours.name, match.distance)
                # A layer may be named otherwise than the rest, as one with a further branch is.
                if is_elsewhere and self.course.is_harmless(ours.name, match.distance):
                    is_whole = False
                else:
                    pairs.append(match)
            if against > len(votes) and not rule.is_forced:
                return None
        return (pairs, is_whole) if pairs and (is_whole or not rule.is_forced) else None

    def _is_elsewhere(self, pair: Match) -> bool:
        """Return whether either tensor has a match that is much nearer."""
        sides = zip(self._matched, (self.ours.sightings, self.theirs.sightings), pair.ends, strict=True)
        matches = (matched.get(End(sightings[end.name].first, end.form)) for matched, sightings, end in sides)
        return any(each and each.distance < pair.distance / STANDS_OUT for each in matches)

    def _add(self, rule: Rule, pairs: list[Match], is_whole: bool) -> None:
        is_general = is_whole and len(pairs) > 1
        yields = is_general and len(pairs) < sum(1 for _ in self._rules.members(rule))
        for match in pairs[:1] if is_general else pairs:
            ours = _source(self.ours, self._rules.ours, match.ours, rule.ours if is_general else "")
            theirs = _source(self.theirs, self._rules.theirs, match.theirs, rule.theirs if is_general else "")
            place = -1 if self.claims[0].holds(match.ours) else self.ours.sightings[match.ours.name].time
            self._entries.append((math.inf if yields else place, {"target": ours, "golden": theirs}))
        self.pairs += pairs
        for match in pairs:
            self.claims[0].add(match.ours)
            self.claims[1].add(match.theirs)


def _source(side: Sketches, families: Families, end: End, over: object) -> Any:
    """Return one side of a mapping's rule. It goes `over` a line, a nested family, or just this name."""
    names = [end.name, *([side.addends[end.name]] if end.form == SUM else [])]
    if not isinstance(over, str):
        names = [families.pattern(name, over if isinstance(over, Line) else None) for name in names]
    name = names if len(names) > 1 else names[0]
    return {"name": name, "steps": steps} if (steps := end.form.steps()) else name
