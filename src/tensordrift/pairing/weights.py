"""Which parameter a tensor belongs to: as its value, its gradient, or a part of its update."""

import re
from functools import lru_cache

_OF_MODULE = re.compile(
    r"(.*)\.(?:forward\.\d+\.parameters|parameters_grad(?:\.\d+)?|reduced_grad\.\d+|update\.\d+\.(state\.\w+|\w+))"
    r"\.(.+?)(?:\.0)?",
    re.DOTALL,
)
_OF_LOOSE = re.compile(r"^.*/|(?:^|(?<=[._]))(?:param|(?:main_)?grads?|gradients?)[._]+|[._]+(?:main_)?grad(?:ient)?$")


@lru_cache(maxsize=1 << 16)
def weight_of(name: str) -> str:
    """Return the parameter's name, such as Module.head.Linear.weight."""
    found = _OF_MODULE.fullmatch(name)
    return f"{found[1]}.{found[3]}" if found else _OF_LOOSE.sub("", name)


def part_of(name: str) -> str | None:
    """Return which part of an update a tensor is: before, gradient, clipping, settings, after or state.<key>."""
    return found[2] if (found := _OF_MODULE.fullmatch(name)) else None
