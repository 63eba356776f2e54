"""Time and memory against the number of ranks: `python -m benchmarks.thousand_ranks [RANKS...]`.

The pair is that of 8 ranks of statistics, its ranks repeated as hard links. 1,024 ranks need about 22 GB of disk.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import pairs, timing
from benchmarks.timing import DATA, TENSORDRIFT, time_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[128, 1024], help="multiples of 8")
    options = parser.parse_args()
    timing.compile_bytecode()
    for ranks in options.ranks:
        inputs = [pairs.pair("ranks")]
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            pair = pairs.multiplied("ranks", ranks // 8, Path(scratch))
            commands = [
                ["compare", pair / "target", pair / "golden", "--direct"],
                ["inspect", "Functional.embedding.0.forward"],
                ["report"],
                ["judge"],
            ]
            contenders = {
                f"{ranks:,} ranks, {each[0]}": partial(time_command, [*TENSORDRIFT, *each, "--store", pair / "store"])
                for each in commands
            }
            timing.print_table(timing.side_by_side(contenders, inputs, 1))


if __name__ == "__main__":
    main()
