"""One rank of several, which writes every run that test_data_parallel.py compares."""

import os
import sys
from contextlib import chdir
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.capturing.decoder import Decoder, generate, train


def fsdp(dtype=torch.float32):
    model = Decoder(dtype)
    for module in (*model.layers, model):
        fully_shard(module)
    return model


def tensor_parallel(scale=1):
    model, mesh = Decoder(), init_device_mesh("cpu", (2,))
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.layers:
        parallelize_module(layer.mlp, mesh, plan)
    model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, output: output * scale)
    return model


def scaled(scale):
    model = Decoder()
    product = model.layers[1].mlp.up_proj
    product.forward = lambda x: nn.Linear.forward(product, x) * scale
    return DistributedDataParallel(model)


def forgetful():
    model = Decoder()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["layers.1.mlp.up_proj.weight"])
    return DistributedDataParallel(model)


def clip_by_rank(weights):
    gradients = [each.grad.to_local() for each in weights]
    factor = 0.3 / torch.cat([each.flatten() for each in gradients]).norm()
    for each in gradients:
        each.mul_(factor.clamp(max=1))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    half, quarters = [[rank, rank + 2]], [[rank], [rank + 2]]
    for name, dtype in ("float32", torch.float32), ("bfloat16", torch.bfloat16):
        train(folder / f"ddp_{name}", DistributedDataParallel(Decoder(dtype)), quarters, ranks=2)
        train(folder / f"fsdp_{name}", fsdp(dtype), quarters, ranks=2)
    runs = {
        "unrecorded": (half, {"recorded": False}),
        "unsynced": (half, {"synced": False}),
        "means": (half, {"loss": "means"}),
        "same": ([[0, 1]], {}),
        "twice": ([[0, rank + 2]], {}),
    }
    for name, (parts, options) in runs.items():
        train(folder / name, DistributedDataParallel(Decoder()), parts, ranks=2, **options)
    train(folder / "scaled", scaled(1 + rank / 10), half, ranks=2)
    train(folder / "one_unreduced", forgetful(), half, ranks=2)
    train(folder / "clipped_by_rank", fsdp(), half, ranks=2, clip=clip_by_rank)
    generate(folder / "tp", tensor_parallel())
    generate(folder / "tp_scaled", tensor_parallel(1 + rank / 1000))
    if not rank:
        train(folder / "reference", Decoder(), [range(4)])
    sys.path.append(str(Path(__file__).parents[1] / "manual"))
    for name, fault in ("healthy_job", ""), ("faulty_job", "parallel"):  # docs/jobs/parallel.md
        os.environ["FAULTY"] = fault
        (folder / name).mkdir(exist_ok=True)
        with chdir(folder / name):
            exec((folder / "job.py").read_text(), {})
    distributed.barrier()
    distributed.destroy_process_group()
