"""Copies: which of them stands for the tensor, and the rows that hold the others against it."""

from collections.abc import Sequence

from tensordrift.formats.records import CrossCheck, Tensor
from tensordrift.pairing.shards.placing import Case
from tensordrift.pairing.shards.probing import EXPLAINED, Probe
from tensordrift.pairing.traces import TensorPair
from tensordrift.tensors.placements import Partial

_AS_NEAR = 1.1  # copies this much further from the golden than the nearest are no worse
_SUM_FITS = 0.25  # of the error of the nearest copy


def rebuilt(case: Case) -> tuple[Tensor, list[TensorPair]]:
    """Return the whole tensor, and a pair for each further copy of a piece of it."""
    sharded, layout, reference = case.target, case.layout, case.reference()
    copies = list(sharded.copies(layout).values())
    if case.doubt or not all(copies) or not (case.fitted or dict(case.fixed).keys() >= sharded.grid.sizes.keys()):
        whole = sharded.whole(layout, expected=reference.shape if reference else None)
        return whole._replace(damage=whole.damage or case.doubt), []
    chosen, unreduced = [ranks[0] for ranks in copies], case.unreduced
    for place, ranks in enumerate(copies):
        if reference and (probe := _if_apart([sharded.pieces[rank] for rank in ranks], reference)):
            swapped = ([*chosen[:place], rank, *chosen[place + 1 :]] for rank in ranks)
            errors = [probe.error(sharded.whole(layout, choice)) for choice in swapped]
            chosen[place] = ranks[_primary([sharded.pieces[rank] for rank in ranks], errors)]
            unreduced = unreduced or _summing_axis(case, probe, min(errors))
    groups = sharded.grid.groups(tuple([axis for axis, _ in layout])).values()
    pairs = [
        _held_against(
            sharded.pieces[rank], sharded.pieces[primary], sharded.lead.name, _check(rank, primary, unreduced)
        )
        for ranks, primary in zip(groups, chosen, strict=True)
        for rank in ranks
        if rank != primary and rank in sharded.pieces
    ]
    return sharded.whole(layout, chosen), pairs


def _held_against(copy: Tensor, primary: Tensor, name: str, check: CrossCheck) -> TensorPair:
    return copy._replace(name=name, check=check, cuts=None), primary._replace(name=name)


def _check(rank: int, primary: int, unreduced: str | None) -> CrossCheck:
    if unreduced:
        return CrossCheck(
            "missing_reduction", f"the ranks along {unreduced} hold terms of it that no all-reduce has added"
        )
    return CrossCheck("replica_drift", f"rank {rank}'s copy differs from rank {primary}'s", rank)


def _if_apart(copies: Sequence[Tensor], reference: Tensor) -> Probe | None:
    """Return a probe of the golden that can tell the copies apart, or None if they look alike."""
    first, *others = copies
    if first.statistics and all(other.statistics == first.statistics for other in others):
        return None
    sample = Probe(first)
    if any(sample.error(other) for other in others):
        return Probe(reference)
    return Probe(reference, thorough=True) if first.statistics and others else None


def _primary(copies: Sequence[Tensor], errors: Sequence[float]) -> int:
    """Return the copy that is nearest to the golden; where noise hides that, the one that most others equal."""
    near = [at for at, error in enumerate(errors) if error <= _AS_NEAR * min(errors)]

    def equals(at: int) -> int:
        probe = Probe(copies[at])
        return sum(probe.error(other) == 0 for other in copies)

    # One bad rank cannot be two of three.
    return min(sorted(near, key=errors.__getitem__)[:3], key=lambda at: (-equals(at), errors[at]))


def _summing_axis(case: Case, probe: Probe, error: float) -> str | None:
    """Return the axis along which the copies add up to the golden."""
    for axis in case.target.grid.sizes if error > EXPLAINED else ():
        if axis not in dict(case.layout):
            total = case.target.whole((*case.layout, (axis, Partial())))
            if total.view and probe.error(total) < _SUM_FITS * error:
                return axis
    return None
