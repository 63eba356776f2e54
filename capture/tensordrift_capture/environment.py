"""What a run ran on: its commit, versions, device and TF32 switches."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

_LIBRARIES = (
    "torch torch_npu torch_xla numpy jax paddle mindspore tensorflow triton flash_attn transformer_engine apex "
    "transformers megatron.core deepspeed vllm sglang"
)
_GIT_SECONDS = 10


def of_code() -> dict[str, str]:
    """Return the commit of the repository that holds the script, or else the working folder."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "script").absolute()
    for folder in (Path.cwd(),) if "site-packages" in script.parts else (script.parent, Path.cwd()):
        if commit := _git(folder, "rev-parse", "HEAD"):
            changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
            return {"commit": commit, "uncommitted_changes": "yes" if changed else "no"}
    return {}


def of_libraries() -> dict[str, str]:
    """Return the versions of Python, and of the libraries that the run has imported."""
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES.split()}
    return {"python": platform.python_version(), **{name: str(found) for name, found in versions.items() if found}}


def of_device(device: Any) -> dict[str, str]:
    """Return the name of torch's device, and the switches that let float32 products be computed more coarsely."""
    torch = sys.modules["torch"]
    named = getattr(getattr(torch, device.type, None), "get_device_name", None)
    found = {"device": f"{device.type} {named(device) if named else platform.machine()}"}
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda or torch.version.hip), "cudnn": str(torch.backends.cudnn.version())}
    found["tf32_matmul"] = _switch(torch.backends.cuda.matmul)
    found["tf32_convolution"] = _switch(torch.backends.cudnn, "conv")
    if device.type == "npu":
        found |= {f"hf32_{op}": "on" if getattr(torch.npu, op).allow_hf32 else "off" for op in ("matmul", "conv")}
    return found


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _switch(backend: Any, op: str | None = None) -> str:
    try:
        is_on = backend.allow_tf32
    except RuntimeError:  # the newer switch has been set
        is_on = (getattr(backend, op) if op else backend).fp32_precision == "tf32"
    return "on" if is_on else "off"


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", os.fspath(folder), *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
