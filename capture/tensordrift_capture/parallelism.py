"""How a model is spread over ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .snapshots import is_distributed

DDP, FSDP2 = "DDP", "FSDP2"


def is_fully_sharded(module: nn.Module) -> bool:
    return any(base.__name__ in ("FSDPModule", "ReplicateModule") for base in type(module).__bases__)


def resting_shards(model: nn.Module) -> set[torch.Tensor]:
    """Return the parameters that FSDP2 holds between passes. A module computes with others, which it gathers."""
    sharded = filter(is_fully_sharded, model.modules())
    return {each for module in sharded for each in module.parameters() if is_distributed(each)}


def is_inside_ddp() -> bool:
    return getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None) is not None


def kinds(outermost: Iterable[nn.Module]) -> dict[str, int]:
    """Return the kinds of parallelism, each with its number of ranks. Call it between passes."""
    found: dict[str, int] = {}
    for model in outermost:
        shards = resting_shards(model)
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                found[DDP] = module.process_group.size()
        for parameter in filter(is_distributed, model.parameters()):
            found |= _of_mesh(parameter, parameter in shards)
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        found["Megatron tensor"] = megatron.get_tensor_model_parallel_world_size()
    return {kind: count for kind, count in found.items() if count > 1 or kind == FSDP2}


def _of_mesh(parameter: Any, is_resting: bool) -> dict[str, int]:
    mesh, placements = parameter.device_mesh, parameter.placements
    if not is_resting:
        return {"DTensor": mesh.size()}
    # FSDP2's axes come first: one that replicates, if it has two, and then one that shards.
    axis = int(len(placements) > 1 and placements[0].is_replicate())
    found = {"replicated": mesh.size(0) if axis else 1, FSDP2: mesh.size(axis)}
    rest = mesh.size() // (found["replicated"] * found[FSDP2])
    return found | ({"DTensor": rest} if rest > 1 else {})
