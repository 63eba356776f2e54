"""How time and memory grow: `python -m benchmarks.scaling [PART...]`. It needs 20 GB of disk, and as much memory."""

import argparse
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import pairs, timing
from benchmarks.timing import DATA, ROOT, TENSORDRIFT, time_command
from tests.ascend import graphs

HUGE = 256, 64, 256, 256  # 4 GiB of float32


def _ours(pair: Path, scratch: Path, *flags: object, codes: tuple[int, ...] = (0,)) -> partial[timing.Timing]:
    command = [*TENSORDRIFT, "compare", pair / "target", pair / "golden", "--store", scratch / "store", "--direct"]
    return partial(time_command, [*command, *flags], codes=codes)


def _start_up(scratch: Path) -> dict[str, partial[timing.Timing]]:
    return {"start-up: the demo's pair": _ours(ROOT / "data/sample", scratch, codes=(1,))}


def start(scratch: Path, rounds: int) -> None:
    contenders = {"`--help`": partial(time_command, [*TENSORDRIFT, "--help"])} | _start_up(scratch)
    timing.print_table(timing.side_by_side(contenders, [], max(rounds, 5)))


def _against_reading(pair: Path, title: str, scratch: Path, rounds: int, cold: bool) -> None:
    contenders = {
        f"only reading {title}, {'cold' if cold else 'cached'}": partial(timing.read_files, pair),
        "`--direct`": _ours(pair, scratch),
        "`--direct --no-recompute`": _ours(pair, scratch, "--no-recompute"),
    }
    timings = timing.side_by_side(contenders | _start_up(scratch), [pair], rounds, cold)
    timing.print_table(timings)
    read, *ours, start_up = (each.seconds for each in timings.values())
    for name, seconds in zip(list(timings)[1:], ours, strict=False):
        print(f"{name}: {seconds / read:.2f} times the reading, and {(seconds - start_up) / read:.2f} start-up apart")
    print()


def reading(scratch: Path, rounds: int) -> None:
    """Copies, not links, so that no byte is read twice."""
    for side in "target", "golden":
        for step in range(5):
            shutil.copytree(pairs.pair("distilgpt2") / side / "step0", scratch / "pair" / side / f"step{step}")
    for is_cold in False, True:
        _against_reading(scratch / "pair", "8.2 GB", scratch, rounds, is_cold)


def cold(scratch: Path, rounds: int) -> None:
    for name in "distilgpt2", "small":
        _against_reading(pairs.pair(name), pairs.TITLES[name], scratch, rounds, cold=True)


def workers(scratch: Path, rounds: int) -> None:
    contenders = {}
    for count in 1, 2:
        (scratch / f"{count}.yaml").write_text(json.dumps({"resources": {"workers": count}}))
        contenders[f"small tensors, {count}"] = _ours(
            pairs.pair("small"), scratch, "--config", scratch / f"{count}.yaml"
        )
    timing.print_table(timing.side_by_side(contenders | _start_up(scratch), [pairs.pair("small")], max(rounds, 5)))


def _write_huge(scratch: Path) -> None:
    values = np.tile(np.random.default_rng(0).standard_normal((1, *HUGE[1:]), np.float32), (HUGE[0], 1, 1, 1))
    graphs.write_golden(scratch / "plain/golden", {"x": values})
    graphs.write_golden(scratch / "plain/target", {"x": values})
    graphs.write_op(scratch / "laid/target", "x", [graphs.laid(values, "NC1HWC0", np.float32)])
    (scratch / "laid/golden").symlink_to(scratch / "plain/golden")


def huge(scratch: Path, rounds: int) -> None:
    _write_huge(scratch)
    for name, title in ("plain", "two 4 GiB tensors"), ("laid", "the target in NC1HWC0"):
        inputs = [scratch / name / "target", scratch / "plain/golden"]
        timing.print_table(timing.side_by_side({title: _ours(scratch / name, scratch)}, inputs, rounds))


def tenfold(scratch: Path, rounds: int) -> None:
    for name, title in pairs.TITLES.items():
        large = pairs.multiplied(name, 10, scratch / name)
        contenders = {title: _ours(pairs.pair(name), scratch), "ten times that": _ours(large, scratch)}
        timing.print_table(timing.side_by_side(contenders, [pairs.pair(name)], rounds))


def main() -> None:
    parts = {part.__name__: part for part in (start, reading, cold, workers, huge, tenfold)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar=" | ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    timing.compile_bytecode()
    DATA.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        print(f"\n{name}\n")
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            parts[name](Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
