"""Naming the process that holds something in a store. No lock could: on NFS and Lustre it may be local to its host."""

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path


def this_process() -> str:
    """Return the end of a name that this process holds: `.HOST.PID`."""
    return f".{_host()}.{os.getpid()}"


def has_ended(name: str) -> bool:
    """Return whether the process that holds a name is known to be gone. That of another host never is."""
    _, found, pid = name.partition(f".{_host()}.")
    if found and pid.isdecimal():
        try:
            os.kill(int(pid), 0)  # no signal is sent
        except (OSError, OverflowError) as error:
            return isinstance(error, ProcessLookupError)
    return False


def _host() -> str:
    """Return a digest that only processes which can see each other share. Containers have their own."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
