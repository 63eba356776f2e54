"""Learning a mapping from the values. docs/ports.md gives the method in words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensordrift import patterns
from tensordrift.formats.records import Tensor, Trace
from tensordrift.pairing.mapping import numbers
from tensordrift.pairing.mapping.entries import MappingFile
from tensordrift.pairing.mapping.sightings import Sightings
from tensordrift.pairing.values import leftovers, names
from tensordrift.pairing.values.choosing import Choice
from tensordrift.pairing.values.course import CLOSE
from tensordrift.pairing.values.frontier import find_frontier
from tensordrift.pairing.values.nearest import find_matches
from tensordrift.pairing.values.sketches import Sketches


class Learnt(NamedTuple):
    rules: Sequence[dict[str, Any]]  # as a mapping file has them under `tensors`
    notes: Sequence[str]

    @property
    def mapping(self) -> MappingFile:
        return MappingFile.model_validate({"by_name": False, "tensors": list(self.rules)})


def learn(target: Trace, golden: Trace) -> Learnt:
    """Return the rules that pair two traces."""
    ours, theirs = (Sketches(Sightings(_nameable(trace))) for trace in (target, golden))
    matches = find_matches(ours, theirs)
    choice, notes = Choice(ours, theirs, matches), list[str]()
    if not choice.has_activations:
        matches = names.without_crossed(ours, theirs, matches)
    # From the surest evidence to the least sure.
    choice.choose(matches, within=CLOSE)
    for evidence in leftovers.by_parts, leftovers.by_matrices, leftovers.by_owners:
        choice.choose(list(evidence(choice)))
    choice.choose(matches)
    for evidence in leftovers.by_vectors, leftovers.by_outputs, leftovers.by_owners, leftovers.by_names:
        choice.choose(list(evidence(choice)))
    for match in leftovers.results(choice):
        choice.add(match)
    if not choice.has_activations:
        choice.choose(list(names.by_likeness(choice)))
    elif frontier := find_frontier(choice):
        choice.choose(frontier.matches(choice))
        notes += _on_crossed(choice)
    return Learnt(choice.entries(), [*notes, *_on_frontier(choice), *_on_refuted(choice)])


def _nameable(trace: Trace) -> Trace:
    """Return the trace, less the tensors whose names a rule would take for patterns."""

    def is_plain(tensor: Tensor) -> bool:
        return numbers.is_literal(tensor.name) and len(tensor.name) < patterns.MAX_LENGTH // 2

    return replace(trace, ops=[op._replace(tensors=list(filter(is_plain, op.tensors))) for op in trace.ops])


def _on_crossed(choice: Choice) -> Iterator[str]:
    """Yield a note if two tensors of a run that goes wrong have each other's values, going by their names."""
    close = [each for each in choice.pairs if each.distance < CLOSE]
    crossed = {*close} - {*names.without_crossed(choice.ours, choice.theirs, close)}
    if match := min(crossed, key=lambda each: choice.ours.sightings[each.ours.name].time, default=None):
        yield f"{match.ours.name} has the values of the golden's {match.theirs.name}. Look for two that were swapped."


def _on_frontier(choice: Choice) -> Iterator[str]:
    if (frontier := find_frontier(choice)) and frontier.distance > CLOSE and (between := frontier.between[0]):
        yield (
            f"The values agree up to {frontier.last_good or 'the start'}, and {frontier.first_bad} is far off. "
            f"A fault may lie in what has no partner between them: {between[0].name}"
            + (f" and {len(between) - 1:,} more." if between[1:] else ".")
        )


def _on_refuted(choice: Choice) -> Iterator[str]:
    """Yield a note on the first activation that was dropped as a lookalike, or else on the first weight."""
    dropped = [(choice.ours.sightings[each.ours.name], each) for each in choice.refuted if choice.are_free(*each.ends)]
    for _, match in sorted(dropped, key=lambda each: (each[0].is_weight, each[0].time))[:1]:
        yield (
            f"{match.ours.name} resembles the golden's {match.theirs.name}, but is {match.distance:.1%} off, "
            "far more than what follows it. So they were taken for different tensors. "
            "If they are the same, pair them in a --mapping."
        )
