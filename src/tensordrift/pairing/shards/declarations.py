"""What the user says of a sharded run: the file of `--shards`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import as_file, files
from typing import Annotated, Any, Literal

from pydantic import Field

from tensordrift import patterns
from tensordrift.errors import InputError
from tensordrift.tensors.placements import Layout, Mesh, Placement, parse_placement
from tensordrift.vocabulary import AUTO
from tensordrift.yaml_files import Strict, read_yaml, validate

PRESETS = ("megatron",)
STAGES = "pp"  # the mesh axis whose ranks hold different layers
MOST_RANKS = 1 << 20

_Mesh = Annotated[dict[str, Annotated[int, Field(ge=-1)]], Field(min_length=1, max_length=6)]


class _File(Strict):
    preset: Literal["megatron"] | None = None
    mesh: _Mesh
    golden_mesh: _Mesh | None = None
    tensors: dict[str, Any] | None = None


@dataclass(frozen=True)
class Declared:
    """With no mesh, it is inferred. A rule of None asks for its tensors' placements to be inferred."""

    mesh: Mesh | None = None
    golden_mesh: Mesh | None = None
    rules: Mapping[str, Layout | None] = field(default_factory=dict)
    own: tuple[str, ...] = ()  # the patterns that the user wrote, as against a preset's
    preset: tuple[str, ...] = ()

    def matching(self, name: str) -> list[str]:
        """The patterns that apply to a tensor: its very name, then the others in order."""
        return [name] * (name in self.rules) + [rule for rule in self._patterns if patterns.matches(rule, name)]

    def layout(self, matching: list[str]) -> Layout:
        """For each axis, the first rule that names it counts."""
        found: dict[str, Placement] = {}
        for pattern in matching:
            for axis, placement in self.rules[pattern] or ():
                found.setdefault(axis, placement)
        return tuple(found.items())

    @property
    def infers(self) -> bool:
        return None in self.rules.values()

    @cached_property
    def _patterns(self) -> list[str]:
        return [pattern for pattern in self.rules if not patterns.is_literal(pattern)]


def load_shards(given: str) -> Declared:
    """`given` is "auto", the name of a preset, or a path."""
    if given == AUTO:
        return Declared(rules={"*": None})
    if given in PRESETS:
        with as_file(files("tensordrift.conf") / "shards" / f"{given}.yaml") as path:
            preset = load_shards(str(path))
        return Declared(preset.mesh, rules=preset.rules, preset=(*preset.rules,))
    file = validate(_File, read_yaml(given), given)
    for key, mesh in (("mesh", file.mesh), ("golden_mesh", file.golden_mesh or {})):
        sizes = list(mesh.values())
        if 0 in sizes or sizes.count(-1) > 1 or abs(math.prod(sizes)) > MOST_RANKS:
            raise InputError(f"{given}: {key}: sizes go from 1 to {MOST_RANKS:,} in all. One may be -1, for the rest.")
    axes = [axis for axis in {**file.mesh, **(file.golden_mesh or {})} if axis != STAGES]
    rules = {}
    for pattern, value in (file.tensors or {}).items():
        try:
            rules[pattern] = _rule(value, axes)
        except ValueError as error:
            raise InputError(f"{given}: tensors: {pattern!r}: {error}.") from error
    inherited = load_shards(file.preset).rules if file.preset else {}
    if file.preset and "tp" not in axes:
        raise InputError(f"{given}: mesh: the preset cuts tensors along an axis called tp. Give the mesh one.")
    inherited = {pattern: rule for pattern, rule in inherited.items() if pattern not in rules}
    return Declared(file.mesh, file.golden_mesh, rules | inherited, (*rules,), (*inherited,))


def is_word(given: object) -> bool:
    """Whether --shards was given a word, and not a path."""
    return given in (AUTO, *PRESETS)


def filled(mesh: Mesh, ranks: int) -> Mesh:
    """The mesh, with a size for its -1 that makes room for so many ranks."""
    others = abs(math.prod(mesh.values()))
    return {axis: -(-ranks // others) if size == -1 else size for axis, size in mesh.items()}


def _rule(value: Any, axes: list[str]) -> Layout | None:
    if value == AUTO:
        return None
    if isinstance(value, str) and len(axes) == 1:
        value = {axes[0]: value}
    if not isinstance(value, dict) or not all(isinstance(text, str) for text in value.values()):
        raise ValueError(f"expected 'auto', or placements by mesh axis, such as {{{(axes or ['tp'])[-1]}: shard 0}}")
    for axis in value:
        if axis not in axes:
            raise ValueError(f"{axis!r} is not an axis that cuts tensors. The mesh has: {', '.join(axes) or 'none'}")
    return tuple((axis, parse_placement(text)) for axis, text in value.items())
