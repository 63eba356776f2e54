"""What a gradient keeps of earlier backward passes, and a rank's own share of it under data parallelism.

A reduction disturbs `.grad`: DDP puts the ranks' mean there, and FSDP2 begins it anew. So that every layout records
the same thing, the sum of a rank's own passes is rebuilt from what was stored.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .snapshots import get, local, put
from .writer import StepWriter, Stored

Holders = Mapping[torch.Tensor, torch.Tensor]  # for each parameter, the one that holds its gradient between passes


class Accumulation:
    """Follows the gradients from pass to pass, and from step to step."""

    def __init__(self) -> None:
        self._left: dict[torch.Tensor, float | None] = {}  # the norms after the last pass, under data parallelism
        self._own: dict[torch.Tensor, tuple[Stored, float]] = {}  # and by how much each has been scaled since
        self._before: dict[torch.Tensor, torch.Tensor] = {}
        self.carried: set[torch.Tensor] = set()  # the parameters whose gradients did not begin this pass at zero

    def begin_pass(self, holders: Holders) -> None:
        held = _norms(holders)
        known = {each: left for each, left in self._left.items() if left and each in held}
        of_all = sum(held[each] or 0 for each in known) / sum(known.values()) if known else 1
        for each in held.keys() & self._own.keys():
            stored, factor = self._own.pop(each)
            if factor := factor * _kept(self._left.get(each), held[each], of_all):
                self._own[each] = stored, factor
        self.carried = {each for each in held if held[each] or each in self._own}

    def before_adding(self, parameter: torch.Tensor) -> None:
        if parameter in self._left and parameter.grad is not None:
            self._before[parameter] = _wide(parameter.grad)

    def put_own(self, writer: StepWriter, parameter: torch.Tensor, gradient: torch.Tensor) -> Stored:
        """Return the stored sum of this rank's own passes. `gradient` is what autograd has just added to."""
        others = self._before.pop(parameter, None)
        if parameter in self._own:
            earlier, factor = self._own[parameter]
            own = factor * _wide(get(writer, earlier, local(gradient)))
            others = -own if others is None else others - own
        total = gradient if others is None else (_wide(gradient) - others).to(gradient.dtype)
        if stored := put(writer, total, placed_as=gradient):
            self._own[parameter] = {"step": writer.step, **stored}, 1
        return stored

    def end_pass(self, holders: Holders) -> None:
        self._before.clear()
        for each, left in _norms(holders).items():
            self._left[each], holder = left, holders[each]
            if left is None and (holder is each or getattr(holder, "_post_accumulate_grad_hooks", None)):
                self._own.pop(each, None)  # an optimizer that steps in a hook has used it up


def whole_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Return a parameter's gradient between passes, wherever it lies."""
    main: torch.Tensor | None = getattr(parameter, "main_grad", None)
    return main if main is not None and (parameter.grad is None or main.any()) else parameter.grad


def norm(gradient: torch.Tensor) -> torch.Tensor:
    held = local(gradient)
    values = held.coalesce().values() if held.is_sparse else held.to_dense()
    values = values.float() if values.element_size() == 1 else values
    found: torch.Tensor = torch.linalg.vector_norm(
        values.abs(), dtype=torch.promote_types(values.real.dtype, torch.float)
    )
    return found


def _norms(holders: Holders) -> dict[torch.Tensor, float | None]:
    gradients = {each: whole_gradient(holder) for each, holder in holders.items()}
    return {
        each: None if gradient is None or gradient.is_meta else float(norm(gradient))
        for each, gradient in gradients.items()
    }


def _kept(left: float | None, held: float | None, of_all: float) -> float:
    """Return the factor by which a gradient was scaled between two passes, from its norms: 0 if it was zeroed."""
    if left is None:  # FSDP2 has not reduced it yet, and keeps it where zero_grad does not reach
        return 1
    if held is None or (left and not held):
        return 0
    return held / left if left else of_all  # a shard may be empty


def _wide(gradient: torch.Tensor) -> torch.Tensor:
    """Return a dense copy on the CPU, of at least 32 bits."""
    return local(gradient).to_dense().to("cpu", torch.promote_types(gradient.dtype, torch.float), copy=True)
