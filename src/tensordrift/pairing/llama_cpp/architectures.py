"""What the converter changes in each architecture. It is a fixed table: a search would excuse a wrong layout."""

from typing import NamedTuple


class Architecture(NamedTuple):
    """The patterns are over the names of Hugging Face."""

    interleaves: bool = False  # the rows of each head of Q and K
    transposed: tuple[str, ...] = ()
    plus_one: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


# Buffers that llama.cpp computes itself, and the parts for images, which go into a file of their own.
ALWAYS_LEFT_OUT = (
    *("*.rotary_emb.inv_freq", "*.attention.bias", "*.attention.masked_bias"),
    *("*vision_tower.*", "*multi_modal_projector.*"),
)
_BERT_HEADS = ("*pooler.dense.*", "cls.predictions.*", "cls.seq_relationship.*", "lm_head.*")

ARCHITECTURES = {
    **dict.fromkeys(("llama", "granite", "olmo", "smollm3"), Architecture(interleaves=True)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), Architecture(plus_one=("*norm.weight",))),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "olmo2", "olmoe"), Architecture()),
    **dict.fromkeys(("phi2", "phi3", "starcoder2", "command-r", "stablelm", "t5"), Architecture()),
    "gpt2": Architecture(
        transposed=("*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"),
        left_out=("*.attn.bias", "*.attn.masked_bias"),
    ),
    "bert": Architecture(left_out=("*embeddings.position_ids", *_BERT_HEADS)),
}
