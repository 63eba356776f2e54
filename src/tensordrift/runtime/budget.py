"""How many workers a machine affords, and how much each may take on at once."""

import math
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil

from tensordrift.settings import Resources

WORKER_BYTES = 256 << 20  # an interpreter, the compiled kernel and a pair of chunks
_MAX_WORKERS = 16  # by default; more only queue for the same disks
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Budget:
    workers: int  # 0: work runs in the calling process
    memory: int  # bytes, for all of them

    @property
    def slots(self) -> int:
        return max(self.workers, 1)

    @property
    def per_worker(self) -> int:
        return self.memory // self.slots


def budget_for(resources: Resources) -> Budget:
    memory = int(resources.memory_mb * 2**20) if resources.memory_mb else free_memory() // 2
    if resources.workers is not None:
        return Budget(resources.workers, memory)
    return Budget(max(1, min(default_workers(), memory // WORKER_BYTES)), memory)


def default_workers() -> int:
    return min(loky.cpu_count(), _MAX_WORKERS)


def free_memory() -> int:
    """Return the bytes that are free, within the cgroup's limit: psutil sees the whole machine."""
    limit = cgroup_limit(_CGROUPS, _read(Path("/proc/self/cgroup")))
    return int(min(psutil.virtual_memory().available, limit))


def cgroup_limit(root: Path, membership: str) -> float:
    """Return the lowest memory limit of our cgroup and those above it. `membership` is /proc/self/cgroup."""
    limits = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            top, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            own = Path(group.lstrip("/"))
            limits += [_read(top / folder / name) for folder in (own, *own.parents)]
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
