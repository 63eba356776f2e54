"""Running a user's command by the shell, so that nothing of it outlives its time limit, or us."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from tensordrift import startup
from tensordrift.pipeline.nightly.side_by_side import stoppable

_GRACE_SECONDS = 10  # between SIGTERM and SIGKILL
# Its standard input closes when we end, even by SIGKILL. It then ends the process group that it has read.
_GUARD = f'read id || exit; read _; kill -s TERM -- "-$id" && sleep {_GRACE_SECONDS} && kill -s KILL -- "-$id"'
# These would make the command's own flows parts of ours, or put the server's password into its log.
_WITHHELD = ("PREFECT__", "PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING")


def run(
    command: str, folder: Path, values: Mapping[str, str], seconds: float, out: IO[bytes], errors: IO[bytes]
) -> str | None:
    """Return how the command failed, or None. Any line of it that fails, even inside a pipeline, fails it."""
    shell = ["bash", "-e", "-o", "pipefail"] if shutil.which("bash") else ["sh", "-e"]
    environment = {key: value for key, value in startup.users_environment().items() if not key.startswith(_WITHHELD)}
    start = partial(subprocess.Popen, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with start(["sh", "-c", _GUARD], stdin=subprocess.PIPE) as guard:
        assert guard.stdin
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
        process = start([*shell, "-c", command], cwd=folder, env=environment | dict(values), **streams)
        try:
            os.write(guard.stdin.fileno(), b"%d\n" % process.pid)
            with stoppable(partial(_end, process)):
                code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"was stopped at its limit of {seconds / 60:g} minutes"
        finally:
            _end(process)
            process.wait()
            guard.kill()
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with {code}" if code else None


def _end(process: "subprocess.Popen[Any]") -> None:
    """End the process group, and descendants that have left it, as the workers of torchrun do."""
    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        if process.poll() is None:
            leader = psutil.Process(process.pid)
            family = [leader, *leader.children(recursive=True)]
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
    for member in family:
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(member.pid) != process.pid:
                member.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    while (family := list(filter(_is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for survivor in family:
        with suppress(psutil.Error):
            survivor.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
