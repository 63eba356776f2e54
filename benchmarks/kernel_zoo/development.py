"""The architectures that may be looked at while the diagnosis is built."""

from .models import SIZES, Architecture, encoder_decoder_sizes, images, seeded, tokens, translation

ARCHITECTURES = {
    "qwen3": Architecture(
        "sdpa", lambda: seeded("ForCausalLM", "qwen3", tokens(), **SIZES, num_key_value_heads=2, head_dim=32)
    ),
    "electra": Architecture(
        "sdpa bias", lambda: seeded("ForMaskedLM", "electra", tokens(48, padded=True), **SIZES, embedding_size=64)
    ),
    "mobilenet_v2": Architecture(
        "convolution",
        lambda: seeded("ForImageClassification", "mobilenet_v2", images(), depth_multiplier=0.5, num_labels=100),
    ),
    "marian": Architecture(
        "sdpa bias",
        lambda: seeded("ForSeq2SeqLM", "marian", translation(), **encoder_decoder_sizes(), activation_function="swish"),
    ),
    "mixtral": Architecture(
        "sdpa",
        lambda: seeded(
            "ForCausalLM",
            "mixtral",
            tokens(),
            **SIZES | {"num_hidden_layers": 4, "intermediate_size": 256},
            num_key_value_heads=2,
            num_local_experts=4,
        ),
    ),
    "segformer": Architecture(
        "bias convolution",
        lambda: seeded(
            "ForImageClassification", "segformer", images(), num_labels=100, depths=[1, 1, 2, 1], initializer_range=0.07
        ),
    ),
}
