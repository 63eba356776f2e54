"""Score the diagnosis on the fault zoo, and msprobe on the pairs that it can read: `python -m benchmarks.score`.

The first run writes the zoo, 17 GB, with the peer's interpreter.
"""

import argparse
import csv
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any, NamedTuple

import tensordrift
from benchmarks.peer import peer_python
from benchmarks.timing import DATA, ROOT

ZOO = DATA / "zoo"
IN_PROCESS = {"resources": {"workers": 0}}
Pair = dict[str, Any]


class Answer(NamedTuple):
    verdict: str
    step: int | None = None
    op: str | None = None


def make_zoo(modules: Sequence[str] = ("make", "parallel", "batching")) -> list[Pair]:
    """Return the zoo's pairs, having written those that are not there yet."""
    for module in modules:
        make = [peer_python(), "-m", f"benchmarks.zoo.{module}", ZOO]
        subprocess.run(make, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": "src"})
    return json.loads((ZOO / "pairs.json").read_text())


def pool() -> Pool:
    """Return a process for each core, to compare pairs side by side with the settings IN_PROCESS."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return multiprocessing.get_context("spawn").Pool()


def ours(pair: Pair, scratch: Path) -> Iterator[tuple[str, Answer]]:
    result = tensordrift.compare(ZOO / pair["target"], ZOO / pair["golden"], store=scratch)
    fault = result.first_fault
    answer = Answer(result.verdict, fault.step, fault.op) if fault else Answer(result.verdict)
    yield "tensordrift", answer
    if pair["dumper"] == "msprobe":
        yield "tensordrift, on msprobe's dumps", answer


def theirs(pair: Pair, scratch: Path) -> Iterator[tuple[str, Answer]]:
    """Its answer is its first row that is marked. It marks every row whose dtypes differ, so also try without those."""
    marked = []
    for step in sorted((ZOO / pair["target"]).glob("step*")):
        sides = "-tp", step, "-gp", ZOO / pair["golden"] / step.name
        command = [peer_python().with_name("msprobe"), "compare", *sides, "-o", scratch / step.name]
        subprocess.run(command, check=True, capture_output=True)
        [path] = (scratch / step.name).glob("*.csv")
        with path.open(encoding="utf-8-sig", newline="") as file:
            marked += [(int(step.name[4:]), row) for row in csv.DictReader(file) if row["Result"] != "pass"]
    by_values = [
        (step, row) for step, row in marked if re.search(r"(error|warning): (?!The dtype)", row["Err_message"])
    ]
    for tool, rows in ("msprobe", marked), ("msprobe, its dtype rule ignored", by_values):
        answers = (Answer("fail", step, _op_of(row["NPU Name"])) for step, row in rows)
        yield tool, next(answers, Answer("pass"))


def _op_of(row_name: str) -> str:
    return re.sub(r"\.(input|output|parameters)\..*|(?<=parameters_grad\.\d)\..*", "", row_name)


def outcome(pair: Pair, answer: Answer) -> str:
    fault = pair["fault"]
    if fault is None:
        return {"pass": "quiet", "fail": "false alarm"}.get(answer.verdict, answer.verdict)
    if answer.verdict != "fail":
        return "missed"
    return "right" if answer.step == fault["step"] and answer.op in (fault["accept"] or [None]) else "wrong op"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["blind", "held_out", "calibration"], default="blind")
    parser.add_argument("--no-peer", action="store_true", help="score only tensordrift")
    options = parser.parse_args()
    scores: dict[str, Counter[str]] = {}
    for pair in make_zoo():
        if pair["split"] != options.split or "shards" in pair:  # the sharded pairs were never blind
            continue
        for tool in [ours] if options.no_peer or pair["dumper"] != "msprobe" else [ours, theirs]:
            with tempfile.TemporaryDirectory() as scratch:
                for name, answer in tool(pair, Path(scratch)):
                    scores.setdefault(name, Counter())[found := outcome(pair, answer)] += 1
                    if name == "tensordrift" and found not in ("right", "quiet"):
                        print(f"{pair['name']}: {found} {answer.op or ''}", flush=True)
    outcomes = "right", "wrong op", "missed", "quiet", "incomplete", "false alarm"
    print(f"\n| | {' | '.join(outcomes)} |\n{'|---' * (len(outcomes) + 1)}|")
    for name, counts in scores.items():
        print(f"| {name} | {' | '.join(str(counts[each]) for each in outcomes)} |")


if __name__ == "__main__":
    main()
