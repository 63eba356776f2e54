"""The error that a quantised layer adds."""

from dataclasses import replace

from tensordrift.recomputing.candidates import candidates
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.measuring import bind

_WEIGHTS = ("weight", "other", "mat2")
_FITS = 0.01  # the relative error up to which a formula is taken for the golden's


def added_error(job: OpJob) -> float | None:
    """Return the relative error of the target's result, against the golden's weight applied to the target's input."""
    golden, target = job.golden, next(iter(job.calls.values()))
    if not golden or not (weight := next((name for name in _WEIGHTS if name in golden.tensors), None)):
        return None
    others = {name: view for name, view in target.tensors.items() if name != weight and name in golden.tensors}
    wide = replace(golden, arguments={**golden.arguments, **others}, result=target.result)
    for formula in candidates(golden):
        if (own := bind(formula, golden)) and own.sample.tally(own.precision, is_plain=False).rel_l2 < _FITS:
            bound = bind(formula, wide)
            return bound.tally(bound.precision, is_plain=False).rel_l2 if bound else None
    return None
