"""Write dumps.tar.xz: captures of Megatron-Core 0.16.1's GPT on gloo ranks. It needs `pip install megatron-core`.

`write` makes any other layout, and plants faults.
"""

import os
import zlib
from contextlib import nullcontext

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import distributed

import tensordrift

WORDS, LENGTH, BATCH = 20, 8, 2


def without_cuda():
    torch.cuda.current_device = lambda: "cpu"
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: nullcontext()
    # Apex's norm needs a GPU, and Megatron refuses PyTorch's under sequence parallelism only as it marks no gradients.
    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps: getattr(torch.nn, config.normalization)(
        hidden_size, eps
    )


def gpt(ranks, *, layers=1, groups=4, gated=False, tied=False, vocabulary=32, sequence=False, **settings):
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=8,
        kv_channels=4,
        num_query_groups=groups,
        gated_linear_unit=gated,
        activation_func=torch.nn.functional.silu if gated else torch.nn.functional.gelu,
        tensor_model_parallel_size=ranks,
        sequence_parallel=sequence,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        **settings,
    )
    spec = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm)
    model = GPTModel(config, spec, vocabulary, LENGTH, share_embeddings_and_output_weights=tied)
    for name, weight in model.named_parameters():  # the same in every layout, as from one checkpoint
        weight.data = shard_of(name, weight, ranks, 2 if gated and "fc1" in name else 1).to(weight.dtype)
    return model


def shard_of(name, weight, ranks, runs):
    dim, is_cut, shape = (
        getattr(weight, "partition_dim", 0),
        getattr(weight, "tensor_model_parallel", 0),
        [*weight.shape],
    )
    if is_cut:
        shape[dim] *= ranks
    random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    whole = torch.stack([torch.randn(shape[1:], generator=random) for _ in range(shape[0])]) / 4
    if not is_cut:
        return whole + ("norm.weight" in name)
    return torch.cat([run.chunk(ranks, dim)[distributed.get_rank()] for run in whole.chunk(runs, dim)], dim)


def run(rank, folder, ranks, change, options):
    torch.set_num_threads(1)
    without_cuda()
    distributed.init_process_group("gloo", f"file://{folder}.ranks", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(ranks)
    model = gpt(ranks, **options)
    if change:
        change(model, rank)
    tokens = torch.randint(WORDS, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    positions, mask = torch.arange(LENGTH).expand(BATCH, -1), torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    with tensordrift.capture(model, folder):
        model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous()).mean().backward()
    distributed.barrier()


def write(folder, ranks, change=None, **options):
    """`change(model, rank)` may plant a fault."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run, (str(folder), ranks, change, options), ranks, start_method="fork")
