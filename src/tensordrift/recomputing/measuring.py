"""A formula bound to a call, and the error that the call's result has against it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensordrift.ops.calls import Call
from tensordrift.ops.computations import Computation, Contraction
from tensordrift.ops.formula import Formula
from tensordrift.recomputing.blocks import add_blocks, rough_blocks, sample_of_blocks
from tensordrift.recomputing.contractions import add_contraction, rough_contraction, sample_of_contraction
from tensordrift.recomputing.precision import Precision
from tensordrift.recomputing.steps import declared_inputs, with_steps
from tensordrift.recomputing.tally import PLAIN, Tally
from tensordrift.tensors import dtypes
from tensordrift.tensors.casts import cast

_SAMPLE = 2048  # elements
_ROUGH = Precision.of("bfloat16")  # any that is worked out in float32
_IN_FLOAT32 = (1e-24, 1e30)  # a sum of squares outside this may have lost terms there


@dataclass(frozen=True)
class Bound:
    formula: Formula
    call: Call
    parts: Sequence[Computation]
    precision: Precision  # that the call's dtypes give it

    @cached_property
    def sample(self) -> "Bound":
        """The computation of a few elements; or itself, if it has no more."""
        part = self.parts[len(self.parts) // 2]
        few = sample_of_contraction(part, _SAMPLE) if isinstance(part, Contraction) else sample_of_blocks(part, _SAMPLE)
        return self if few is part and len(self.parts) == 1 else replace(self, parts=[few])

    @property
    def terms(self) -> int:
        return self.parts[0].terms

    @property
    def is_whole(self) -> bool:
        return all(isinstance(part, Contraction) or not part.is_sample for part in self.parts)

    def measure(self, precision: Precision | None = None, hopeless: float = math.inf) -> Tally:
        """Return the error and the rounding. Most ops round once, and then no plain implementation is worked out.

        Nor is it if the relative error is over `hopeless`.
        """
        found = self.tally(precision or self.precision, is_plain=False)
        return found if found.worst <= PLAIN or found.rel_l2 > hopeless else self.tally(precision or self.precision)

    @np.errstate(all="ignore")
    def rough_error(self) -> float:
        """Return the relative error, worked out quickly and in float32. It is NaN where masks would swamp it."""
        error = size = np.float64(0)
        for part in self.parts:
            pairs = rough_contraction(part, _ROUGH) if isinstance(part, Contraction) else rough_blocks(part, _ROUGH)
            for observed, right in pairs:
                difference = observed - right
                error, size = error + np.vdot(difference, difference), size + np.vdot(right, right)
        return float(np.sqrt(error / size)) if _IN_FLOAT32[0] < size < _IN_FLOAT32[1] else math.nan

    @np.errstate(all="ignore")
    def tally(self, precision: Precision, is_plain: bool = True) -> Tally:
        found = Tally()
        for part in self.parts:
            if isinstance(part, Contraction):
                add_contraction(found, part, precision, is_plain)
            else:
                add_blocks(found, part, precision, is_plain)
        low, high = _IN_FLOAT32
        if precision.wide is np.float32 and not (found.size > low and found.size + found.error + found.plain < high):
            return self.tally(replace(precision, wide=np.float64), is_plain)
        if not math.isfinite(found.error + found.size + found.rounding):
            return Tally(error=math.inf, size=math.nan)
        return found


def bind(formula: Formula, call: Call) -> Bound | None:
    """Return the formula's computation for the call, or None if the shapes or the arguments do not fit it."""
    dtype = call.result.dtype
    if formula.rounds_operands:
        # Under autocast, the operands are rounded to the dtype of the output, and gradients may be widened again.
        held = [
            view.dtype for view in (*call.tensors.values(), call.arriving) if view and dtypes.itemsize(view.dtype) > 1
        ]
        dtype = max(dtype, *held, key=dtypes.round_off)
    with unless_unfit():
        own = call
        if formula.rounds_operands and dtypes.itemsize(dtype) == 2:
            own = call.with_views(lambda view: cast(view, dtype) if view.dtype in ("float32", "float64") else view)
        parts = formula.forward(own)
        if formula.rounds_operands:
            parts = with_steps(parts, declared_inputs(call))
        return Bound(formula, call, parts, Precision.of(dtype))
    return None


def unless_unfit() -> suppress:
    """Return a context that passes over what a formula raises for shapes and arguments that it cannot take."""
    return suppress(ValueError, LookupError, ArithmeticError)
