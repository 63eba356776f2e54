"""The course of the error through the run. It tells a faulty tensor from one that only resembles another.

A fault leaves its mark on what follows. Two tensors that merely look alike, as Q does before and after RoPE, are far
apart amid pairs that agree.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import median

from tensordrift.ops import lookup
from tensordrift.pairing.mapping.sightings import Sighting, Sightings
from tensordrift.pairing.values.families import Skeleton, layer_of, skeleton
from tensordrift.pairing.values.nearest import Match
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Role

CLOSE = 0.25  # a distance that no chance gives
STANDS_OUT = 4  # times
_STEEP = 16  # times: no rounding makes the error rise so
_BEFORE, _AFTER, _LAYER = 3, 7, 12  # matches
_FLOAT32 = 1e-5  # what sums in another order add up to


class Course:
    def __init__(self, ours: Sightings, theirs: Sightings, matches: Sequence[Match]) -> None:
        pairs = [(ours[match.ours.name], theirs[match.theirs.name], match.distance) for match in matches]
        # A module's inputs are listed after the ops inside it, though they do not follow from those.
        modules = {each.op.parent for each in ours.values()}
        pairs = [each for each in pairs if each[0].tensor.role is not Role.INPUT or each[0].op.name not in modules]
        pairs = sorted((each for each in pairs if each[0].is_activation and each[1].is_activation), key=_time)
        self._ours, self._times, self._distances = ours, list(map(_time, pairs)), [each[2] for each in pairs]
        self.floor = max([_FLOAT32, *(dtypes.round_off(side.view.dtype) for each in pairs for side in each[:2])])
        numbered = [own.time for own, _, _ in pairs[:-_BEFORE] if layer_of(own)]
        self._end_of_layers = numbered[-1] if numbered else -1

    def is_stray(self, name: str, distance: float, skipped: int = 0) -> bool:
        """Return whether a pair is far apart, though what follows it agrees, and as well as what came before."""
        own = self._ours[name]
        # Nothing need follow from a weight's gradient, nor from a loose tensor that may be a result.
        if own.is_of_training or (not own.op.type and not own.is_weight and own.time > self._end_of_layers):
            return False
        at, after = bisect_left(self._times, own.time), self._after(own, skipped)
        before = max(self.floor, median(self._distances[max(at - _BEFORE, 0) : at] or [0]))
        if after is None or distance <= STANDS_OUT * after:
            return False
        # Healthy error grows fast in the first layer too. So a small rise must be in proportion to the pair's distance.
        return after / before <= min(max(STANDS_OUT, distance / after), _STEEP)

    def is_harmless(self, name: str, distance: float) -> bool:
        """Return whether a stray pair does not show a layer later either, as a wrong residual or branch would."""
        is_last = self._after(self._ours[name], _LAYER) is None
        return self.is_stray(name, distance) and (is_last or self.is_stray(name, distance, _LAYER))

    def _after(self, own: Sighting, skipped: int) -> float | None:
        at = bisect_right(self._times, own.time) + skipped
        return max(median(later), self.floor) if (later := self._distances[at : at + _AFTER]) else None


def folded_weights(ours: Sightings, theirs: Sightings, matches: Sequence[Match]) -> tuple[set[str], set[str]]:
    """Return each side's weights that have a norm folded in: a product of their family gives the other side's norm."""
    families: tuple[set[Skeleton], set[Skeleton]] = set(), set()
    for match in matches:
        pair = ours[match.ours.name], theirs[match.theirs.name]
        for at, side in enumerate((ours, theirs)) if all(each.tensor.role is Role.OUTPUT for each in pair) else ():
            if lookup.is_a(pair[at].op.type, "product", "convolution") and lookup.is_a(pair[1 - at].op.type, "norm"):
                families[at].update(
                    map(skeleton, side.of_op(pair[at].op, Role.PARAMETER)) if match.distance < CLOSE else ()
                )
    own, other = (
        {name for name, seen in side.items() if seen.is_weight and skeleton(seen) in found}
        for side, found in zip((ours, theirs), families, strict=True)
    )
    return own, other


def _time(pair: tuple[Sighting, Sighting, float]) -> int:
    return pair[0].time
