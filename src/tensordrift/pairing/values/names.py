"""What names say of weights. With no activations, nothing else shows that a converter mixed two of them up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tensordrift.formats.folders import natural
from tensordrift.pairing.mapping.sightings import Sighting
from tensordrift.pairing.values.choosing import Choice
from tensordrift.pairing.values.families import skeleton
from tensordrift.pairing.values.nearest import Match
from tensordrift.pairing.values.sketches import End, Sketches
from tensordrift.pairing.weight_words import weight_words


def likeness(ours: End, theirs: End) -> float:
    """Return the share of their words that two names have in common."""
    own, other = _words(ours), _words(theirs)
    return len(own & other) / (len(own | other) or 1)


def without_crossed(ours: Sketches, theirs: Sketches, matches: Sequence[Match]) -> list[Match]:
    """Return the matches, less those of two families whose names would both fit better the other way round."""

    def families(match: Match) -> object:
        return (
            skeleton(ours.sightings[match.ours.name]),
            skeleton(theirs.sightings[match.theirs.name]),
            match.ours.form,
            match.theirs.form,
        )

    by_size: dict[int, dict[object, Match]] = defaultdict(dict)
    for match in matches:
        by_size[ours.count(match.ours)].setdefault(families(match), match)
    crossed = {
        key
        for alike in by_size.values()
        for key, one in alike.items()
        if any(
            likeness(one.ours, other.theirs) > likeness(one.ours, one.theirs)
            and likeness(other.ours, one.theirs) > likeness(other.ours, other.theirs)
            for other in alike.values()
        )
    }
    return [match for match in matches if families(match) not in crossed]


def by_likeness(choice: Choice) -> Iterator[Match]:
    """Yield the members of families that are left, of one size and length: constant weights, or wrong ones."""
    ours, theirs = _families(choice.ours, choice.free(0)), _families(choice.theirs, choice.free(1))
    for size in ours.keys() & theirs.keys():
        pairs = [(own, other) for own in ours[size] for other in theirs[size]]
        taken = set[tuple[int, End]]()
        for own, other in sorted(pairs, key=lambda each: -likeness(each[0][0], each[1][0])):
            if not taken & (both := {(0, own[0]), (1, other[0])}):
                taken |= both
                yield from map(choice.match, own, other)


def _families(side: Sketches, free: Sequence[Sighting]) -> dict[tuple[int, int], list[list[End]]]:
    """Return the tensors' families, each in the order of its numbers, by their size and length."""
    families, found = defaultdict(list), defaultdict(list)
    for each in sorted(free, key=lambda each: natural(each.name)):
        families[skeleton(each), side.count(End(each.name))].append(End(each.name))
    for (_, count), ends in families.items():
        found[count, len(ends)].append(ends)
    return found


@lru_cache(maxsize=1 << 14)
def _words(end: End) -> frozenset[str]:
    parts = len(end.form.numbers) if end.form.kind == "split" else 0
    return frozenset(weight_words(end.name, parts, end.form.part))
