"""Where the settings of two optimizers differ, for one weight."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

# All settings count but these. They choose a kernel, label a group, or feed a schedule whose result is compared.
_IDLE = re.compile(
    r"foreach|fused|capturable|differentiable|set_grad_none|use_triton|master_weights"
    r"|class|idle|(\w+_)?(names?|label|tag|id)|is_\w+|default_config"
    r"|(initial|base|max|min|swa)_(lr|momentum)|(lr|wd)_mult|(start|end)_wd|wd_incr_style"
)
_SWITCHES = ("amsgrad", "nesterov", "maximize", "centered")  # an optimizer that lacks one has it off
_OF_TORCH = re.compile(r"torch\.optim\.(?:\w+\.)?(\w+)")
_SAME = 1e-6  # a schedule may be computed in float32

Settings = dict[str, Any]


@lru_cache(maxsize=1024)
def difference(target: str | None, golden: str | None) -> str | None:
    """Return, in words, how the settings differ in what changes an update; or None."""
    ours, theirs = _parsed(target), _parsed(golden)
    if ("idle" in ours) != ("idle" in theirs):
        if "idle" in ours:
            return f"this weight never moved: {ours['idle']}"
        return f"this weight was updated, and the golden's was not: there, {theirs['idle']}"
    own, other = _torch_class(ours), _torch_class(theirs)
    if own and other and own != other and {own, other} != {"Adam", "AdamW"}:  # those two differ by a setting
        return f"the optimizer is {own}, where the golden's is {other}"
    return "; ".join(_words(name, ours.get(name), theirs.get(name)) for name in _differing(ours, theirs)) or None


@lru_cache(maxsize=1024)
def other_class(target: str | None, golden: str | None) -> str | None:
    """Return a note if the classes differ and one is not torch's, so that it may be a port of the other."""
    ours, theirs = _parsed(target), _parsed(golden)
    own, other = ours.get("class"), theirs.get("class")
    if not (own and other) or own == other or (_torch_class(ours) and _torch_class(theirs)):
        return None
    return f"The target's optimizer is {own}, and the golden's {other}. They are held to the settings that both have."


def _differing(ours: Settings, theirs: Settings) -> Iterator[str]:
    # A class of torch's fills in all that it reads. Any other may take a default for what a group lacks.
    reads_any = ours.get("class") == theirs.get("class") and not _torch_class(ours)
    for name in ours | theirs if ours and theirs else ():
        is_compared = (name in ours and name in theirs) or name in _SWITCHES or reads_any
        if name == "decoupled_weight_decay":
            is_compared &= bool(ours.get("weight_decay") and theirs.get("weight_decay"))
        if is_compared and not _IDLE.fullmatch(name) and not _are_same(ours.get(name), theirs.get(name)):
            yield name


def _are_same(ours: object, theirs: object) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_are_same, ours, theirs))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=_SAME) or repr(ours) == repr(theirs)
    return ours == theirs or not (ours or theirs)


def _torch_class(settings: Settings) -> str | None:
    return found[1] if (found := _OF_TORCH.fullmatch(str(settings.get("class")))) else None


def _words(name: str, ours: object, theirs: object) -> str:
    own, other = _shown(ours), _shown(theirs)
    if name == "weight_decay" and not ours:
        return f"no weight decay, where the golden's is {other}"
    if name == "step":
        return (
            f"this is the optimizer's step {own}, and the golden's step {other}: look for lost state or a missed step"
        )
    if name == "decoupled_weight_decay":
        ways = "added to the gradient, as in Adam", "decoupled, as in AdamW"
        return f"weight decay is {ways[bool(ours)]}, where the golden's is {ways[bool(theirs)]}"
    return f"{'the learning rate' if name == 'lr' else name} is {own}, where the golden's is {other}"


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_shown, value))})"
    return "not set" if value is None else f"{value:.7g}" if isinstance(value, float) else repr(value)


def _parsed(text: str | None) -> Settings:
    with suppress(ValueError, TypeError, RecursionError):
        return {**json.loads(text or "")}
    return {}
