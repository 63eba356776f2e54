"""The gradients of parameters: as autograd accumulates them, and as they are once a backward pass has ended."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .calls import Call, entries, make_op
from .gradients import backward_pass
from .naming import class_name
from .outline import Outline
from .parallelism import resting_shards
from .snapshots import local, put
from .writer import Op, StepWriter, Stored


class ParameterGradients:
    def __init__(self, outline: Outline, writer: StepWriter, handles: list[RemovableHandle]) -> None:
        self._outline, self._writer, self._handles = outline, writer, handles
        self._resting = resting_shards(outline.model)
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
                self._owners.setdefault(tensor, {})[module] = name

    def await_end(self) -> None:
        """Have the running backward pass call us at its end. A pass inside another, as checkpointing runs, does not."""
        if not self._is_awaited and backward_pass() is not None:
            self._is_awaited = True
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
        stored = put(self._writer, gradient)
        for module, name in self._owners[parameter].items():
            self.pending[module][name] = stored

    def _at_end(self) -> None:
        self._is_awaited = False
        for parameter, owners in self._owners.items():
            is_missed = any(name not in self.pending.get(module, ()) for module, name in owners.items())
            may_be_fused = is_missed and hasattr(parameter, "main_grad")  # such a kernel may bypass autograd
            if may_be_fused and (gradient := whole_gradient(parameter)) is not None and gradient.any():
                self._store(parameter, gradient)
        if not self.is_data_parallel and self.norms is None:
            return
        for module in self._outline.names:
            for name, parameter in sorted(self._outline.state(module).items()):
                if parameter.is_leaf and (gradient := whole_gradient(parameter)) is not None:
                    if self.is_data_parallel:
                        self._reduced.setdefault(module, {})[name] = put(self._writer, gradient)
                    if self.norms is not None:
                        self.norms[module, name] = norm(gradient)


def whole_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Return a parameter's gradient between passes, wherever it lies."""
    main: torch.Tensor | None = getattr(parameter, "main_grad", None)
    return main if main is not None and (parameter.grad is None or main.any()) else parameter.grad


def norm(gradient: torch.Tensor) -> torch.Tensor:
    held = local(gradient)
    values = held.coalesce().values() if held.is_sparse else held
    found: torch.Tensor = torch.linalg.vector_norm(
        values.abs(), dtype=torch.promote_types(values.real.dtype, torch.float)
    )
    return found


def _queue(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
