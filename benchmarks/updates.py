"""How near healthy updates come to their limits: `python -m benchmarks.updates`. It needs transformers."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import tensordrift
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.updates.findings import Updates
from tensordrift.settings import load_settings
from tensordrift.store import parquet

SIZES = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = {"vocab_size": 500, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "dropout_rate": 0}
MODELS = {
    "Llama": lambda **k: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **k)),
    "Phi": lambda **k: hf.PhiForCausalLM(hf.PhiConfig(**DECODER, **k)),
    "GPT-2": lambda **k: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **k)),
    "BERT": lambda **k: hf.BertForSequenceClassification(
        hf.BertConfig(**SIZES, intermediate_size=128, **NO_DROPOUT, **k)
    ),
    "T5": lambda **_: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
    "Mixtral": lambda **k: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4, **k)),
    "ResNet": lambda **_: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    ),
}
OPTIMIZERS = {
    "AdamW": lambda weights, other: torch.optim.AdamW(weights, 1e-3, weight_decay=0.1, fused=other),
    "SGD": lambda weights, other: torch.optim.SGD(weights, 0.03, 0.9, weight_decay=1e-4, nesterov=True, foreach=other),
    "RMSprop": lambda weights, _: torch.optim.RMSprop(weights, 2e-4),
}
MODES = {  # the dtype of the weights, and that of autocast
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "autocast bfloat16": (torch.float32, torch.bfloat16),
    "autocast float16": (torch.float32, torch.float16),
}


def train(folder, name, make, dtype=torch.float32, autocast=None, is_target=True):
    torch.manual_seed(0)
    model = MODELS[name](attn_implementation="eager" if is_target else "sdpa")
    for weight in model.state_dict(keep_vars=True).values():
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    optimizer, scaler = (
        make(model.parameters(), is_target),
        torch.amp.GradScaler("cpu", 1024, enabled=autocast is torch.half),
    )
    with tensordrift.capture(model, folder, optimizer=optimizer) as run:
        for ids in torch.randint(500, (5, 4, 16)):
            inputs = torch.randn(4, 3, 32, 32).to(dtype) if name == "ResNet" else ids
            with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                loss = model(inputs, labels=ids[:, 0] % 2 if name in ("BERT", "ResNet") else ids).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.step()
    return folder


def shares_of_limits(store, run_id):
    rows = Rows(parquet.read(store, run_id, "tensors"))
    with np.errstate(all="ignore"):
        updates = Updates(rows, load_settings().rules, *np.zeros((2, len(rows)), bool))
        errors = rows["update_err"], np.where(updates.is_final_gradient, rows["rel_l2"], 0)
        return [np.nanmax(each / updates.limit) for each in errors]


def main():
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)  # the order of sums depends on it
    found, passed = [], 0
    for name, (kind, make) in ((name, each) for name in MODELS for each in OPTIMIZERS.items()):
        with tempfile.TemporaryDirectory() as scratch:
            golden, store = train(Path(scratch, "golden"), name, make, is_target=False), Path(scratch, "store")
            for mode, dtypes in MODES.items():
                target = train(Path(scratch, mode), name, make, *dtypes)
                result = tensordrift.compare(target, golden, store=store, config={"resources": {"workers": 0}})
                found.append(shares_of_limits(store, result.run_id))
                passed += result.verdict == "pass"
                print(f"{name}, {kind}, {mode}: {found[-1][0]:.2f} {found[-1][1]:.2f} {result}", flush=True)
    update, gradient = np.max(found, 0)
    print(f"In {len(found)} runs, updates came to {update:.2f} of their limit, and final gradients to {gradient:.2f}.")
    print(f"{passed} of them pass.")


if __name__ == "__main__":
    main()
