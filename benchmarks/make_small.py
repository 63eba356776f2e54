"""Write 20,000 small tensors a side with msprobe's dumper. Run it with the peer's interpreter (see peer.py)."""

import sys
from functools import partial
from pathlib import Path

import torch
from msprobe.pytorch import PrecisionDebugger

from benchmarks.zoo.forking import forked

CALLS = 5000  # of two APIs, each with one input and one output


def dump(folder: Path, dtype: torch.dtype) -> None:
    torch.set_num_threads(1)
    inputs = torch.randn(CALLS, 16, 64, generator=torch.Generator().manual_seed(0)).to(dtype).unbind()
    debugger = PrecisionDebugger(task="tensor", level="L1", dump_path=str(folder))
    debugger.start()
    for x in inputs:
        torch.sin(torch.tanh(x))
    debugger.stop()
    debugger.step()


if __name__ == "__main__":
    for side, dtype in ("golden", torch.float32), ("target", torch.bfloat16):
        forked(partial(dump, Path(sys.argv[1], side).resolve(), dtype))
