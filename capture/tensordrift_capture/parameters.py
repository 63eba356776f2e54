"""The gradients of parameters: as autograd accumulates them, and as they are once a backward pass has ended."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .accumulation import Accumulation, Holders, norm, whole_gradient
from .calls import Call, entries, make_op
from .gradients import backward_pass
from .naming import class_name
from .outline import Outline
from .parallelism import resting_shards
from .snapshots import put
from .writer import Op, StepWriter, Stored

_CARRIED = "it tells whether the gradients had not been zeroed when this pass began"


class ParameterGradients:
    def __init__(
        self, outline: Outline, writer: StepWriter, handles: list[RemovableHandle], accumulation: Accumulation
    ) -> None:
        self._outline, self._writer, self._handles = outline, writer, handles
        self._resting = resting_shards(outline.model)
        self._shards = {
            (module, name): tensor
            for module in (outline.names if self._resting else ())
            for name, tensor in outline.state(module).items()
            if tensor in self._resting
        }
        self._accumulation = accumulation
        self._carried: dict[nn.Module, bool] = {}
        self._owners: dict[torch.Tensor, dict[nn.Module, str]] = {}
        self._counts: Counter[nn.Module] = Counter()
        self._reduced: dict[nn.Module, dict[str, Stored]] = {}
        self._is_awaited = False
        self.pending: dict[nn.Module, dict[str, Stored]] = defaultdict(dict)  # of the latest backward pass
        self.is_data_parallel = bool(self._resting)
        self.norms: dict[tuple[nn.Module, str], torch.Tensor] | None = None  # kept if this is set to a dict

    def watch(self, module: nn.Module) -> None:
        """Hook the module's parameters. Some may have been thawed, initialised or gathered since the last time."""
        for name, tensor in self._outline.state(module).items():
            if tensor.requires_grad and tensor.is_leaf and tensor not in self._resting:
                if tensor not in self._owners:
                    register: Callable[..., RemovableHandle] = tensor.register_post_accumulate_grad_hook
                    self._handles.append(register(self._accumulated))
                    self._handles.append(_before_adding(tensor, self._arriving))
                self._owners.setdefault(tensor, {})[module] = name

    def await_end(self) -> None:
        """Have the running backward pass call us at its end. A pass inside another, as checkpointing runs, does not."""
        if not self._is_awaited and backward_pass() is not None:
            self._is_awaited = True
            self._accumulation.begin_pass(self._holders())
            # DDP and FSDP2 finish reducing in callbacks of their own. One that a callback adds runs after all those.
            _queue(lambda: _queue(self._at_end))

    def due(self, earliest: dict[nn.Module, Call]) -> dict[Call | None, list[nn.Module]]:
        """Return the modules whose gradients are whole at each call; at None, those of modules never called."""
        self._is_awaited = False  # the pass may have raised
        shared: dict[nn.Module, set[nn.Module]] = defaultdict(set)
        for owners in self._owners.values():
            for module in owners:
                shared[module] |= owners.keys()
        due: dict[Call | None, list[nn.Module]] = defaultdict(list)
        for module in filter(self.pending.__contains__, reversed(self._outline.names)):
            users = [earliest[owner] for owner in shared[module] if owner in earliest]
            due[min(users, key=lambda call: call.position, default=None)].append(module)
        return due

    def take_op(self, module: nn.Module, parent: Call | None, source: str | None) -> Op:
        name = f"{self._outline.names[module]}.parameters_grad.{self._counts[module]}"
        self._counts[module] += 1
        tensors = entries(name, "gradient", dict(sorted(self.pending.pop(module).items())))
        if (is_carried := self._carried.pop(module)) or self._counts[module] > 1:  # of a first pass, none means False
            tensors += entries(name, "input", {"carried_over": {"value": is_carried, "skip": _CARRIED}})
        return make_op(
            name, class_name(module), "backward", tensors, parent.name("backward") if parent else None, source
        )

    def take_reduced_ops(self) -> Iterator[Op]:
        """Yield the gradients as data parallelism left them after the latest backward pass."""
        reduced, self._reduced = self._reduced, {}
        for module, gradients in reduced.items():
            stem, count = self._outline.names[module], max(self._counts[module] - 1, 0)
            name = f"{stem}.reduced_grad.{count}"
            yield make_op(name, class_name(module), "update", entries(name, "gradient", gradients))

    def _holders(self) -> Holders:
        return {each: self._shards.get(next(iter(owners.items())), each) for each, owners in self._owners.items()}

    def _arriving(self, parameter: torch.Tensor) -> None:
        self.await_end()
        self._accumulation.before_adding(parameter)

    def _accumulated(self, parameter: Any) -> None:
        self.await_end()
        gradient = parameter.grad
        if (main := getattr(parameter, "main_grad", None)) is not None:
            if not hasattr(parameter, "grad_added_to_main_grad"):
                return  # nothing tells what `.grad` holds, so `main_grad` is read at the end
            # Megatron's fused kernels add to `main_grad`, and hand autograd a dummy. Its own hook adds any other.
            is_dummy = parameter.grad_added_to_main_grad and not getattr(parameter, "zero_out_wgrad", False)
            gradient = main if is_dummy or gradient is None else main + gradient
        if gradient is not None:
            self._store(parameter, gradient)

    def _store(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        is_disturbed = self.is_data_parallel and gradient is parameter.grad
        accumulation, writer = self._accumulation, self._writer
        stored = accumulation.put_own(writer, parameter, gradient) if is_disturbed else put(writer, gradient)
        for module, name in self._owners[parameter].items():
            if name not in self.pending[module]:
                self._carried[module] = self._carried.get(module, False) or parameter in accumulation.carried
            self.pending[module][name] = stored

    def _at_end(self) -> None:
        self._is_awaited = False
        for parameter, owners in self._owners.items():
            is_missed = any(name not in self.pending.get(module, ()) for module, name in owners.items())
            may_be_fused = is_missed and hasattr(parameter, "main_grad")  # such a kernel may bypass autograd
            if may_be_fused and (gradient := whole_gradient(parameter)) is not None and gradient.any():
                self._store(parameter, gradient)
        self._accumulation.end_pass(self._holders() if self.is_data_parallel else {})
        if not self.is_data_parallel and self.norms is None:
            return
        for module in self._outline.names:
            for name, parameter in sorted(self._outline.state(module).items()):
                if parameter.is_leaf and (gradient := whole_gradient(parameter)) is not None:
                    if self.is_data_parallel:
                        self._reduced.setdefault(module, {})[name] = put(self._writer, gradient)
                    if self.norms is not None:
                        self.norms[module, name] = norm(gradient)


def _before_adding(parameter: Any, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
    """Return the handle of a hook that runs just before autograd adds to the parameter's gradient."""
    mark: Callable[..., Any] = unserializable_hook  # or saving the parameter would warn
    handle: RemovableHandle = parameter.register_hook(mark(lambda _: hook(parameter)))
    return handle


def _queue(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
