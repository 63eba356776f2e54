"""Pairing the parts of two dumps by their step and rank numbers."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tensordrift.errors import InputError
from tensordrift.formats.records import Dump, Part, Trace
from tensordrift.pairing.losses import losses
from tensordrift.pairing.traces import Paired, Pairing, pair_traces

_Place = tuple[int, int, str]  # step, rank, model


@dataclass(frozen=True)
class RankStep:
    """One step of one rank, or of all ranks of a sharded run. A side that lacks it is None."""

    step: int
    rank: int | None
    model: str | None
    target: Part | None
    golden: Part | None
    pairing: Pairing = field(default=pair_traces)
    is_noise: bool = False  # its target is the noise run
    whole_golden: bool = False  # its golden is rebuilt from several ranks
    recomputes: bool = False  # its target's ops are computed again from their inputs
    measures_further: bool = False  # its updates, its logits and its ranks' parts
    logits: tuple[str, ...] = ()  # the patterns that declare them
    is_alone: bool = False  # no golden was given
    reads_unpaired: bool = False  # a tensor with no partner is measured by itself, as it may hold NaN
    may_hold_shards: bool = False  # its target is one of several ranks, and no layout was given
    may_repeat: bool = False  # its parts are folders of msprobe's, whose ops pair by name alone

    @property
    def place(self) -> tuple[int, int | None, str | None]:
        return self.step, self.rank, self.model

    def pair(self, target: Trace, golden: Trace) -> Paired:
        paired = self.pairing(target, golden)
        lost = () if self.is_noise else losses(target, golden, paired)  # noise that is lost is estimated instead
        return replace(paired, problems=[*paired.problems, *lost])


def pair_parts(target: Dump, golden: Dump, steps: Collection[int] = (), ranks: Collection[int] = ()) -> list[RankStep]:
    """Return every part of either dump, in order, with its partner. `steps` and `ranks` choose some, if given."""
    step_axis = _Axis([p.step for p in target.parts], target.one_step, [p.step for p in golden.parts], golden.one_step)
    rank_axis = _Axis([p.rank for p in target.parts], target.one_rank, [p.rank for p in golden.parts], golden.one_rank)
    targets = _by_place((part, part.step or 0, part.rank or 0) for part in target.parts)
    if rank_axis.golden == {None}:  # a single process is the golden of every rank
        every_rank = sorted({rank for _, rank, _ in targets})
        goldens = _by_place((p, step_axis.partner(p.step), rank) for p in golden.parts for rank in every_rank)
    else:
        goldens = _by_place((p, step_axis.partner(p.step), rank_axis.partner(p.rank)) for p in golden.parts)
    places = sorted(targets.keys() | goldens.keys())
    _require("step", steps, [step for step, _, _ in places])
    _require("rank", ranks, [rank for _, rank, _ in places])
    steps, ranks = steps or step_axis.chosen(), ranks or rank_axis.chosen()
    rank_steps = [
        RankStep(step, rank, model or None, targets.get((step, rank, model)), goldens.get((step, rank, model)))
        for step, rank, model in places
        if (not steps or step in steps) and (not ranks or rank in ranks)
    ]
    if not rank_steps:
        raise InputError("Neither dump has the chosen ranks in the chosen steps. Change --step or --rank.")
    return rank_steps


def left_out_by_paths(
    target: Dump, golden: Dump, kept: Sequence[RankStep], steps: Collection[int], ranks: Collection[int]
) -> Iterator[str]:
    """Yield a note on one side's steps or ranks that are left out because the other's path leads into one."""
    for side, dump, other_side, other in (("target", target, "golden", golden), ("golden", golden, "target", target)):
        for axis, is_fixed in ("step", dump.one_step and not steps), ("rank", dump.one_rank and not ranks):
            own, held, used = (
                {getattr(each, axis) for each in some} - {None} for some in (dump.parts, other.parts, kept)
            )
            if is_fixed and own == used != set() and len(held) > 1 and held - used:
                yield (
                    f"The {side}'s path leads into {axis} {number_ranges(own)}, so {axis} {number_ranges(held - used)} "
                    f"of the {other_side} was left out. To compare all, give the folder above."
                )


def absent_ranks(noun: str, ranks: Iterable[int], path: str) -> str:
    """Return the problem of a dump that says that its run had more ranks."""
    return (
        f"The {noun}'s run had rank {number_ranges(ranks)}, and {path} has none of its files. "
        "Copy in every host's dump, or choose others with --rank."
    )


def is_mended(problem: str, ranks: Collection[int]) -> bool:
    """Return whether a stored problem is one of `absent_ranks`, and these ranks include all that it names."""
    found = re.match(r"The \w+'s run had rank ([-\d, ]+), and ", problem)
    spans = [[int(end) for end in span.split("-")] for span in found[1].split(", ")] if found else []
    return bool(spans) and all(rank in ranks for span in spans for rank in range(span[0], span[-1] + 1))


def number_ranges(numbers: Iterable[int]) -> str:
    """Return the numbers as text, such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


class _Axis:
    """The steps, or the ranks, of both sides. A side is *fixed* when its path leads into one of them."""

    def __init__(
        self, target: Sequence[int | None], target_fixed: bool, golden: Sequence[int | None], golden_fixed: bool
    ) -> None:
        self.target, self.golden = set(target), set(golden)
        self._target_fixed, self._golden_fixed = target_fixed, golden_fixed
        unnumbered = {None} in (self.target, self.golden)
        # With one on each side, the user has paired them: by giving both paths, or as one side has no number.
        self._forced = len(self.target) == len(self.golden) == 1 and (unnumbered or (target_fixed and golden_fixed))

    def partner(self, golden: int | None) -> int:
        """Return the target's number for one of the golden's."""
        return (next(iter(self.target)) if self._forced else golden) or 0

    def chosen(self) -> set[int]:
        """Return the one number that a path chose, or none."""
        if self._forced:
            return set()
        numbers = self.target if self._target_fixed else self.golden if self._golden_fixed else set()
        return {number for number in numbers if number is not None}


def _by_place(parts: Iterable[tuple[Part, int, int]]) -> dict[_Place, Part]:
    return {(step, rank, part.model or ""): part for part, step, rank in parts}


def _require(axis: str, wanted: Collection[int], present: Collection[int]) -> None:
    if absent := set(wanted) - set(present):
        raise InputError(f"Neither dump has {axis} {number_ranges(absent)}. They hold {axis} {number_ranges(present)}.")
