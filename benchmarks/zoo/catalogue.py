"""Every target run of the zoo. Each faulty one also brings its healthy twin."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.nn import functional

from . import faults as f
from .runs import Fault, Run

LINEAR, ADDMM, CONV = "Functional.linear", "Torch.addmm", "Functional.conv2d"
LAYER_NORM, SOFTMAX = "Functional.layer_norm", "Functional.softmax"


def targets() -> list[Run]:
    """Calibration architectures first; a twin before its faults."""
    families = _moe, _lstm, _distilgpt2, _resnet50, _smollm2, _bert, _dinov2, _t5, _whisper, _wav2vec2, _mamba, _unet
    runs = [run for family in families for run in family()]
    return list(dict.fromkeys(each for run in runs for each in (run.twin, run)))


def _plant(run: Run, defect: f.Defect, path: str, size: float = 0.0, **where: Any) -> Run:
    return replace(run, fault=Fault(defect, path, size, **where))


def _moe() -> Iterator[Run]:
    run = partial(Run, "moe")
    bf16, fp16, mix = run("capture", "bf16"), run("L0", "fp16"), run("mix", "bf16")
    yield _plant(bf16, f.TOP_K, "blocks.1.moe.router", 1)
    yield _plant(bf16, f.SCALE, "blocks.0.attention.out", times_noise=4)
    yield _plant(bf16, f.OTHER_TOKENS, "embedding")
    yield _plant(fp16, f.MASK_OFF_BY_ONE, "blocks.1.attention", seen_at="out")
    yield _plant(fp16, f.GRADIENT_SCALE, "blocks.1.norm2", times_noise=5)
    yield _plant(mix, f.DROPPED_BIAS, "blocks.0.attention.out", api=LINEAR)
    yield _plant(run("capture", "bf16", optimizer="sgd"), f.OFFSET, "blocks.0.attention.qkv", 0.1, step=2)
    yield run("capture", "autocast", optimizer="adam")
    yield run("L1", "bf16", padded=True, sdpa=True)
    yield run("capture", "fp32", split_sums=True, optimizer="adam")


def _lstm() -> Iterator[Run]:
    run = partial(Run, "lstm")
    bf16, fp16 = run("L0", "bf16"), run("capture", "fp16", padded=True)
    yield _plant(bf16, f.DROPOUT_ON, "dropout")
    yield _plant(bf16, f.TRANSPOSED_WEIGHT, "mix")
    yield _plant(fp16, f.BAD_ROW, "upper", times_noise=5)
    yield _plant(fp16, f.WEIGHT_GRADIENT_SCALE, "head", 1.0)
    yield _plant(run("L0", "bf16", optimizer="adam"), f.SCALE, "norm", 0.1, step=1)
    yield _plant(run("capture", "fp32", split_sums=True), f.TRUNCATION, "head", 10)
    yield run("mix", "fp16", optimizer="sgd")


def _distilgpt2() -> Iterator[Run]:
    run = partial(Run, "distilgpt2")
    bf16, fp16, mix = run("capture", "bf16"), run("L0", "fp16"), run("mix", "bf16")
    yield _plant(bf16, f.SCALE, "transformer.h.1.mlp.c_fc", times_noise=3.3)
    yield _plant(bf16, f.ATTENTION_SCALE, "transformer.h.1.attn", 1.0, seen_at="c_proj")
    yield _plant(bf16, f.GRADIENT_SCALE, "transformer.h.1.mlp.c_proj", 0.5)
    yield _plant(fp16, f.OVERFLOW, "transformer.h.2.mlp.c_proj")
    yield _plant(fp16, f.STALE_WEIGHT, "transformer.h.1.attn.c_attn", times_noise=4)
    yield _plant(mix, f.SWAPPED_HEADS, "transformer.h.1.attn.c_attn", 64, api=ADDMM)
    yield _plant(mix, f.EPS, "transformer.h.0.ln_1", 1e-2, api=LAYER_NORM)
    yield _plant(run("capture", "fp32", split_sums=True), f.activation(functional.gelu), "transformer.h.1.mlp.act")
    yield _plant(run("L0", "bf16", statistics=True), f.SCALE, "transformer.h.1.attn.c_proj", 0.25)
    yield run("capture", "autocast")
    yield run("capture", "bf16", sdpa=True)
    yield run("L0", "fp32", sdpa=True, two_threads=True)
    yield run("L1", "fp16", padded=True, forward_only=True)


def _resnet50() -> Iterator[Run]:
    run = partial(Run, "resnet50")
    bf16, fp16 = run("capture", "bf16"), run("L1", "fp16", forward_only=True)
    stage = "resnet.encoder.stages"
    no_shortcut = f.no_residual(lambda block, x: block.activation(block.layer(x) + 0 * block.shortcut(x)))
    yield _plant(bf16, f.BATCH_STATISTICS, f"{stage}.1.layers.1.layer.0.normalization")
    yield _plant(bf16, no_shortcut, f"{stage}.2.layers.2", seen_at="activation")
    yield _plant(bf16, f.NOISE, f"{stage}.0.layers.1.layer.1.convolution", times_noise=5)
    yield _plant(fp16, f.SWAPPED_CHANNELS, f"{stage}.1.layers.0.layer.1.convolution", 4, api=CONV)
    yield _plant(fp16, f.OFFSET, f"{stage}.2.layers.1.layer.0.convolution", times_noise=4, api=CONV)
    yield _plant(run("capture", "fp32", split_sums=True), f.EPS, f"{stage}.1.layers.2.layer.1.normalization", 1e-3)
    yield run("capture", "autocast", training=True)
    yield run("capture", "fp16")
    yield run("L0", "bf16", statistics=True, forward_only=True)


def _smollm2() -> Iterator[Run]:
    run = partial(Run, "smollm2")
    bf16, fp16, mix = run("capture", "bf16"), run("L0", "fp16", padded=True), run("mix", "bf16")
    yield _plant(bf16, f.ROPE_BASE, "model.rotary_emb", 10_000)
    yield _plant(bf16, f.MASK_OFF_BY_ONE, "model.layers.1.self_attn", seen_at="o_proj")
    yield _plant(bf16, f.SCALE, "model.layers.2.mlp.up_proj", times_noise=3.5)
    yield _plant(bf16, f.GRADIENT_ROW, "model.layers.2.mlp.down_proj", times_noise=10)
    yield _plant(fp16, f.RMS_EPS, "model.layers.0.input_layernorm", 1e-3)
    yield _plant(fp16, f.activation(functional.gelu), "model.layers.1.mlp.act_fn")
    yield _plant(fp16, f.OTHER_TOKENS, "model.embed_tokens")
    yield _plant(mix, f.TRANSPOSED_WEIGHT, "model.layers.2.self_attn.o_proj", api=LINEAR)
    yield _plant(mix, f.TAIL_TILE, "model.layers.1.mlp.gate_proj", 16, api=LINEAR)
    yield _plant(
        run("capture", "fp32", sdpa=True, split_sums=True), f.TRUNCATION, "model.layers.3.self_attn.q_proj", 10
    )
    yield run("capture", "autocast")
    yield run("mix", "bf16", sdpa=True)


def _bert() -> Iterator[Run]:
    run = partial(Run, "bert")
    bf16, fp16, apis = run("L0", "bf16", padded=True), run("capture", "fp16"), run("L1", "bf16")
    no_input = f.no_residual(lambda output, x, _: output.LayerNorm(output.dropout(output.dense(x))))
    yield _plant(bf16, no_input, "encoder.layer.2.output", seen_at="LayerNorm")
    yield _plant(bf16, f.DROPOUT_ON, "encoder.layer.1.attention.output.dropout")
    yield _plant(bf16, f.WEIGHT_GRADIENT_SCALE, "encoder.layer.3.intermediate.dense", 1.0)
    yield _plant(fp16, f.ATTENTION_SCALE, "encoder.layer.3.attention.self", 1.0)
    yield _plant(fp16, f.OVERFLOW, "encoder.layer.4.intermediate.dense")
    yield _plant(fp16, f.OFFSET, "encoder.layer.2.attention.self.value", times_noise=4)
    yield _plant(apis, f.DROPPED_BIAS, "encoder.layer.1.intermediate.dense", api=LINEAR)
    yield _plant(apis, f.SCALE, "encoder.layer.2.attention.self", times_noise=5, api=SOFTMAX)
    yield _plant(run("capture", "autocast", optimizer="adam"), f.BAD_ROW, "encoder.layer.1.output.dense", 1.0, step=2)
    yield run("capture", "fp32", sdpa=True, two_threads=True)
    yield run("mix", "fp16", statistics=True)


def _dinov2() -> Iterator[Run]:
    run = partial(Run, "dinov2")
    bf16, fp16, fp32 = run("capture", "bf16"), run("mix", "fp16"), run("L0", "fp32", split_sums=True)
    yield _plant(bf16, f.SWAPPED_HEADS, "encoder.layer.1.attention.v_proj", 64)
    yield _plant(bf16, f.STALE_WEIGHT, "encoder.layer.2.mlp.fc1", times_noise=5)
    yield _plant(bf16, f.GRADIENT_SCALE, "encoder.layer.2.norm2", times_noise=4)
    yield _plant(fp16, f.TRUNCATION, "encoder.layer.1.mlp.fc2", 5, api=LINEAR)
    yield _plant(fp16, f.BAD_ROW, "encoder.layer.2.norm1", times_noise=4, api=LAYER_NORM)
    yield _plant(fp32, f.activation(partial(functional.gelu, approximate="tanh")), "encoder.layer.2.mlp.activation_fn")
    yield _plant(fp32, f.EPS, "encoder.layer.1.norm1", 1e-5)
    yield _plant(run("L0", "bf16", statistics=True), f.SCALE, "encoder.layer.1.attention.o_proj", 1.0)
    yield run("capture", "autocast", sdpa=True)
    yield run("capture", "fp32", split_sums=True, optimizer="sgd")


def _t5() -> Iterator[Run]:
    run = partial(Run, "t5")
    bf16, fp16 = run("capture", "bf16", padded=True), run("L0", "fp16")
    no_input = f.no_residual(lambda layer, x: layer.dropout(layer.DenseReluDense(layer.layer_norm(x))))
    yield _plant(bf16, f.ATTENTION_SCALE, "decoder.block.0.layer.1.EncDecAttention", 0.125, seen_at="o")
    yield _plant(bf16, no_input, "encoder.block.1.layer.1")
    yield _plant(bf16, f.NOISE, "encoder.block.1.layer.0.SelfAttention.v", times_noise=5)
    yield _plant(fp16, f.TRANSPOSED_WEIGHT, "decoder.block.1.layer.0.SelfAttention.k")
    yield _plant(fp16, f.GRADIENT_SCALE, "decoder.block.0.layer.2.DenseReluDense.wo", 1.0)
    yield _plant(fp16, f.SCALE, "encoder.block.0.layer.1.layer_norm", times_noise=3.3)
    yield _plant(
        run("L1", "bf16", forward_only=True), f.TAIL_TILE, "decoder.block.1.layer.1.EncDecAttention.q", 32, api=LINEAR
    )
    yield run("capture", "autocast", padded=True)
    yield run("L0", "fp32", split_sums=True)


def _whisper() -> Iterator[Run]:
    run = partial(Run, "whisper")
    bf16, fp16, mix = run("capture", "bf16"), run("L0", "fp16"), run("mix", "bf16")
    encoder, decoder = "model.encoder.layers", "model.decoder.layers"
    yield _plant(bf16, f.SCALE, f"{encoder}.1.fc1", times_noise=3.5)
    yield _plant(bf16, f.MASK_OFF_BY_ONE, f"{decoder}.1.self_attn", seen_at="out_proj")
    yield _plant(bf16, f.NOISE, f"{decoder}.0.encoder_attn.v_proj", times_noise=8)
    yield _plant(bf16, f.GRADIENT_SCALE, f"{decoder}.0.fc2", 0.5)
    yield _plant(fp16, f.SWAPPED_CHANNELS, "model.encoder.conv2", 8)
    yield _plant(fp16, f.STALE_WEIGHT, f"{decoder}.1.encoder_attn.k_proj", times_noise=5)
    yield _plant(fp16, f.BAD_COLUMN, f"{encoder}.0.fc2", times_noise=5)
    yield _plant(mix, f.DROPPED_BIAS, f"{encoder}.1.self_attn.q_proj", api=LINEAR)
    yield _plant(run("capture", "fp32", split_sums=True), f.EPS, f"{decoder}.0.final_layer_norm", 1e-3)
    yield run("capture", "autocast", sdpa=True)
    yield run("capture", "bf16", optimizer="adam")
    yield run("L1", "fp16", forward_only=True)
    yield run("mix", "bf16", statistics=True)


def _wav2vec2() -> Iterator[Run]:
    run = partial(Run, "wav2vec2")
    bf16, fp16, apis = run("capture", "bf16"), run("L0", "fp16"), run("L1", "bf16", forward_only=True)
    convolutions, layers = "wav2vec2.feature_extractor.conv_layers", "wav2vec2.encoder.layers"
    yield _plant(bf16, f.OFFSET, f"{convolutions}.2.conv", times_noise=4)
    yield _plant(bf16, f.DROPOUT_ON, "wav2vec2.feature_projection.dropout")
    yield _plant(bf16, f.TRANSPOSED_WEIGHT, f"{layers}.1.attention.out_proj")
    yield _plant(fp16, f.activation(functional.silu), f"{convolutions}.3.activation")
    yield _plant(fp16, f.WEIGHT_GRADIENT_SCALE, f"{layers}.0.feed_forward.output_dense", 1.0)
    yield _plant(fp16, f.BAD_ROW, f"{layers}.0.final_layer_norm", times_noise=5)
    yield _plant(apis, f.SWAPPED_HEADS, f"{layers}.0.attention.k_proj", 64, api=LINEAR)
    yield _plant(run("capture", "fp32", sdpa=True, split_sums=True), f.TRUNCATION, f"{layers}.1.attention.v_proj", 10)
    yield run("capture", "autocast")
    yield run("L0", "bf16", statistics=True)


def _mamba() -> Iterator[Run]:
    run = partial(Run, "mamba")
    bf16, fp16, mix = run("capture", "bf16"), run("L0", "fp16", padded=True), run("mix", "bf16")
    layers = "backbone.layers"
    yield _plant(bf16, f.SCALE, f"{layers}.1.mixer.x_proj", times_noise=4)
    yield _plant(bf16, f.RMS_EPS, f"{layers}.0.norm", 1e-2)
    yield _plant(bf16, f.GRADIENT_ROW, f"{layers}.1.mixer.out_proj", times_noise=10)
    yield _plant(bf16, f.OTHER_TOKENS, "backbone.embeddings")
    yield _plant(fp16, f.OVERFLOW, f"{layers}.2.mixer.in_proj")
    yield _plant(fp16, f.NOISE, f"{layers}.1.mixer.out_proj", times_noise=8)
    yield _plant(mix, f.TAIL_TILE, f"{layers}.1.mixer.in_proj", 8, api=LINEAR)
    yield _plant(run("capture", "bf16", optimizer="sgd"), f.OFFSET, f"{layers}.1.mixer.in_proj", 0.1, step=2)
    yield run("capture", "autocast", optimizer="adam")
    yield run("L1", "fp32", split_sums=True)
    yield run("mix", "fp16", statistics=True)


def _unet() -> Iterator[Run]:
    run = partial(Run, "unet")
    bf16, fp16, mix = run("capture", "bf16"), run("L0", "fp16"), run("mix", "bf16")
    no_input = f.no_residual(lambda it, x: it.act2(it.norm2(it.conv2(it.act1(it.norm1(it.conv1(x)))))))
    yield _plant(bf16, f.ALIGNED_CORNERS, "grow.1")
    yield _plant(bf16, no_input, "middle", seen_at="act2")
    yield _plant(bf16, f.SLOPE, "down.1.act2", 0.01)
    yield _plant(bf16, f.GRADIENT_SCALE, "up.0.conv2", 0.5)
    yield _plant(fp16, f.BAD_COLUMN, "down.1.conv2", times_noise=5)
    yield _plant(fp16, f.STALE_WEIGHT, "grow.0", times_noise=4)
    yield _plant(mix, f.SWAPPED_CHANNELS, "up.0.conv1", 2, api=CONV)
    yield _plant(run("capture", "fp32", split_sums=True), f.EPS, "middle.norm1", 1e-3)
    yield run("capture", "autocast", optimizer="adam")
    yield run("L0", "bf16", optimizer="sgd")
    yield run("L1", "fp16", statistics=True)
