"""The zoo's models, in three splits. docs/diagnosis.md says what the diagnosis had seen of each when it was scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from .samples import IGNORED, RATE, TEXT, Batch, image_batch, random_labels, text_batch, voices
from .small_models import MixtureOfExperts, Recurrent, UNet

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


def _byte_model(build: Callable[[], nn.Module]) -> Subject:
    return Subject(build().eval(), partial(text_batch, torch.tensor(list(TEXT.encode()))))


def _t5() -> Subject:
    encoder = _language_model(
        transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", num_layers=2, num_decoder_layers=2
    )

    def batch(step: int, padded: bool) -> Batch:
        source = encoder.batch(step, padded)
        return {**source, "decoder_input_ids": source["input_ids"]}

    return Subject(encoder.model, batch)


def _whisper(frames: int = 64) -> Subject:
    name = "openai/whisper-tiny"
    text = _language_model(transformers.AutoModelForSpeechSeq2Seq, name, encoder_layers=2, decoder_layers=2)
    encoder, decoder = text.model.model.encoder, text.model.model.decoder
    encoder.config.max_source_positions = frames // 2
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[: frames // 2])
    decoder.embed_tokens.padding_idx = None
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

    def batch(step: int, padded: bool) -> Batch:
        words, sound = text.batch(step, padded), voices(frames * extractor.hop_length, step)
        heard = extractor(list(sound.numpy()), sampling_rate=RATE, max_length=sound.shape[1], return_tensors="pt")
        return {**heard, "decoder_input_ids": words["input_ids"], "labels": words["labels"]}

    return Subject(text.model, batch)


def _wav2vec2() -> Subject:
    model = transformers.AutoModelForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", dtype=torch.float32, attn_implementation="eager", num_hidden_layers=2
    )
    return Subject(model, lambda step, _: {"input_values": voices(4000, step), "labels": random_labels(32, step, 12)})


def _mamba() -> nn.Module:
    config = transformers.MambaConfig(vocab_size=256, hidden_size=96, num_hidden_layers=3, use_cache=False)
    return transformers.MambaForCausalLM(config)


def _unet(side: int = 32, classes: int = 8) -> Subject:
    def batch(step: int, _: bool) -> Batch:
        return {**image_batch(side, step), "labels": random_labels(classes, step, side, side)}

    return Subject(UNet(classes).eval(), batch)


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
    "whisper": Architecture("blind", "pretrained whisper-tiny, first 2 + 2 layers, vocabulary cut", _whisper),
    "wav2vec2": Architecture("blind", "pretrained wav2vec2-base, first 2 layers, a quarter of a second", _wav2vec2),
    "mamba": Architecture("blind", "seeded 3-layer Mamba", partial(_byte_model, _mamba)),
    "unet": Architecture("blind", "seeded U-Net of three levels, 32-pixel images", _unet),
}


def _first_layers(subject: Subject, count: int) -> Subject:
    del subject.model.encoder.layer[count:]
    return subject


@lru_cache(maxsize=1)
def load(name: str) -> Subject:
    """The architecture's one model. Runs change it, so each takes place in a forked process."""
    torch.manual_seed(0)
    return ARCHITECTURES[name].build()
