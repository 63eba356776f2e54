"""One rank of two, which writes every parallel run that test_parallel.py compares."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.capturing.llama import Llama, train


def fsdp(mesh, change=None, **options):
    model = Llama()
    for module in (*model.layers, model.head, model):
        fully_shard(module, mesh=mesh, **options)
    if change:
        change(model)
    return model


def summing(model):
    model.layers[1].set_gradient_divide_factor(1)
    model.layers[1].set_force_sum_reduction_for_comms(True)


def scaled_on_rank_1(model):
    if distributed.get_rank() == 1:
        model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, output: output * 1.01)


def clip_by_rank(model):
    gradients = [each.grad.to_local() for each in model.parameters()]
    norm = torch.cat([each.flatten() for each in gradients]).norm()
    for each in gradients:
        each.mul_((0.3 / norm).clamp(max=1))


def tensor_parallel(mesh, change=None):
    model = Llama()
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.layers:
        parallelize_module(layer.mlp, mesh, plan)
    if change:
        change(model)
    return model


def unreduced():
    model = nn.parallel.DistributedDataParallel(Llama())
    model.require_backward_grad_sync = False
    return model


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh, own = init_device_mesh("cpu", (2,)), {"first_batch": 10 * rank, "steps": 2}
    once = {"steps": 1, "recorded": False, "clip": None}
    train(folder / "fsdp", fsdp(mesh), steps=2)
    train(folder / "fsdp_bfloat16", fsdp(mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), steps=2)
    train(folder / "fsdp_clipped_by_rank", fsdp(mesh), clip=clip_by_rank, steps=1)
    train(folder / "fsdp_summing", fsdp(mesh, summing), **once)
    train(folder / "fsdp_scaled", fsdp(mesh, scaled_on_rank_1), **once)
    train(folder / "fsdp_functions", fsdp(mesh), level="functions", **once)
    train(folder / "tp", tensor_parallel(mesh), steps=1, clip=None)
    train(folder / "tp_scaled", tensor_parallel(mesh, scaled_on_rank_1), **once)
    train(folder / "own_fsdp", fsdp(mesh), **own)
    train(folder / "own_ddp", nn.parallel.DistributedDataParallel(Llama()), **own)
    train(folder / "own_unreduced", unreduced(), **own)
    distributed.barrier()
    distributed.destroy_process_group()
