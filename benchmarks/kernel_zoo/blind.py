"""The architectures of the blind split. Do not read this file while you work on the diagnosis."""

import torch

from benchmarks.zoo.samples import ROWS, voices

from .models import (
    SIZES,
    Architecture,
    Subject,
    classifier,
    decoder,
    encoder,
    encoder_decoder_sizes,
    pretrained_text,
    seeded,
    tokens,
    translation,
)


def _t5gemma() -> Subject:
    stack = SIZES | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 16,
    }
    return seeded(
        "ForSeq2SeqLM",
        "t5gemma",
        translation(),
        encoder=stack,
        decoder=dict(stack),
        vocab_size=SIZES["vocab_size"],
        initializer_range=0.06,
    )


def _switch() -> Subject:
    sizes = {
        "vocab_size": SIZES["vocab_size"],
        "d_model": 128,
        "d_kv": 32,
        "d_ff": 256,
        "num_heads": 4,
        "num_experts": 4,
    }
    layers = {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    return seeded("ForSeq2SeqLM", "switch_transformers", translation(), **sizes, **layers, use_cache=False)


def _speech_to_text() -> Subject:
    batch = {"input_features": torch.randn(ROWS, 128, 80), "decoder_input_ids": tokens(24)["input_ids"]}
    model, _ = seeded("ForSpeechSeq2Seq", "speech_to_text", batch, **encoder_decoder_sizes(), conv_channels=128)
    for stack in model.model.encoder, model.model.decoder:  # a run casts only the persistent buffers
        stack.embed_positions.register_buffer("weights", stack.embed_positions.weights, persistent=True)
    return model, batch


def _recogniser(traits: str, model_type: str) -> Architecture:
    sizes = SIZES | {"num_hidden_layers": 3, "conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}
    return Architecture(traits, lambda: seeded("ForCTC", model_type, {"input_values": voices(10_000, 0)}, **sizes))


ARCHITECTURES = {
    "falcon": decoder("sdpa", "falcon", 48),
    "regnet": classifier(
        "bias convolution", "regnet", hidden_sizes=[32, 64, 128, 192], depths=[1, 1, 3, 1], groups_width=16
    ),
    "roberta": pretrained_text(
        "sdpa bias", "ForMaskedLM", "FacebookAI/roberta-base", num_hidden_layers=2, use_cache=False
    ),
    "gpt_oss": decoder(
        "bias",
        "gpt_oss",
        num_hidden_layers=4,
        intermediate_size=128,
        num_key_value_heads=2,
        head_dim=32,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=16,
    ),
    "wavlm": _recogniser("bias convolution", "wavlm"),
    "t5gemma": Architecture("", _t5gemma),
    "beit": classifier(
        "bias convolution", "beit", **SIZES, image_size=64, patch_size=16, use_relative_position_bias=True
    ),
    "lfm2": decoder("sdpa convolution", "lfm2", num_key_value_heads=2, full_attn_idxs=[2, 4]),
    "bart": pretrained_text(
        "sdpa bias", "ForSeq2SeqLM", "facebook/bart-large-cnn", encoder_layers=1, decoder_layers=1, use_cache=False
    ),
    "convbert": encoder("bias convolution", "convbert", embedding_size=128),
    "bit": classifier(
        "bias convolution",
        "bit",
        embedding_size=32,
        hidden_sizes=[64, 128, 256, 384],
        depths=[1, 1, 2, 1],
        num_groups=8,
    ),
    "qwen2_moe": decoder(
        "sdpa bias",
        "qwen2_moe",
        num_hidden_layers=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=256,
    ),
    "speech_to_text": Architecture("bias convolution", _speech_to_text),
    "albert": pretrained_text("sdpa bias", "ForMaskedLM", "albert/albert-base-v2", num_hidden_layers=3),
    "cvt": classifier(
        "bias convolution", "cvt", embed_dim=[32, 96, 128], num_heads=[1, 3, 4], depth=[1, 2, 3], initializer_range=0.06
    ),
    "olmo2": decoder("sdpa", "olmo2", num_key_value_heads=2),
    "switch_transformers": Architecture("", _switch),
    "wav2vec2_conformer": _recogniser("bias convolution", "wav2vec2-conformer"),
}
