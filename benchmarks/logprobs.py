"""Log-probabilities of a rollout against a trainer's, alone: `python -m benchmarks.logprobs`. It needs transformers."""

import tempfile
from itertools import product
from pathlib import Path

import torch
import transformers as hf

import tensordrift

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
PROMPTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time", "To make bread, you first")
NEW = 32


def rollout(model, tokenizer, temperature):
    """Return the sampled sequences with their mask, and the logits of each new token."""
    batch = tokenizer(list(PROMPTS), return_tensors="pt", padding=True)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
    found = model.generate(**batch, **sampling, max_new_tokens=NEW, output_logits=True, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, NEW), value=1)
    return found.sequences, mask, torch.stack(found.logits, 1).float()


def forced(model, ids, mask):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(ids, attention_mask=mask, position_ids=positions).logits[:, -NEW - 1 : -1].float()


def top_k(logits, chosen, k=20):
    """Return the logits as a sampler leaves them."""
    is_kept = (logits >= logits.topk(k).values[..., -1:]).scatter(-1, chosen, True)
    return logits.masked_fill(~is_kept, -torch.inf)


def judged(target, golden, chosen):
    with tempfile.TemporaryDirectory() as scratch:
        for side, logits in ("target", target), ("golden", golden):
            Path(scratch, side).mkdir()
            torch.save({"logprobs": logits.log_softmax(-1).gather(-1, chosen)[..., 0]}, Path(scratch, side, "batch.pt"))
        sides = Path(scratch, "target"), Path(scratch, "golden")
        result = tensordrift.compare(*sides, store=Path(scratch, "store"), config={"resources": {"workers": 0}})
        row = result.tensors.iloc[0]
    figures = f"{row.logprob_gap:.3f} | {row.logprob_worst:.2f} | {row.importance_ratio:.3f} | {row.logprob_trend:.1f}"
    return f"{result.verdict} | {figures}"


@torch.no_grad()
def main():
    hf.logging.set_verbosity_error()
    print("| Model | Temperature | Trainer | Verdict | Mean gap | Largest | Ratio | Trend |\n" + "|---" * 8 + "|")
    for name in MODELS:
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
        narrow, wide = (
            hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False)
            for dtype in (torch.bfloat16, torch.float32)
        )
        for seed, temperature in product(range(2, 4), (1.0, 0.7)):
            torch.manual_seed(seed)
            ids, mask, logits = rollout(narrow, tokenizer, temperature)
            chosen, own, golden = ids[:, -NEW:, None], logits / temperature, forced(narrow, ids, mask) / temperature
            pairs = {
                "bfloat16": (own, golden),
                "float32": (own, forced(wide, ids, mask) / temperature),
                "fault: 1.1 times the temperature": (own, golden / 1.1),
                "fault: 1.03 times the temperature": (own, golden / 1.03),
                "fault: no top-k": (top_k(own, chosen), golden),
                "fault: sees the pads": (own, forced(narrow, ids, torch.ones_like(mask)) / temperature),
            }
            for what, pair in pairs.items():
                print(f"| {name} | {temperature} | {what} | {judged(*pair, chosen)} |", flush=True)


if __name__ == "__main__":
    main()
