"""llama.cpp's name for a key, from the table of the `gguf` package."""

import re

from tensordrift.formats.gguf import package

_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
# The converter changes these before it looks a name up.
_SPELLINGS = (
    (r"^(ro)?berta?\.|language_model\.", ""),
    (r"^classifier\.(weight|bias)$", r"classifier.out_proj.\1"),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^model\.(layers\.[0-9]+)\.block_sparse_moe\.experts\.", r"\1.feed_forward.experts."),
    (r"\.experts\.(gate|up|down)_proj$", r".experts.\1_proj.weight"),
)


class Names:
    def __init__(self, architecture: str) -> None:
        gguf = package()
        known = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items() if code in gguf.MODEL_TENSORS}
        self._table = gguf.get_tensor_name_map(known[architecture], 1) if architecture in known else None

    def of(self, key: str) -> str | None:
        """Return the name, or None if the table has none. Every layer is looked up as the first."""
        if self._table is None:
            return None
        for old, new in _SPELLINGS:
            key = re.sub(old, new, key)
        layer, first = _LAYER.search(key), _LAYER.sub("0", key, count=1)
        for spelling in (first, f"model.{first}"):
            if name := self._table.get_name(spelling, try_suffixes=(".weight", ".bias")):
                return _LAYER.sub(layer[0], name, count=1) if layer else str(name)
        return None
