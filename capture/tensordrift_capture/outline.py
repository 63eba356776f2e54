"""A model's modules, with their names and what is to be recorded of each."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from .naming import module_name, module_paths, own_state, unwrap
from .selection import Selection


class Outline:
    def __init__(self, model: nn.Module, selection: Selection) -> None:
        self.model, self._selection = model, selection
        self._paths = module_paths(model)
        self.names = {module: module_name(module, path) for module, path in self._paths.items()}

    def is_chosen(self, module: nn.Module) -> bool:
        return self._selection.has(self._paths[module])

    def is_recorded(self, module: nn.Module) -> bool:
        """Return whether the module's calls are recorded. The model's own always are, as they give its results."""
        return not self._paths[module] or self.is_chosen(module) or bool(self.state(module))

    def is_leaf(self, module: nn.Module) -> bool:
        return not any(unwrap(child) in self.names for child in module.children())

    def state(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """Return the chosen ones of a module's own parameters and buffers."""
        return self._selection.state(module, self._paths[module])

    def inside(self, module: nn.Module) -> list[nn.Module]:
        """Return the modules inside a module, however deep."""
        return [each for each in module.modules() if each is not module and each in self.names]

    def scripted_inside(self, module: nn.Module) -> list[nn.Module]:
        """Return the scripted modules that a module calls itself, with those inside them."""
        found = []
        for child in module.children():
            if isinstance(child, torch.jit.ScriptModule):
                found += [child, *self.inside(child)]
            elif isinstance(child, (nn.ModuleList, nn.ModuleDict)):
                found += self.scripted_inside(child)
        return found

    def left_out(self) -> Iterator[str]:
        """Yield the names of the modules and the parameters that are not chosen."""
        for module, name in self.names.items():
            if not self.is_recorded(module):
                yield name
            chosen = self.state(module)
            yield from (f"{name}.{key}" for key in own_state(module) if key not in chosen)
