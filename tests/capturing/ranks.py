"""Running a module of this package as two gloo ranks."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def two_ranks(module, folder):
    """The ranks run beside the block, and have ended after it."""
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-m", f"tests.capturing.{module}"], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=loopback, cwd=root) for rank in (0, 1)]
    try:
        yield
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
