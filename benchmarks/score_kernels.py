"""Score recomputing on the zoo of kernels' faults: `python -m benchmarks.score_kernels`.

The first run writes the split's pairs with the peer's interpreter. All three splits take 27 GB.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections import Counter, defaultdict
from functools import partial

import tensordrift
from benchmarks.peer import peer_python
from benchmarks.score import IN_PROCESS, Answer, Pair, outcome, pool
from benchmarks.timing import DATA, ROOT

ZOO = DATA / "kernel_zoo"
TINY = 2e-5  # a relative error: faults below it are sized against the rounding of float32


def make_zoo(split: str) -> list[Pair]:
    """Return a split's pairs, having written those that are not there yet."""
    make = [peer_python(), "-m", "benchmarks.kernel_zoo.make", ZOO, "--split", split]
    subprocess.run(make, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": "src"})
    return [pair for pair in json.loads((ZOO / "pairs.json").read_text()) if pair["split"] == split]


def judged(recompute: bool, pair: Pair) -> tuple[str, str]:
    """Return the pair's outcome, and the first fault's evidence. Of two faults, both must be named."""
    config = IN_PROCESS | {"recompute": recompute}
    with tempfile.TemporaryDirectory() as store:
        result = tensordrift.compare(ZOO / pair["target"], ZOO / pair["golden"], config=config, store=store)
        fault = result.first_fault
        found = outcome(pair, Answer(result.verdict, fault.step, fault.op) if fault else Answer(result.verdict))
        if found == "right" and (second := pair["fault"].get("also")) and not {*second} & {*result.faults.op}:
            found = "second missed"
        return found, repr(result).partition(": ")[2]


def groups(pair: Pair) -> list[str]:
    if not (fault := pair["fault"]):
        return ["healthy"]
    is_tiny = fault["own_rel_l2"] * fault["times_own"] < TINY
    return ["faulty", f"faulty, under {TINY:g}" if is_tiny else f"faulty, {fault['phase']} {fault['family']}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["blind", "held_out", "development"], default="blind")
    parser.add_argument("--no-recompute", action="store_true", help="compare with the golden alone")
    options = parser.parse_args()
    pairs = make_zoo(options.split)
    scores = defaultdict[str, Counter[str]](Counter)
    with pool() as processes:
        for pair, (found, evidence) in zip(
            pairs, processes.imap(partial(judged, not options.no_recompute), pairs), strict=True
        ):
            for group in groups(pair):
                scores[group][found] += 1
            if found not in ("right", "quiet"):
                print(f"{pair['name']}: {found} {evidence}", flush=True)
    outcomes = "right", "second missed", "wrong op", "missed", "quiet", "incomplete", "false alarm"
    print(f"\n| | {' | '.join(outcomes)} |\n{'|---' * (len(outcomes) + 1)}|")
    for name, counts in sorted(scores.items()):
        print(f"| {name} | {' | '.join(str(counts[each]) for each in outcomes)} |")


if __name__ == "__main__":
    main()
