"""The three pairs that msprobe's own dumper writes for the benchmarks, and the same at ten times their size."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from benchmarks.peer import peer_python
from benchmarks.timing import DATA, ROOT

TITLES = {
    "distilgpt2": "distilgpt2, 1.6 GB",
    "small": "20,000 small tensors a side",
    "ranks": "statistics, 8 ranks of 30,000 rows",
}


def pair(name: str) -> Path:
    """The folder that holds `target` and `golden`. The first call writes them."""
    if not (DATA / name / "target").exists():
        make = [peer_python(), "-m", f"benchmarks.make_{name}", DATA / name]
        subprocess.run(make, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": "src"})
    return DATA / name


def multiplied(name: str, times: int, folder: Path) -> Path:
    """More ranks of the pair that has several, and more ops in the one rank of the others. Tensors are hard links."""
    for side in "target", "golden":
        ranks = sorted((pair(name) / side / "step0").iterdir())
        if len(ranks) > 1:
            for rank in range(times * len(ranks)):
                shutil.copytree(ranks[rank % len(ranks)], folder / side / f"step0/rank{rank}", copy_function=os.link)
        else:
            _repeat_ops(ranks[0], times, folder / side / "step0/rank0")
    return folder


def _repeat_ops(source: Path, times: int, folder: Path) -> None:
    """Each repeat's modules get names of their own, and its APIs call numbers: their names choose their formulas."""
    (folder / "dump_tensor_data").mkdir(parents=True)
    documents = {name: json.loads((source / name).read_text()) for name in ("dump.json", "construct.json")}
    records = {"dump.json": documents["dump.json"]["data"], "construct.json": documents["construct.json"]}
    texts = {name: json.dumps(held) for name, held in records.items()}
    calls = len(records["dump.json"])
    for held in records.values():
        held.clear()
    for repeat in range(times):
        for name, held in records.items():
            held |= json.loads(_renamed(texts[name], repeat, calls))
        for file in (source / "dump_tensor_data").iterdir():
            os.link(file, folder / "dump_tensor_data" / _renamed(file.name, repeat, calls))
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))


def _renamed(text: str, repeat: int, calls: int) -> str:
    text = re.sub(r'(?:^|(?<="))Module\.', f"Module.r{repeat}.", text)
    return re.sub(r"(Torch\.\w+\.)(\d+)", lambda found: f"{found[1]}{int(found[2]) + repeat * calls}", text)
