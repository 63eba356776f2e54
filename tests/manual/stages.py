"""The files that each page's commands name. A function has its page's name, and writes into the current folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tensordrift.tensors.placements import Shard
from tests.ascend.graphs import overflow_record, write_op
from tests.ascend.networks import compiled, framework
from tests.dumps import BF16, SAMPLES, forward, normal, write_msprobe, write_npy, write_safetensors
from tests.sharding import cut, write_mlps


def ascend(here):
    compiled(here / "dump", gain=1.05).rules(here / "model.json")
    framework(here / "golden")


def convert(here):
    compiled(here / "dump")


def msaccucmp(here):
    ascend(here)
    write_op(here / "overflows", "add", [np.full(4, np.inf, "f2")], task=2)
    write_op(here / "overflows", "Node_OpDebug", [overflow_record(2)], kind="Opdebug", task=3)


def checkpoints(here):
    proj, down, bias, embed = normal(8, 8), normal(16, 8), normal(8), normal(4, 8)
    golden = {"embed.weight": embed, "layers.0.proj.weight": proj, "layers.0.down.weight": down}
    converted = {"embed.weight": embed.astype(BF16), "layers.0.proj.weight": proj.T, "layers.0.down.weight": down.T}
    write_safetensors(here / "original.safetensors", golden | {"layers.0.qkv.bias": bias})
    write_safetensors(here / "converted.safetensors", converted | {"rope.inv_freq": bias})


def formats(here):
    runners = [json.loads((SAMPLES / f"polygraphy/{name}.json").read_text()) for name in ("healthy", "golden")]
    (here / "both.json").write_text(json.dumps(runners[0] | {"lst": runners[0]["lst"] + runners[1]["lst"]}))


def onnx(here):
    quantization = pytest.importorskip("onnxruntime.quantization")
    from tests.onnx_capture.graphs import helper, model_of

    x, weight = normal(6, 32), normal(32, 48, seed=1) / 8
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "dense"), helper.make_node("Tanh", ["h"], ["y"], "act")]
    (here / "model.onnx").write_bytes(model_of(nodes, {"x": x}, {"w": weight}).SerializeToString())
    quantization.quantize_dynamic(here / "model.onnx", here / "model_quantized.onnx", reduce_range=True)
    np.savez(here / "inputs.npz", x=x)
    write_npy(here / "dumps/original", {"hidden": x @ weight, "output": np.tanh(x @ weight)})


def ports(here):
    run = {
        f"layers.{layer}.{part}": normal(6, 8, seed=3 * layer + at)
        for layer in range(3)
        for at, part in enumerate("qkv")
    }
    write_npy(here / "original", run | {"logits": normal(6, 11)})
    write_npy(
        here / "port", {name.replace("layers.", "h"): each.T for name, each in run.items()} | {"scores": normal(6, 11)}
    )


def ranks(here):
    for side in ("target", "golden"):
        (here / side).symlink_to(Path("data/sample", side))
    (here / "merge.yaml").write_text("api: [all_reduce]\ncompare_index: [Cosine]\n")


def shards(here):
    write_mlps(here / "target", {"dp": 2, "tp": 2})
    write_mlps(here / "golden")
    for size in (1, 2):
        for rank in range(size):
            weight = cut(normal(16, 8), [("tp", Shard(0))], {"tp": size}, {"tp": rank})
            op = forward([], normal(3, 8) @ weight.T, weight=weight)
            write_msprobe(here / f"tp{size}/rank{rank}", {"Module.attention.linear_qkv.Linear.forward.0": op})


def gguf(here):
    (here / "model.gguf").symlink_to(SAMPLES / "gguf/llama-Q4_K_M.gguf")
    (here / "hf_folder").symlink_to(SAMPLES / "gguf/llama")


def storage(here):
    for folder in ("bucket/golden", "bucket/tonight", "tonight"):
        write_npy(here / folder, {"logits": normal(6, 11)})
    shutil.make_archive(here / "tonight", "gztar", here, "tonight")
    shutil.make_archive(here / "bucket/old", "zip", here / "bucket", "golden")
