"""Writes tiny random models with transformers, and their GGUF files with llama.cpp's converter and quantiser.

    python make.py CONVERT_HF_TO_GGUF_PY LLAMA_QUANTIZE FOLDER [NAME...]

The files here are from the converter of build 8646 and the quantiser of build 9222. They have no vocabulary.
"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers

SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [1.1, 7.3], "short_factor": [1.0, 1.2]}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# By name: the model's type, and its own settings. The first eight are kept as samples.
MODELS = {
    "llama": ("llama", {"hidden_size": 256, "head_dim": 16, "intermediate_size": 32, "rope_parameters": LLAMA3}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen3moe": ("qwen3_moe", EXPERTS),
    "gemma3": ("gemma3_text", {"head_dim": 4}),
    "gpt2": ("gpt2", {"n_positions": 8, "n_ctx": 8, "n_inner": 8}),
    "bert": ("bert", {"max_position_embeddings": 8}),
    "roberta": ("roberta", {"max_position_embeddings": 10, "pad_token_id": 1}),
    "phi3": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 64}),
    "qwen2moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 8}),
    "olmoe": ("olmoe", EXPERTS),
    "gemma": ("gemma", {"head_dim": 4}),
    "gemma2": ("gemma2", {"head_dim": 4}),
    "llama_bias": ("llama", {"attention_bias": True}),
    "phi": ("phi", {"num_key_value_heads": 4}),
}


def save_model(name, folder):
    kind, settings = MODELS.get(name, (name, {}))
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = (transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM).from_config(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.05)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if name == "gemma3":  # the last rows of its embedding are padding
        tokens = {"model": {"vocab": {f"t{number}": number for number in range(20)}}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))


def main(script, quantise, out, *names):
    spec = importlib.util.spec_from_file_location("converter", script)
    spec.loader.exec_module(converter := importlib.util.module_from_spec(spec))
    for name in names or list(MODELS)[:8]:
        folder, file = Path(out, name), Path(out, f"{name}.gguf")
        save_model(name, folder)
        config = json.loads((folder / "config.json").read_text())
        if name in ("phi", "phi3", "stablelm"):  # the converter looks for these where transformers 4 kept them
            config |= {"rope_scaling": LONG} if name == "phi3" else config["rope_parameters"]
        kind = converter.ModelBase.from_model_architecture(config["architectures"][0])
        writer = kind(folder, converter.gguf.LlamaFileType.MOSTLY_F16, file, hparams=config)
        writer.set_vocab = lambda: None
        writer.write()
        if name == "llama":
            subprocess.run([quantise, file, Path(out, "llama-Q4_K_M.gguf"), "Q4_K_M", "1"], check=True)
            file.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
