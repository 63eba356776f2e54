"""Finding what torch.compile has compiled, so that it can be recorded from outside.

Dynamo traces into a module's hooks. One that did any work there would break the graph, and so change what is compiled.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _is_compiling_before_2_3() -> bool:
    return "torch._dynamo" in sys.modules and bool(torch._dynamo.is_compiling())


is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", _is_compiling_before_2_3)


def wrappers() -> list[nn.Module]:
    """Return every module that torch.compile has returned. The model itself does not know of its wrapper."""
    if "torch._dynamo" not in sys.modules:
        return []
    wrapper = torch._dynamo.eval_frame.OptimizedModule
    found = (each for each in gc.get_objects() if issubclass(type(each), wrapper))
    return [each for each in found if type(vars(each).get("dynamo_ctx")).__name__ != "DisableContext"]


def has_compiled_forward(module: nn.Module) -> bool:
    forward = getattr(module, "forward", None)
    return hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Return whether `module.compile()` was called, which compiles the module's own hooks too."""
    return getattr(module, "_compiled_call_impl", None) is not None


class Wrapped:
    """Puts a function around a module that was compiled in place. It is removed as a hook is."""

    def __init__(self, module: Any, around: Callable[..., Any]) -> None:
        self._module, self._call = module, module._compiled_call_impl
        module._compiled_call_impl = lambda *args, **kwargs: around(self._call, args, kwargs)

    def remove(self) -> None:
        self._module._compiled_call_impl = self._call


class Traces:
    """Counts the hooks that Dynamo has traced, and that did nothing for that reason."""

    def __init__(self) -> None:
        self.count = 0

        def note() -> None:
            self.count += 1

        note._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so it runs as Dynamo traces, and only then
        self._note = note

    def skips(self) -> bool:
        """Return whether the calling hook is being compiled."""
        if is_compiling():
            self._note()
            return True
        return False
