"""An optimizer's own error: SGD, Adam or AdamW computed again from the target's own weight, gradient and state."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Chunks
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Basis

_FITS = 2  # times its rounding: up to here, a formula is the one that an optimizer computes
_BLOCK = 1 << 15  # elements, so that the many temporaries stay in the cache
_FLOAT32 = dtypes.round_off("float32")
_ROUNDINGS = 4  # on the way from a gradient to its step
_PROMISED = {"Adam": "adam", "AdamW": "adamw", "SGD": "sgd"}
# What a faulty kernel might compute, as changes to the settings.
_SLIPS: dict[str, dict[str, Any]] = {
    "no weight decay was applied, though it is set": {"weight_decay": 0},
    "the weight decay was added to the gradient, as Adam does, and not decoupled as in AdamW": {"decoupled": False},
    "the weight decay was decoupled, as in AdamW, and not added to the gradient": {"decoupled": True},
    "no bias correction was applied": {"corrects": False},
    "epsilon was added under the square root": {"eps_at": "root"},
    "epsilon was added before the bias correction": {"eps_at": "early"},
    "no Nesterov momentum was applied, though it is set": {"nesterov": False},
    "no momentum was applied, though it is set": {"momentum": 0},
}


class Step(NamedTuple):
    """One weight's part in one step of an optimizer."""

    before: View
    after: View
    gradient: View
    state: Mapping[str, View]  # as it was before
    settings: Mapping[str, Any]

    @property
    def views(self) -> list[View]:
        return [self.before, self.after, self.gradient, *self.state.values()]


class OwnUpdateError(NamedTuple):
    """The columns of `tensors` that have these names. The numbers are relative to the update, and not to the weight."""

    formula: str
    local_basis: str
    local_rel_l2: float
    local_rounding: float
    local_cause: str | None


class _Fit(NamedTuple):
    error: float  # L2 norms
    rounding: float
    update: float
    scale: float  # of the real update, against the formula's

    @property
    def holds(self) -> bool:
        return self.error <= _FITS * self.rounding


def own_update_error(target: Step, golden: Step | None) -> OwnUpdateError | None:
    """Return the target against the formula of its class, if torch's; or else against the one that gives the golden."""
    for formula, basis in _formulas(target, golden):
        if fit := _fit(target, {"formula": formula}):
            if not (fit.update and math.isfinite(fit.error + fit.rounding)):
                return None
            cause = None if fit.holds else _cause(target, formula, fit)
            return OwnUpdateError(formula, basis, fit.error / fit.update, fit.rounding / fit.update, cause)
    return None


def _formulas(target: Step, golden: Step | None) -> Iterator[tuple[str, Basis]]:
    module, _, name = str(target.settings.get("class")).rpartition(".")
    if module.startswith("torch.optim.") and name in _PROMISED:
        yield "adamw" if target.settings.get("decoupled_weight_decay") else _PROMISED[name], Basis.NAME
    elif golden and golden.state.keys() <= target.state.keys():
        for formula in ("adamw", "adam", "sgd"):
            if (fit := _fit(golden, {"formula": formula}, most=1)) and fit.holds:
                yield formula, Basis.GOLDEN


def _cause(step: Step, formula: str, fit: _Fit) -> str | None:
    if not fit.scale:
        return "this weight never moved"
    for words, slip in _SLIPS.items():
        if (other := _fit(step, {"formula": formula, **slip})) and other.holds:
            return words
    if (scaled := _fit(step, {"formula": formula, "times": fit.scale})) and scaled.holds:
        return f"its step is {fit.scale:#.3g} times what its settings give"
    return None


def _fit(step: Step, changes: Mapping[str, Any], most: int | None = None) -> _Fit | None:
    """Return how well a formula gives the step, in all its chunks or the first `most`; None if a setting is missing."""
    numbers = {name: value for name, value in step.settings.items() if isinstance(value, int | float)}
    settings, sums = {"decoupled": changes["formula"] == "adamw", **numbers, **changes}, np.zeros(4)
    compute = _sgd if changes["formula"] == "sgd" else _adam
    of_weight = dtypes.round_off(step.after.dtype)
    of_step = _ROUNDINGS * max(_FLOAT32, of_weight, *(dtypes.round_off(view.dtype) for view in step.state.values()))
    chunks = Chunks.of(step.after.shape, _BLOCK)
    try:
        for box, _ in map(chunks.box, range(chunks.count)[:most]):
            before, after, gradient = (_read(view, box) for view in step[:3])
            state = {key: _read(view, box) for key, view in step.state.items()}
            with np.errstate(all="ignore"):
                update, size, of_settings = compute(
                    before, -gradient if settings.get("maximize") else gradient, state, settings
                )
                update = update * settings.get("times", 1)
                rounding = of_weight * np.abs(after) + (of_step + of_settings) * size
                real = after - before
                sums += [*(each @ each for each in (real - update, rounding, update)), real @ update]
    except (KeyError, TypeError, ZeroDivisionError, OverflowError):
        return None
    error, rounding_norm, update_norm = np.sqrt(sums[:3]).tolist()
    return _Fit(error, rounding_norm, update_norm, float(sums[3] / sums[2]) if sums[2] else 0)


def _read(view: View, box: Box) -> Array:
    return np.asarray(view.read(box)).astype(np.float64).ravel()


def _adam(
    weight: Array, gradient: Array, state: dict[str, Array], given: Mapping[str, Any]
) -> tuple[Array, Array, float]:
    """Return the update, the size that it would have if no terms cancelled, and the rounding that its settings add."""
    rate, beta1, beta2, eps, count = (float(given[name]) for name in ("lr", "beta1", "beta2", "eps", "step"))
    decay = given.get("weight_decay", 0) * weight
    first, second = (state[key] if count > 1 else state.get(key, 0.0) for key in ("exp_avg", "exp_avg_sq"))
    added = 0.0 if given["decoupled"] else decay
    size = beta1 * np.abs(first) + (1 - beta1) * (np.abs(gradient) + np.abs(added))
    first, second = (
        beta1 * first + (1 - beta1) * (gradient + added),
        beta2 * second + (1 - beta2) * (gradient + added) ** 2,
    )
    if given.get("amsgrad"):
        second = np.maximum(second, state.get("max_exp_avg_sq", 0.0))
    of_first, of_second = (1 - beta**count if given.get("corrects", True) else 1 for beta in (beta1, beta2))
    if given.get("eps_at") == "root":
        divisor = np.sqrt(second / of_second + eps)
    else:
        divisor = np.sqrt(second / of_second) + eps / (math.sqrt(of_second) if given.get("eps_at") == "early" else 1)
    update = -rate * (first / of_first / divisor + (decay - added))
    # A fused kernel holds beta2 in float32, and 1 - beta2 is then far less exact.
    return update, rate * (size / of_first / divisor + np.abs(decay - added)), _FLOAT32 / (1 - beta2) / 2


def _sgd(
    weight: Array, gradient: Array, state: dict[str, Array], given: Mapping[str, Any]
) -> tuple[Array, Array, float]:
    rate, momentum, decay = float(given["lr"]), float(given["momentum"]), given.get("weight_decay", 0) * weight
    step, size = gradient + decay, np.abs(gradient) + np.abs(decay)
    if momentum:
        buffer = step
        if "momentum_buffer" in state:
            buffer = momentum * state["momentum_buffer"] + (1 - given.get("dampening", 0)) * step
            size = size + momentum * np.abs(state["momentum_buffer"])
        step = step + momentum * buffer if given.get("nesterov") else buffer
    return -rate * step, rate * size, 0.0
