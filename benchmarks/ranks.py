"""Time many ranks beside msprobe: `python -m benchmarks.ranks [merge] [view]`.

merge: msprobe's own xlsx files of 2 ranks of 30,000 rows of statistics, every row and metric of one API. view: 1,024
ranks side by side from the store, which has no peer.
"""

import argparse
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import pairs, timing
from benchmarks.peer import peer_python
from benchmarks.timing import DATA, TENSORDRIFT, time_command
from tensordrift.store import arrow, folders, parquet

PAIR = DATA / "ranks"
MANY_RANKS = 1024


def merge(msprobe: Path, scratch: Path, _rounds: int) -> None:
    """One round, as msprobe takes many minutes."""
    results, chosen = PAIR / "results", scratch / "merge.yaml"
    if not results.exists():
        for side in ("target", "golden"):
            for rank in ("rank0", "rank1"):
                shutil.copytree(PAIR / side / "step0" / rank, scratch / side / rank)
        time_command(
            [msprobe, "compare", "-tp", scratch / "target", "-gp", scratch / "golden", "-o", results, "--xlsx"]
        )
    chosen.write_text(json.dumps({"api": ["Distributed.all_reduce"], "compare_index": []}))
    flags = ["merge_result", "-i", results, "-o", scratch / "out", "-config", chosen]
    ours = [*TENSORDRIFT, "msprobe", *flags, "--store", scratch / "store"]
    contenders = {
        "msprobe merge_result": partial(time_command, [msprobe, *flags]),
        "tensordrift msprobe merge_result": partial(time_command, ours),
    }
    timing.print_table(timing.side_by_side(contenders, [results], 1), "msprobe merge_result")


def view(_msprobe: Path, scratch: Path, rounds: int) -> None:
    for rows, choice in ((1_000, []), (30_000, ["--op", "all_reduce.7"])):
        store = _many_ranks(scratch / f"store{rows}", rows)
        command = [*TENSORDRIFT, "merge", *choice, "--store", store, "--direct"]
        contenders = {"terminal": partial(time_command, command)}
        for suffix in ("parquet", "csv", "xlsx"):
            contenders[suffix] = partial(time_command, [*command, "--out", scratch / f"view.{suffix}"])
        print(f"\n{MANY_RANKS:,} ranks of {rows:,} rows: merge {' '.join(choice)}")
        timing.print_table(timing.side_by_side(contenders, [store], rounds), "terminal")


def _many_ranks(store: Path, rows: int) -> Path:
    """A store whose one run has the first rows of the pair's 8 ranks, over and over."""
    time_command([*TENSORDRIFT, "compare", PAIR / "target", PAIR / "golden", "--store", store, "--direct"])
    [run_id] = [path.name for path in store.glob("runs/*")]
    table = parquet.read(store, run_id, "tensors")
    ranks = [table.filter((pc.field("rank") == rank) & (pc.field("seq") < rows)) for rank in range(8)]
    ranks = [own.combine_chunks() for own in ranks]
    copies = (arrow.with_columns(ranks[r % 8], {"rank": pa.repeat(r, len(ranks[r % 8]))}) for r in range(MANY_RANKS))
    parquet.write([pa.concat_tables(copies)], folders.run_folder(store, run_id) / "tensors.parquet")
    return store


def main() -> None:
    parts = {part.__name__: part for part in (merge, view)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar=" | ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options, peer = parser.parse_args(), peer_python()
    pairs.pair("ranks")
    timing.compile_bytecode(peer.parents[1] / "lib")
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](peer.with_name("msprobe"), Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
