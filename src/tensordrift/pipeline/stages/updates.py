"""Jobs for updates: each weight's change in a step, against the golden's change and the optimizer's formula."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensordrift.formats.records import Tensor, Trace
from tensordrift.metrics.updates import Change, update_error
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.traces import Paired, TensorPair
from tensordrift.pairing.weights import part_of, weight_of
from tensordrift.recomputing.optimizers import Step, own_update_error
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import squeezed
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Phase, Role

_COARSEST = dtypes.round_off("bfloat16")  # a coarser weight is a quantised copy, and no optimizer steps it


class UpdateJob(NamedTuple):
    row: int
    changes: tuple[Change, Change] | None  # the target's and the golden's
    steps: tuple[Step, Step | None] | None = None  # of a recorded optimizer
    from_step: int | None = None  # where there is none
    gradients: tuple[View, View] | None = None  # that made the changes

    @property
    def bytes(self) -> int:
        views = [view for change in (*(self.changes or ()), self.gradients or ()) for view in change]
        return sum(view.nbytes for view in (*views, *(self.steps[0].views if self.steps else ())))

    def measure(self) -> dict[str, Any]:
        of_change = self.changes and update_error(*self.changes, self.gradients)
        errors = of_change, self.steps and own_update_error(*self.steps)
        columns = {name: value for each in errors if each for name, value in each._asdict().items()}
        return columns | {"update_from": self.from_step}


class _Weights(NamedTuple):
    """What one rank-step gives."""

    series: tuple[object, ...]  # the same in each of its steps
    step: int
    seen: dict[str, tuple[int, View, View]]  # each weight's first row, with the target's and the golden's values
    jobs: list[UpdateJob]  # of its recorded optimizer
    gradients: dict[str, tuple[View, View]]  # each weight's last


def plan_updates(rank_step: RankStep, plan: Plan, paired: Paired, target: Trace) -> None:
    """Save a rank-step's weights, if it has any, and the jobs for its optimizer's steps."""
    seen: dict[str, tuple[int, View, View]] = {}
    jobs, first_row = list[UpdateJob](), 0
    for op in paired.ops:
        if op.target and op.target.phase is Phase.UPDATE:
            jobs += _of_optimizer(op.tensors, first_row, rank_step.recomputes)
        elif op.target and not op.target.is_function:
            for row, (ours, theirs) in enumerate(op.tensors, first_row):
                is_weight = ours and (ours.role is Role.PARAMETER or ours.name in target.weights)
                if is_weight and ours and not ours.check and (views := _views(ours, theirs)):
                    seen.setdefault(weight_of(ours.name) if op.target.type else ours.name, (row, *views))
        first_row += len(op.tensors)
    if seen or jobs:
        gradients = {
            weight_of(ours.name): views
            for op in paired.ops
            for ours, theirs in op.tensors
            if ours and ours.role is Role.GRADIENT and not ours.check and (views := _views(ours, theirs))
        }
        series = rank_step.is_noise, rank_step.rank, rank_step.model
        scratch.save(
            plan.file("weights"),
            _Weights(series, rank_step.step, seen, sorted(jobs, key=lambda job: job.row), gradients),
        )


def update_jobs(plans: Sequence[Plan]) -> Iterator[tuple[Plan, list[UpdateJob]]]:
    """Yield each plan with its jobs. Only the latest step's weights of each rank are held."""
    latest: dict[tuple[object, ...], _Weights] = {}
    for plan in plans:
        if not plan.file("weights").exists():
            yield plan, []
            continue
        weights: _Weights = scratch.load(plan.file("weights"))
        yield plan, [*(_between(latest[weights.series], weights) if weights.series in latest else ()), *weights.jobs]
        latest[weights.series] = weights


def _between(earlier: _Weights, later: _Weights) -> Iterator[UpdateJob]:
    for name, (row, ours, theirs) in later.seen.items() if earlier.step < later.step else ():
        _, our_last, their_last = earlier.seen.get(name, (row, ours, theirs))
        if (our_last, their_last) != (ours, theirs) and our_last.shape == ours.shape:  # a frozen one is stored once
            changes = Change(our_last, ours), Change(their_last, theirs)
            yield UpdateJob(row, changes, None, earlier.step, _fitting(earlier.gradients.get(weight_of(name)), changes))


def _of_optimizer(tensors: Sequence[TensorPair], first_row: int, recomputes: bool) -> Iterator[UpdateJob]:
    weights: dict[str, dict[str | None, TensorPair]] = defaultdict(dict)
    rows = {}
    for row, (ours, theirs) in enumerate(tensors, first_row):
        if (tensor := ours or theirs) and not (tensor.check or tensor.is_unwanted):
            # Partners have the same slot, whatever their modules are called.
            name, part = weight_of(f"op.update.0.{tensor.slot}"), part_of(f"op.update.0.{tensor.slot}")
            weights[name][part], rows[name, part] = (ours, theirs), row
    for name, parts in weights.items():
        before, after, gradients = (_views(*parts.get(part, (None, None))) for part in ("before", "after", "gradient"))
        changes = (Change(before[0], after[0]), Change(before[1], after[1])) if before and after else None
        step = _step(parts, 0) if recomputes else None
        if changes or step:
            yield UpdateJob(
                rows[name, "after"], changes, step and (step, _step(parts, 1)), None, _fitting(gradients, changes)
            )


def _fitting(gradients: tuple[View, View] | None, changes: tuple[Change, Change] | None) -> tuple[View, View] | None:
    return gradients if gradients and changes and gradients[0].shape == changes[0].after.shape else None


def _step(parts: Mapping[str | None, TensorPair], side: int) -> Step | None:
    own = {part or "": tensor for part, pair in parts.items() if (tensor := pair[side])}
    views = {part: tensor.view for part, tensor in own.items() if tensor.view and dtypes.round_off(tensor.view.dtype)}
    if len({view.shape for view in views.values()}) != 1 or any(
        t.damage or "complex" in (t.dtype or "") for t in own.values()
    ):
        return None
    state = {part.removeprefix("state."): view for part, view in views.items() if part.startswith("state.")}
    with suppress(KeyError, ValueError, TypeError):
        settings: dict[str, Any] = {**json.loads(own["settings"].scalar or "")}
        return Step(views["before"], views["after"], views["gradient"], state, settings)
    return None


def _views(ours: Tensor | None, theirs: Tensor | None) -> tuple[View, View] | None:
    """Return both sides' values of a trainable weight, in one shape."""
    if not (ours and theirs and ours.view and theirs.view) or ours.skip or theirs.skip:
        return None
    views = ours.view, theirs.view
    if not all(0 < dtypes.round_off(view.dtype) <= _COARSEST and "complex" not in view.dtype for view in views):
        return None
    if squeezed(views[0].shape) != squeezed(views[1].shape) or not math.prod(views[0].shape):
        return None
    return views[0], reshape(views[1], views[0].shape)
