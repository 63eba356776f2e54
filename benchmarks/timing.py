"""Timing whole commands side by side: the median wall time, CPU time and the memory of the largest process."""

import compileall
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("TENSORDRIFT_BENCHMARK_DATA") or ROOT / "benchmarks" / ".data")
TENSORDRIFT = [sys.executable, "-m", "tensordrift"]


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the largest process
    total_mb: float = 0  # of all together, with shared pages counted once


def compile_bytecode(*environments: Path) -> None:
    """Ours and that of other virtual environments. Without it, a start takes several times as long."""
    folders = [ROOT / name for name in ("src", "flows", "tasks")]
    for folder in (*folders, Path(sysconfig.get_path("purelib")), *environments):
        compileall.compile_dir(folder, quiet=2)


def read_files(*folders: Path) -> Timing:
    """Read every file once. This warms the page cache; the second time, it is the floor for any comparison."""
    began, cpu, buffer = time.perf_counter(), time.process_time(), bytearray(1 << 20)
    for folder in folders:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
    return Timing(time.perf_counter() - began, time.process_time() - cpu, 0)


def evict(*folders: Path) -> None:
    """Drop these files from the page cache, and no others. Their folders and inodes stay cached."""
    for folder in folders:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb", buffering=0) as file:
                os.fdatasync(file.fileno())  # a page that is not yet written cannot be dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_command(
    command: Sequence[object], env: Mapping[str, str] | None = None, codes: Sequence[int] = (0,)
) -> Timing:
    """A command that ends with another exit code than expected is an error, not a time."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tempfile.NamedTemporaryFile("r") as report:
        watched = [sys.executable, "-IS", ROOT / "benchmarks/stopwatch.py", report.name, *command]
        with subprocess.Popen(list(map(str, watched)), env=environment | dict(env or {}), **output) as process:
            totals, done = [0], threading.Event()
            threading.Thread(target=_sample_memory, args=(process.pid, totals, done), daemon=True).start()
            said = process.stdout.read()
            done.set()
        if process.returncode not in codes or not (figures := report.read().split()):
            sys.exit(f"{command} exited {process.returncode}:\n{said[-2000:].decode(errors='replace')}")
    return Timing(*map(float, figures), max(totals) / 2**20)


def _sample_memory(pid: int, totals: list[int], done: threading.Event) -> None:
    while not done.wait(0.5):
        with suppress(psutil.Error):
            family = psutil.Process(pid).children(recursive=True)
            totals.append(sum(member.memory_full_info().pss for member in family))


def side_by_side(
    contenders: Mapping[str, Callable[[], Timing]], inputs: Sequence[Path], rounds: int = 3, cold: bool = False
) -> dict[str, Timing]:
    """Medians over rounds in which the contenders take turns, each on a warm page cache or on a cold one."""
    found: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            (evict if cold else read_files)(*inputs)
            found[name].append(run())
    return {
        name: Timing(*(statistics.median(values) for values in zip(*(vars(t).values() for t in timings), strict=True)))
        for name, timings in found.items()
    }


def print_table(timings: Mapping[str, Timing], baseline: str | None = None) -> None:
    """The baseline is the first, unless it is named."""
    baseline = baseline or next(iter(timings))
    print("| | Seconds | CPU seconds | Largest process, MB | All processes, MB | Speed |\n|---|---|---|---|---|---|")
    for name, timing in timings.items():
        memory = f"{timing.peak_mb:.0f} | {timing.total_mb:.0f}"
        speed = timings[baseline].seconds / timing.seconds
        print(f"| {name} | {timing.seconds:.2f} | {timing.cpu_seconds:.1f} | {memory} | {speed:.3g} x |", flush=True)
