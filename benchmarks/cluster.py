"""Time Dask's workers against local ones: `python -m benchmarks.cluster [PAIR...] [--namespaces]`.

With --namespaces, which needs root, each worker has a network namespace of its own, as if it were another machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import pairs, timing
from benchmarks.timing import TENSORDRIFT, time_command
from tests.servers import background, free_port, until

WORKERS = 2
Host = tuple[list[str], str]  # what goes before a command to run it there, and its address


@contextmanager
def namespaces(count: int) -> Iterator[list[Host]]:
    """Yield hosts on a bridge that lies in the first. They reach nothing else."""
    names = [f"tensordrift-{os.getpid()}-{number}" for number in range(count)]

    def ip(line: str) -> None:
        subprocess.run(["ip", *line.split()], check=True)

    with ExitStack() as stack:
        for number, name in enumerate(names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            if number:
                ip(f"-n {names[0]} link add port{number} up master net type veth peer name net netns {name}")
            else:
                ip(f"-n {name} link add net type bridge")
            for line in f"address add 10.99.0.{number + 1}/24 dev net", "link set net up", "link set lo up":
                ip(f"-n {name} {line}")
        yield [(["ip", "netns", "exec", name], f"10.99.0.{number + 1}") for number, name in enumerate(names)]


@contextmanager
def cluster(hosts: list[Host], folder: Path) -> Iterator[str]:
    """Yield the address of a scheduler on the first host, with a worker on each of the others."""
    address = f"tcp://{hosts[0][1]}:{(port := free_port())}"
    with ExitStack() as stack:
        for number, (there, host) in enumerate(hosts):
            own = (
                ["worker", address, "--nthreads", 1, "--local-directory", folder]
                if number
                else ["scheduler", "--port", port]
            )
            quiet = ["--host", host, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            stack.enter_context(
                background([*there, sys.executable, "-m", "dask", *own, *quiet], folder / f"{number}.log")
            )
        until(lambda: (folder / "0.log").read_text().count("Register worker") >= len(hosts) - 1)
        yield address


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=list(pairs.TITLES), metavar=" | ".join(pairs.TITLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--namespaces", action="store_true")
    options = parser.parse_args()
    timing.compile_bytecode()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        loopback: list[Host] = [([], "127.0.0.1")] * (1 + WORKERS)
        hosts = stack.enter_context(namespaces(1 + WORKERS)) if options.namespaces else loopback
        address = stack.enter_context(cluster(hosts, scratch))
        for name in options.pairs:
            sides = [pairs.pair(name) / side for side in ("target", "golden")]
            ours = [*hosts[0][0], *TENSORDRIFT, "compare", *sides, "--store", scratch / "store", "--direct"]
            contenders = {"local workers": partial(time_command, ours)}
            contenders["Dask"] = partial(time_command, [*ours, "--dask", address])
            print(f"\n{pairs.TITLES[name]}\n")
            timing.print_table(timing.side_by_side(contenders, sides, options.rounds), "local workers")


if __name__ == "__main__":
    main()
