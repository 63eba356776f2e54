"""Families: names that differ only in their numbers. A rule pairs the members of two families, layer by layer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, pairwise
from typing import NamedTuple

from tensordrift.pairing.mapping import numbers
from tensordrift.pairing.mapping.sightings import Sighting, Sightings

_NUMBER = re.compile(r"([0-9]{1,9})")
_WORDS = "nmkji"

Skeleton = tuple[str, ...]  # the text between a name's numbers
Numbers = tuple[int, ...]


def _pieces(seen: Sighting) -> list[str]:
    """Return the name's text and numbers by turns. Those of its slot, as in `output.1`, are text."""
    slot = seen.tensor.slot if seen.name.endswith(seen.tensor.slot) else ""
    pieces = _NUMBER.split(seen.name.removesuffix(slot))
    return [*pieces[:-1], pieces[-1] + slot]


def skeleton(seen: Sighting) -> Skeleton:
    return tuple(_pieces(seen)[::2])


def layer_of(seen: Sighting) -> list[str]:
    """Return the name's first number, if it has one."""
    return _pieces(seen)[1:2]


class Series(NamedTuple):
    """The members of a family that differ in just one number."""

    skeleton: Skeleton
    position: int
    others: Numbers


class Line(NamedTuple):
    """Every so many of a series."""

    series: Series
    stride: int
    start: int


class Families:
    def __init__(self, sightings: Sightings) -> None:
        self._sightings = sightings
        self.parsed: dict[str, tuple[Skeleton, Numbers]] = {}
        self._names: dict[Skeleton, dict[Numbers, str]] = defaultdict(dict)
        for name, seen in sightings.items():
            pieces = _pieces(seen)
            family, own = self.parsed[name] = tuple(pieces[::2]), tuple(map(int, pieces[1::2]))
            self._names[family].setdefault(own, name)
        self._varying = {
            family: [at for at, column in enumerate(zip(*names, strict=True)) if len(set(column)) > 1]
            for family, names in self._names.items()
        }
        self.series: dict[Series, dict[int, str]] = defaultdict(dict)
        for name in self.parsed:
            for series, number in self._places(name):
                self.series[series][number] = name
        self._ranges = {series: (min(names), max(names)) for series, names in self.series.items()}

    def places(self, name: str) -> list[tuple[Series, int]]:
        """Return each series of several members that holds the name, and the name's number in it."""
        return [(series, number) for series, number in self._places(name) if len(self.series[series]) > 1]

    def nested(self, family: Skeleton) -> dict[Numbers, str]:
        """Return a family's names by the numbers that vary, if several do, as an expert's and its layer's."""
        varying = self._varying[family]
        is_nested = 1 < len(varying) <= len(_WORDS)
        return {tuple(own[at] for at in varying): name for own, name in self._names[family].items() if is_nested}

    def whole_line(self, series: Series) -> Line | None:
        """Return the line through all of a series, if its numbers are evenly spaced."""
        strides = {later - number for number, later in pairwise(sorted(self.series[series]))}
        return Line(series, strides.pop(), self._ranges[series][0]) if len(strides) == 1 else None

    def first_on(self, line: Line) -> int:
        """Return the first n for which the line reaches its series."""
        return max(-((line.start - self._ranges[line.series][0]) // line.stride), 0)

    def along(self, line: Line, first: int) -> Iterator[str | None]:
        """Yield the names on a line from n = `first` on; None where the series has a gap."""
        for number in count(line.start + first * line.stride, line.stride):
            if number > self._ranges[line.series][1]:
                return
            yield self.series[line.series].get(number)

    def pattern(self, name: str, line: Line | None) -> str:
        """Return the name with a word in place of the line's number, or else of each number that varies."""
        if line:
            return self._with(name, {line.series.position: numbers.spelled(line.stride, line.start)})
        varying = self._varying[self.parsed[name][0]]
        return self._with(name, {at: f"{{{word}}}" for at, word in zip(varying, _WORDS, strict=False)})

    def _with(self, name: str, words: Mapping[int, str]) -> str:
        pieces = _pieces(self._sightings[name])
        pieces[1::2] = [words.get(at, number) for at, number in enumerate(pieces[1::2])]
        return "".join(pieces)

    def _places(self, name: str) -> Iterator[tuple[Series, int]]:
        family, own = self.parsed[name]
        return ((Series(family, at, own[:at] + own[at + 1 :]), own[at]) for at in self._varying[family])
