"""Every benchmark of speed, one after another: `python -m benchmarks`. It takes most of an hour."""

import subprocess
import sys

from benchmarks.timing import ROOT

NAMES = "compare kernel scaling recomputing alignment decoding resnet50 ranks checkpoints history storage"
NAMES += " cluster thousand_ranks"

for name in NAMES.split():
    print(f"\n# {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True, cwd=ROOT)
