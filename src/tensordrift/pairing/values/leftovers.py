"""Pairs that values alone would miss, since a fault has set them far apart in every layer."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tensordrift.ops import lookup
from tensordrift.pairing.mapping.sightings import Sighting, Sightings
from tensordrift.pairing.values.choosing import Choice
from tensordrift.pairing.values.course import STANDS_OUT
from tensordrift.pairing.values.families import layer_of
from tensordrift.pairing.values.forms import PLAIN, forms_of
from tensordrift.pairing.values.names import likeness
from tensordrift.pairing.values.nearest import Match
from tensordrift.pairing.values.sketches import End
from tensordrift.pairing.weights import part_of, weight_of
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import squeezed
from tensordrift.vocabulary import Role


def by_matrices(choice: Choice) -> Iterator[Match]:
    """Yield the inputs and outputs of ops that hold the same matrix. That does not depend on any fault upstream."""
    return _by_weights(choice, of_matrices=True)


def by_vectors(choice: Choice) -> Iterator[Match]:
    """Yield the same for other weights. That is less sure: in a graph, a norm's weight is only of its last step."""
    return _by_weights(choice, of_matrices=False)


def _by_weights(choice: Choice, of_matrices: bool) -> Iterator[Match]:
    for match in list(choice.pairs):
        own, other = choice.ours.sightings[match.ours.name], choice.theirs.sightings[match.theirs.name]
        if (
            own.tensor.role is other.tensor.role is Role.PARAMETER
            and (len(squeezed(own.view.shape)) > 1) == of_matrices
        ):
            is_same = of_matrices and match.distance < STANDS_OUT * choice.course.floor
            yield from _alike(choice, own, other, Role.INPUT, is_certain=is_same)
            for found in _alike(choice, own, other, Role.OUTPUT, fused=match):  # one may leave its bias to a later op
                yield found._replace(
                    is_certain=is_same and not choice.course.is_harmless(found.ours.name, found.distance)
                )


def by_outputs(choice: Choice) -> Iterator[Match]:
    """Yield the weights of ops whose outputs are paired. If their inputs are too, no other matrix will do."""
    ours, theirs, partners = choice.ours.sightings, choice.theirs.sightings, choice.partners()
    for match in list(choice.pairs):
        own, other = ours[match.ours.name], theirs[match.theirs.name]
        if own.tensor.role is other.tensor.role is Role.OUTPUT and own.op.type:
            fed = {first for each in ours.of_op(own.op, Role.INPUT) for first in partners[each.first]}
            is_fed_alike = any(each.first in fed for each in theirs.of_op(other.op, Role.INPUT))
            for found in _alike(choice, own, other, Role.PARAMETER):
                shape, partners_shape = (
                    squeezed(ours[found.ours.name].view.shape),
                    squeezed(theirs[found.theirs.name].view.shape),
                )
                shows = match.distance > found.distance / STANDS_OUT  # or else it is just laid out otherwise
                yield found._replace(is_certain=is_fed_alike and shows and len(shape) > 1 and shape == partners_shape)


def by_names(choice: Choice) -> Iterator[Match]:
    """Yield the tensors of one name and size. An API's name is only a count of calls, and says nothing."""
    for name, seen in choice.ours.sightings.items():
        end, is_named = End(name), name in choice.theirs.sightings and not lookup.is_api(seen.op.type)
        if is_named and choice.fit(end, end) and choice.are_free(end, end):
            match = choice.match(end, end)
            yield match._replace(is_certain=match.distance < 1)


def by_owners(choice: Choice) -> Iterator[Match]:
    """Yield the gradients and the updates of the weights that are paired."""
    ours, theirs = _of_training(choice.ours.sightings), _of_training(choice.theirs.sightings)
    for own, other in [match.ends for match in choice.pairs if choice.ours.sightings[match.ours.name].is_weight]:
        others = theirs[weight_of(other.name)]
        for part, name in ours[weight_of(own.name)].items():
            if part in others and choice.fit(*(ends := (End(name, own.form), End(others[part], other.form)))):
                yield choice.match(*ends)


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
    partners = choice.partners()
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


def _of_training(sightings: Sightings) -> dict[str, dict[object, str]]:
    """Return each weight's gradients and the parts of its updates, by what they are and their turn."""
    found, turns = defaultdict[str, dict[object, str]](dict), Counter[object]()
    for each in (each for each in sightings.values() if each.is_of_training):
        kind = weight_of(each.name), each.op.phase, part_of(each.name)
        found[kind[0]][*kind[1:], turns[kind]] = each.name
        turns[kind] += 1
    return found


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
