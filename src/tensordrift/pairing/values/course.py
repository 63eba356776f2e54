"""The course of the error through the run. It tells a faulty tensor from one that only resembles another.

A fault leaves its mark on what follows. Two tensors that merely look alike, as Q does before and after RoPE, are far
apart amid pairs that agree.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import median

from tensordrift.pairing.mapping.sightings import Sightings
from tensordrift.pairing.values.nearest import Match
from tensordrift.tensors import dtypes

STANDS_OUT = 4  # times
_BEFORE, _AFTER, _LAYER = 3, 7, 12  # matches
_FLOAT32 = 1e-5  # what sums in another order add up to


class Course:
    def __init__(self, ours: Sightings, theirs: Sightings, matches: Sequence[Match]) -> None:
        self._ours = ours
        pairs = [(ours[match.ours.name], theirs[match.theirs.name], match.distance) for match in matches]
        self.floor = max(
            [
                _FLOAT32,
                *(dtypes.round_off(each.view.dtype) for *both, _ in pairs for each in both if not each.is_weight),
            ]
        )
        course = sorted(
            (own.time, distance)
            for own, other, distance in pairs
            if not (own.is_weight or other.is_weight or dtypes.is_discrete(own.view.dtype))
        )
        self._times, self._distances = [time for time, _ in course], [distance for _, distance in course]

    def is_stray(self, name: str, distance: float) -> bool:
        """Return whether a pair is far apart, though what follows it agrees, and as well as what came before."""
        after = self._after(name)
        return after is not None and distance > STANDS_OUT * after and not self.rises_at(name)

    def is_harmless(self, name: str, distance: float) -> bool:
        """Return whether a stray pair does not show a layer later either, as a wrong residual would."""
        later = self._after(name, _LAYER)
        return self.is_stray(name, distance) and (later is None or distance > STANDS_OUT * later)

    def rises_at(self, name: str) -> bool:
        """Return whether the error is much larger after one of the target's tensors than before it, or matches stop."""
        at, after = bisect_left(self._times, self._ours[name].time), self._after(name)
        return after is None or after > STANDS_OUT * max([self.floor, *self._distances[max(at - _BEFORE, 0) : at]])

    def _after(self, name: str, skipped: int = 0) -> float | None:
        at = bisect_right(self._times, self._ours[name].time) + skipped
        return max(median(later), self.floor) if (later := self._distances[at : at + _AFTER]) else None
