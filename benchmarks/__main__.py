"""Every benchmark of speed, one after another: `python -m benchmarks`. It takes most of an hour."""

import subprocess
import sys

from benchmarks.timing import ROOT

for name in "compare", "kernel", "scaling", "recomputing", "alignment", "resnet50", "ranks", "checkpoints", "history":
    print(f"\n# {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True, cwd=ROOT)
