"""Put a wrong result in the place of a right one, beneath the dumper."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .calls import Call, gradient_slot


@dataclass(frozen=True)
class Fault:
    call: str  # the name of the call's forward record
    gradient_of: str | None
    healthy: Tensor
    wrong: Tensor
    entry: dict[str, Any]  # for pairs.json
    sums: dict[str, float]  # of each call's result without this fault, to tell what lies downstream of it


class Planter:
    """A handler of calls that plants these faults."""

    def __init__(self, faults: list[Fault]) -> None:
        self._faults = {fault.call: fault for fault in faults}
        self._replaced: dict[str, Tensor] = {}

    def __call__(self, call: Call) -> Any:
        fault = self._faults.get(call.name)
        if fault and fault.gradient_of and not call.is_api:
            source = call.operands[fault.gradient_of]
            alias = source.view_as(source)  # whose gradient is this call's share alone
            alias.register_hook(partial(self._replace, fault))
            return call.function(**call.operands | {fault.gradient_of: alias})
        result = call.function(**call.operands)
        if fault and fault.gradient_of:
            slot = gradient_slot(result, call.operands[fault.gradient_of])
            result.grad_fn.register_hook(
                lambda sent, _: (*sent[:slot], self._replace(fault, sent[slot]), *sent[slot + 1 :])
            )
        elif fault:
            result.data.copy_(self._replace(fault, result.detach().clone()))
        return result

    def _replace(self, fault: Fault, healthy: Tensor) -> Tensor:
        self._replaced[fault.call] = healthy  # compared later: msprobe would record a comparison made here
        return fault.wrong

    def check(self) -> None:
        """Raise unless each fault replaced the very result that it was sized against."""
        for name, fault in self._faults.items():
            if name not in self._replaced or not torch.equal(self._replaced[name], fault.healthy):
                raise RuntimeError(f"{name} did not give the result that its fault was sized against.")
