"""Recording an optimizer's steps: each weight before and after, the gradient that it saw, its state and settings."""

from __future__ import annotations

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from . import settings
from .accumulation import norm
from .calls import entries, make_op
from .compiled import Traces, is_compiling
from .naming import own_state
from .outline import Outline
from .recorder import StepRecorder
from .snapshots import put
from .writer import StepWriter, Stored

_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")  # what the known formulas read
_ROLES = {"before": "parameter", "gradient": "gradient", "after": "output"}  # any other is an input

Weight = tuple[nn.Module, str]
Record = dict[str, Stored]  # of one weight, by "before", "gradient" and so on


def optimizers_of(given: Any) -> list[Optimizer]:
    """Return the optimizers that do the work, from inside lists and wrappers such as Accelerate's and Megatron's."""
    several = given if isinstance(given, (list, tuple)) else getattr(given, "chained_optimizers", None)
    if several is not None:
        return list(dict.fromkeys(each for item in several for each in optimizers_of(item)))
    if hasattr(inner := getattr(given, "optimizer", None), "param_groups") and inner is not given:
        return optimizers_of(inner)
    if not isinstance(given, Optimizer):
        raise TypeError(f"optimizer takes a torch.optim.Optimizer or a list of them, not a {type(given).__name__}.")
    return [given]


class UpdateRecorder:
    """Adds an op for each module whose weights a step of an optimizer updates."""

    def __init__(
        self,
        optimizers: list[Optimizer],
        outline: Outline,
        writer: StepWriter,
        recorder: StepRecorder,
        traces: Traces,
        earlier: UpdateRecorder | None,
    ) -> None:
        self._optimizers, self._outline, self._writer, self._recorder = optimizers, outline, writer, recorder
        self._traces = traces
        self._groups: dict[Optimizer, list[dict[str, Any]]] = {}  # their settings, as a step began
        self._computed: dict[Optimizer, set[str]] = earlier._computed if earlier else defaultdict(set)
        self._handles: list[RemovableHandle] = []
        self._depth: Counter[Optimizer] = Counter()  # a subclass's step may call its base's, and both run the hooks
        self._open: dict[Optimizer, dict[Weight, Record]] = {}
        self._done: dict[Weight, list[tuple[Optimizer, Record]]] = defaultdict(list)
        self._counts: Counter[nn.Module] = Counter()
        self._stepped: set[Weight] = set()
        self._norms = {weight: norm(tensor) for each in optimizers for weight, tensor, _ in self._held(each)}
        self.loss_scale: float | None = None
        self.is_bypassed = False  # weights moved, and no hook saw a step
        recorder.gradients.norms, recorder.before_call = {}, self.add_ops

    def hook(self) -> None:
        for optimizer in self._optimizers:
            self._handles.append(optimizer.register_step_pre_hook(lambda *step: self._before(*step)))
            self._handles.append(optimizer.register_step_post_hook(lambda *step: self._after(*step)))

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def add_idle_weights(self) -> None:
        """Record, for each trainable weight that no optimizer stepped, why not."""
        held = {}
        for optimizer in self._optimizers:
            for weight, tensor, _ in self._held(optimizer):
                held[weight] = optimizer
                if weight not in self._stepped and weight in self._norms:
                    self.is_bypassed |= bool(norm(tensor).cpu() != self._norms[weight].cpu())
        if self.is_bypassed or self._traces.count:
            self.is_bypassed = True
            return
        may_be_flat = self.strangers() > 0
        for weight, parameter in self._weights():
            if parameter.requires_grad and weight not in self._stepped and (weight in held or not may_be_flat):
                why = "optimizer.step() was not called" if weight in held else "the optimizer does not hold it"
                self._done[weight].append((held.get(weight, self._optimizers[0]), _idle(why)))

    def strangers(self) -> int:
        """Return how many of the optimizers' tensors are no parameters of the model, as flat shards are not."""
        known = {_master(each) for module in self._outline.names for each in own_state(module).values()}
        return sum(
            each not in known for one in self._optimizers for group in one.param_groups for each in group["params"]
        )

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._traces.skips():
            return None
        self._depth[optimizer] += 1
        if self._depth[optimizer] > 1:
            return None
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._begin(optimizer)

        def then_begin() -> Any:  # the closure computes the gradients
            loss = closure()
            if optimizer not in self._open:
                self._begin(optimizer)
            return loss

        return (
            ((args[0], then_begin, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": then_begin})
        )

    def _begin(self, optimizer: Optimizer) -> None:
        self._recorder.close_backward()
        self._recorder.ops.extend(self._recorder.gradients.take_reduced_ops())
        self.loss_scale = _loss_scale() or self.loss_scale
        self._groups[optimizer] = list(map(settings.of_group, optimizer.param_groups))
        norms, records = self._recorder.gradients.norms or {}, self._open.setdefault(optimizer, {})
        for weight, tensor, _ in self._held(optimizer):
            gradient = tensor.grad if tensor.grad is not None else getattr(tensor, "decoupled_grad", None)
            if gradient is None:
                if tensor.requires_grad:
                    records[weight] = _idle("it had no gradient when the optimizer stepped")
                continue
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # a fused kernel unscales it itself
                gradient = gradient / scale.to(gradient.device)
            state = optimizer.state.get(tensor, {})
            values = {f"state.{key}": state[key] for key in _STATE if isinstance(state.get(key), torch.Tensor)}
            if weight in norms and (whole := float(norms[weight])) > 0:
                values["clipping"] = float(norm(gradient)) / whole * (self.loss_scale or 1)
            values = {"before": tensor, "gradient": gradient, **values}
            records[weight] = {key: put(self._writer, value) for key, value in values.items()}

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if is_compiling():
            return
        self._depth[optimizer] -= 1
        if self._depth[optimizer] > 0:
            return
        records, groups = self._open.pop(optimizer, {}), self._settings(optimizer)
        for weight, tensor, group in self._held(optimizer):
            if record := records.get(weight):
                if "before" in record:
                    text = json.dumps(settings.of_weight(optimizer, groups[id(group)], optimizer.state.get(tensor, {})))
                    record |= {"settings": {"value": text}, "after": put(self._writer, tensor)}
                self._done[weight].append((optimizer, record))
                self._stepped.add(weight)

    def _settings(self, optimizer: Optimizer) -> dict[int, dict[str, Any]]:
        """Return each group's settings after a step, by the group's id, less what any step so far has computed."""
        groups = {id(group): settings.of_group(group) for group in optimizer.param_groups}
        computed = self._computed[optimizer]
        computed.update(*map(settings.computed, self._groups.pop(optimizer, ()), groups.values()))
        return {at: {key: own[key] for key in own if key not in computed} for at, own in groups.items()}

    def add_ops(self) -> None:
        """Add the ops of the steps since the model last ran. Several optimizers may each hold a part of a module."""
        if not self._done:
            return
        done, self._done = self._done, defaultdict(list)
        for turn in range(max(map(len, done.values()), default=0)):
            for module, stem in self._outline.names.items():
                own = {key: done[module, key][turn] for key in sorted(own_state(module)) if done[module, key][turn:]}
                if own:
                    name = f"{stem}.update.{self._counts[module]}"
                    self._counts[module] += 1
                    tensors = [
                        entry
                        for key, (_, record) in own.items()
                        for part, stored in record.items()
                        for entry in entries(f"{name}.{part}", _ROLES.get(part, "input"), {key: stored})
                    ]
                    kind = type(next(iter(own.values()))[0]).__name__
                    self._recorder.ops.append(make_op(name, kind, "update", tensors))

    def _weights(self) -> Iterator[tuple[Weight, torch.Tensor]]:
        for module in self._outline.names:
            yield from (((module, key), tensor) for key, tensor in self._outline.state(module).items())

    def _held(self, optimizer: Optimizer) -> Iterator[tuple[Weight, torch.Tensor, dict[str, Any]]]:
        """Yield each chosen weight that the optimizer holds, with the tensor that it steps and that tensor's group."""
        groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
        for weight, parameter in self._weights():
            if (tensor := _master(parameter)) in groups:
                yield weight, tensor, groups[tensor]


def _master(parameter: torch.Tensor) -> torch.Tensor:
    """Return the float32 copy that Megatron steps in a 16-bit parameter's place, or else the parameter."""
    master = getattr(parameter, "main_param", None)
    return master if isinstance(master, torch.Tensor) and master.shape == parameter.shape else parameter


def _idle(why: str) -> Record:
    return {"settings": {"value": json.dumps({"idle": why})}}


def _loss_scale() -> float | None:
    """Return the scale of the GradScaler that is stepping the optimizer, if one is."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "step" and frame.f_code.co_filename.endswith("grad_scaler.py"):
            return float(frame.f_locals["self"].get_scale())
        frame = frame.f_back
    return None
