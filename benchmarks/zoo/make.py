"""Write the fault zoo: dumps under OUT/<architecture>/, and their index OUT/pairs.json.

Run it with the peer's interpreter (see benchmarks/peer.py), from the repository root:

    PYTHONPATH=src python -m benchmarks.zoo.make OUT

The index is rewritten after every pair, and a second run makes only the pairs that it lacks.
"""

import argparse
import json
import shutil
import sys
import time
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # optimizers import it, which would cost every fork seconds
import transformers

from .architectures import ARCHITECTURES, load
from .catalogue import targets
from .forking import forked
from .running import dump
from .runs import Run
from .truth import measure

Pair = dict[str, Any]


def make_pair(run: Run, out: Path) -> Pair:
    load(run.architecture)  # here, once, for every fork to inherit
    run, fault = measure(run) if run.fault else (run, None)
    architecture = ARCHITECTURES[run.architecture]
    pair = {
        "name": run.name,
        "architecture": run.architecture,
        "split": architecture.split,
        "dumper": run.dumper,
        "mode": "statistics" if run.statistics else "tensor",
        "level": "L0" if run.dumper == "capture" else run.level,
        "target": _dumped(run, out),
        "golden": _dumped(run.golden, out),
        "about": f"{architecture.about}; {run.precision} against fp32; {_fault_in_words(run)}",
        "fault": fault,
    }
    if run.fault:
        pair["twin"] = run.twin.name
    if run.noise_run != run and run.noise_run in targets():
        pair["noise_run"] = _dumped(run.noise_run, out)
    return pair


def _fault_in_words(run: Run) -> str:
    if run.fault is None:
        return "healthy"
    size = f" ({run.fault.size:.3g})" if run.fault.size else ""
    return f"{run.fault.defect.kind}{size} at {run.fault.path}"


def _dumped(run: Run, out: Path) -> str:
    """The run's folder within `out`. It appears only once it is whole."""
    folder = out / run.name
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        forked(lambda: dump(run, partial))
        partial.rename(folder)
    return run.name


def make_all(runs: list[Run], out: Path) -> bool:
    """Make the pairs that the index lacks, and say whether all of them could be made."""
    index, partial = out / "pairs.json", out / "pairs.partial"
    pairs = {pair["name"]: pair for pair in json.loads(index.read_text())} if index.exists() else {}
    for run in (run for run in runs if run.name not in pairs):
        started = time.monotonic()
        try:
            pairs[run.name] = make_pair(run, out)
        except RuntimeError as error:
            print(f"{run.name}: not made: {error}", file=sys.stderr, flush=True)
            continue
        partial.write_text(json.dumps(list(pairs.values()), indent=1))
        partial.replace(index)
        print(f"{run.name}: {time.monotonic() - started:.0f} s", flush=True)
    return all(run.name in pairs for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", default="", metavar="PATTERN", help="pairs whose name holds this, as in 'bert/*fp16'")
    parser.add_argument("--list", action="store_true", help="print the pairs' names and make nothing")
    options = parser.parse_args()

    runs = [run for run in targets() if fnmatch(run.name, f"*{options.only}*")]
    if not runs:
        parser.error(f"no pair matches {options.only!r}; --list shows their names")
    if options.list:
        print(*(run.name for run in runs), sep="\n")
        return
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Full backward hook is firing")  # msprobe's hooks
    sys.exit(0 if make_all(runs, options.out.resolve()) else 1)


if __name__ == "__main__":
    main()
