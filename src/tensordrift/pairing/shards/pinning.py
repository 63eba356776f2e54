"""What inference found, as a file for `--shards`."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensordrift.tensors.placements import Layout, Mesh, spell_layout
from tensordrift.vocabulary import AUTO

_COUNTER = re.compile(r"(?<=\.)\d+(?=\.)")
_HEADER = """\
# The placements that were inferred from shapes and values. Check them against the model, and give this file
# to --shards from then on. Tensors that are not listed are replicated. After a fault, they may be wrong.
"""


@dataclass(frozen=True)
class Inferred:
    mesh: Mesh
    golden_mesh: Mesh | None
    layouts: Mapping[str, Layout | None]  # by a tensor's name; None if a file cannot spell it


def as_yaml(steps: Sequence[Inferred]) -> str:
    """Tensors whose names differ only in their numbers share a line, if they share a layout."""
    first = steps[0]
    alike: dict[str, dict[str, Layout | None]] = defaultdict(dict)
    for step in (step for step in steps if (step.mesh, step.golden_mesh) == (first.mesh, first.golden_mesh)):
        for name, layout in step.layouts.items():
            alike[_pattern(name)].setdefault(name, layout)
    rules: dict[str, Layout | None] = {}
    for pattern, layouts in alike.items():
        rules |= {pattern: next(iter(layouts.values()))} if len(set(layouts.values())) == 1 else layouts
    meshes = {"mesh": first.mesh, "golden_mesh": first.golden_mesh}
    lines = [f"{key}: {{{_entries(mesh)}}}" for key, mesh in meshes.items() if mesh] + ["tensors:"]
    spelled = {
        name: f"{{{spell_layout(layout)}}}" if layout else AUTO for name, layout in rules.items() if layout != ()
    }
    lines += [f"  {json.dumps(name)}: {text}" for name, text in spelled.items()]
    return _HEADER + "\n".join(lines) + "\n"


def _pattern(name: str) -> str:
    numbers = iter(range(len(name)))
    return _COUNTER.sub(lambda _: f"{{n{next(numbers) or ''}}}", name)


def _entries(mesh: Mesh) -> str:
    return ", ".join(f"{axis}: {size}" for axis, size in mesh.items())
