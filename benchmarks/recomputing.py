"""What recomputing costs, and how that grows: `python -m benchmarks.recomputing`. It needs 7 GB of disk."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import pairs, timing
from benchmarks.timing import TENSORDRIFT, time_command
from tests.dumps import forward, normal, write_msprobe

WIDTH, TOKENS = 16_384, 64


def _both_ways(pair: Path, scratch: Path, rounds: int) -> None:
    command = [*TENSORDRIFT, "compare", pair / "target", pair / "golden", "--store", scratch / "store", "--direct"]
    contenders = {
        "without": partial(time_command, [*command, "--no-recompute"]),
        "with": partial(time_command, command),
    }
    timing.print_table(timing.side_by_side(contenders, [pair], rounds))


def _write_layer(folder: Path, rows: int) -> Path:
    """One linear layer, as .npy files. Its weight is a block repeated, which is quick to make."""
    x, block = normal(TOKENS, WIDTH), normal(1024, WIDTH, seed=1) / WIDTH**0.5
    for side, dtype in ("target", np.float16), ("golden", np.float32):
        own, weight = x.astype(dtype), block.astype(dtype)
        y = np.tile((own.astype("f4") @ weight.astype("f4").T).astype(dtype), rows // len(block))
        record = forward([own], y, weight=np.tile(weight, (rows // len(block), 1)))
        write_msprobe(folder / side, {"Module.head.Linear.forward.0": record}, mindspore=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    timing.compile_bytecode()
    with tempfile.TemporaryDirectory() as name:
        for pair in "distilgpt2", "small":
            print(f"\n{pairs.TITLES[pair]}\n")
            _both_ways(pairs.pair(pair), Path(name), rounds)
    for rows in 16_384, 65_536:
        with tempfile.TemporaryDirectory() as name:
            print(f"\nA linear layer whose float32 weight has {rows * WIDTH * 4 >> 30} GiB\n")
            _both_ways(_write_layer(Path(name, "pair"), rows), Path(name), min(rounds, 3))


if __name__ == "__main__":
    main()
