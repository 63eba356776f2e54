"""Write dumps.tar.xz with msprobe 26.2.0: calls between two gloo ranks, with their arguments in every order.

The runs are all healthy. They differ in what their buffers held before, and in how they give their arguments.
"""

import os
import tarfile
import tempfile
from pathlib import Path

import torch
from msprobe.pytorch import PrecisionDebugger
from torch import distributed as dist


def calls(rank, x, buffer):
    """Yield each collective's name, with its arguments in the order of its signature."""
    yield "all_gather_into_tensor", {"output_tensor": buffer(16), "input_tensor": x}
    yield "all_gather", {"tensor_list": [buffer(8), buffer(8)], "tensor": x}
    yield "gather", {"tensor": x, "gather_list": None if rank else [buffer(8), buffer(8)], "dst": 0}
    yield "scatter", {"tensor": buffer(8), "scatter_list": None if rank else [x, x], "src": 0}
    yield "broadcast", {"tensor": buffer(8) if rank else x.clone(), "src": 0}
    yield "reduce_scatter_tensor", {"output": buffer(4), "input": x}
    yield "all_to_all_single", {"output": buffer(8), "input": x}
    yield "all_reduce", {"tensor": x.clone(), "op": dist.ReduceOp.SUM}
    yield ("recv", {"tensor": buffer(8), "src": 0}) if rank else ("send", {"tensor": x, "dst": 1})


def run(rank, folder, junk, by_keyword):
    dist.init_process_group("gloo", f"file://{folder}.ranks", rank=rank, world_size=2)
    debugger = PrecisionDebugger(task="tensor", dump_path=folder, level="L1")
    torch.manual_seed(rank)
    x = torch.randn(8, 8)
    debugger.start()
    x = torch.tanh(x)
    for name, arguments in calls(rank, x, lambda rows: torch.full((rows, 8), junk)):
        api = getattr(dist, name)
        api(**dict(reversed(arguments.items()))) if by_keyword else api(*arguments.values())
    received = torch.full((8, 8), junk)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, x, 1 - rank)]
    ):
        work.wait()
    torch.tanh(received)
    debugger.stop()
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    runs = {"keywords": (7.0, True), "keywords_nan": (torch.nan, True), "positions": (-3e8, False)}
    with (
        tempfile.TemporaryDirectory() as out,
        tarfile.open(Path(__file__).with_name("dumps.tar.xz"), "w:xz") as archive,
    ):
        for name, how in runs.items():
            torch.multiprocessing.start_processes(run, (f"{out}/{name}", *how), 2, start_method="fork")
            archive.add(f"{out}/{name}", name, filter=lambda each: None if each.name.endswith("stack.json") else each)
