"""Naming the cause of an op's own error. One is stated only if it brings the error back to rounding."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensordrift.ops.calls import Call
from tensordrift.ops.computations import Contraction
from tensordrift.ops.formula import Formula
from tensordrift.recomputing import roundings
from tensordrift.recomputing.blocks import evaluate
from tensordrift.recomputing.candidates import neighbours
from tensordrift.recomputing.contractions import as_matrices
from tensordrift.recomputing.measuring import Bound, bind
from tensordrift.recomputing.precision import TFLOAT32
from tensordrift.recomputing.tally import PLAIN, Tally
from tensordrift.tensors.views import Array
from tensordrift.vocabulary import Kind

_SHOWS = 2.5  # the ratio that a sample must have, to tell anything of the error
_NEAR_MISS = 0.01  # a relative error
_CLEARLY = 0.8  # a later cause must leave less than this share of what an earlier one leaves
_TYPICAL = 3  # times
_MOST_OFF = 1 / 4  # of the tokens or channels, in a fault that is localised
_FEW = 16  # elements, which any scale or offset could fit
_TILES = (8, 16, 32, 64, 128)  # lengths by which kernels cut a sum


class Cause(NamedTuple):
    kind: Kind
    words: str
    precision: str | None = None  # that its operands are rounded to


class _Trial(NamedTuple):
    error: float  # the sum of squares that it leaves of the sample's
    cause: Cause
    bound: Bound | None = None  # which all of the result must fit too


@np.errstate(all="ignore")
def proved(bound: Bound, tally: Tally, golden: Call | None) -> Cause | None:
    """Return what the op does in the place of its formula, or where it is off."""
    best = None
    if (sample := bound.sample.measure()).ratio > _SHOWS:
        most = PLAIN**2 * sample.rounding
        # No other cause could mimic the rounding of each operand, so the first that fits will do.
        best = next((trial for trial in _of_operands(bound, sample) if trial.error <= most), None)
        for trial in () if best else (*_of_formulas(bound, golden, sample), *_of_values(bound.sample)):
            if trial.error <= most and (best is None or trial.error < _CLEARLY * best.error):
                best = trial
    if best and (best.bound.measure().misfit <= 2 * PLAIN if best.bound else _is_typical(sample, tally, best.cause)):
        return best.cause
    return _localised(bound, tally)


def _is_typical(sample: Tally, whole: Tally, cause: Cause) -> bool:
    """Return whether the whole is as far off as the sample, so that what explains the one may explain the other."""
    if cause.kind is Kind.SCALED:
        return math.isclose(sample.rel_l2, whole.rel_l2, rel_tol=0.15) and whole.worst <= whole.ratio
    return 1 / _TYPICAL < sample.ratio / whole.ratio < _TYPICAL


def _tried(formula: Formula, call: Call, cause: Cause) -> Iterator[_Trial]:
    if bound := bind(formula, call):
        yield _Trial(_sample_error(bound), cause, bound)


def _sample_error(bound: Bound | None) -> float:
    found = bound and bound.sample.tally(bound.precision, is_plain=False)
    return found.error if found and not found.unexplained else math.inf


def _of_formulas(bound: Bound, golden: Call | None, sample: Tally) -> Iterator[_Trial]:
    formula, call = bound.formula, bound.call
    # Another transpose or stride is never a near miss.
    if sample.rel_l2 > _NEAR_MISS or not formula.rounds_operands or formula.has_guessed_number(call):
        others = neighbours(formula, call)
        right = _best_fit([formula, *others], golden) if golden else formula
        for other in (each for each in others if each != right):
            cause = Cause(*other.against(right, "the golden" if golden else "its name promises"))
            yield from _tried(other, call, cause)
    for name in call.tensors:
        without = call._replace(arguments={**call.arguments, name: None})
        yield from _tried(formula, without, Cause(Kind.FORMULA, f"leaves out its {name}"))


def _best_fit(formulas: list[Formula], golden: Call) -> Formula:
    """Return the formula that fits the golden best. Several epsilons may fit it well enough to be certified."""
    errors = [_sample_error(bind(formula, golden)) for formula in formulas]
    return next(formula for formula, error in zip(formulas, errors, strict=True) if error * _CLEARLY <= min(errors))


def _of_operands(bound: Bound, sample: Tally) -> Iterator[_Trial]:
    for call, words, precision in roundings.of_operands(bound, sample.rel_l2):
        for trial in _tried(bound.formula, call, Cause(Kind.PRECISION, words, precision)):
            # TF32 excuses no more for being proved, and a run may have it in every product.
            yield trial._replace(bound=None) if TFLOAT32 in precision else trial


def _of_values(sample: Bound) -> Iterator[_Trial]:
    """Yield the causes that need the right values themselves."""
    [work] = sample.parts
    if isinstance(work, Contraction):
        left, right, bias, observed = as_matrices(work)
        expected = left @ right + bias
    else:
        blocks = list(evaluate(work, replace(sample.precision, wide=np.float64), is_plain=False))
        observed = np.concatenate([values.ravel() for _, values, _, _ in blocks])
        expected = np.concatenate([values.ravel() for _, _, values, _ in blocks])
        kept = np.isfinite(observed - expected)
        observed, expected = observed[kept], expected[kept]
    if observed.size < _FEW or not observed.any():
        return

    def trial(left_over: Array, kind: Kind, words: str) -> _Trial:
        return _Trial(float(np.square(left_over).sum()), Cause(kind, words))

    if isinstance(work, Contraction):
        counts = dict.fromkeys([1, *(work.terms % tile or tile for tile in _TILES)])
        for count in (count for count in counts if count < work.terms):
            lost = left[..., -count:] @ right[:, -count:]
            words = "leaves out the last term" if count == 1 else f"leaves out the last {count} terms"
            yield trial(observed - expected + lost, Kind.FORMULA, f"{words} of each sum")
        if dtype := roundings.accumulator(left, right, bias, observed):
            yield _Trial(0, Cause(Kind.PRECISION, f"sums in {dtype}"))
    scale, offset = (
        float(np.sum(observed * expected) / np.sum(expected * expected)),
        float(np.mean(observed - expected)),
    )
    if scale and math.isfinite(scale) and scale != 1:
        digits = max(3, 2 - math.floor(math.log10(abs(scale - 1))))
        words = f"scaled by {scale:#.{digits}g}".rstrip(".")
        yield trial(observed - scale * expected, Kind.SCALED, words)
    yield trial(observed - expected - offset, Kind.OFFSET, f"offset by {offset:.3g}")
    for left_over, words in roundings.of_result(observed, expected, sample.precision):
        yield trial(left_over, Kind.PRECISION, words)


def _localised(bound: Bound, tally: Tally) -> Cause | None:
    found = []
    for word, worst in ("channel", tally.channels), ("token", tally.tokens):
        if 0 < worst.off <= _MOST_OFF * worst.count and tally.relative(worst.rest_error, worst.rest_rounding) <= 2:
            [work, *others] = bound.parts
            is_numbered = not others and (
                isinstance(work, Contraction) or work.observed.shape == bound.call.result.shape
            )
            words = f"only a few {word}s are off" + f", most of all {word} {worst.index}" * is_numbered
            found.append((worst.off / worst.count, Cause(Kind.LOCALISED, words)))
    return min(found)[1] if found else None
