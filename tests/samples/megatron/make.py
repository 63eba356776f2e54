"""Write dumps.tar.xz: captures of Megatron-Core 0.16.1's GPT on gloo ranks. It needs `pip install megatron-core`."""

import os
import re
import shutil
import tempfile
import zlib
from contextlib import nullcontext
from pathlib import Path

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
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run, (str(folder), ranks, change, options), ranks, start_method="fork")
    Path(f"{folder}.ranks").unlink(missing_ok=True)


def swap_gate_and_up(model, _):
    weight = model.decoder.layers[0].mlp.linear_fc1.weight
    weight.data = torch.cat(weight.data.chunk(2)[::-1])


def scale_one_key(model, rank):
    if rank == 3:
        attention = model.decoder.layers[0].self_attention.core_attention
        attention.register_forward_pre_hook(lambda _, given: (given[0], given[1] * 1.01, *given[2:]))


def drop_one_term(model, rank):
    if rank == 1:
        model.decoder.layers[0].mlp.linear_fc2.register_forward_pre_hook(lambda _, given: given[0] * 0)


def mask_padding(model, rank):
    def mask(_, __, output):
        width = output[0].shape[-1]
        return output[0].masked_fill(torch.arange(width) + rank * width >= WORDS, -1e9), output[1]

    model.output_layer.register_forward_hook(mask)


def mask_padding_and_scale_a_word(model, rank):
    mask_padding(model, rank)
    if rank == 1:
        model.output_layer.weight.data[1] *= 1.01


GATED = {"gated": True, "normalization": "RMSNorm", "add_bias_linear": False}
GROUPED = {"groups": 2, "qk_layernorm": True}
RUNS = {
    "plain_1": (1, None, {}),
    "sequence_2": (2, None, {"sequence": True}),
    "sequence_2_faulty": (2, drop_one_term, {"sequence": True}),
    "gated_1": (1, None, GATED),
    "gated_2": (2, None, GATED),
    "gated_2_faulty": (2, swap_gate_and_up, GATED),
    "grouped_1": (1, None, GROUPED),
    "grouped_4": (4, None, GROUPED),
    "grouped_4_faulty": (4, scale_one_key, GROUPED),
    "padded_2": (2, None, {"vocabulary": 44}),
    "masked_1": (1, mask_padding, {}),
    "masked_2": (2, mask_padding, {"vocabulary": 44}),
    "masked_2_faulty": (2, mask_padding_and_scale_a_word, {"vocabulary": 44}),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, (ranks, change, options) in RUNS.items():
            write(Path(scratch, name), ranks, change, **options)
        for index in Path(scratch).rglob("capture.json"):  # source lines name the folders of the machine
            index.write_text(re.sub(r'"/[^"]*?/(?=megatron/|torch/)', '"', index.read_text()))
        shutil.make_archive(Path(__file__).with_name("dumps"), "xztar", scratch, owner="root", group="root")
