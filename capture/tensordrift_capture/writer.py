"""One step of one rank on disk: numbered safetensors files, then the manifest that names their tensors."""

from __future__ import annotations

import hashlib
import json
import os
import re
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

MANIFEST = "capture.json"
FILE_BYTES = 256 * 2**20
CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn_x2": "F4"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
    **{f"{sign}{width}": f"{sign[0].upper()}{width}" for sign in ("int", "uint") for width in (8, 16, 32, 64)},
}

# Marks this process's manifests: it may add later steps to its own capture, but to nobody else's.
_PROCESS = uuid.uuid4().hex

Stored = dict[str, Any]  # the fields by which a manifest's entry finds its value; empty if that could not be read
Op = dict[str, Any]


class Snapshot(NamedTuple):
    """A tensor's bytes in row-major order, which nothing else will change."""

    dtype: str  # a key of CODES
    shape: tuple[int, ...]
    content: memoryview
    owner: object = None  # keeps the memory alive


def local_folder(folder: str | os.PathLike[str]) -> Path:
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", os.fspath(folder)):
        raise ValueError(f"{folder} is a URL. Write the dump to a local folder, and then upload that.")
    return Path(folder).absolute()


def check_unused(folder: Path, first_step: int, rank: int) -> None:
    """Refuse a folder in which this rank's steps would overwrite, or mix with, those of another run."""
    for worker in sorted(filter(Path.is_dir, folder.glob("step*/*"))):
        step = re.fullmatch(r"step(\d+)", worker.parent.name)
        other_rank = re.fullmatch(r"rank\d+", worker.name) and worker.name != f"rank{rank}"
        if step and not other_rank and (int(step[1]) >= first_step or not _written_here(worker)):
            raise _already_used(worker)


def _written_here(worker: Path) -> bool:
    try:
        with (worker / MANIFEST).open() as manifest:
            return _PROCESS in manifest.read(256)
    except OSError:
        return False


def _already_used(worker: Path) -> FileExistsError:
    return FileExistsError(f"{worker} holds an earlier capture. Delete {worker.parents[1]} or choose another folder.")


class StepWriter:
    """Stores each distinct tensor once, and holds at most about FILE_BYTES of them in memory.

    Tensors are told apart by content. Identity and version would not do: `.data` updates, collectives and batch norm
    all change a tensor without counting a new version. The key is the content's digest, so that an entry which points
    into an earlier step can never find another run's tensor there.
    """

    def __init__(self, root: Path, step: int, rank: int, earlier: StepWriter | None = None) -> None:
        self._folder, self.step = root / f"step{step}" / f"rank{rank}", step
        self._claimed = self._published = False
        self._earlier: dict[str, Stored] = earlier._lasting() if earlier else {}
        self._known: dict[str, Stored] = {}
        self.weights: dict[int, tuple[object, str]] = earlier.weights if earlier else {}  # by their addresses
        self._pending: dict[str, Snapshot] = {}
        self._pending_bytes = 0
        self._files = 0
        self._lock = threading.Lock()  # autograd runs a thread for each device

    def put(self, snapshot: Snapshot) -> Stored:
        """Return the fields by which a manifest's entry finds the tensor."""
        digest = hashlib.sha256(repr((snapshot.dtype, snapshot.shape)).encode())
        digest.update(snapshot.content)
        key = digest.hexdigest()[:24]
        with self._lock:
            if key not in self._known:
                self._known[key] = self._earlier.get(key) or self._add(key, snapshot)
            return self._known[key]

    def again(self, key: str) -> Stored | None:
        """Return the fields of a tensor that this step or the last has stored."""
        with self._lock:
            if key not in self._known and key in self._earlier:
                self._known[key] = self._earlier[key]
            return self._known.get(key)

    def read(self, stored: Stored) -> bytearray:
        """Return the bytes of a tensor of this step, or of the earlier one that `stored` names."""
        with self._lock:
            if stored["key"] in self._pending:
                return bytearray(self._pending[stored["key"]].content)
        folder = self._folder.parents[1] / f"step{stored.get('step', self.step)}" / self._folder.name
        return _load(folder / stored["file"], stored["key"])

    def publish(self, contents: dict[str, Any]) -> None:
        """Write what is pending, then the manifest, by one rename."""
        self._claim()
        self._flush()
        partial = self._folder / f"{MANIFEST}.partial"
        # By its id, a nightly job tells a copy of this capture from a new one with the same values.
        head = {"format": "tensordrift-capture", "version": 2, "process": _PROCESS, "id": uuid.uuid4().hex}
        partial.write_text(json.dumps({**head, **contents}))
        partial.replace(self._folder / MANIFEST)
        self._published = True

    def _lasting(self) -> dict[str, Stored]:
        """Return what the next step may point to."""
        own = {key: {"step": self.step, **stored} for key, stored in self._known.items()}
        return own if self._published else self._earlier

    def _add(self, key: str, snapshot: Snapshot) -> Stored:
        self._claim()
        stored = {"file": self._file_name(), "key": key}
        self._pending[key] = snapshot
        self._pending_bytes += snapshot.content.nbytes
        if self._pending_bytes >= FILE_BYTES:
            self._flush()
        return stored

    def _claim(self) -> None:
        if not self._claimed:
            try:
                self._folder.mkdir(parents=True)
            except FileExistsError:
                raise _already_used(self._folder) from None
            self._claimed = True

    def _file_name(self) -> str:
        return f"tensors-{self._files:05d}.safetensors"

    def _flush(self) -> None:
        if self._pending:
            _save(self._pending, self._folder / self._file_name())
            self._pending, self._pending_bytes = {}, 0
            self._files += 1


def _load(path: Path, key: str) -> bytearray:
    with path.open("rb") as file:
        start, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]["data_offsets"]
        file.seek(start, 1)
        return bytearray(file.read(end - start))


def _save(snapshots: dict[str, Snapshot], path: Path) -> None:
    """Write a safetensors file. Its library would tie us to the dtypes and the versions of torch that it knows."""
    # Wider elements go first, so that each tensor is aligned.
    ordered = sorted(snapshots.items(), key=lambda item: -int(re.sub(r"\D|_.*", "", CODES[item[1].dtype]) or 8))
    header, end = {}, 0
    for key, (dtype, shape, content, _) in ordered:
        header[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [end, end + content.nbytes]}
        end += content.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, snapshot in ordered:
            file.write(snapshot.content)
