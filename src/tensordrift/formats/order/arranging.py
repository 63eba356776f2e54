"""Sorting names into the order of execution, one level of the model at a time, and keeping track of the doubt."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tensordrift.formats.folders import natural
from tensordrift.formats.order import steps
from tensordrift.formats.order.steps import Step

_DEEPEST = 40  # words of a name
_LAST = chr(sys.maxunicode)  # in the order of words


@dataclass
class Place:
    index: int  # of the name
    rest: str  # its words that are not yet accounted for
    doubt: int = 0  # how many of the places just before it may really come after it
    chain: object = None  # places of different chains are not known to feed each other


def arranged(texts: Sequence[str]) -> list[Place]:
    """Return the names that can be placed, in order. `texts` have their layers marked."""
    return _of_model([Place(index, text) for index, text in enumerate(texts)], 0)


def backwards(places: Sequence[Place]) -> list[Place]:
    """Return the places in the order of their gradients."""
    reach = list(range(len(places)))  # the last place that may really come before each
    for at, place in enumerate(places):
        reach[at - place.doubt] = max(reach[at - place.doubt], at)
    doubts = [last - at for at, last in enumerate(accumulate(reach, max))]
    return [Place(place.index, "", doubt, place.chain) for place, doubt in zip(places, doubts, strict=True)][::-1]


def _of_model(places: list[Place], depth: int) -> list[Place]:
    """Return the places around a model's layers. A name that no table knows is left out, unless it has a layer."""
    stacks = {place.rest.partition(" ")[0] for place in places if "#" in place.rest}
    groups: dict[Step, list[Place]] = defaultdict(list)
    for place in places if depth < _DEEPEST else ():
        word, _, rest = place.rest.partition(" ")
        known = steps.first_step(place.rest, steps.MODEL)
        if word.startswith("#"):
            groups[steps.STACK].append(place)
            continue
        # What lies in a module with layers stays there, as `model.norm` does.
        if (
            word in stacks
            and not steps.first_step(f"{word} ", steps.MODEL)
            and not (known and known[0].inside == steps.MODEL)
        ):
            known = steps.STACK._replace(inside=steps.MODEL, word=word), rest
        if known:
            step, place.rest = known
            groups[step].append(place)
    parts = {step: _inside(step, members, depth + 1) for step, members in groups.items()}
    rivals = [step for step in parts if step.latest == steps.STACK.latest and parts[step]]
    for step in rivals if len(rivals) > 1 else ():
        for place in parts[step]:
            place.chain = step, place.chain
    if len(rivals) > 1 and steps.STACK in parts:  # what follows comes of `layers`, and not of `conv1` and `conv2`
        parts[steps.STACK._replace(word=_LAST)] = parts.pop(steps.STACK)
    return _joined(parts)


def _inside(step: Step, places: list[Place], depth: int) -> list[Place]:
    if step.inside == steps.MODEL:
        return _of_model(places, depth)
    if len(places) == 1:
        return places
    if depth > _DEEPEST or not any(place.rest for place in places):
        return _joined({Step(0, 0, "", str(at)): [place] for at, place in enumerate(places)})
    if step in (steps.STACK, steps.NUMBERED):
        return _by_number(places, depth)
    groups: dict[Step, list[Place]] = defaultdict(list)
    for place in places:
        word, _, rest = place.rest.partition(" ")
        if word.lstrip("#").isdecimal():
            groups[steps.NUMBERED].append(place)
        else:
            inner, place.rest = steps.first_step(place.rest, step.inside) or (steps.unknown_step(word), rest)
            groups[inner].append(place)
    return _joined({inner: _inside(inner, members, depth + 1) for inner, members in groups.items()})


def _by_number(places: list[Place], depth: int) -> list[Place]:
    layers: dict[int, list[Place]] = defaultdict(list)
    for place in places:
        number, _, place.rest = place.rest.partition(" ")
        layers[int(number.lstrip("#"))].append(place)
    layer = Step(0, 0, steps.LAYER)
    return [place for number in sorted(layers) for place in _inside(layer, layers[number], depth + 1)]


def _joined(parts: dict[Step, list[Place]]) -> list[Place]:
    """Return the parts end to end. A place may really come before any earlier part whose time overlaps its own."""
    joined: list[Place] = []
    starts: dict[float, int] = {}  # by the latest time of a part
    for step in sorted(parts, key=lambda step: (step.latest, step.earliest, natural(step.word))):
        overlapped = next((start for latest, start in starts.items() if latest >= step.earliest), len(joined))
        for at, place in enumerate(parts[step], len(joined)) if overlapped < len(joined) else ():
            place.doubt = at - overlapped
        starts.setdefault(step.latest, len(joined))
        joined += parts[step]
    return joined
