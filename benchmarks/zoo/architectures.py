"""The zoo's models. Thresholds may be tuned on the calibration split; scores are reported on the held-out one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from .samples import IGNORED, TEXT, Batch, image_batch, text_batch
from .small_models import MixtureOfExperts, Recurrent

KEPT_TOKENS = 1024  # besides those of the text; whole vocabularies would be most of every dump


@dataclass(frozen=True)
class Subject:
    """A model in fp32 and eval mode, with its batch for (step, padded)."""

    model: nn.Module
    batch: Callable[[int, bool], Batch]


@dataclass(frozen=True)
class Architecture:
    split: str
    about: str
    build: Callable[[], Subject]


def loss(output: Mapping[str, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
    """Cross entropy, or for a bare encoder the distance to fixed features. A sum keeps fp16 gradients in range."""
    if "logits" in output:
        logits = output["logits"].float().flatten(0, -2)
        return functional.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED, reduction="sum")
    features = output["last_hidden_state"].float()
    wanted = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    return functional.mse_loss(features, wanted, reduction="sum") / features.shape[-1] ** 0.5


def _language_model(auto_class: Any, name: str, **config: object) -> Subject:
    model = auto_class.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", use_cache=False, **config
    )
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids)
    kept = torch.cat([torch.arange(KEPT_TOKENS), tokens]).unique()
    for parameter in model.parameters():
        if len(parameter) == model.config.vocab_size:
            parameter.data = parameter.data[kept]
    return Subject(model, partial(text_batch, torch.searchsorted(kept, tokens)))


def _image_model(auto_class: Any, name: str, side: int, **config: object) -> Subject:
    model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="eager", **config)
    return Subject(model, lambda step, _: image_batch(side, step))


def _byte_model(model_class: type[nn.Module]) -> Subject:
    return Subject(model_class().eval(), partial(text_batch, torch.tensor(list(TEXT.encode()))))


def _t5() -> Subject:
    encoder = _language_model(
        transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", num_layers=2, num_decoder_layers=2
    )

    def batch(step: int, padded: bool) -> Batch:
        source = encoder.batch(step, padded)
        return {**source, "decoder_input_ids": source["input_ids"]}

    return Subject(encoder.model, batch)


ARCHITECTURES = {
    "moe": Architecture(
        "calibration", "seeded 3-layer mixture of experts, top 2 of 4", partial(_byte_model, MixtureOfExperts)
    ),
    "lstm": Architecture("calibration", "seeded 2-layer LSTM", partial(_byte_model, Recurrent)),
    "distilgpt2": Architecture(
        "calibration",
        "pretrained distilgpt2, first 3 layers, vocabulary cut",
        partial(_language_model, transformers.AutoModelForCausalLM, "distilbert/distilgpt2", n_layer=3),
    ),
    "resnet50": Architecture(
        "calibration",
        "pretrained ResNet-50, 64-pixel images",
        partial(_image_model, transformers.AutoModelForImageClassification, "microsoft/resnet-50", 64),
    ),
    "smollm2": Architecture(
        "held_out",
        "pretrained SmolLM2-135M-Instruct, first 4 layers, vocabulary cut",
        partial(
            _language_model,
            transformers.AutoModelForCausalLM,
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            num_hidden_layers=4,
        ),
    ),
    "bert": Architecture(
        "held_out",
        "pretrained all-MiniLM-L6-v2 (a BERT), vocabulary cut",
        partial(_language_model, transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    ),
    "dinov2": Architecture(
        "held_out",
        "pretrained dinov2-small (a ViT), first 4 layers, 56-pixel images",
        lambda: _first_layers(_image_model(transformers.AutoModel, "facebook/dinov2-small", 56), 4),
    ),
    "t5": Architecture("held_out", "pretrained t5-small, first 2 + 2 layers, vocabulary cut", _t5),
}


def _first_layers(subject: Subject, count: int) -> Subject:
    del subject.model.encoder.layer[count:]
    return subject


@lru_cache(maxsize=1)
def load(name: str) -> Subject:
    """The architecture's one model. Runs change it, so each takes place in a forked process."""
    torch.manual_seed(0)
    return ARCHITECTURES[name].build()
