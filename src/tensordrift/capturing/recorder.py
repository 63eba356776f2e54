"""Hook a model for one step, and turn its module calls and their gradients into the manifest's ops."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tensordrift.capturing.gradients import CallStart, GradientWatch, backward_pass
from tensordrift.capturing.naming import (
    Leaves,
    attributes,
    calling_line,
    input_leaves,
    module_names,
    output_leaves,
    own_state,
)
from tensordrift.capturing.writer import Op, StepWriter, Stored


@dataclass(eq=False, slots=True)
class _Call:
    module: nn.Module
    number: int  # among the calls of this module
    position: int  # among the starts of all calls
    parent: "_Call | None"
    source: str | None
    inputs: dict[str, Stored]
    state: dict[str, Stored]
    watch: GradientWatch | None = None


@dataclass(frozen=True, slots=True)
class _Frame:
    """A module that is running now."""

    module: nn.Module
    call: _Call | None  # None for a recomputation that adds nothing
    start: CallStart | None  # None where no graph is built


class StepRecorder:
    def __init__(self, model: nn.Module, writer: StepWriter) -> None:
        self._names = module_names(model)
        self._writer = writer
        self._ops: list[Op] = []
        self._frames: list[_Frame] = []
        self._calls: dict[nn.Module, list[_Call]] = defaultdict(list)
        self._started = 0
        self._reached: list[_Call] = []
        self._gradients: dict[nn.Module, dict[str, Stored]] = defaultdict(dict)
        self._gradient_ops: Counter[nn.Module] = Counter()
        self._owners: dict[torch.Tensor, dict[nn.Module, str]] = {}
        self._handles: list[RemovableHandle] = []
        try:
            for module in self._names:
                self._hook(module)
        except BaseException:
            self.unhook()
            raise

    def ops(self) -> list[Op]:
        """Everything recorded so far, in order of completion."""
        self._close_backward()
        return self._ops

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _hook(self, module: nn.Module) -> None:
        # Plain functions, which a deep copy of the model shares. With methods it would try to copy the recorder.
        self._handles += [
            module.register_forward_pre_hook(lambda *call: self._enter(*call), with_kwargs=True),
            module.register_forward_hook(lambda *call: self._return(*call)),
            module.register_forward_hook(lambda *call: self._leave(*call), always_call=True),
        ]
        self._watch_parameters(module, own_state(module))

    # Forward

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module not in self._names or not self._handles:
            return
        inputs = input_leaves(args, kwargs)
        call = self._new_call(module, inputs) if backward_pass() is None else self._recomputed_call(module, inputs)
        enclosing = self._frames[-1].start if self._frames else None
        start = CallStart(inputs, enclosing) if call and torch.is_grad_enabled() else None
        self._frames.append(_Frame(module, call, start))

    def _new_call(self, module: nn.Module, inputs: Leaves) -> _Call:
        self._close_backward()
        state = own_state(module)
        self._watch_parameters(module, state)  # some may have been thawed or initialised since the step began
        parent = self._frames[-1].call if self._frames else None
        calls = self._calls[module]
        calls.append(
            _Call(module, len(calls), self._started, parent, calling_line(), self._put(inputs), self._put(state))
        )
        self._started += 1
        return calls[-1]

    def _recomputed_call(self, module: nn.Module, inputs: Leaves) -> _Call | None:
        """The call that reentrant checkpointing repeats here: it ran with these inputs, and built no graph."""
        candidates = [call for call in reversed(self._calls[module]) if call.watch is None]
        stored = self._put(inputs) if candidates else None
        return next((call for call in candidates if call.inputs == stored), None)

    def _return(self, module: nn.Module, _: object, output: object) -> None:
        if not self._running(module) or (call := self._frames[-1].call) is None:
            return
        outputs = output_leaves(output)
        if backward_pass() is None:
            self._add_forward(call, self._put(outputs))
        if start := self._frames[-1].start:
            call.watch = GradientWatch(start, outputs, self._writer, lambda: self._reached.append(call))
            self._handles += call.watch.handles

    def _leave(self, module: nn.Module, *_: object) -> None:
        if self._running(module):
            self._frames.pop()

    def _running(self, module: nn.Module) -> bool:
        return bool(self._frames) and self._frames[-1].module is module

    def _put(self, values: Mapping[str, Any]) -> dict[str, Stored]:
        return {path: self._writer.put(value) for path, value in values.items()}

    # Backward

    def _watch_parameters(self, module: nn.Module, state: dict[str, torch.Tensor]) -> None:
        for name, tensor in state.items():
            if tensor.requires_grad and tensor.is_leaf:
                if tensor not in self._owners:
                    register: Callable[..., RemovableHandle] = tensor.register_post_accumulate_grad_hook
                    self._handles.append(register(self._accumulated))
                self._owners.setdefault(tensor, {})[module] = name

    def _accumulated(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            stored = self._writer.put(parameter.grad)
            for module, name in self._owners[parameter].items():
                self._gradients[module][name] = stored

    def _close_backward(self) -> None:
        """Add the ops of the backward pass that has ended, if one has.

        Autograd undoes calls in the reverse order of their starts, children before their parent. A parameter's
        gradient is whole once the earliest call that used it, under any name, is undone.
        """
        if not self._reached and not self._gradients:
            return
        calls = sorted(self._reached, key=lambda call: call.position, reverse=True)
        due = self._gradients_due({call.module: call for call in calls})
        reached = set(calls)
        for call in calls:
            for module in due[call]:
                self._add_gradients(module, call if module is call.module else None)
            self._add_backward(call, call.parent if call.parent in reached else None)
        for module in due[None]:
            self._add_gradients(module, None)
        self._reached.clear()

    def _gradients_due(self, earliest: dict[nn.Module, _Call]) -> dict[_Call | None, list[nn.Module]]:
        """The modules whose parameter gradients are whole at each call; at None, those of modules never called."""
        due: dict[_Call | None, list[nn.Module]] = defaultdict(list)
        for module in filter(self._gradients.__contains__, reversed(self._names)):
            sharing = [owner for tensor in own_state(module).values() for owner in self._owners.get(tensor, ())]
            users = [earliest[owner] for owner in (module, *sharing) if owner in earliest]
            due[min(users, key=lambda call: call.position, default=None)].append(module)
        return due

    # Ops

    def _add_forward(self, call: _Call, outputs: dict[str, Stored]) -> None:
        name = self._name(call, "forward")
        tensors = [
            *_entries(f"{name}.input", "input", call.inputs),
            *_entries(f"{name}.parameters", "parameter", call.state),
            *_entries(f"{name}.output", "output", outputs),
        ]
        self._add(name, call.module, "forward", call.parent, call.source, tensors)
        if not any(child in self._names for child in call.module.children()):
            self._ops[-1]["attributes"] = attributes(call.module)

    def _add_backward(self, call: _Call, parent: _Call | None) -> None:
        assert call.watch is not None
        call.watch.settle()
        name = self._name(call, "backward")
        tensors = [
            *_entries(f"{name}.input", "input", call.watch.arriving),
            *_entries(f"{name}.output", "output", call.watch.produced),
        ]
        self._add(name, call.module, "backward", parent, call.source, tensors)

    def _add_gradients(self, module: nn.Module, parent: _Call | None) -> None:
        name = f"{self._names[module]}.parameters_grad.{self._gradient_ops[module]}"
        self._gradient_ops[module] += 1
        tensors = _entries(name, "gradient", dict(sorted(self._gradients.pop(module).items())))
        self._add(name, module, "backward", parent, next((call.source for call in self._calls[module]), None), tensors)

    def _add(
        self, name: str, module: nn.Module, phase: str, parent: _Call | None, source: str | None, tensors: list[Stored]
    ) -> None:
        op = {"name": name, "type": type(module).__name__, "phase": phase}
        self._ops.append({**op, "parent": parent and self._name(parent, phase), "source": source, "tensors": tensors})

    def _name(self, call: _Call, phase: str) -> str:
        return f"{self._names[call.module]}.{phase}.{call.number}"


def _entries(prefix: str, role: str, values: dict[str, Stored]) -> list[Stored]:
    return [{"name": f"{prefix}.{path}", "role": role, **stored} for path, stored in values.items() if stored]
