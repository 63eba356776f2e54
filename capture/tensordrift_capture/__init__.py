"""Record a run as safetensors files with a manifest. The only package of ours that imports torch.

It is installed as `tensordrift.capturing`, and by itself as `tensordrift_capture`. So it imports nothing else of ours,
and keeps to Python 3.9.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arrays import record
    from .session import capture

__all__ = ["capture", "record"]

_HOMES = {"Capture": "session", "capture": "session", "record": "arrays"}  # `record` must load without torch


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "record" and not hasattr(import_module("torch").Tensor, "register_post_accumulate_grad_hook"):
        raise ImportError("capture needs torch 2.1 or later. `record` works with any.")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
