"""What names say of weights. With no activations, nothing else shows that a converter mixed two of them up."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tensordrift.formats.folders import natural
from tensordrift.pairing.mapping.sightings import Sighting
from tensordrift.pairing.values.choosing import Choice
from tensordrift.pairing.values.families import skeleton
from tensordrift.pairing.values.nearest import Match
from tensordrift.pairing.values.sketches import End, Sketches

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SAME = {"query": "q", "wq": "q", "key": "k", "wk": "k", "value": "v", "wv": "v", "wo": "o", "attention": "attn"}
_SAME |= {"kernel": "weight", "scale": "weight", "gamma": "weight", "beta": "bias"}
_PARTS = ("q", "k", "v", "gate", "up")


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
    """Return a name's words. A part of a fused weight is Q, K or V in that order, or else what the name lists."""
    words = [_SAME.get(word.lower(), word.lower()) for word in _WORD.findall(end.name)]
    if end.form.kind != "split":
        return frozenset(words)
    parts = [each for word in words for each in ("kv" if word == "kv" else [word]) if each in _PARTS]
    parts = list("qkv") if len(end.form.numbers) == 3 else parts if len(parts) == len(end.form.numbers) else []
    return frozenset([*(word for word in words if word not in _PARTS), *parts[end.form.part : end.form.part + 1]])
