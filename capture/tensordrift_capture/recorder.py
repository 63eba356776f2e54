"""Hook a model for one step, and turn its module calls and their gradients into the manifest's ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import compiled, naming, parallelism
from .accumulation import Accumulation
from .calls import Call
from .functions import FunctionLog
from .gradients import CallStart, GradientWatch, backward_pass
from .naming import Leaves
from .outline import Outline
from .parameters import ParameterGradients
from .snapshots import put
from .writer import Op, StepWriter, Stored

_REPLICAS = (
    "capture cannot record the replicas that DataParallel makes of a model. "
    "Use DistributedDataParallel, or run model.module on one device."
)


@dataclass(eq=False)
class _Frame:
    """A module that is running now."""

    hooked: nn.Module  # the module, or its compiled wrapper
    call: Call | None  # None for a recomputation that adds nothing
    start: CallStart | None  # None where no graph is built
    undo: ExitStack = field(default_factory=ExitStack)


class StepRecorder:
    def __init__(
        self,
        outline: Outline,
        writer: StepWriter,
        wrappers: Sequence[nn.Module],
        traces: compiled.Traces,
        accumulation: Accumulation,
    ) -> None:
        self._outline, self._writer, self._traces = outline, writer, traces
        self._frames: list[_Frame] = []
        self._calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self._started = 0
        self._reached: list[Call] = []
        self._handles: list[RemovableHandle] = []  # on tensors and nodes
        self._hooks: dict[nn.Module, list[RemovableHandle | compiled.Wrapped]] = {}
        self._ended = False
        own = [each for each in wrappers if naming.unwrap(each) in outline.names]
        # What can be hooked, and the module that it stands for.
        self._hookable = {each: each for each in outline.names if not isinstance(each, torch.jit.ScriptModule)}
        self._hookable |= {each: naming.unwrap(each) for each in own}
        self.ops: list[Op] = []  # in order of completion
        self.functions: FunctionLog | None = None
        self.before_call: Callable[[], None] = lambda: None
        self.gradients = ParameterGradients(outline, writer, self._handles, accumulation)
        self.regions: dict[str, None] = {}  # the compiled modules that ran
        self.unseen: set[nn.Module] = set()  # those inside them, and scripted ones

    def hook(self) -> None:
        self._hook(self._hookable)
        for module in self._outline.names:
            self.gradients.watch(module)

    def unhook(self) -> None:
        while self._frames:
            self._frames.pop().undo.close()
        self._ended = True
        self._unhook(list(self._hooks))
        while self._handles:
            self._handles.pop().remove()

    def running(self) -> Call | None:
        """Return the innermost call that is under way."""
        return self._frames[-1].call if self._frames else None

    def was_called(self, module: nn.Module) -> bool:
        return bool(self._calls.get(module))

    def _hook(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if compiled.is_compiled_in_place(module):
                self._hooks[module] = [compiled.Wrapped(module, partial(self._around, module))]
                continue
            # Plain functions, which a deep copy of the model shares. With methods it would try to copy the recorder.
            self._hooks[module] = [
                module.register_forward_pre_hook(lambda *call: self._enter(*call), with_kwargs=True),
                module.register_forward_hook(lambda *call: self._return(*call)),
                module.register_forward_hook(lambda *call: self._leave(*call), always_call=True),
            ]

    def _unhook(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for handle in self._hooks.pop(module):
                handle.remove()

    def _around(self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        self._enter(module, args, kwargs)
        try:
            output = function(*args, **kwargs)
            self._return(module, args, output)
        finally:
            self._leave(module)
        return output

    # Forward

    def _enter(self, hooked: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._traces.skips() or self._ended:
            return
        if hooked not in self._hookable:
            if getattr(hooked, "_is_replica", False):
                raise RuntimeError(_REPLICAS)
            return
        module, inputs = self._hookable[hooked], naming.input_leaves(args, kwargs)
        is_compiled = (
            hooked is not module or compiled.is_compiled_in_place(module) or compiled.has_compiled_forward(module)
        )
        with self._unlogged():
            is_new = backward_pass() is None
            call = self._new_call(module, inputs, is_compiled) if is_new else self._recomputed_call(module, inputs)
            enclosing = next((frame.start for frame in reversed(self._frames) if frame.start), None)
            start = CallStart(inputs, enclosing) if call and call.is_recorded and torch.is_grad_enabled() else None
        self._frames.append(frame := _Frame(hooked, call, start))
        if is_compiled:  # Dynamo must find the model as it would be with no capture
            within = {module, *module.modules()}
            silenced = [each for each in self._hooks if each is not hooked and self._hookable[each] in within]
            self._unhook(silenced)
            frame.undo.callback(self._hook, silenced)
            if self.functions:
                frame.undo.enter_context(self.functions.lifted())

    def _new_call(self, module: nn.Module, inputs: Leaves, is_compiled: bool) -> Call:
        self.before_call()
        self.close_backward()
        outline, parent = self._outline, self.running()
        self.gradients.is_data_parallel |= parallelism.is_inside_ddp()
        call = self._begin(module, parent, naming.calling_line())
        call.inside = outline.inside(module) if is_compiled else outline.scripted_inside(module)
        call.hides |= is_compiled or bool(call.inside)
        call.head_width = naming.head_width(module) or (parent.head_width if parent else None)
        if is_compiled:
            self.regions[call.stem] = None
        for each in outline.inside(module) if parallelism.is_fully_sharded(module) else ():
            self.gradients.watch(each)
        if call.is_recorded:
            call.inputs = self._put(inputs)
            call.attributes = naming.attributes(module) if outline.is_leaf(module) else None
        elif parent:
            parent.hides = True
        self.unseen.update(call.inside)
        for each in filter(outline.state, call.inside):
            held = self._begin(each, call, call.source)
            held.hides = True
            self.ops.append(held.forward_op({}))
        return call

    def _begin(self, module: nn.Module, parent: Call | None, source: str | None) -> Call:
        outline, calls = self._outline, self._calls[module]
        calls.append(
            Call(module, outline.names[module], len(calls), self._started, parent, source, outline.is_recorded(module))
        )
        self._started += 1
        self.gradients.watch(module)
        state = outline.state(module)
        calls[-1].state, calls[-1].hides = self._put(state), len(state) < len(naming.own_state(module))
        return calls[-1]

    def _recomputed_call(self, module: nn.Module, inputs: Leaves) -> Call | None:
        """Return the call that reentrant checkpointing repeats here: it ran with these inputs, and built no graph."""
        candidates = [call for call in reversed(self._calls[module]) if call.is_recorded and call.watch is None]
        stored = _contents({path: put(self._writer, value) for path, value in inputs.items()}) if candidates else None
        return next((call for call in candidates if _contents(call.inputs) == stored), None)

    def _return(self, hooked: nn.Module, _: object, output: object) -> None:
        if compiled.is_compiling() or not self._is_running(hooked):
            return
        if (call := self._frames[-1].call) is None or not call.is_recorded:
            return
        with self._unlogged():
            outputs = naming.output_leaves(output)
            if backward_pass() is None:
                self.ops.append(call.forward_op(self._put(outputs, are_results=True)))
            if start := self._frames[-1].start:
                call.watch = GradientWatch(start, outputs, self._writer, partial(self._reach, call))
                self._handles += call.watch.handles

    def _leave(self, hooked: nn.Module, *_: object) -> None:
        if not compiled.is_compiling() and self._is_running(hooked):
            self._frames.pop().undo.close()

    def _is_running(self, hooked: nn.Module) -> bool:
        return bool(self._frames) and self._frames[-1].hooked is hooked

    def _put(self, values: Mapping[str, Any], are_results: bool = False) -> dict[str, Stored]:
        if self.functions:
            return self.functions.put(values, are_results)
        return {path: put(self._writer, value) for path, value in values.items()}

    def _unlogged(self) -> ExitStack:
        stack = ExitStack()
        if self.functions:
            stack.enter_context(self.functions.paused())
        return stack

    # Backward

    def _reach(self, call: Call) -> None:
        self._reached.append(call)
        self.gradients.await_end()

    def close_backward(self) -> None:
        """Add the ops of the backward pass that has ended, if one has.

        Autograd undoes calls in the reverse order of their starts, children before their parent. A parameter's
        gradient is whole once the earliest call that used it, under any name, is undone.
        """
        if not self._reached and not self.gradients.pending:
            return
        calls = sorted(self._reached, key=lambda call: call.position, reverse=True)
        due = self.gradients.due({module: call for call in calls for module in (call.module, *call.inside)})
        reached = set(calls)
        for call in calls:
            for module in due[call]:
                self._add_gradients(module, call if module is call.module or module in call.inside else None)
            self.ops.append(call.backward_op(call.parent if call.parent in reached else None))
        for module in due[None]:
            self._add_gradients(module, None)
        self._reached.clear()

    def _add_gradients(self, module: nn.Module, parent: Call | None) -> None:
        first = next(iter(self._calls[module]), None)
        op = self.gradients.take_op(module, parent, first.source if first else None)
        self.ops.append({**op, "hides": True} if first and first.hides else op)


def _contents(values: Mapping[str, Stored]) -> dict[str, object]:
    return {path: stored.get("key", stored.get("value")) for path, stored in values.items()}
