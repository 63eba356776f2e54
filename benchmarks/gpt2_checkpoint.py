"""Check a real conversion of GPT-2: `python -m benchmarks.gpt2_checkpoint`.

Two ranks save openai-community/gpt2 again with PyTorch, its qkv split and its linear weights as [out, in].
That must pass against the original. Saved with one square weight left as it was, that key must be named as transposed.
"""

import json
import os
import subprocess
import sys
import tempfile

from benchmarks.peer import peer_python
from benchmarks.timing import DATA, ROOT, TENSORDRIFT, time_command

FOLDER = DATA / "checkpoints" / "gpt2"
FORGOTTEN = "h.7.attn.c_proj.weight"
AOA = """\
h.$LAYER_ID.attn.q.weight^T, h.$LAYER_ID.attn.k.weight^T, h.$LAYER_ID.attn.v.weight^T -> h.$LAYER_ID.attn.c_attn.weight, axis=1
h.$LAYER_ID.attn.q.bias, h.$LAYER_ID.attn.k.bias, h.$LAYER_ID.attn.v.bias -> h.$LAYER_ID.attn.c_attn.bias, axis=0
h.$LAYER_ID.attn.c_proj.weight^T -> h.$LAYER_ID.attn.c_proj.weight
h.$LAYER_ID.mlp.c_fc.weight^T -> h.$LAYER_ID.mlp.c_fc.weight
h.$LAYER_ID.mlp.c_proj.weight^T -> h.$LAYER_ID.mlp.c_proj.weight
"""  # noqa: E501


def convert() -> None:
    """In the peer's environment, which has torch and the hub's client."""
    from huggingface_hub import hf_hub_download
    from torch.multiprocessing import spawn

    original = FOLDER / "model.safetensors"
    original.unlink(missing_ok=True)
    original.symlink_to(hf_hub_download("openai-community/gpt2", original.name))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as meeting:
        spawn(save, (meeting,), nprocs=2)


def save(rank: int, meeting: str) -> None:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=rank, world_size=2)
    mesh, original, state = init_device_mesh("cpu", (2,)), load_file(FOLDER / "model.safetensors"), {}

    def spread(name, tensor):
        axis = int(name.endswith("c_proj.weight"))  # row-parallel
        return distribute_tensor(tensor.contiguous(), mesh, [Shard(axis)], src_data_rank=None)

    for name, tensor in original.items():
        turned = tensor.t() if ".c_" in name else tensor
        names = [name.replace("c_attn", part) for part in "qkv"] if "c_attn" in name else [name]
        for each, part in zip(names, turned.chunk(len(names)), strict=True):
            state[each] = spread(each, part) if part.ndim == 2 else part
    dcp.save(state, checkpoint_id=FOLDER / "right")
    dcp.save(state | {FORGOTTEN: spread(FORGOTTEN, original[FORGOTTEN])}, checkpoint_id=FOLDER / "wrong")
    dist.destroy_process_group()


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (FOLDER / "wrong" / ".metadata").exists():
        subprocess.run([peer_python(), "-m", "benchmarks.gpt2_checkpoint", "convert"], check=True, cwd=ROOT)
    (FOLDER / "gpt2.aoa").write_text(AOA)
    with tempfile.TemporaryDirectory() as store:
        flags = [FOLDER / "model.safetensors", "--aoa", FOLDER / "gpt2.aoa", "--direct", "--store", store]
        right, wrong = ([*TENSORDRIFT, "checkpoint", FOLDER / target, *flags] for target in ("right", "wrong"))
        subprocess.run(right, check=True)
        fault = json.loads(subprocess.run([*wrong, "--json"], stdout=subprocess.PIPE).stdout)["first_fault"]
        print(f"\nWith {FORGOTTEN} left as it was: {fault}\nThe right one: {time_command(right)}")
    if not fault or (fault["tensor"], fault["kind"]) != (FORGOTTEN, "transposed"):
        sys.exit("That key was not named as transposed.")


if __name__ == "__main__":
    convert() if sys.argv[1:] == ["convert"] else main()
