"""Time `compare` and `convert` on an Ascend pair shaped as ResNet-50: `python -m benchmarks.resnet50`."""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import timing
from benchmarks.make_resnet50 import write_pair
from benchmarks.timing import DATA, ROOT, TENSORDRIFT, Timing, time_command

PLAIN = [sys.executable, "-m", "benchmarks.plain_numpy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, pair = parser.parse_args().rounds, DATA / "resnet50"
    target, golden, rules = pair / "target", pair / "golden", pair / "fusion.json"
    if not rules.exists():
        write_pair(pair)
    for side in (target, golden):
        sizes = [path.stat().st_size for path in side.iterdir()]
        print(f"{side.name}: {len(sizes)} files, {sum(sizes) / 1e9:.2f} GB")
    timing.compile_bytecode()
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        out, environment = Path(scratch, "out"), {"PYTHONPATH": str(ROOT)}

        def afresh(*command: object) -> Timing:
            shutil.rmtree(out, ignore_errors=True)
            return time_command(command, environment)

        compare = [*TENSORDRIFT, "compare", target, golden, "--fusion-rules", rules, "--store", out, "--direct"]
        convert = [*TENSORDRIFT, "convert", target, "--out", out, "--direct"]
        afresh(*compare)  # compiles the kernel, if this machine has not yet
        comparing = {
            "plain NumPy": partial(afresh, *PLAIN, "compare", target, golden, rules),
            "tensordrift compare --direct --kl": partial(afresh, *compare, "--kl"),
            "tensordrift compare --direct": partial(afresh, *compare),
        }
        converting = {
            "plain NumPy": partial(afresh, *PLAIN, "convert", target, out),
            "tensordrift convert --direct": partial(afresh, *convert),
            "the same again, with nothing to do": partial(time_command, convert),
        }
        for contenders, inputs in ((comparing, pair), (converting, target)):
            print()
            timing.print_table(timing.side_by_side(contenders, [inputs], rounds), "plain NumPy")


if __name__ == "__main__":
    main()
