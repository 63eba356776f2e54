"""A model in GGUF: one file, or the several that it was split into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensordrift.errors import UnreadableError
from tensordrift.formats import gguf
from tensordrift.formats.checkpoints.keys import Checkpoint, Key

_PART = re.compile(r"(.*)-[0-9]{5}-of-(?!0{5})([0-9]{5})\.gguf", re.DOTALL)
_WEIGHED = ("q2", "q3", "q4", "q5", "q6")  # Q8_0 takes no importance matrix


@dataclass(frozen=True)
class Gguf(Checkpoint):
    settings: Mapping[str, gguf.Setting] = field(default_factory=dict)

    @property
    def architecture(self) -> str:
        return str(self.settings.get("general.architecture", ""))

    def setting(self, name: str) -> gguf.Setting | None:
        """Return a setting of the architecture, such as "attention.head_count"."""
        return self.settings.get(f"{self.architecture}.{name}")


def parts(path: str) -> list[str]:
    """Return the files of the model that a file belongs to, by their names, as llama.cpp finds them."""
    if not (found := _PART.fullmatch(path)):
        return [path]
    return [f"{found[1]}-{number:05}-of-{found[2]}.gguf" for number in range(1, int(found[2]) + 1)]


def read(path: str) -> Gguf:
    files = [gguf.read(part) for part in parts(path)]
    settings, keys = files[0][0], dict[str, Key]()
    if (count := settings.get("split.count") or 1) != len(files):
        raise UnreadableError(f"{path}: its model has {count} files. Keep the names that they were written under.")
    for tensor in (tensor for _, tensors in files for tensor in tensors):
        twice = tensor.name in keys and Key.damaged(f"{path}: two tensors are named {tensor.name!r}")
        is_weighed = "quantize.imatrix.file" in settings and (tensor.dtype or "").startswith(_WEIGHED)
        dtype = f"{tensor.dtype}{gguf.IMATRIX}" if is_weighed else tensor.dtype
        keys[tensor.name] = twice or Key(dtype, tensor.shape, tensor.view, tensor.damage)
    return Gguf((), ordered=False, keys=keys, source=path, settings=settings)
