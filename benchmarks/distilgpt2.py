"""Time `msprobe compare` beside us on a real pair: `python -m benchmarks.distilgpt2`.

The first run installs the peer in an environment of its own, and has its dumper write the pair.
"""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import timing
from benchmarks.peer import peer_python
from benchmarks.timing import DATA, ROOT, TENSORDRIFT, time_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, pair, peer = parser.parse_args().rounds, DATA / "distilgpt2", peer_python()
    if not (pair / "target").exists():
        subprocess.run([peer, ROOT / "benchmarks" / "make_distilgpt2.py", pair], check=True)
    timing.compile_bytecode(peer.parents[1] / "lib")
    with tempfile.TemporaryDirectory() as scratch:
        theirs = [peer.with_name("msprobe"), "compare", "-tp", pair / "target/step0", "-gp", pair / "golden/step0"]
        ours = [*TENSORDRIFT, "compare", pair / "target", pair / "golden", "--store", Path(scratch, "store")]
        private = partial(time_command, ours, {"PREFECT_HOME": f"{scratch}/prefect", "PREFECT_API_URL": ""})
        first = private()  # creates Prefect's database, and compiles the kernel if this machine has not yet
        contenders = {
            "msprobe compare": partial(time_command, [*theirs, "-o", Path(scratch, "peer")]),
            "tensordrift compare --direct": partial(time_command, [*ours, "--direct"]),
            "tensordrift compare, private Prefect server": private,
            "only reading the files": partial(timing.read_files, pair),
        }
        timing.print_table(timing.side_by_side(contenders, [pair], rounds), "msprobe compare")
    print(f"\nThe first run, which creates Prefect's database: {first.seconds:.1f} s")


if __name__ == "__main__":
    main()
