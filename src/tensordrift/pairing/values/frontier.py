"""The frontier: where the values stop agreeing. What a large fault makes there may resemble nothing."""

from itertools import starmap
from typing import NamedTuple

from tensordrift.pairing.values.choosing import Choice
from tensordrift.pairing.values.nearest import Match
from tensordrift.pairing.values.sketches import End

_JUMP = 32  # times the error so far


class Frontier(NamedTuple):
    last_good: str | None  # the target's names
    first_bad: str
    distance: float  # of the first bad pair
    between: list[list[End]]  # each side's activations with no partner

    def matches(self, choice: Choice) -> list[Match]:
        """Return the tensors between, paired by their order, if the sizes bear that out and the grain is alike."""
        ours, theirs = self.between
        count = min(len(ours), len(theirs))
        if len(ours) + len(theirs) <= 3 * count:
            for pairs in zip(ours[-count:], theirs[-count:], strict=True), zip(ours, theirs, strict=False):
                if all(starmap(choice.fit, found := list(pairs))):
                    return [choice.match(own, other, is_certain=True) for own, other in found]
        return []


def find_frontier(choice: Choice) -> Frontier | None:
    """Return the first place where the error jumps, if there is one."""
    ours, theirs = choice.ours.sightings, choice.theirs.sightings
    pairs = [(ours[each.ours.name], theirs[each.theirs.name], each.distance) for each in choice.pairs]
    last_good, starts, level = None, (-1, -1), choice.course.floor
    for own, other, distance in sorted(pairs, key=lambda each: each[0].time):
        if own.is_weight or other.is_weight or own.is_of_training:
            continue
        if distance > _JUMP * level:
            between = [
                [End(each.name) for each in choice.free(at) if start < each.time < stop.time and each.is_activation]
                for at, (start, stop) in enumerate(zip(starts, (own, other), strict=True))
            ]
            return Frontier(last_good, own.name, distance, between)
        last_good, starts, level = own.name, (own.time, max(other.time, starts[1])), max(level, distance)
    return None
