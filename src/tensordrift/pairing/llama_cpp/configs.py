"""Holding a GGUF file's settings, and the tensors that are made from settings, to the other side's config.json."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensordrift import storage
from tensordrift.errors import InputError, UnreadableError
from tensordrift.files import read_json
from tensordrift.formats.checkpoints.gguf_files import Gguf
from tensordrift.formats.checkpoints.keys import Value
from tensordrift.tensors.views import Array

Config = Mapping[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "rope.freq_base": "rope_theta",
}
_DEFAULTS = {"rope.freq_base": 10000.0}  # what llama.cpp takes where the file says nothing


def read_config(folder: str) -> Config:
    """Return the folder's config.json, with the text model's and RoPE's settings at the top. It may be empty."""
    config = _read(f"{folder}/config.json")
    for section in ("text_config", "rope_scaling", "rope_parameters", "full_attention"):
        config |= config[section] if isinstance(config.get(section), dict) else {}
    return config


def settings(file: Gguf, config: Config) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return the numbers that both have: the file's, and the config's as a GGUF file would round them."""
    ours, theirs = dict[str, Value](), dict[str, Value]()
    for name, key in _SETTINGS.items():
        value = _DEFAULTS.get(name) if file.setting(name) is None else file.setting(name)
        if isinstance(value, int | float) and isinstance(config.get(key), int | float) and abs(config[key]) < 1e38:
            ours[f"{file.architecture}.{name}"] = value
            theirs[f"{file.architecture}.{name}"] = (
                float(np.float32(config[key])) if type(value) is float else config[key]
            )
    return ours, theirs


def rope_tensors(config: Config) -> dict[str, Array]:
    """Return the factors that RoPE's frequencies are divided by, under llama.cpp's names."""
    kind = config.get("rope_type") or config.get("type")
    try:
        if kind in ("longrope", "su"):
            return {f"rope_factors_{n}.weight": np.array(config[f"{n}_factor"], np.float32) for n in ("long", "short")}
        return {"rope_freqs.weight": _llama3_factors(config)} if kind == "llama3" else {}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"config.json lacks a number that {kind} RoPE needs ({error}). Correct it.") from error


def token_count(folder: str) -> int | None:
    """Return the number of rows that the folder's tokenizer can ask for, if it has a tokenizer.json."""
    tokenizer = _read(f"{folder}/tokenizer.json")
    with suppress(KeyError, TypeError, ValueError):
        vocabulary = tokenizer["model"]["vocab"]
        ids = vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
        return int(max([*ids, *(token["id"] for token in tokenizer.get("added_tokens", ()))])) + 1
    return None


def _llama3_factors(config: Config) -> Array:
    """Return 1 for short waves and `factor` for long ones. Between them, the frequency moves linearly."""
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    turns = config["original_max_position_embeddings"] / (
        math.tau * config["rope_theta"] ** (np.arange(0, width, 2) / width)
    )
    low, high = config["low_freq_factor"], config["high_freq_factor"]
    kept = np.interp(turns, [low, high], [1 / config["factor"], 1])
    return np.asarray(1 / kept, np.float32)


def _read(path: str) -> dict[str, Any]:
    try:
        found = read_json(path) if storage.exists(path) else {}
    except UnreadableError as error:
        raise InputError(f"A GGUF file is held to this file too, which cannot be read: {error}") from error
    return found if isinstance(found, dict) else {}
