"""Writes dumps.tar.xz: what the debugger of transformers records of a tiny Llama and T5.

Run `python -m tests.samples.debugger.make` in the repository's root, with transformers installed.
"""

import copy
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

MODES = {"values": {"use_repr": False}, "printed": {}, "printed_all": {"do_prune_layers": False}}


def dump(model, folder, options, **inputs):
    with transformers.model_addition_debugger_context(model.eval(), debug_path=str(folder), **options):
        model.forward(**inputs, use_cache=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    golden = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, initializer_range=0.15, **sizes))
    faulty, ids = copy.deepcopy(golden), torch.randint(3, 16, (1, 4))
    faulty.model.layers[1].mlp.down_proj.weight.data *= 1.5
    runs = {"golden": golden, "healthy": copy.deepcopy(golden).bfloat16(), "faulty": faulty}
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    )
    with tempfile.TemporaryDirectory() as scratch:
        for mode, options in MODES.items():
            for name, model in runs.items():
                dump(copy.deepcopy(model), Path(scratch, mode, name), options, input_ids=ids)
        dump(golden, Path(scratch, "printed", "other_ids"), {}, input_ids=ids.flip(1))
        dump(t5, Path(scratch, "t5"), MODES["values"], input_ids=ids)
        shutil.make_archive(Path(__file__).with_name("dumps"), "xztar", scratch, owner="root", group="root")
