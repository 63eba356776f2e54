"""Write the kernel zoo: dumps under OUT/<architecture>/, and their index OUT/pairs.json.

Run it with the peer's interpreter (see benchmarks/peer.py), from the repository root:

    PYTHONPATH=src python -m benchmarks.kernel_zoo.make OUT

The index is rewritten after every pair, and a second run makes only the pairs that it lacks. Its faults are
model-labelled. To keep the blind split blind, read neither blind.py nor that split's pairs and folders.
"""

import argparse
import json
import shutil
import sys
import warnings
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # dispatch modes import it, which would cost every fork seconds
import transformers

from benchmarks.zoo.forking import forked

from .catalogue import ARCHITECTURES, SPLITS, Run, targets
from .checking import check_fault
from .drawing import draw
from .planting import Fault, Planter
from .running import dump, load

Pair = dict[str, Any]
ATTEMPTS = 4  # a drawn fault can fail its checks, as the gradient of a tied weight does


def make_pair(run: Run, split: str, out: Path) -> Pair:
    load(run.architecture)  # here, once, for every fork to inherit
    for healthy in run.golden, run.twin:
        if not (out / healthy.name).exists():
            _write(healthy, [], out)
    pair = {
        "name": run.name,
        "architecture": run.architecture,
        "split": split,
        "dumper": "capture" if run.level == "capture" else "msprobe",
        "mode": "tensor",
        "level": "L0" if run.level == "capture" else run.level,
        "target": run.name,
        "golden": run.golden.name,
        "pretrained": ARCHITECTURES[run.architecture].pretrained,
        "precision": run.precision,
        "device": run.device,
        "sdpa": run.sdpa,
        "fault": _write_faulty(run, out) if run.fault else None,
    }
    fault = "{kind} at {op}".format(**pair["fault"]) if run.fault else "healthy"
    return pair | {"about": f"{run.twin.name} against fp32; {fault}"} | ({"twin": run.twin.name} if run.fault else {})


def _write_faulty(run: Run, out: Path) -> dict[str, Any]:
    """Return the fault's entry in the index, having written the run."""
    for attempt in range(ATTEMPTS):
        seed = f"{run.name} {attempt}"
        try:
            first = forked(partial(draw, run, seed))
            second = forked(partial(draw, run, f"{seed} second", first)) if run.two_faults else None
            _write(run, [first, second] if second else [first], out)
        except RuntimeError as error:
            print(f"{run.name}: drawing again: {error}", file=sys.stderr, flush=True)
            continue
        return first.entry | ({"also": second.entry["accept"], "second": second.entry} if second else {})
    raise RuntimeError(f"none of {ATTEMPTS} faults could be planted")


def _write(run: Run, faults: list[Fault], out: Path) -> None:
    """Dump the run. Its folder appears only once it is whole and checked."""
    folder = out / run.name
    unfinished = folder.with_suffix(".partial")
    for stale in folder, unfinished:
        shutil.rmtree(stale, ignore_errors=True)
    unfinished.mkdir(parents=True)

    def work() -> None:
        planter = Planter(faults)
        dump(run, unfinished, planter if faults else None)
        planter.check()

    forked(work)
    for fault in faults:
        check_fault(unfinished, fault)
    unfinished.rename(folder)


def make_all(runs: dict[Run, str], out: Path) -> bool:
    """Make the pairs that the index lacks, and return whether all of them could be made. `runs` gives each split."""
    index, unfinished = out / "pairs.json", out / "pairs.partial"
    pairs = {pair["name"]: pair for pair in json.loads(index.read_text())} if index.exists() else {}
    for number, (run, split) in enumerate(runs.items(), 1):
        if run.name in pairs:
            continue
        try:
            pairs[run.name] = make_pair(run, split, out)
        except RuntimeError as error:
            print(f"{run.name}: not made: {error}", file=sys.stderr, flush=True)
            continue
        unfinished.write_text(json.dumps(list(pairs.values()), indent=1))
        unfinished.replace(index)
        print(f"{number} of {len(runs)}", flush=True)
    return all(run.name in pairs for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=SPLITS, help="the default is all")
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="pairs whose name holds this, as in 'qwen3/*bf16'"
    )
    options = parser.parse_args()

    splits = [options.split] if options.split else SPLITS
    runs = {run: split for split in splits for run in targets(split) if fnmatch(run.name, f"*{options.only}*")}
    if not runs:
        parser.error(f"no pair matches {options.only!r}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Full backward hook is firing")  # msprobe's hooks
    sys.exit(0 if make_all(runs, options.out.resolve()) else 1)


if __name__ == "__main__":
    main()
