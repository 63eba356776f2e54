"""Finished batches, kept until their run is published, so that a rerun after an interruption need not read them again.

A batch is taken up only if its plan is the same byte for byte, and none of its files has changed.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tensordrift.metrics import native
from tensordrift.metrics.sums import SUMS, Sums
from tensordrift.pipeline.plans import PAGE, UnitPlan
from tensordrift.pipeline.split import Batch

Stamp = list[int]  # a file's size, times and inode; empty if it is gone

_DIGEST = hashlib.sha256().digest_size


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return []
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]


@dataclass(frozen=True)
class Kept:
    """The file of a batch's sums. It holds its digest, a line of JSON, and the sums: nothing that could run."""

    path: Path

    @classmethod
    def of(cls, folder: Path, batch: Batch) -> "Kept":
        pieces = batch.pieces()
        key = hashlib.sha256(_code() + pieces.tobytes())
        for unit, page in dict.fromkeys(zip(pieces["unit"].tolist(), (pieces["job"] // PAGE).tolist(), strict=True)):
            key.update(UnitPlan(batch.folder, unit).page(page).read_bytes())
        return cls(folder / key.hexdigest()[:32])

    def load(self) -> Sums | None:
        with suppress(OSError):
            content = self.path.read_bytes()
            if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
                stamps, _, sums = content[_DIGEST:].partition(b"\n")
                if all(stamp(path) == then for path, then in json.loads(stamps).items()):
                    return np.frombuffer(sums, SUMS)
        return None

    def save(self, stamps: dict[str, Stamp], sums: Sums) -> None:
        content = json.dumps(stamps).encode() + b"\n" + sums.tobytes()
        with suppress(OSError):  # the run does not depend on it
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(hashlib.sha256(content).digest() + content)


@cache
def _code() -> bytes:
    """It changes with the kernel, and with every installation."""
    return native.fingerprint(stamp(__file__)).encode()
