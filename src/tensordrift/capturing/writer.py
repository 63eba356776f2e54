"""One step of one rank on disk: numbered safetensors files, then the manifest that names their tensors."""

import ctypes
import hashlib
import json
import re
import threading
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

MANIFEST = "capture.json"
FILE_BYTES = 256 * 2**20

# Marks this process's manifests: it may add later steps to its own capture, but to nobody else's.
_PROCESS = uuid.uuid4().hex

Scalar = bool | int | float | str
Stored = dict[str, Scalar]  # {"file", "key"} or {"value"}; empty for a tensor that could not be read
Op = dict[str, Any]


def check_unused(folder: Path, first_step: int, rank: int) -> None:
    """Refuse a folder in which this rank's steps would overwrite, or mix with, those of another run."""
    for worker in sorted(folder.glob("step*/*/")):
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
    all change a tensor without counting a new version.
    """

    def __init__(self, root: Path, step: int, rank: int) -> None:
        self._folder = root / f"step{step}" / f"rank{rank}"
        self._claimed = False
        self._known: dict[tuple[torch.dtype, torch.Size, bytes], Stored] = {}
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0
        self._files = 0
        self._lock = threading.Lock()  # autograd runs a thread for each device

    def put(self, value: torch.Tensor | Scalar) -> Stored:
        """Snapshot a value now, and return the fields by which a manifest entry finds it."""
        if not isinstance(value, torch.Tensor):
            return {"value": value}
        try:
            copy = _host_copy(value)
        except (TypeError, NotImplementedError) as error:
            warnings.warn(f"The capture leaves out a tensor: {error}", stacklevel=1)
            return {}
        content = (copy.dtype, copy.shape, _digest(copy))
        with self._lock:
            if content not in self._known:
                self._known[content] = self._add(copy)
            return self._known[content]

    def publish(self, ops: list[Op], world_size: int) -> None:
        """Write what is pending, then the manifest, by one rename."""
        self._claim()
        self._flush()
        header = {"format": "tensordrift-capture", "version": 1, "process": _PROCESS, "world_size": world_size}
        partial = self._folder / f"{MANIFEST}.partial"
        partial.write_text(json.dumps({**header, "ops": ops}))
        partial.replace(self._folder / MANIFEST)

    def _add(self, copy: torch.Tensor) -> Stored:
        self._claim()
        key = str(len(self._known))
        stored: Stored = {"file": self._file_name(), "key": key}
        self._pending[key] = copy
        self._pending_bytes += copy.nbytes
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
            save_file(self._pending, self._folder / self._file_name())
            self._pending, self._pending_bytes = {}, 0
            self._files += 1


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A dense, contiguous CPU copy that safetensors can hold."""
    if tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError("meta and nested tensors, and those inside a torch.func transform, have no values to store")
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # DTensor: this rank's shard
        tensor = tensor.to_local()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return torch.view_as_real(copy) if copy.is_complex() and copy.dtype != torch.complex64 else copy


def _digest(copy: torch.Tensor) -> bytes:
    return hashlib.sha256((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr())).digest()
