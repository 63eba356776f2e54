"""Placements: what each rank along one axis of a process mesh holds of a tensor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

REDUCTIONS = ("sum", "mean", "max", "min")
_SHARD = re.compile(r"shard (-?\d{1,2})(?: groups ([1-9]\d{0,6})| sections((?: [1-9]\d{0,8}){1,4096}))?( zigzag)?")
_SPELLINGS = "replicate, partial, partial mean, shard 0, shard 0 groups 2, shard 0 sections 8 2 2, shard 1 zigzag"


@dataclass(frozen=True, slots=True)
class Replicate:
    """All of it. The copies must agree."""

    def __str__(self) -> str:
        return "replicate"


@dataclass(frozen=True, slots=True)
class Partial:
    """A term of the full shape."""

    reduction: str = "sum"

    def __str__(self) -> str:
        return "partial" if self.reduction == "sum" else f"partial {self.reduction}"


@dataclass(frozen=True, slots=True)
class Shard:
    """A slice of one dim. If that dim is several runs laid end to end, a slice of each of them."""

    dim: int
    groups: int = 1  # equal runs, as in a fused gate and up projection
    sections: tuple[int, ...] = ()  # or else runs in these proportions, as in fused Q, K and V, or packed sequences
    zigzag: bool = False  # of 2p chunks of a run, rank i holds i and 2p - 1 - i

    @property
    def is_plain(self) -> bool:
        return self == Shard(self.dim)

    def runs(self, length: int) -> list[int]:
        """The lengths of the runs, in a whole dim or in a shard of it."""
        if length % (total := sum(self.sections) or self.groups):
            raise ValueError(f"a length of {length} does not divide as '{self}' says")
        return [length // total * share for share in self.sections or (1,) * self.groups]

    def __str__(self) -> str:
        groups = f" groups {self.groups}" * (self.groups > 1)
        sections = f" sections {' '.join(map(str, self.sections))}" * bool(self.sections)
        return f"shard {self.dim}{groups}{sections}{' zigzag' * self.zigzag}"


Mesh = Mapping[str, int]  # the size of each axis. Ranks fill it in row-major order.
Placement = Replicate | Partial | Shard
# Mesh axes by name. Where several cut one dim, the first cuts the whole and the next cuts each piece.
# Along an axis that is not listed, ranks hold copies.
Layout = tuple[tuple[str, Placement], ...]


class Cut(NamedTuple):
    """One entry of a layout as a dump records it, with the place of the rank that wrote it."""

    axis: str
    placement: Placement
    size: int
    coordinate: int = 0


def parse_placement(text: str) -> Placement:
    """The inverse of `str`. Punctuation is free: `Shard(0, groups=2)` is `shard 0 groups 2`."""
    words = " ".join(re.sub(r"[(),=\[\]]", " ", text.lower()).split())
    if words == "replicate":
        return Replicate()
    if words in ("partial", *(f"partial {reduction}" for reduction in REDUCTIONS)):
        return Partial(*words.split()[1:])
    if found := _SHARD.fullmatch(words):
        return Shard(int(found[1]), int(found[2] or 1), tuple(map(int, (found[3] or "").split())), bool(found[4]))
    raise ValueError(f"{text!r:.80} is not a placement. Write one like these: {_SPELLINGS}")


def spell_layout(layout: Layout) -> str:
    return ", ".join(f"{axis}: {placement}" for axis, placement in layout)
