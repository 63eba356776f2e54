"""The architectures of the held-out split. It was blind until it was scored and looked at."""

import torch
import transformers
from torch import Tensor, nn
from transformers.models.dac.modeling_dac import DacDecoder

from benchmarks.zoo.samples import ROWS, voices

from .models import (
    SIZES,
    Architecture,
    Subject,
    as_if_trained,
    classifier,
    decoder,
    encoder,
    encoder_decoder_sizes,
    images,
    pretrained,
    pretrained_text,
    seeded,
    tokens,
    translation,
)


def _vit(side: int = 80) -> Subject:
    model = pretrained("ForImageClassification", "google/vit-base-patch16-224", num_hidden_layers=2)
    embeddings = model.vit.embeddings
    places = torch.empty(1, 1 + (side // 16) ** 2, model.config.hidden_size)
    embeddings.position_embeddings.data = embeddings.interpolate_pos_encoding(places, side, side)
    embeddings.image_size = embeddings.patch_embeddings.image_size = side, side
    return model, images(side)


def _moonshine() -> Subject:
    stacks = {f"{side}_num_hidden_layers": 3 for side in ("encoder", "decoder")}
    stacks |= {f"{side}_num_attention_heads": 4 for side in ("encoder", "decoder")}
    sizes = {name: size for name, size in SIZES.items() if not name.startswith("num_")}
    batch = {"input_values": voices(12_000, 0), "decoder_input_ids": tokens(24)["input_ids"]}
    return seeded("ForSpeechSeq2Seq", "moonshine", batch, **sizes, **stacks)


class Vocoder(nn.Module):
    """The decoder of the Descript audio codec: transposed and dilated convolutions, and snake activations."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"encoder_hidden_size": 16, "downsampling_ratios": [2, 2, 4], "decoder_hidden_size": 256}
        self.decoder = DacDecoder(transformers.DacConfig(**sizes))

    def forward(self, latents: Tensor) -> dict[str, Tensor]:
        return {"last_hidden_state": self.decoder(latents)}


ARCHITECTURES = {
    "pythia": pretrained_text(
        "sdpa bias", "ForCausalLM", "EleutherAI/pythia-70m", num_hidden_layers=3, use_cache=False
    ),
    "bloom": decoder("bias", "bloom", 48),
    "convnextv2": classifier(
        "bias convolution", "convnextv2", hidden_sizes=[32, 64, 128, 192], depths=[1, 1, 3, 1], initializer_range=0.06
    ),
    "gemma3": decoder(
        "sdpa", "gemma3_text", 48, num_key_value_heads=1, head_dim=32, query_pre_attn_scalar=32, sliding_window=16
    ),
    "vit": Architecture("sdpa bias convolution", _vit, pretrained=True),
    "deberta_v2": encoder(
        "bias",
        "deberta-v2",
        relative_attention=True,
        position_buckets=32,
        pos_att_type=["p2c", "c2p"],
        conv_kernel_size=3,
    ),
    "moonshine": Architecture("sdpa bias convolution", _moonshine),
    "deepseek_v3": decoder(
        "",
        "deepseek_v3",
        num_hidden_layers=4,
        num_key_value_heads=4,
        first_k_dense_replace=1,
        moe_intermediate_size=128,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        q_lora_rank=96,
        kv_lora_rank=64,
        qk_rope_head_dim=16,
        qk_nope_head_dim=32,
        v_head_dim=32,
    ),
    "distilbert": pretrained_text("sdpa bias", "ForMaskedLM", "distilbert/distilbert-base-uncased", n_layers=2),
    "poolformer": classifier(
        "bias convolution", "poolformer", hidden_sizes=[32, 64, 128, 192], depths=[1, 2, 3, 1], initializer_range=0.06
    ),
    "efficientnet": classifier(
        "bias convolution", "efficientnet", width_coefficient=0.5, depth_coefficient=0.5, hidden_dim=640
    ),
    "cohere": decoder("sdpa", "cohere", num_key_value_heads=2, use_qk_norm=True, logit_scale=1.0, hidden_size=192),
    "mpnet": pretrained_text("bias", "", "sentence-transformers/all-mpnet-base-v2", num_hidden_layers=2),
    "dac": Architecture("bias convolution", lambda: as_if_trained(Vocoder(), {"latents": torch.randn(ROWS, 128, 32)})),
    "modernbert": encoder("sdpa", "modernbert", local_attention=32, num_hidden_layers=8),
    "swin": classifier(
        "bias convolution",
        "swin",
        image_size=64,
        embed_dim=48,
        depths=[2, 2, 2],
        num_heads=[2, 4, 8],
        window_size=4,
        initializer_range=0.07,
    ),
    "mbart": Architecture(
        "sdpa bias", lambda: seeded("ForSeq2SeqLM", "mbart", translation(), **encoder_decoder_sizes())
    ),
    "imagegpt": Architecture("bias", lambda: seeded("", "imagegpt", tokens(64), **SIZES)),
    "nemotron": decoder(
        "bias", "nemotron", num_key_value_heads=2, mlp_bias=True, hidden_size=256, initializer_range=0.045
    ),
    "granitemoe": decoder(
        "sdpa", "granitemoe", num_hidden_layers=4, intermediate_size=128, num_local_experts=4, attention_multiplier=0.18
    ),
}
