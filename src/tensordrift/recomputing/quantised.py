"""A layer with a quantised weight: the error that it adds, and whether it seems to round its input too."""

from dataclasses import replace

from tensordrift.recomputing.candidates import candidates
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.measuring import Bound, bind
from tensordrift.recomputing.precision import INT8_BY_TENSOR, WITHIN_INT8
from tensordrift.recomputing.steps import declared_inputs, with_steps
from tensordrift.tensors.grid_finding import recognised
from tensordrift.tensors.quantised import grid_of
from tensordrift.vocabulary import Kind

_WEIGHTS = ("weight", "other", "mat2")
_FITS = 0.01  # the relative error up to which a formula is taken for the golden's
# The finest first, each with the name of its precision.
_INPUTS = {"int8 by token": "int8", "int8 by tensor": INT8_BY_TENSOR, "float8_e4m3fn by token": "float8_e4m3fn"}
_AS_FAR = 0.6, 2  # ratios, at least and at most. Rounding to a grid gives 1.5, and half that with zero points


def added_error(job: OpJob) -> float | None:
    """Return the relative error of the target's result, against the golden's weight applied to the target's input."""
    golden, target = job.golden, next(iter(job.calls.values()))
    if not golden or not (weight := next((name for name in _WEIGHTS if name in golden.tensors), None)):
        return None
    others = {name: view for name, view in target.tensors.items() if name != weight and name in golden.tensors}
    wide = golden._replace(arguments={**golden.arguments, **others}, result=target.result)
    for formula in candidates(golden):
        if (own := bind(formula, golden)) and own.sample.tally(own.precision, is_plain=False).rel_l2 < _FITS:
            bound = bind(formula, wide)
            return bound.tally(bound.precision, is_plain=False).rel_l2 if bound else None
    return None


def rounded_input(bound: Bound) -> tuple[Kind | None, str | None, str] | None:
    """Return a cause that names the grid whose steps give the product's error, beside a quantised weight.

    Quantisers differ too much to be carried out to the bit, so this goes by size. Most products must agree.
    """
    call = bound.call
    weight = next((call.tensors[name] for name in _WEIGHTS if name in call.tensors), None)
    if not (bound.formula.rounds_operands and weight) or call.arriving or declared_inputs(call):
        return None
    for inputs, precision in _INPUTS.items():
        tally = replace(bound, parts=with_steps(bound.parts, inputs)).tally(bound.precision)
        if tally.worst > _AS_FAR[1]:
            continue
        if not (grid_of(weight) or recognised(weight)):
            return None
        if tally.ratio >= _AS_FAR[0]:
            return Kind.PRECISION, f"is as far off as if it rounded its input to {inputs}", precision
        return (None, None, WITHIN_INT8) if precision == "int8" else None
    return None
