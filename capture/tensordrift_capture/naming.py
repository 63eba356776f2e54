"""Names for the modules of a model and for the values of a call, as msprobe gives them, and the calling line."""

from __future__ import annotations

import dataclasses
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, Union

import torch
from torch import nn

from . import quantised
from .snapshots import is_distributed

Leaves = dict[str, Union[torch.Tensor, bool, int, float, str]]

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Classes that hand a call on to their `module`. Any other may compute something, such as the loss, and is recorded.
_WRAPPER = re.compile(r"DataParallel|DDP|FSDP|(?:Float|FP|BF)16_?Module|(?i:DeepSpeed).*Engine")
_MIXED_IN = ("FSDPModule", "ReplicateModule", "DDP")  # fully_shard and replicate swap a module's class for a subclass
_HEAD_WIDTHS = "head_dim head_size attention_head_size d_head key_value_proj_dim hidden_size_per_attention_head"
_LONGEST_SETTING = 16
_OURS = Path(__file__).parents[__name__.count(".") - 1]  # all of tensordrift, or this package where it is alone
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{_OURS}{os.sep}")
_PLUMBING = tuple(_LIBRARIES[0] + part for part in ("distributed", "amp", f"utils{os.sep}checkpoint"))


def module_paths(model: nn.Module) -> dict[nn.Module, str]:
    """Return each module's path, parents first. Wrappers such as DDP add nothing to it, and the model's is empty."""
    paths: dict[nn.Module, str] = {}

    def visit(module: nn.Module, path: str) -> None:
        module = unwrap(module)
        if module not in paths:
            paths[module] = path
            for name, child in module.named_children():
                if not _is_part_of(module, child):
                    visit(child, f"{path}.{name}" if path else name)

    visit(model, "")
    return paths


def module_name(module: nn.Module, path: str) -> str:
    return ".".join(filter(None, ["Module", path, class_name(module)]))


def class_name(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else own_class(module).__name__


def own_class(module: nn.Module) -> type:
    """Return the class that the module had before it was sharded."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ in _MIXED_IN else type(module)


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers."""
    children = dict(module.named_children())
    if "module" in children and _is_wrapper(module, children["module"]):
        return unwrap(children["module"])
    return next((unwrap(child) for name, child in children.items() if name in _WRAPPED), module)


def _is_wrapper(module: nn.Module, inner: nn.Module) -> bool:
    classes = own_class(module).__mro__
    if not any(_WRAPPER.search(f"{each.__module__.partition('.')[0]}.{each.__name__}") for each in classes):
        return False
    others = [child for child in module.children() if child is not inner]
    own = {*nn.Module.parameters(module, recurse=False), *(each for child in others for each in child.parameters())}
    return not own or own <= {*inner.parameters()}


def _is_part_of(module: nn.Module, child: nn.Module) -> bool:
    """Return whether the child only holds parameters for the module, and is never called itself."""
    holds_all = own_class(module) is nn.MultiheadAttention or quantised.is_dynamic(module)
    return holds_all or isinstance(child, (nn.ParameterList, nn.ParameterDict))


def own_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers that the module itself computes with."""
    if quantised.is_dynamic(module):
        return quantised.unpacked(module)
    state: dict[str, torch.Tensor] = dict(module.named_parameters(recurse=False))
    state.update(module.named_buffers(recurse=False))
    for name, child in module.named_children():
        if _is_part_of(module, child):
            state.update(child.named_parameters(prefix=name))
    return {name: tensor for name, tensor in state.items() if not nn.parameter.is_lazy(tensor)}


def attributes(module: nn.Module) -> dict[str, object]:
    """Return the plain settings of a module, such as `eps` and `stride`, and under "class" where it is defined."""
    found = {name: value for name, value in vars(module).items() if not name.startswith("_") and _is_setting(value)}
    # A DTensor's op may add the other ranks' results to its own.
    sharded = {"sharded": True} if any(map(is_distributed, module.parameters(recurse=False))) else {}
    return found | sharded | {"class": f"{own_class(module).__module__}.{own_class(module).__qualname__}"}


def head_width(module: nn.Module) -> int | None:
    """Return the width of an attention's heads, if it has that under one of the usual names."""
    return next((width for name in _HEAD_WIDTHS.split() if type(width := vars(module).get(name)) is int), None)


def _is_setting(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return len(value) <= _LONGEST_SETTING and all(isinstance(item, int) or item is None for item in value)
    if isinstance(value, str):
        return len(value) <= _LONGEST_SETTING
    return value is None or isinstance(value, (int, float))


def input_leaves(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Leaves:
    """Return the tensors and scalars among the arguments, by path: `0`, `1.0`, `mask`."""
    return dict(_leaves([*enumerate(args), *kwargs.items()], "", ()))


def output_leaves(output: object) -> Leaves:
    """Return the tensors and scalars of a result, by path. A result that is no plain tuple or list is item 0."""
    if isinstance(output, (tuple, list)) and not hasattr(output, "_fields"):
        return dict(_leaves(enumerate(output), "", ()))
    return dict(_leaves([(0, output)], "", ()))


def _leaves(
    items: Iterable[tuple[object, object]], prefix: str, enclosing: tuple[int, ...]
) -> Iterator[tuple[str, torch.Tensor | int | float | str]]:
    for key, value in items:
        if isinstance(value, (torch.Tensor, int, float, str)):
            yield f"{prefix}{key}", value
        elif id(value) not in enclosing:
            yield from _leaves(_items(value), f"{prefix}{key}.", (*enclosing, id(value)))


def _items(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (tuple, list)):
        return zip(getattr(value, "_fields", range(len(value))), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def calling_line() -> str | None:
    """Return `file:line: code` of the innermost caller outside torch and tensordrift."""
    *_, frame = _frames()
    if frame.f_code.co_filename.startswith(_LIBRARIES):
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}: {linecache.getline(file, line).strip()}"


def is_called_by_plumbing() -> bool:
    """Return whether the caller is torch's own code for sharding or checkpointing, and not the model's."""
    return any(frame.f_code.co_filename.startswith(_PLUMBING) for frame in _frames())


def _frames() -> Iterator[FrameType]:
    """Yield the frames of the callers, up to the first outside torch and tensordrift."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back if frame.f_code.co_filename.startswith(_LIBRARIES) else None
