"""Write the speed benchmark's pair with msprobe's dumper: pretrained distilgpt2, forward and backward.

OUT/golden is the fp32 run and OUT/target the bf16 run. Run it with the peer's interpreter (see peer.py).
"""

import argparse
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODEL = "distilbert/distilgpt2"
SIDES = {"golden": "float32", "target": "bfloat16"}
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote the weather in a "
    "green notebook. Ships rarely came that far north any more, but he held that a light which is only lit when "
    "somebody is looking is no light at all. In winter the supply boat was often a week late, and he learned to bake "
    "bread from whatever was left in the cupboard. His daughter wrote from the city that the harbour board meant to "
    "replace him with a lamp and a clock. He read the letter twice, folded it into the notebook, and went upstairs, "
    "because it was nearly six and the wind had turned to the east. "
)


def dump(folder: Path, dtype: str, level: str, batch: int, length: int) -> None:
    """Dump one training step. The folder appears only once it is whole."""
    import torch
    from msprobe.pytorch import PrecisionDebugger
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype), attn_implementation="eager")
    text = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids)
    tokens = text[torch.arange(batch * length) % len(text)].view(batch, length)

    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    debugger = PrecisionDebugger(task="tensor", level=level, dump_path=str(partial))
    debugger.start(model=model)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    debugger.stop()
    debugger.step()
    partial.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the pair; a side that is already there is kept")
    parser.add_argument("--level", choices=["L0", "L1", "mix"], default="L0", help="L0 gives 1.7 GB, mix over 3 GB")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=64)
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    # msprobe patches torch and keeps one debugger a process, so each side gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for side, dtype in SIDES.items():
            folder = options.out.resolve() / side
            if not folder.exists():
                pool.submit(dump, folder, dtype, options.level, options.batch, options.length).result()
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            print(f"{folder}: {dtype}, {size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
