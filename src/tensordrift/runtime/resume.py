"""Finished batches, kept until their run is published, so that a rerun after an interruption need not read them again.

A batch is taken up only if its plan is the same byte for byte, and none of its files has changed.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tensordrift.metrics import native
from tensordrift.runtime.batches import Batch
from tensordrift.runtime.plans import PAGE, Plan
from tensordrift.stamps import Stamp, stamp

_DIGEST = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Kept:
    """The file of a batch's results. It holds its digest, a line of JSON, and their bytes: nothing that could run."""

    path: Path

    @classmethod
    def of(cls, folder: Path, batch: Batch) -> "Kept":
        pieces = batch.pieces()
        key = hashlib.sha256(_code() + pieces.tobytes())
        for plan, page in dict.fromkeys(zip(pieces["plan"].tolist(), (pieces["job"] // PAGE).tolist(), strict=True)):
            key.update(Plan(batch.folder, plan).page(page).read_bytes())
        return cls(folder / key.hexdigest()[:32])

    def load(self) -> bytes | None:
        with suppress(OSError):
            content = self.path.read_bytes()
            if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
                stamps, _, results = content[_DIGEST:].partition(b"\n")
                if all(list(stamp(path) or ()) == (then or []) for path, then in json.loads(stamps).items()):
                    return results
        return None

    def save(self, stamps: Mapping[str, Stamp | None], results: bytes) -> None:
        content = json.dumps(stamps).encode() + b"\n" + results
        with suppress(OSError):  # the run does not depend on it
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(hashlib.sha256(content).digest() + content)


@cache
def _code() -> bytes:
    """Return a key that changes with the kernel, and with every installation."""
    return native.fingerprint(stamp(__file__)).encode()
