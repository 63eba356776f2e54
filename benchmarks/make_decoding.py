"""Write SmolLM2-135M decoding in bfloat16, and one float32 pass over the same tokens: OUT TOKENS."""

import sys
import time
from pathlib import Path

import torch
import transformers as hf

from tensordrift.capturing import capture

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "rivers", "the history of glass", "bees", "how compilers work", "Mars", "bread", "chess openings", "tides"


@torch.no_grad()
def main():
    out, new = Path(sys.argv[1]), int(sys.argv[2])
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    batch = tokenizer([f"Here is a long essay on {each}." for each in TOPICS], return_tensors="pt", padding=True)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, use_kernels=False)
    began = time.perf_counter()
    with capture(model, out / "target"):
        ids = model.generate(**batch, max_new_tokens=new, do_sample=True, eos_token_id=None)
    print(f"Decoding {new} tokens under capture took {time.perf_counter() - began:.0f} s.")
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, new), value=1)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    with capture(model, out / "golden"):
        model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), use_cache=False)


if __name__ == "__main__":
    main()
