"""Adding up an op's own error and its rounding: over the whole, by token and by channel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensordrift.tensors.views import Array

# The rounding that counts is one of the output, or that of a plain implementation over this, if that is more.
# So a healthy ratio is at most 1.5, whichever way the op is written.
PLAIN = 1.5
SLICE = 3  # how many times the ratio of the whole one token or channel may have, by chance
_STANDS_OUT = 4  # the ratio from which a token or a channel is called off
_SMALL_SLICE = 0.01  # of the median's variance: a slice that is nearly zero is held to this
_CHANCE = 4  # the variance of few elements counts for more: 1 + this over their number


class Slices(NamedTuple):
    """Sums of squares, with an item for each token, or for each channel, of a block."""

    error: Array
    once: Array  # of one rounding of the output
    plain: Array | None  # of the roundings of a plain implementation, if they were worked out
    length: int  # elements in each
    place: Callable[[int], int]  # gives an item's place in the whole tensor


@dataclass
class Worst:
    """The worst token or channel, and what is left without those that stand out."""

    ratio: float = 0
    index: int = 0
    count: int = 0
    off: int = 0
    rest_error: float = 0
    rest_rounding: float = 0

    def add(self, slices: Slices) -> None:
        rounding = slices.once if slices.plain is None else np.maximum(slices.once, slices.plain / PLAIN**2)
        middle = len(rounding) // 2
        least = _SMALL_SLICE * (np.partition(rounding, middle)[middle] or rounding.max())
        by_chance = 1 + _CHANCE / slices.length
        squares = np.where(slices.error > 0, slices.error / (by_chance * np.maximum(rounding, least)), 0)
        at, quiet = int(squares.argmax()), squares < _STANDS_OUT**2
        if (ratio := math.sqrt(squares[at])) > self.ratio:
            self.ratio, self.index = ratio, slices.place(at) if ratio >= _STANDS_OUT else 0
        self.count += len(quiet)
        self.off += len(quiet) - int(np.count_nonzero(quiet))
        self.rest_error += float(slices.error @ quiet)
        self.rest_rounding += float(rounding @ quiet)


@dataclass
class Tally:
    """Sums of squares over a whole result."""

    error: float = 0
    size: float = 0  # of the right result
    once: float = 0
    plain: float = 0
    concentration: float = 0  # the sum of the elements' `plain`, squared
    unexplained: int = 0  # finite elements for which the formula gives NaN or Inf. No sum has them
    tokens: Worst = field(default_factory=Worst)
    channels: Worst = field(default_factory=Worst)

    def add(self, error: float, size: float, tokens: Slices, channels: Slices) -> None:
        self.error += error
        self.size += size
        self.once += float(tokens.once.sum())
        if tokens.plain is not None and channels.plain is not None and (plain := float(tokens.plain.sum())):
            self.plain += plain
            shares = (float(np.square(each / plain).sum()) for each in (tokens.plain, channels.plain))
            self.concentration += math.prod(shares) * plain * plain
        self.tokens.add(tokens)
        self.channels.add(channels)

    @property
    def rounding(self) -> float:
        chance = _CHANCE * self.concentration / self.plain if self.plain else 0
        return max(self.once, (self.plain + chance) / PLAIN**2)

    @property
    def ratio(self) -> float:
        """The error over the rounding."""
        return self.relative(self.error, self.rounding)

    @property
    def worst(self) -> float:
        """The ratio, or that of a token or a channel which is still further over its limit."""
        return max(self.ratio, self.tokens.ratio / SLICE, self.channels.ratio / SLICE)

    @property
    def misfit(self) -> float:
        """How badly the formula fits: the worst ratio, if it explains every finite element."""
        return math.inf if self.unexplained else self.worst

    @property
    def rel_l2(self) -> float:
        return self.relative(self.error)

    def relative(self, squares: float, to: float | None = None) -> float:
        """Return the root of a sum of squares over another: by default, over the right result's."""
        against = self.size if to is None else to
        return math.sqrt(squares / against) if against else math.inf if squares else 0.0
