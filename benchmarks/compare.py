"""Time `msprobe compare` beside us, on pairs that its own dumper wrote: `python -m benchmarks.compare [PAIR...]`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import pairs, timing
from benchmarks.peer import peer_python
from benchmarks.timing import TENSORDRIFT, time_command
from tests.servers import running_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=list(pairs.TITLES), metavar=" | ".join(pairs.TITLES))
    parser.add_argument("--rounds", type=int, default=3)
    options, peer = parser.parse_args(), peer_python()
    timing.compile_bytecode(peer.parents[1] / "lib")
    with tempfile.TemporaryDirectory() as scratch, running_server(Path(scratch)) as server:
        private = {"PREFECT_HOME": f"{scratch}/private", "PREFECT_API_URL": ""}
        demo = [*TENSORDRIFT, "demo", "--store", Path(scratch, "store")]
        first = time_command(demo, private | {"XDG_CACHE_HOME": f"{scratch}/cache"})
        print(f"The very first run, which compiles the kernel and creates Prefect's database: {first.seconds:.1f} s")
        time_command([*demo, "--direct"])  # the rounds use the user's own compiled kernel
        for name in options.pairs:
            target, golden = (pairs.pair(name) / side for side in ("target", "golden"))
            theirs = [peer.with_name("msprobe"), "compare", "-tp", target / "step0", "-gp", golden / "step0"]
            ours = [*TENSORDRIFT, "compare", target, golden, "--store", Path(scratch, "store")]
            contenders = {
                "msprobe": partial(time_command, [*theirs, "-o", Path(scratch, "peer")]),
                "`--direct`": partial(time_command, [*ours, "--direct"]),
                "`--direct --no-recompute`": partial(time_command, [*ours, "--direct", "--no-recompute"]),
                "a running Prefect server": partial(time_command, ours, private | {"PREFECT_API_URL": server.url}),
                "a private Prefect server": partial(time_command, ours, private),
                "only reading the files": partial(timing.read_files, target, golden),
            }
            print(f"\n{pairs.TITLES[name]}\n")
            timing.print_table(timing.side_by_side(contenders, [target, golden], options.rounds), "msprobe")


if __name__ == "__main__":
    main()
