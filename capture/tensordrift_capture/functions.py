"""Recording the torch functions that run between and inside modules, and which tensor feeds which."""

from __future__ import annotations

import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from torch import nn, overrides
from torch.utils.weak import WeakIdKeyDictionary

from . import naming
from .calls import Call, entries, make_op
from .compiled import is_compiling
from .gradients import backward_pass
from .naming import Leaves
from .outline import Outline
from .snapshots import put
from .writer import Op, StepWriter, Stored

_FAMILIES = (("torch.nn.functional.", "Functional"), ("torch.Tensor.", "Tensor"), ("torch.", "Torch"))
_VIEWS = ("T", "mT", "H", "mH", "real", "imag", "data")  # the attributes that give a tensor of a tensor
_IGNORED = {"Tensor.backward", "Torch.autograd_grad", "Torch.autograd_backward", "Tensor.requires_grad_"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "new"}
_FILLING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}
_SET_UP = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator)  # meant to differ
_UNINITIALISED = "its memory was allocated with no values, and may not all be written"


class FunctionMode(overrides.TorchFunctionMode):
    """Hands each call of a torch function to the log of the step. It stays in place from step to step."""

    log: FunctionLog | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if is_compiling() or self.log is None:
            return func(*args, **(kwargs or {}))
        return self.log.run(func, args, kwargs or {})


class FunctionLog:
    """Each tensor has an `id`, which lasts until its values change. The first op that gives an id made it."""

    def __init__(
        self,
        mode: FunctionMode,
        outline: Outline,
        writer: StepWriter,
        ops: list[Op],
        running: Callable[[], Call | None],
    ) -> None:
        self._mode, self._outline, self._writer, self._ops, self._running = mode, outline, writer, ops, running
        self._ids: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
        self._allocated: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
        self._results: set[int] = set()
        self._next_id = count()
        self._counts: Counter[str] = Counter()
        self._is_paused = False

    def put(self, values: Mapping[str, Any], are_results: bool = False) -> dict[str, Stored]:
        """Return the entries of some values, with the ids of the tensors."""
        found = {path: self._identified(value, put(self._writer, value)) for path, value in values.items()}
        if are_results:
            self._results.update(stored["id"] for stored in found.values() if "id" in stored)
        return found

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the function returns. It is recorded if it gave a tensor, or changed one."""
        kind = None if self._is_paused or backward_pass() is not None else _kind(function)
        if kind is None or not self._is_wanted(inputs := _arguments(args, kwargs)):
            return function(*args, **kwargs)
        # Most calls only ask for a shape or the like, so the inputs are stored afterwards where that is safe.
        before = self._put_operands(inputs) if _may_write(kind, function, kwargs) else None
        result = function(*args, **kwargs)
        outputs = {path: leaf for path, leaf in naming.output_leaves(result).items() if isinstance(leaf, torch.Tensor)}
        if kind.partition(".")[2] in _ALLOCATING:
            self._allocated.update(dict.fromkeys(outputs.values(), True))
        elif before is not None:
            if kind.partition(".")[2] in _FILLING or kwargs.get("out") is not None:
                for whole in outputs.values():
                    self._allocated.pop(whole, None)
            written = [inputs[path] for path, stored in before.items() if self._has_changed(inputs[path], stored)]
            self._add(kind, before, outputs or {str(at): each for at, each in enumerate(written)})
        elif any(all(output is not given for given in inputs.values()) for output in outputs.values()):
            self._add(kind, self._put_operands(inputs), outputs)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the capture's own calls out."""
        was, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Take the mode off torch's stack, from under any others."""
        modes = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call, unused-ignore]
        _set_modes([mode for mode in modes if mode is not self._mode])
        try:
            yield
        finally:
            _set_modes(modes)

    def _is_wanted(self, inputs: Leaves) -> bool:
        if call := self._running():
            # One of torch's own layers is a function already.
            is_layer = self._outline.is_leaf(call.module) and naming.own_class(call.module).__module__.startswith(
                "torch."
            )
            is_wanted = self._outline.is_chosen(call.module) and not is_layer
        else:  # outside the model, only what is made of its results, such as the loss
            known = (self._ids.get(each) for each in inputs.values() if isinstance(each, torch.Tensor))
            is_wanted = any(found and found[0] in self._results for found in known)
        return is_wanted and not naming.is_called_by_plumbing()

    def _put_operands(self, values: Mapping[str, Any]) -> dict[str, Stored]:
        return {path: self._put_operand(value) for path, value in values.items()}

    def _put_operand(self, value: Any) -> Stored:
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and (value if value._base is None else value._base) in self._allocated:
            return self._identified(
                value, {"skip": _UNINITIALISED, "dtype": str(value.dtype), "shape": list(value.shape)}
            )
        stored = self._identified(value, put(self._writer, value))
        return {**stored, "role": "parameter"} if stored and isinstance(value, nn.Parameter) else stored

    def _has_changed(self, value: Any, before: Stored) -> bool:
        return isinstance(value, torch.Tensor) and ("skip" in before or self._put_operand(value) != before)

    def _identified(self, value: Any, stored: Stored) -> Stored:
        if not (stored and isinstance(value, torch.Tensor)):
            return stored
        number, key = self._ids.get(value, (None, None))
        if number is None or (key and stored.get("key", key) != key):
            number, key = next(self._next_id), None
        self._ids[value] = number, stored.get("key", key)
        return {**stored, "id": number}

    def _add(self, kind: str, operands: dict[str, Stored], outputs: Mapping[str, Any]) -> None:
        if not outputs:
            return
        for output in outputs.values():
            self._ids.pop(output, None)
        results = {path: {**stored, "role": "output"} for path, stored in self._put_operands(outputs).items() if stored}
        self._results.update(stored["id"] for stored in results.values())
        name, parent = f"{kind}.{self._counts[kind]}.forward", self._running()
        self._counts[kind] += 1
        tensors = [*entries(f"{name}.input", "input", operands), *entries(f"{name}.output", "output", results)]
        op = make_op(name, kind, "forward", tensors, parent.name("forward") if parent else None, naming.calling_line())
        self._ops.append({**op, "head_width": parent.head_width} if parent and parent.head_width else op)


@lru_cache(maxsize=4096)
def _kind(function: Any) -> str | None:
    """Return msprobe's name for a function, such as Tensor.add; or None if it is not to be recorded."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        space, name = str(function).split(".")[:2]
        families = {"aten": "Aten", "npu": "NPU"}
        return (
            None if space == "profiler" else f"{families[space]}.{name}" if space in families else f"Ops.{space}_{name}"
        )
    with warnings.catch_warnings():  # its first call lists all of torch, deprecated names too
        warnings.simplefilter("ignore")
        whole = overrides.resolve_name(function) or f"torch.{getattr(function, '__name__', 'function')}"  # type: ignore[no-untyped-call, unused-ignore]
    family, name = next(
        ((to, whole[len(start) :]) for start, to in _FAMILIES if whole.startswith(start)), ("Torch", whole)
    )
    if name.endswith(("__get__", "__set__")):
        attribute, _, access = name.partition(".")
        return f"Tensor.{attribute}" if attribute in _VIEWS and access == "__get__" else None
    kind = f"{family}.{name.replace('.', '_')}"
    return None if kind in _IGNORED else kind


def _may_write(kind: str, function: Any, kwargs: Mapping[str, Any]) -> bool:
    name = kind.partition(".")[2]
    if name.startswith("__"):
        return name == "__setitem__" or (
            name.startswith("__i") and name not in ("__index__", "__int__", "__iter__", "__invert__")
        )
    is_custom = isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return is_custom or name.endswith("_") or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def _arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Leaves:
    return naming.input_leaves(
        map(_plain, args), {key: _plain(each) for key, each in kwargs.items() if key != "device"}
    )


def _plain(value: Any) -> Any:
    """Return an argument as tensors, numbers and text, so that no formula takes it to have been left out."""
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, (torch.Tensor, int, float, str)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return ":".join("" if bound is None else str(int(bound)) for bound in bounds).removesuffix(":")
    if isinstance(value, _SET_UP):
        return None
    return "..." if value is Ellipsis else str(value) if isinstance(value, complex) else type(value).__name__


def _set_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
