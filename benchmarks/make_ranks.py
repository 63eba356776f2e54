"""Write the pair of the benchmark of many ranks: statistics of 8 ranks, about 30,000 rows each, in bf16 and fp32.

msprobe dumps one training step of a small model on 8 gloo ranks. Its dumper is too slow for a long one, so that
step's records are then repeated as further micro-batches, their call counters running on and their values scaled.
Run it with the peer's interpreter (see peer.py).
"""

import json
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import msprobe.pytorch  # noqa: F401  here, once, for every rank to inherit
import torch

from benchmarks.zoo.parallel import ParallelRun

BATCHES = 68  # of 444 rows
_COUNTER = re.compile(r"(?P<call>.*\.)(?P<number>\d+)(?P<phase>\.forward|\.backward|)")


def repeat(rank: Path) -> None:
    dump, parents, stacks = (json.loads((rank / f"{name}.json").read_text()) for name in ("dump", "construct", "stack"))
    calls = Counter(found["call"] for found in map(_COUNTER.fullmatch, dump["data"]) if found["phase"] != ".backward")

    def later(op: str | None, batch: int) -> str | None:
        found = op and _COUNTER.fullmatch(op)
        return found and f"{found['call']}{int(found['number']) + batch * (calls[found['call']] or 1)}{found['phase']}"

    batches = range(BATCHES)
    dump["data"] = {later(op, b): scaled(record, 1 + b / 500) for b in batches for op, record in dump["data"].items()}
    parents = {later(op, batch): later(parent, batch) for batch in batches for op, parent in parents.items()}
    stacks = {key: [[later(op, b) for b in batches for op in ops], frames] for key, (ops, frames) in stacks.items()}
    for name, document in (("dump", dump), ("construct", parents), ("stack", stacks)):
        (rank / f"{name}.json").write_text(json.dumps(document, indent=1))


def scaled(value: Any, factor: float) -> Any:
    if isinstance(value, dict):
        statistics = {
            key: value[key] * factor for key in ("Max", "Min", "Mean", "Norm") if type(value.get(key)) is float
        }
        return {key: scaled(item, factor) for key, item in value.items()} | statistics
    return [scaled(item, factor) for item in value] if isinstance(value, list) else value


if __name__ == "__main__":
    out, run = Path(sys.argv[1]).resolve(), ParallelRun(dp=4, tp=2, level="mix", task="statistics")
    out.mkdir(parents=True, exist_ok=True)
    for side, dtype in (("golden", torch.float32), ("target", torch.bfloat16)):
        if not (out / side).exists():
            folder = replace(run, dtype=dtype).dump(out / f"{side}-step")
            for rank in folder.glob("step0/rank*"):
                repeat(rank)
            folder.rename(out / side)
