"""The kernel's speed on one core, over chunks as the pipeline hands them over: `python -m benchmarks.kernel`."""

import os
import re
import statistics
import time

import numpy as np

from tensordrift.metrics import kernel, native
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import CHUNK_ELEMENTS, Chunks
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import View, stored

SHAPE = CHUNK_ELEMENTS // 1024, 1024


def view(array: np.ndarray) -> View:
    return stored(MemoryRegion("", array.tobytes()), array.dtype.name, array.shape)


def gigabytes_a_second(target: View, golden: View) -> float:
    """Of both sides' bytes: the median of 1,000 passes."""
    seconds = []
    for _ in range(1000):
        began = time.thread_time()
        kernel.measure(target, golden, Chunks.of(SHAPE), range(1))
        seconds.append(time.thread_time() - began)
    return (target.nbytes + golden.nbytes) / statistics.median(seconds) / 1e9


def lanes() -> dict[str, int]:
    """The widest vector of each kind of step in the fast pass, in elements. 1 means that it is not vectorised."""
    os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = native.processor()  # read when Numba is imported
    from tensordrift.metrics.passes.entries import standalone_module

    code = str(standalone_module("fast"))
    steps = {
        "widening": r"zext <(\d+) x i16>",
        "extremes": r"llvm\.smax\.v(\d+)i32",
        "ratios": r"fdiv[a-z ]* <(\d+) x float>",
        "float32 sums": r"fmul[a-z ]* <(\d+) x float>",
        "float64 sums": r"fmul[a-z ]* <(\d+) x double>",
    }
    return {step: max(map(int, re.findall(pattern, code)), default=1) for step, pattern in steps.items()}


def main() -> None:
    golden, noise = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    print("| Target against float32 | GB/s |\n|---|---|")
    for dtype in "bfloat16", "float16", "float32":
        target = (golden * (1 + 1e-6 * noise)).astype(dtypes.to_numpy(dtype))
        print(f"| {dtype} | {gigabytes_a_second(view(target), view(golden)):.1f} |")
    masked = [
        np.where(np.tri(*SHAPE), golden, -np.inf).astype(dtypes.to_numpy(name)) for name in ("bfloat16", "float32")
    ]
    print(f"| bfloat16, mostly masked | {gigabytes_a_second(*map(view, masked)):.1f} |")
    print("\nLanes: " + ", ".join(f"{step} {count}" for step, count in lanes().items()))


if __name__ == "__main__":
    main()
