"""An optimizer's settings for one group of weights, as plain values."""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch
from torch.optim import Optimizer

_NOT_SETTINGS = ("params", "param_names", "betas")
_SCHEDULED = ("lr", "weight_decay", "momentum", "beta1", "beta2")  # settings, even where a step sets them
_LONGEST = 16  # items
_OTHER = object()


def of_group(group: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers, switches and texts of a group, and its short lists of those."""
    given = {str(key): value for key, value in group.items() if key not in _NOT_SETTINGS}
    given |= dict(zip(("beta1", "beta2", "beta3"), group.get("betas") or ()))
    return {key: plain for key, value in given.items() if (plain := _plain(value)) is not _OTHER}


def computed(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """Return the floats of a group that a step has changed. They are its state, as an estimate of the step size is."""
    changed = {key for key, value in after.items() if isinstance(value, float) and value != before.get(key)}
    return changed - {*_SCHEDULED, "step"}


def of_weight(optimizer: Optimizer, group: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Return a group's plain settings, with the number of the step just taken and the optimizer's class."""
    found = {**group, **of_group({"step": state["step"]} if "step" in state else {})}
    if isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)):  # older releases tell them apart by class alone
        found.setdefault("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW))
    return {**found, "class": f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"}


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        items = [_plain(item) for item in value] if len(value) <= _LONGEST else [_OTHER]
        return _OTHER if _OTHER in items else items
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", (0,))):
        value = value.item()
    return value if value is None or isinstance(value, (int, float, str)) else _OTHER
