"""Plant a fault in a model, beneath the dumper: the faulty run makes the same recorded calls as a healthy one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .faults import Call
from .runs import Fault

_FAMILIES = {"Functional": functional, "Torch": torch}


class Site:
    """The place of a fault. Unless `faulty`, it only observes. Make it before msprobe wraps torch's functions."""

    def __init__(self, model: nn.Module, fault: Fault, *, faulty: bool) -> None:
        self.module = model.get_submodule(fault.path)
        self.api_number: int | None = None  # which of the step's calls of `fault.api` is the module's first
        self._fault, self._faulty = fault, faulty
        self._due = self._entered = False
        self._api_calls = 0
        self._observed: dict[str, Tensor] | None = None
        self.module.forward = self._wrap_forward(self.module.forward)
        if fault.api:
            family, name = fault.api.split(".")
            setattr(_FAMILIES[family], name, self._wrap_api(getattr(_FAMILIES[family], name)))

    def begin_step(self, step: int) -> None:
        self._api_calls = 0
        self._due = step >= self._fault.step
        if self._faulty and step == self._fault.step:
            self._fault.defect.state(self.module, self._fault.size)

    def observe(self) -> dict[str, Tensor]:
        """A dict that fills with the site's results, under "api" and the names of the module's records."""
        self._observed = {}
        if self._fault.defect.record == "parameters_grad":
            self.module.weight.register_post_accumulate_grad_hook(lambda it: self._note("parameters_grad", it.grad))
        return self._observed

    def _note(self, key: str, result: Any) -> None:
        if self._observed is not None and self._due and key not in self._observed:
            self._observed[key] = (result if isinstance(result, Tensor) else result[0]).detach().clone()

    def _make(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(function, args, kwargs, self.module)
        return self._fault.defect.call(call, self._fault.size) if self._faulty and self._due else call()

    def _wrap_forward(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._observed is not None and self._fault.defect.record == "backward":
                args = (args[0].view_as(args[0]), *args[1:])
                args[0].register_hook(lambda gradient: self._note("backward", gradient))
            self._entered = True
            result = forward(*args, **kwargs) if self._fault.api else self._make(forward, args, kwargs)
            self._entered = False
            self._note("forward", result)
            return result

        return wrapped

    def _wrap_api(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._api_calls += 1
            if not self._entered:
                return function(*args, **kwargs)
            self._entered = False
            if self.api_number is None and self._due:
                self.api_number = self._api_calls - 1
            result = self._make(function, args, kwargs)
            self._note("api", result)
            return result

        return wrapped
