"""Time comparing two large Polygraphy files: `python -m benchmarks.polygraphy_results [THEIR_PYTHON]`."""

import base64
import io
import json
import sys
from functools import partial

import numpy as np

from benchmarks.timing import DATA, TENSORDRIFT, print_table, side_by_side, time_command

FOLDER = DATA / "polygraphy"
OUTPUTS, SHAPE = 64, (1024, 1024)
THEIRS = """
import sys
from polygraphy.comparator import Comparator, CompareFunc, RunResults
results = RunResults.load(sys.argv[1])
results.extend(RunResults.load(sys.argv[2]))
accuracy = Comparator.compare_accuracy(results, compare_func=CompareFunc.simple(atol=1e-3))
sys.exit(not accuracy)
"""


def write(name: str, noise: float) -> None:
    def output(seed: int) -> dict:
        random, content = np.random.default_rng(seed), io.BytesIO()
        values, error = random.standard_normal((2, *SHAPE), np.float32)
        np.save(content, values * (1 + noise * error))
        array = {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}
        return {"values": array, "polygraphy_class": "LazyArray"}

    outputs = {f"layer{number}": output(number) for number in range(OUTPUTS)}
    iteration = {"outputs": outputs, "runtime": None, "runner_name": name, "polygraphy_class": "IterationResult"}
    with open(FOLDER / f"{name}.json", "w") as file:
        json.dump({"lst": [[name, [iteration]]], "polygraphy_class": "RunResults"}, file, indent=4)


if __name__ == "__main__":
    sides = FOLDER / "target.json", FOLDER / "golden.json"
    if not sides[1].exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write("target", 1e-6)
        write("golden", 0)
    commands = {"tensordrift --direct": [*TENSORDRIFT, "compare", *sides, "--direct", "--store", FOLDER / "store"]}
    if sys.argv[1:]:
        commands["Polygraphy"] = [sys.argv[1], "-c", THEIRS, *sides]
    timings = side_by_side({name: partial(time_command, command) for name, command in commands.items()}, [FOLDER])
    print_table(timings, list(commands)[-1])
