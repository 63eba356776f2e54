"""The place of a fault: one result of one call, which can be computed again rightly, wrongly or in float64."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .calls import Call
from .catalogue import Run
from .running import autocast, device


class _StayWide(TorchDispatchMode):
    """Keeps float64 where an op casts to float32 itself, as most RMS norms do."""

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("dtype") in (torch.float32, torch.bfloat16, torch.float16):
            kwargs["dtype"] = torch.float64
        return op(*args, **kwargs)


@dataclass
class Site:
    run: Run
    call: Call
    gradient_of: str | None  # "input" or "weight" for a fault in backward

    def again(self, kernels: AbstractContextManager[object] | None = None, **changed: Any) -> Tensor:
        """Return the result with these operands changed. `gradient` replaces the gradient that arrives."""
        gradient = changed.pop("gradient", self.call.gradient)
        operands = self.call.operands | changed
        if self.gradient_of is None:
            with autocast(self.run), kernels or device(self.run):
                return self.call.function(**operands).detach()
        source = operands[self.gradient_of] = operands[self.gradient_of].detach().requires_grad_()
        with autocast(self.run), kernels if isinstance(kernels, _StayWide) else device(self.run):
            result = self.call.function(**operands)
        with kernels or device(self.run):
            return torch.autograd.grad(result, source, gradient)[0]

    @cached_property
    def healthy(self) -> Tensor:
        return self.again() if self.gradient_of else self.call.result

    @cached_property
    def exact(self) -> Tensor:
        given = {**self.call.operands, "gradient": self.call.gradient}
        wide = {name: it.double() for name, it in given.items() if isinstance(it, Tensor) and it.is_floating_point()}
        return self.again(_StayWide(), **wide)

    @cached_property
    def own(self) -> float:
        """The healthy result's L2 error, but at least that of one rounding: sqrt(sum(ulp² / 12))."""
        limits = torch.finfo(self.healthy.dtype)
        ulp = self.exact.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
        return max((self.healthy - self.exact).norm().item(), ulp.norm().item() / 12**0.5)

    def times_own(self, result: Tensor) -> float:
        return (result - self.exact).norm().item() / self.own

    @property
    def accepted_ops(self) -> list[str]:
        """The faulty op, then at mix the leaf module around it."""
        names = [self.call.name, *([self.call.leaf] if self.call.leaf and self.run.level == "mix" else [])]
        return [name.replace(".forward", f".{self._record(name)}") for name in names]

    def _record(self, name: str) -> str:
        if self.gradient_of == "weight" and name.startswith("Module."):
            return "parameters_grad"
        return "backward" if self.gradient_of else "forward"
