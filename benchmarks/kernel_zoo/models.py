"""Build the zoo's small models and their batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.zoo.samples import ROWS, TEXT, Batch, image_batch

VOCABULARY = 1000
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.06,  # about 0.7 / sqrt(width), so that attention is not flat
    "pad_token_id": 0,
    "use_cache": False,
}
Subject = tuple[nn.Module, Batch]


@dataclass(frozen=True)
class Architecture:
    traits: str  # which of "sdpa", "bias" and "convolution" the model has
    build: Callable[[], Subject]
    pretrained: bool = False


def decoder(traits: str, model_type: str, length: int = 32, **settings: Any) -> Architecture:
    return Architecture(traits, lambda: seeded("ForCausalLM", model_type, tokens(length), **SIZES | settings))


def encoder(traits: str, model_type: str, **settings: Any) -> Architecture:
    return Architecture(traits, lambda: seeded("ForMaskedLM", model_type, tokens(40, padded=True), **SIZES | settings))


def classifier(traits: str, model_type: str, **settings: Any) -> Architecture:
    return Architecture(
        traits, lambda: seeded("ForImageClassification", model_type, images(), num_labels=100, **settings)
    )


def pretrained_text(traits: str, head: str, name: str, **settings: Any) -> Architecture:
    return Architecture(traits, lambda: pretrained_on_text(head, name, **settings), pretrained=True)


def seeded(head: str, model_type: str, batch: Batch, **settings: Any) -> Subject:
    """Return a model of the class `AutoModel<head>` with random weights, and its batch."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto_class = getattr(transformers, f"AutoModel{head}")
    return as_if_trained(
        auto_class.from_config(config, attn_implementation="eager", experts_implementation="eager"), batch
    )


def as_if_trained(model: nn.Module, batch: Batch) -> Subject:
    """Return the model with uneven norm weights and biases, and with batch norms that fit their inputs."""
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_parameters()
    for name, parameter in model.named_parameters():
        if parameter.squeeze().dim() == 1:
            parameter.data += torch.randn_like(parameter) * (0.1 if "bias" in name else 0.2)
    for norm in norms:
        norm.train().momentum = 1.0
        norm.bias.data += 1.5  # with half of its units off, a random network amplifies rounding as no trained one does
    if norms:
        side = batch["pixel_values"].shape[-1]
        model(pixel_values=torch.cat([image_batch(side, step)["pixel_values"] for step in range(8)]))
    return model.eval(), batch


def pretrained(head: str, name: str, **settings: Any) -> nn.Module:
    auto_class = getattr(transformers, f"AutoModel{head}")
    return auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="eager", **settings)


def pretrained_on_text(head: str, name: str, length: int = 32, **settings: Any) -> Subject:
    """Return the model with its vocabulary cut, and a batch of English text."""
    model = pretrained(head, name, **settings)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids[: ROWS * length])
    kept = torch.cat([torch.arange(VOCABULARY), ids]).unique()
    for tensor in [*model.parameters(), *model.buffers()]:
        if model.config.vocab_size in tensor.shape:
            tensor.data = tensor.data.index_select(tensor.shape.index(model.config.vocab_size), kept)
    return model, {"input_ids": torch.searchsorted(kept, ids).view(ROWS, length)}


def tokens(length: int = 32, *, padded: bool = False) -> Batch:
    """Return tokens whose frequencies follow Zipf's law. In a padded batch the last row is shorter."""
    ids = 3 + torch.multinomial(1 / torch.arange(1, VOCABULARY - 3), ROWS * length, replacement=True)
    mask = torch.ones(ROWS, length, dtype=torch.long)
    if padded:
        mask[-1, length * 2 // 3 :] = 0
    return {"input_ids": ids.view(ROWS, length) * mask, "attention_mask": mask}


def translation(length: int = 24) -> Batch:
    return {**tokens(length), "decoder_input_ids": tokens(length)["input_ids"]}


def images(side: int = 64) -> Batch:
    return {"pixel_values": image_batch(side, 0)["pixel_values"]}


def encoder_decoder_sizes(layers: int = 3) -> dict[str, Any]:
    """Return the settings of a model whose config follows BART's names."""
    stack = {"layers": layers, "attention_heads": 4, "ffn_dim": 384}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    shared = {name: SIZES[name] for name in ("vocab_size", "max_position_embeddings", "pad_token_id", "use_cache")}
    return stacks | shared | {"d_model": 128, "init_std": 0.06, "decoder_start_token_id": 1}
