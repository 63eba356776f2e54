"""Time queries over a long history, and the report of a large run: `python -m benchmarks.history`.

The first run writes two stores, of about 13 GB together.
"""

import argparse
import statistics
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.synthetic_store import op_name, write_run
from benchmarks.timing import DATA, TENSORDRIFT, time_command
from tests.browsers import CHROMIUM, chromium, open_report

NIGHTS, ROWS, LARGE, RANKS = 100, 500_000, 1_000_000, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, long, large = parser.parse_args().rounds, DATA / "history", DATA / "large-run"
    for age in range(NIGHTS - len(list(long.glob("runs/*"))), 0, -1):
        write_run(long, ROWS, RANKS, age % 10 in (1, 2), datetime.now(UTC) - timedelta(days=age))
    if not large.exists():
        write_run(large, LARGE, RANKS, faulty=True)
    timing.compile_bytecode()
    commands = {
        "one run's summary": ["runs", "latest", "--store", long],
        "one op's history": ["sql", f"FROM op_history WHERE op = '{op_name(7000)}'", "--store", long],
        "every night, with its first bad one": ["sql", "FROM nights", "--store", long],
        "every change of every op": ["sql", "FROM changes", "--store", long],
        "slow drift": ["sql", "FROM drift", "--store", long],
        "writing the latest night's report": ["report", "--store", long],
        f"writing the report of {LARGE:,} rows": ["report", "--store", large, "--out", large / "report.html"],
    }
    print("| | Seconds | CPU seconds | Memory, MB |\n|---|---|---|---|")
    for name, command in commands.items():
        timings = [time_command([*TENSORDRIFT, *command]) for _ in range(1 + rounds)][1:]  # the first warms the cache
        seconds = statistics.median(found.seconds for found in timings)
        cpu = statistics.median(found.cpu_seconds for found in timings)
        print(f"| {name} | {seconds:.2f} | {cpu:.2f} | {max(found.peak_mb for found in timings):.0f} |", flush=True)
    if CHROMIUM:
        with chromium() as browser:
            opening = [_time_opening(browser, large / "report.html") for _ in range(1 + rounds)]
        print(f"| opening that in a new tab, until all is drawn | {statistics.median(opening[1:]):.2f} | | |")
        print(f"| the same, in a browser that is still starting | {opening[0]:.2f} | | |")


def _time_opening(browser: Any, path: Path) -> float:
    """Each tab has a profile and a process of its own, so no script is cached."""
    began = time.perf_counter()
    page, _ = open_report(browser, path)
    seconds = time.perf_counter() - began
    page.close()
    return seconds


if __name__ == "__main__":
    main()
