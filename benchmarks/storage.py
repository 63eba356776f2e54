"""Small tensors in S3, with 20 ms added to each request: `python -m benchmarks.storage [TENSORS A SIDE]`.

It times the whole of `compare --direct`, with both sides in S3. One request at a time allows 50 tensors a second.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import torch

import tensordrift
from benchmarks.timing import ROOT, TENSORDRIFT, time_command
from tests.dumps import forward, write_msprobe, write_npy
from tests.s3 import NO_ACCOUNT

ONE_AT_A_TIME = 50


def write_capture(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with tensordrift.record(folder) as run:
        for name, array in arrays.items():
            run.add(name, array)


def write_calls(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Calls with one input and one output, which are recomputed too."""
    inputs = list(arrays.values())[::2]
    calls = {f"Torch.tanh.{number}.forward": forward([x], np.tanh(x)) for number, x in enumerate(inputs)}
    write_msprobe(folder, calls)
    for name, call in calls.items():  # as msprobe writes them
        for slot, [array] in (("input", call["input_args"]), ("output", call["output"])):
            torch.save(torch.from_numpy(array), folder / f"dump_tensor_data/{name}.{slot}.0.pt")


@contextmanager
def serving(root: Path) -> Iterator[str]:
    with subprocess.Popen([sys.executable, ROOT / "benchmarks/slow_s3.py", root], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def main(count: int) -> None:
    values = np.random.default_rng(0).normal(size=(count, 16, 64))
    print("| Dump | Requests | Seconds | CPU seconds | Seconds from a disk | Against one request at a time |")
    print("|---|---|---|---|---|---|")
    for name, write in {"capture": write_capture, "npy": write_npy, "msprobe": write_calls}.items():
        with tempfile.TemporaryDirectory() as folder:
            sides = [Path(folder, "dumps", side) for side in ("target", "golden")]
            for side, gain in zip(sides, (1 + 1e-7, 1), strict=True):
                write(side, {f"x{number}": (each * gain).astype("f4") for number, each in enumerate(values)})
            compare = [*TENSORDRIFT, "compare", "--direct", "--store", f"{folder}/store"]
            local = time_command([*compare, *sides])
            with serving(Path(folder)) as endpoint:
                environment = NO_ACCOUNT | dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint)
                environment |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "benchmark")
                timing = time_command([*compare, "s3://dumps/target", "s3://dumps/golden"], environment)
                requests = int(httpx.get(f"{endpoint}/requests", trust_env=False).text)
        times = f"{timing.seconds:.1f} | {timing.cpu_seconds:.1f} | {local.seconds:.1f}"
        print(f"| {name} | {requests:,} | {times} | {2 * count / timing.seconds / ONE_AT_A_TIME:.0f} x |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
