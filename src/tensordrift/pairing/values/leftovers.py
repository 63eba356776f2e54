"""Pairs that values alone would miss, since a fault has set them far apart in every layer."""

from collections import defaultdict
from collections.abc import Iterator

from tensordrift.pairing.mapping.sightings import Sighting
from tensordrift.pairing.values.choosing import Choice
from tensordrift.pairing.values.course import STANDS_OUT
from tensordrift.pairing.values.families import layer_of
from tensordrift.pairing.values.forms import PLAIN, forms_of
from tensordrift.pairing.values.names import likeness
from tensordrift.pairing.values.nearest import Match
from tensordrift.pairing.values.sketches import End
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import squeezed
from tensordrift.vocabulary import Role


def by_weights(choice: Choice) -> Iterator[Match]:
    """Yield the inputs and outputs of ops that hold the same weights. Those do not depend on any fault upstream."""
    for match in list(choice.pairs):
        own, other = choice.ours.sightings[match.ours.name], choice.theirs.sightings[match.theirs.name]
        if own.tensor.role is other.tensor.role is Role.PARAMETER:
            is_same = match.distance < STANDS_OUT * choice.course.floor and len(squeezed(own.view.shape)) > 1
            yield from _alike(choice, own, other, Role.INPUT, is_certain=is_same)
            yield from _alike(choice, own, other, Role.OUTPUT, fused=match)


def by_outputs(choice: Choice) -> Iterator[Match]:
    """Yield the weights of ops whose outputs are paired."""
    for match in list(choice.pairs):
        own, other = choice.ours.sightings[match.ours.name], choice.theirs.sightings[match.theirs.name]
        if own.tensor.role is other.tensor.role is Role.OUTPUT and own.op.type:
            yield from _alike(choice, own, other, Role.PARAMETER)


def by_names(choice: Choice) -> Iterator[Match]:
    """Yield the tensors of one name and size."""
    ends = (End(name) for name in choice.ours.sightings if name in choice.theirs.sightings)
    return (choice.match(end, end) for end in ends if choice.fit(end, end) and choice.are_free(end, end))


def by_parts(choice: Choice) -> Iterator[Match]:
    """Yield each part that is left of a fused tensor, with a free tensor from the layer of the others' partners."""
    for at, other in enumerate((choice.theirs.sightings, choice.ours.sightings)):
        free = defaultdict(list)
        for each in choice.free(1 - at):
            free[each.is_weight, *layer_of(each)].append(each)
        for end, partner in [(each.ends[at], each.ends[1 - at]) for each in choice.pairs]:
            beside = other[partner.name]
            for number in range(len(end.form.numbers)) if end.form.kind == "split" else ():
                part = End(end.name, end.form._replace(part=number))
                if part.form in choice.claims[at].forms(end.name):
                    continue
                near = sorted(free[beside.is_weight, *layer_of(beside)], key=lambda each: abs(each.time - beside.time))
                ends = (End(each.name, partner.form) for each in near)
                pairs = [pair for each in ends if choice.fit(*(pair := (each, part) if at else (part, each)))]
                if pairs:
                    yield choice.match(*max(pairs, key=lambda pair: likeness(*pair)))


def results(choice: Choice) -> Iterator[Match]:
    """Yield each result of the target's with the nearest of the golden's that has its size, however far off it is."""
    ours, theirs = choice.ours.sightings, choice.theirs.sightings
    partners = defaultdict(set)
    for match in choice.pairs:
        partners[ours[match.ours.name].first].add(theirs[match.theirs.name].first)
    own_results, their_results = ours.results(), theirs.results()
    checked = {first for each in own_results for first in partners[each.first]}
    wanted = [each for each in their_results if each.first not in checked]
    for own in own_results:
        # The last of some loose tensors need not be a result.
        is_settled = partners[own.first] and not (own.op.type and wanted and wanted[0].op.type)
        if is_settled or partners[own.first] & {each.first for each in their_results}:
            continue
        fitting = [each for other in wanted for each in _fitting(choice, own, other)]
        if best := min(fitting, key=lambda each: each.cost, default=None):
            wanted = [each for each in wanted if each.name != best.theirs.name]
            yield best


def _fitting(choice: Choice, own: Sighting, other: Sighting) -> Iterator[Match]:
    """Yield the pair as it is; or else with a padded vocabulary cut off, or only the last token."""
    counts = choice.ours.count(End(own.name)), choice.theirs.count(End(other.name))
    ours = [f for f in forms_of(own.view.shape, frozenset(counts[1:]), False, True) if f.kind == "slice"]
    theirs = [f for f in forms_of(other.view.shape, frozenset(counts[:1]), False, False) if f.kind == "slice"]
    if counts[0] == counts[1] > 0:
        yield choice.match(End(own.name), End(other.name))
    yield from (choice.match(End(own.name, form), End(other.name)) for form in ours)
    yield from (choice.match(End(own.name), End(other.name, form)) for form in theirs)


def _alike(
    choice: Choice, own: Sighting, other: Sighting, role: Role, is_certain: bool = False, fused: Match | None = None
) -> Iterator[Match]:
    """Yield the free tensors of two ops in one role, where just one of each has that size.

    The output of a `fused` weight's op is split as the weight is.
    """
    sides = []
    for at, (side, seen) in enumerate(((choice.ours, own), (choice.theirs, other))):
        form = fused.ends[at].form if fused else PLAIN
        form = form._replace(axis=-1) if form.kind == "split" else PLAIN
        by_size = defaultdict(list)
        for each in side.sightings.of_op(seen.op, role):
            end = End(each.first, form)
            by_size[side.count(end), dtypes.is_discrete(each.view.dtype)].append(end)
        sides.append(by_size)
    for size, ends in sides[0].items():
        if size[0] and len(ends) == len(others := sides[1].get(size, [])) == 1 and choice.are_free(ends[0], others[0]):
            yield choice.match(ends[0], others[0], is_certain)
