"""One rank of two, which writes every parallel run that test_parallel.py compares."""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensordrift
from tests.capturing.llama import Llama, adamw, train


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


def small(mesh=None, hook=None):
    """Return two layers under FSDP2, or else DDP. The last bias has one element, so rank 1's shard of it is empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    if mesh:
        return fully_shard(model, mesh=mesh)
    model = nn.parallel.DistributedDataParallel(model)
    if hook:
        model.register_comm_hook(None, lambda state, bucket: hook(state, bucket))  # gloo is refused bfloat16's by name
    return model


def too_large(state, bucket):
    bucket.buffer().mul_(1.1)
    return default_hooks.bf16_compress_hook(state, bucket)


def accumulate(folder, model, syncs=True, zeroes_before=(0,)):
    """Train on three passes a step. With `syncs`, each is reduced. Gradients are zeroed in place."""
    optimizer = adamw(model.parameters())
    torch.manual_seed(distributed.get_rank())
    with tensordrift.capture(model, folder, optimizer=optimizer) as run:
        for _ in range(2):
            for number, x in enumerate(torch.randn(3, 16, 32)):
                with nullcontext() if syncs or number == 2 else model.no_sync():
                    loss = model(x).square().mean()
                    if number in zeroes_before:
                        optimizer.zero_grad(set_to_none=False)
                    loss.backward()
            optimizer.step()
            run.step()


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
    accumulate(folder / "passes_fsdp", small(mesh))
    accumulate(folder / "passes_ddp", small())
    accumulate(folder / "passes_no_sync", small(), syncs=False)
    accumulate(folder / "passes_unzeroed", small(mesh), zeroes_before=())
    accumulate(folder / "passes_zeroed", small(mesh), zeroes_before=(0, 1))
    accumulate(folder / "passes_fp16", small(hook=default_hooks.fp16_compress_hook))
    accumulate(folder / "passes_bf16", small(hook=default_hooks.bf16_compress_hook))
    accumulate(folder / "passes_too_large", small(hook=too_large), syncs=False)
    distributed.barrier()
    distributed.destroy_process_group()
