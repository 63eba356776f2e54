"""The words of a weight's name, spelled alike for all the usual code bases."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# The usual spellings of a weight's place. The first that fits a part of a name takes it.
_SPELLINGS = {
    "first norm": r"input_layernorm|(?<!post_)att(ention|n)_norm|ln_?1|(layer_?)?norm_?1|attention.output.layernorm",
    "second norm": r"post_attention_layernorm|(ffn|mlp)_norm|ln_?2|(layer_?)?norm_?2|output.layernorm",
    "gate": "w1",
    "down": "w2|fc2|linear2|dense_4h_to_h",
    "up": "w3|fc1|linear1|intermediate|c_fc|dense_h_to_4h",
    "q": "wq|query",
    "k": "wk|key",
    "v": "wv|value",
    "o": "wo|out|output|lm_head|head",
    "embed": "wte|embd|emb|embeddings?",
    "encoder": "enc",
    "decoder": "dec",
    "attn": "att|attention",
    "mlp": "ffn|feed_forward",
    "weight": "kernel|scale|gamma",
    "bias": "beta",
}
_PLACES = ("q", "k", "v", "gate", "up")


def weight_words(name: str, parts: int = 0, part: int = 0) -> set[str]:
    """Return a name's words. Of a fused weight's `parts`, each is what the name lists, or Q, K and V in that order."""
    for word, spellings in _SPELLINGS.items():
        name = re.sub(f"(?<![a-z])(?:{spellings})(?![a-z0-9])", f" {word} ", name, flags=re.IGNORECASE)
    words = [word.lower() for word in _WORD.findall(name)]
    if not parts:
        return set(words)
    listed = [each for word in words for each in (word if word in ("kv", "qk") else [word]) if each in _PLACES]
    listed = listed if len(listed) == parts else ["q", "k", "v"] * (parts == 3)
    return {*(word for word in words if word not in _PLACES), *listed[part : part + 1]}
