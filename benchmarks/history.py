"""Time queries over a long history, and the report of a large run: `python -m benchmarks.history`.

The first run writes two stores, of about 13 GB together. With `--runs 10000` it instead times commands on a store of so
many small runs, beside one of ten; those take 0.6 GB.
"""

import argparse
import shutil
import statistics
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import many_runs, timing
from benchmarks.synthetic_store import op_name, write_run
from benchmarks.timing import DATA, TENSORDRIFT, time_command
from tests.browsers import CHROMIUM, Tab, chromium
from tests.nightly.sites import SECOND, Site

NIGHTS, ROWS, LARGE, RANKS = 100, 500_000, 1_000_000, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=int)
    given = parser.parse_args()
    if given.runs:
        _many_runs(given.runs, given.rounds)
    else:
        _large_runs(given.rounds)


def _many_runs(count: int, rounds: int) -> None:
    shutil.rmtree(DATA / "many-runs-site", ignore_errors=True)
    site = Site(DATA / "many-runs-site", None)
    site.configure(site.job("job0"))
    stores = {size: DATA / f"{size}-runs" for size in (10, count)}
    for size, store in stores.items():
        if not store.exists():
            many_runs.write_store(site, store, size)
    shutil.rmtree(stores[count] / "index", ignore_errors=True)
    site.nights += 10  # its dumps are later than those that were copied
    commands = {
        "a night": ["nightly", site.suite, "--direct"],
        "`report`": ["report"],
        "`inspect`": ["inspect", SECOND],
        "`runs latest`": ["runs", "latest"],
        "`judge`": ["judge"],
        "`compare`": ["compare", site.folder / "golden", site.folder / "golden", "--direct"],
        "the overview": ["report", "--overview"],
        "`runs`": ["runs"],
        "`sql`: every night": ["sql", "SELECT verdict, count(since) FROM nights GROUP BY ALL"],
    }
    building = time_command([*TENSORDRIFT, "runs", "--store", stores[count]])
    print(f"Building the index takes {building.seconds:.1f} s, and {building.cpu_seconds:.1f} s of CPU.")
    print(f"| | Seconds with 10 runs | With {count:,} | Ratio | CPU seconds with 10 | With {count:,} | Ratio |")
    copied = {path for store in stores.values() for path in store.glob("runs/*")}

    def timed(command: list[Any], store: Path) -> timing.Timing:
        if command[0] == "nightly":
            site.dump()
        return time_command([*TENSORDRIFT, *command, "--store", store])

    for name, command in commands.items():
        contenders = {str(size): partial(timed, command, store) for size, store in stores.items()}
        few, many = timing.side_by_side(contenders, [], rounds).values()
        pairs = (few.seconds, many.seconds), (few.cpu_seconds, many.cpu_seconds)
        print(f"| {name} |", *(f"{a:.2f} | {b:.2f} | {b / a:.2f} |" for a, b in pairs), flush=True)
    for added in {path for store in stores.values() for path in store.glob("runs/*")} - copied:
        shutil.rmtree(added)


def _large_runs(rounds: int) -> None:
    long, large = DATA / "history", DATA / "large-run"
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
    page = Tab(browser).open(path)
    seconds = time.perf_counter() - began
    page.close()
    return seconds


if __name__ == "__main__":
    main()
