"""Add the sharded pairs to the fault zoo: bf16 on a 2 x 2 mesh of gloo ranks, against fp32 in one process.

    PYTHONPATH=src python -m benchmarks.zoo.parallel OUT

A pair's entry in OUT/pairs.json has `shards`, the file to give to --shards. It must also be found with `auto`.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.nn import functional

from tensordrift.capturing import capture

from .parallel_model import ParallelModel, Shards
from .samples import LENGTH, TEXT

SHARDS = Path(__file__).with_suffix(".yaml")
ROWS = 4


@dataclass(frozen=True)
class Planted:
    op: str  # the first whose result is wrong
    rank: int | None
    plant: Callable[[Any, int], None]  # in the model of a rank
    also: tuple[str, ...] = ()  # other right answers


def _unreduced(path: str) -> Callable[[Any, int], None]:
    return lambda model, _: setattr(model.get_submodule(path), "reduces", False)


def _plain_cut(model: Any, _rank: int) -> None:
    fused = model.blocks[1].gate_up
    fused.local.weight = fused.shards.of(fused.whole, 0)


def _drift(model: Any, rank: int) -> None:
    model.blocks[2].norm2.weight.data *= 1.1 if rank == 2 else 1


FAULTS = {
    "missing_all_reduce": Planted("Module.blocks.1.down.ParallelLinear.forward.0", None, _unreduced("blocks.1.down")),
    "missing_gradient_all_reduce": Planted(
        "Module.blocks.1.gate_up.ParallelLinear.backward.0", None, _unreduced("blocks.1.gate_up")
    ),
    # Where no placement is declared, this cut is as good as any until the activation takes its halves.
    "gate_up_cut_plainly": Planted(
        "Module.blocks.1.gate_up.local.Linear.forward.0", None, _plain_cut, ("Module.blocks.1.act.SwiGLU.forward.0",)
    ),
    "replica_drift": Planted("Module.blocks.2.norm2.RMSNorm.forward.0", 2, _drift),
}


@dataclass(frozen=True)
class ParallelRun:
    dp: int = 2
    tp: int = 2
    dtype: torch.dtype = torch.bfloat16
    fault: str | None = None
    level: str = "capture"  # our dumper, or msprobe's at L0, L1 or mix
    task: str = "tensor"
    layers: int = 3

    @property
    def golden(self) -> "ParallelRun":
        return replace(self, dp=1, tp=1, dtype=torch.float32, fault=None)

    def dump(self, folder: Path) -> Path:
        """The folder appears only once it is whole."""
        if folder.exists():
            return folder
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        with tempfile.TemporaryDirectory() as meeting:
            start = multiprocessing.get_context("fork").Process
            ranks = [start(target=self._work, args=(rank, meeting, partial)) for rank in range(self.dp * self.tp)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
        if any(process.exitcode for process in ranks):
            raise RuntimeError(f"a rank of {folder} failed")
        return partial.rename(folder)

    def _work(self, rank: int, meeting: str, folder: Path) -> None:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=self.dp * self.tp)
        groups = [distributed.new_group(range(at * self.tp, (at + 1) * self.tp)) for at in range(self.dp)]
        replica, shard = divmod(rank, self.tp)
        model = ParallelModel(Shards(self.tp, shard, groups[replica]), self.layers)
        if self.fault:
            FAULTS[self.fault].plant(model, rank)
        model.to(self.dtype)
        text = torch.tensor(list(TEXT.encode()))[: ROWS * (LENGTH + 1)].view(ROWS, -1).chunk(self.dp)[replica]
        tokens, labels = text[:, :-1].contiguous(), text[:, 1:].flatten()
        with self._dumping(model, folder):
            # A sum, so that the gradients of the data-parallel ranks add up to the golden's.
            functional.cross_entropy(model(tokens).float().flatten(0, 1), labels, reduction="sum").backward()
        distributed.destroy_process_group()

    @contextmanager
    def _dumping(self, model: nn.Module, folder: Path) -> Iterator[None]:
        if self.level == "capture":
            with capture(model, folder):
                yield
            return
        with redirect_stdout(StringIO()):  # msprobe logs each step at length
            from msprobe.pytorch import PrecisionDebugger

            warnings.filterwarnings("ignore", "Full backward hook is firing")
            debugger = PrecisionDebugger(task=self.task, level=self.level, dump_path=str(folder))
            debugger.start(model=model)
            yield
            debugger.stop()
            debugger.step()


def make_pair(out: Path, fault: str | None) -> dict[str, Any]:
    run, twin, golden = ParallelRun(fault=fault), "parallel/capture-bf16", "parallel/capture-fp32"
    name = f"{twin}-{fault}" if fault else twin
    (out / "parallel").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(SHARDS, out / "parallel" / "shards.yaml")
    run.dump(out / name), run.golden.dump(out / golden)
    about = f"seeded 3-layer Llama-like model on a 2 x 2 mesh; bf16 against fp32 in one process; {fault or 'healthy'}"
    pair = {"name": name, "architecture": "parallel", "split": "held_out", "dumper": "capture", "mode": "tensor"}
    pair |= {"level": "L0", "target": name, "golden": golden, "shards": "parallel/shards.yaml", "about": about}
    if fault is None:
        return pair | {"fault": None}
    planted = FAULTS[fault]
    truth = {"kind": fault, "step": 0, "rank": planted.rank, "op": planted.op, "accept": [planted.op, *planted.also]}
    return pair | {"fault": truth, "twin": twin}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out.resolve()
    index = out / "pairs.json"
    pairs = [*(json.loads(index.read_text()) if index.exists() else []), *(make_pair(out, f) for f in (None, *FAULTS))]
    index.write_text(json.dumps(list({pair["name"]: pair for pair in pairs}.values()), indent=1))


if __name__ == "__main__":
    main()
