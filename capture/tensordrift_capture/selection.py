"""What `include` and `exclude` leave to be recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase

import torch
from torch import nn

from .naming import class_name, module_paths, own_state


class Selection:
    """A pattern names a module with all that is inside it, by its path or its class; or it names parameters."""

    def __init__(
        self, model: nn.Module, include: str | Iterable[str] | None, exclude: str | Iterable[str] | None
    ) -> None:
        paths = module_paths(model)
        self._classes = {path: class_name(module) for module, path in paths.items()}
        self._include, self._exclude = _patterns("include", include), _patterns("exclude", exclude)
        held = [joined(path, name) for module, path in paths.items() for name in own_state(module)]
        names = {*paths.values(), *self._classes.values(), *held}
        for pattern in (*self._include, *self._exclude):
            if not any(fnmatchcase(name, pattern) for name in names):
                near = [name for name in sorted(names, key=len) if name.endswith(f".{pattern}")]
                near = near or get_close_matches(pattern, names)
                hint = f"Did you mean {near[0]!r}?" if near else "Paths are those of model.named_modules()."
                raise ValueError(f"The pattern {pattern!r} matches no module or parameter of the model. {hint}")

    def has(self, path: str) -> bool:
        """Return whether the module or parameter at this path is chosen."""
        if not (self._include or self._exclude):
            return True
        names = list(self._names(path))
        is_included = not self._include or _matches(names, self._include)
        return is_included and not _matches(names, self._exclude)

    def state(self, module: nn.Module, path: str) -> dict[str, torch.Tensor]:
        """Return the chosen ones of a module's own parameters and buffers."""
        return {name: tensor for name, tensor in own_state(module).items() if self.has(joined(path, name))}

    def _names(self, path: str) -> Iterator[str]:
        """Yield the path and the class of it, and of each module around it."""
        parts = path.split(".")
        for outer in (".".join(parts[:end]) for end in range(len(parts) + 1)):
            yield from filter(None, [outer, self._classes.get(outer)])


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _matches(names: list[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _patterns(keyword: str, given: str | Iterable[str] | None) -> list[str]:
    patterns = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{keyword} takes a pattern such as 'layers.3' or '*.mlp', or a list of them.")
    return patterns
