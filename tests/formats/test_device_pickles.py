"""Tensors that were saved from an NPU or XLA device, and DTensors."""

import subprocess
import sys

import numpy as np
import pytest

from tensordrift.formats import torch_save
from tests.dumps import call, normal, plain, tensor, write_pt

A = normal(16, 8)

SAVE_DTENSORS = """
import torch
from torch.distributed import init_process_group
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
mesh, local = init_device_mesh("cpu", (2,)), torch.arange(12.0).reshape(3, 4)
placed = {"whole": Replicate(), "shard": Shard(0), "term": Partial()}
saved = {name: DTensor.from_local(local, mesh, [place]) for name, place in placed.items()}
torch.save(saved | {"parameter": torch.nn.Parameter(saved["shard"])}, "x.pt")
"""


def from_npu(array, layout=None):
    usual = tensor(array, rebuild="torch_npu.utils.storage._rebuild_npu_tensor").removesuffix(b"tR")
    return usual + (layout or plain(2)) + b"tR"


def from_xla(array):
    rebuild = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
    return call(rebuild, tensor(array), b"ctorch\nfloat32\n", plain("xla:0"), plain(False))


@pytest.mark.parametrize(
    "saved",
    [from_npu, lambda array: from_npu(array, call("torch_npu.npu._format.Format", plain(29))), from_xla],
    ids=["npu", "npu_with_named_format", "xla"],
)
@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_tensor_saved_from_a_device_is_compared(tmp_path, compare, saved, scale, verdict):
    target = write_pt(tmp_path / "target.pt", A * np.float32(scale), opcodes=saved(A))
    assert compare(target, write_pt(tmp_path / "golden.pt", A)).verdict == verdict


def test_a_dtensor_is_the_part_that_its_rank_held(tmp_path):
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "-c", SAVE_DTENSORS], cwd=tmp_path, check=True)
    found = {entry.key: entry for entry in torch_save.load(str(tmp_path / "x.pt")).entries()}
    for name in "whole", "shard", "parameter":
        np.testing.assert_array_equal(found[name].view.read_all(), np.arange(12).reshape(3, 4))
    assert "full_tensor()" in found["term"].damage
