"""An op's own error: choose its formula, have the golden certify it, and measure the target against it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensordrift.ops import lookup
from tensordrift.ops.calls import Call
from tensordrift.ops.formula import Formula
from tensordrift.ops.onnx import QUANTISER
from tensordrift.recomputing import causes, quantisers, ranks
from tensordrift.recomputing.candidates import by_name, candidates, is_promised
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.measuring import Bound, bind, unless_unfit
from tensordrift.recomputing.precision import TFLOAT32, Precision
from tensordrift.recomputing.quantised import rounded_input
from tensordrift.recomputing.tally import Tally
from tensordrift.tensors.deferred import Deferred
from tensordrift.tensors.gathered import Gathered
from tensordrift.tensors.quantised import grid_of
from tensordrift.tensors.taken import Held
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Basis, Kind

_FITS = 2  # the ratio up to which a formula is the one that an op computes
_FITS_TFLOAT32 = 4  # a device may truncate the factors, which gives 3.4
_FAR_FINER = 100  # times
_OVER = 3  # the ratio from which other formulas and causes are tried
_NEAR = 0.1  # a relative error over which a formula that is in doubt is taken to be the wrong one
_FEW = 16  # elements, which a wrong formula could give by chance in 16 bits
_EIGHT_BITS = ("int8", "float8_e4m3fn")
_SMALL = 1 << 16  # elements: such a tensor is read once, however many formulas are tried
_SCATTERED = 1 << 24  # and such a one, if its rows lie in many places


class OwnError(NamedTuple):
    """The columns of `tensors` that have these names."""

    formula: str
    local_basis: str
    local_rel_l2: float
    local_once: float
    local_rounding: float
    local_gain: float | None
    local_token: float
    local_channel: float
    local_coarse_slice: float | None
    local_rank: int | None
    local_kind: str | None = None
    local_cause: str | None = None
    local_precision: str | None = None


class Measured(NamedTuple):
    bound: Bound
    tally: Tally
    basis: Basis
    rank: int | None = None


def own_error(job: OpJob) -> OwnError | None:
    """Return the measurements of the job's result, or None where no formula is known to be its op's."""
    if lookup.is_a((call := next(iter(job.calls.values()))).type, QUANTISER):
        return _of_quantiser(call)
    if not (found := worst_rank(job)):
        return None
    bound, tally, basis, rank = found
    gain, coarse_slice, cause = None, None, None
    if tally.worst > _FITS:
        # What a coarser working precision would explain, by the unit of its round-off.
        coarse, round_off = bound.tally(Precision.of(TFLOAT32)), Precision.of(TFLOAT32).round_off
        gain = tally.relative(coarse.rounding) / round_off
        coarse_slice = max(coarse.tokens.ratio, coarse.channels.ratio) * round_off
    if tally.worst > _OVER:
        cause = causes.proved(bound, tally, _loaded(job.golden) if job.golden and basis is Basis.GOLDEN else None)
    is_open = not cause or cause.kind is Kind.LOCALISED or cause.precision in _EIGHT_BITS
    if of_input := rounded_input(bound) if tally.worst > _FITS and is_open else None:
        coarse_slice = 0  # each token and channel was held to that grid
    sizes = tally.rel_l2, tally.relative(tally.once), tally.relative(tally.rounding), gain
    slices = tally.tokens.ratio, tally.channels.ratio, coarse_slice
    return OwnError(bound.formula.name, basis, *sizes, *slices, rank, *of_input or cause or ())


def _of_quantiser(call: Call) -> OwnError | None:
    with unless_unfit():
        error, rounding, kind, cause = quantisers.cost(call)
        return OwnError(QUANTISER, Basis.NAME, error, rounding, rounding, None, 0, 0, None, None, kind, cause)
    return None


def worst_rank(job: OpJob) -> Measured | None:
    """Return the measurement of the rank that is furthest off, if every rank has one."""
    certifier, worst = job.golden and _Certifier(_loaded(job.golden), job.result.dtype), None
    for rank, call in job.calls.items():
        target = _loaded(call)
        found = _against(target, certifier, job, rank) if certifier and certifier.serves(target) else _alone(target)
        if found is None or math.isnan(found.tally.size) or found.tally.unexplained:
            return None
        if worst is None or found.tally.worst > worst.tally.worst:
            worst = found._replace(rank=rank)
    return worst


class _Certifier:
    """Tells which formulas give the golden's result from the golden's operands."""

    def __init__(self, call: Call, target_dtype: str) -> None:
        self.call, self._target = call, Precision.of(target_dtype)
        self.named = by_name(call)
        self._known: dict[Formula, tuple[Bound, Basis] | None] = {}  # the ranks of a sharded run ask alike

    def certified(self, formula: Formula) -> tuple[Bound, Basis] | None:
        # A cached method would be a circle of references, which keeps the operands in memory until it is collected.
        if formula not in self._known:
            self._known[formula] = self._certified(formula)
        return self._known[formula]

    def serves(self, target: Call) -> bool:
        """Return whether the target is the same op, with the same plain arguments."""
        return self.call.type == target.type and _settings(self.call) == _settings(target)

    def _certified(self, formula: Formula) -> tuple[Bound, Basis] | None:
        if not (bound := bind(formula, self.call)):
            return None
        own, is_named = bound.precision, formula in self.named
        if own.arithmetic.is_narrow and math.prod(self.call.result.shape) < _FEW and not is_named:
            return None
        # Against a 16-bit target, an error far below its rounding will do, and is quick to show.
        enough = self._target.round_off / _FAR_FINER
        is_far_finer = self._target.arithmetic.is_narrow and own.round_off < enough
        rough = bound.rough_error() if is_far_finer and is_named else math.nan
        if rough < enough:
            return bound, Basis.GOLDEN
        # A result may be nothing but rounding, if its terms cancel. Only a name makes that worth working out.
        hopeless = math.inf if is_named else _NEAR
        if not (sample := bound.sample.measure(hopeless=hopeless)).misfit <= _FITS:
            # The golden may be a GPU's. It leaves room for a slightly different formula, unless that is rounded away.
            may_be_tf32 = formula.rounds_operands and own.dtype == "float32" and sample.rel_l2 < _NEAR
            is_tf32 = may_be_tf32 and bound.tally(Precision.of(TFLOAT32)).misfit <= _FITS_TFLOAT32
            is_enough = self._target.round_off > _FITS_TFLOAT32 * Precision.of(TFLOAT32).round_off
            return (bound, Basis.GOLDEN if is_enough else Basis.NAME) if is_tf32 else None
        # All of it must fit, and not only the sample.
        if is_far_finer and not is_named and bound.sample is not bound:
            rough = bound.rough_error()
        if bound.sample is bound or rough < enough:
            return bound, Basis.GOLDEN
        if sample.rel_l2 < enough and rough > self._target.round_off:
            return None
        return (bound, Basis.GOLDEN) if bound.measure(hopeless=hopeless).misfit <= _FITS else None


def _against(target: Call, certifier: _Certifier, job: OpJob, rank: int | None) -> Measured | None:
    """Return the target against the first certified formula, or against another of them if it fits that."""
    first = None
    for formula in candidates(certifier.call):
        if first and formula.family is not first.bound.formula.family:
            continue
        if not (certified := certifier.certified(formula)) or not (bound := bind(formula, target)):
            continue
        if first and not bound.sample.measure().worst <= _OVER:
            continue
        golden, basis = certified
        found = Measured(bound, bound.measure(), basis if bound.is_whole else Basis.NAME)
        if bound.terms != golden.terms and found.tally.worst > _OVER:
            # The op is cut across its sum, and may add up the other ranks' parts.
            sums = [found._replace(bound=each, tally=each.measure()) for each in ranks.summed(bound, golden, job, rank)]
            if not sums or (found := min(found, *sums, key=lambda each: each.tally.rel_l2)).tally.rel_l2 > _NEAR:
                continue
        if found.tally.worst <= _OVER:
            return found
        # A coarser golden cannot tell its formula from one that is a little different.
        if golden.precision.round_off <= bound.precision.round_off or bound.measure(golden.precision).worst > _OVER:
            first = first or found
            # A guessed epsilon or activation may have a near twin.
            if formula.rounds_operands or certifier.named == [formula]:
                break
    return first


def _alone(target: Call) -> Measured | None:
    """Return the target against what its name promises; or else against the guess that fits best, if any is near."""
    if is_promised(target) and (promised := _bound(by_name(target), target)):
        measured = (Measured(each, each.measure(), Basis.NAME) for each in promised)
        return min(measured, key=lambda each: each.tally.worst)
    nearest: tuple[float, Bound] | None = None
    for formula in candidates(target):
        if bound := bind(formula, target):
            sample = bound.sample.measure(hopeless=_NEAR)
            if sample.rel_l2 <= _NEAR and not sample.unexplained and (nearest is None or sample.worst < nearest[0]):
                nearest = sample.worst, bound
                if sample.worst <= _FITS:
                    break
    if nearest is None or math.prod(target.result.shape) < _FEW:
        return None
    tally = (bound := nearest[1]).measure()
    is_sure = not (bound.formula.has_guessed_number(target) or target.is_reused or target.is_api)
    return Measured(bound, tally, Basis.SHAPES) if tally.worst <= _OVER or (is_sure and tally.rel_l2 <= _NEAR) else None


def _bound(formulas: Sequence[Formula], call: Call) -> list[Bound]:
    return [bound for formula in formulas if (bound := bind(formula, call))]


def _settings(call: Call) -> dict[str, object]:
    return {name: value for name, value in call.arguments.items() if not isinstance(value, View | None)}


def _loaded(call: Call) -> Call:
    def loaded(view: View) -> View:
        if grid_of(view):  # which its values alone would not tell
            return view
        if math.prod(view.shape) <= (_SCATTERED if isinstance(view, Gathered) else _SMALL):
            return Held(view.dtype, view.shape, view.read_all())
        return view.opened if isinstance(view, Deferred) else view

    return call.with_views(loaded)._replace(result=loaded(call.result))
