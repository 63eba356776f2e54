"""Names for the modules of a model and for the values of a call, as msprobe gives them, and the calling line."""

import dataclasses
import inspect
import linecache
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensordrift.capturing.writer import Scalar

Leaves = dict[str, torch.Tensor | Scalar]

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_LONGEST_SETTING = 16
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """`Module.<path>.<Class>` for each module. Wrappers such as DDP add nothing to a path."""
    names: dict[nn.Module, str] = {}

    def visit(module: nn.Module, path: str) -> None:
        module = _unwrap(module)
        if module in names or isinstance(module, torch.jit.ScriptModule):  # scripted modules take no hooks
            return
        names[module] = f"{path}.{type(module).__name__}"
        for name, child in module.named_children():
            if not _is_part_of(module, child):
                visit(child, f"{path}.{name}")

    visit(model, "Module")
    return names


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrap(module.module)
    return next((_unwrap(child) for name, child in module.named_children() if name in _WRAPPED), module)


def _is_part_of(module: nn.Module, child: nn.Module) -> bool:
    """Whether the child only holds parameters for the module, and is never called itself."""
    return isinstance(child, nn.ParameterList | nn.ParameterDict) or type(module) is nn.MultiheadAttention


def own_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that the module itself computes with."""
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
    sharded = {"sharded": True} if any(hasattr(each, "to_local") for each in module.parameters(recurse=False)) else {}
    return found | sharded | {"class": f"{type(module).__module__}.{type(module).__qualname__}"}


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= _LONGEST_SETTING and all(isinstance(item, int) or item is None for item in value)
    return isinstance(value, int | float | None) or (isinstance(value, str) and len(value) <= _LONGEST_SETTING)


def input_leaves(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Leaves:
    """The tensors and scalars among the arguments, by path: `0`, `1.0`, `mask`."""
    return dict(_leaves([*enumerate(args), *kwargs.items()], "", ()))


def output_leaves(output: object) -> Leaves:
    """The tensors and scalars of a result, by path. A result that is no plain tuple or list is item 0."""
    if isinstance(output, tuple | list) and not hasattr(output, "_fields"):
        return dict(_leaves(enumerate(output), "", ()))
    return dict(_leaves([(0, output)], "", ()))


def _leaves(
    items: Iterable[tuple[object, object]], prefix: str, enclosing: tuple[int, ...]
) -> Iterator[tuple[str, torch.Tensor | Scalar]]:
    for key, value in items:
        if isinstance(value, torch.Tensor | bool | int | float | str):
            yield f"{prefix}{key}", value
        elif id(value) not in enclosing:
            yield from _leaves(_items(value), f"{prefix}{key}.", (*enclosing, id(value)))


def _items(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def calling_line() -> str | None:
    """`file:line: code` of the innermost caller outside torch and tensordrift."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}: {linecache.getline(file, line).strip()}"
