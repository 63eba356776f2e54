"""What a port is given: a model's sizes and weights, and perhaps a bug."""

import re
from dataclasses import dataclass, field

# Each bug, with the parts of a layer that count as finding it.
BUGS = {
    "rope_layout": ("rotary", "attn"),
    "rope_base": ("rotary", "attn"),
    "attention_scale": ("attn",),
    "no_mask": ("attn",),
    "gate_and_up_swapped": ("act", "gate"),
    "gelu": ("act",),
    "o_transposed": ("o_proj", "attn_out"),
    "k_and_v_swapped": ("qkv", "rotary", "attn", ".k", ".v"),
    "norm_epsilon": ("post_attention_layernorm", "ffn_norm"),
    "stale_residual": ("post_attention_layernorm", "mid"),
    "down_scaled": ("down",),
    "next_layers_weight": ("down",),
}


@dataclass(frozen=True)
class Setup:
    weights: dict = field(repr=False)  # under Hugging Face's names
    layers: int
    heads: int
    kv_heads: int
    base: float
    epsilon: float
    bug: str | None = None
    where: int | None = None  # the layer that has it; None for all

    def has(self, bug, layer):
        return self.bug == bug and self.where in (None, layer)

    def weight(self, layer, part):
        """Return a layer's weight, as a loader with the bug gives it."""
        if self.has("k_and_v_swapped", layer):
            part = {"self_attn.k_proj": "self_attn.v_proj", "self_attn.v_proj": "self_attn.k_proj"}.get(part, part)
        is_next = part == "mlp.down_proj" and self.has("next_layers_weight", layer)
        weight = self.weights[f"model.layers.{(layer + is_next) % self.layers}.{part}.weight"]
        return weight.T if part == "self_attn.o_proj" and self.has("o_transposed", layer) else weight


def is_found(setup, name):
    """Return whether the name is of the part that has the bug, in the first layer that has it."""
    block = re.search(r"blocks\.(\d+)|block_(\d+)", name)
    layer = block and (int(block[1]) if block[1] else int(block[2]) - 1)
    return layer == (setup.where or 0) and any(part in name for part in BUGS[setup.bug])
