"""Check a target's dump against what the index will say of it, with none of tensordrift's readers."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from .planting import Fault


def check_fault(folder: Path, fault: Fault) -> None:
    """Raise unless the dump has every accepted op, and the faulty op's record holds the wrong result."""
    worker, ops = _ops(folder)
    if missing := set(fault.entry["accept"]) - ops.keys():
        raise RuntimeError(f"{folder} lacks {missing}.")
    if not any(torch.equal(each, fault.wrong) for each in _tensors(worker, fault.entry["op"], ops)):
        raise RuntimeError(f"{fault.entry['op']} in {folder} does not hold the wrong result.")


def op_names(folder: Path) -> list[str]:
    return list(_ops(folder)[1])


def _ops(folder: Path) -> tuple[Path, dict[str, Any]]:
    [worker] = folder.glob("step0/*/")
    if (worker / "dump.json").exists():
        return worker, json.loads((worker / "dump.json").read_text())["data"]
    return worker, {op["name"]: op for op in json.loads((worker / "capture.json").read_text())["ops"]}


def _tensors(worker: Path, name: str, ops: dict[str, Any]) -> list[Tensor]:
    if "tensors" in ops[name]:
        stored = [each for each in ops[name]["tensors"] if "file" in each]
        return [safe_open(worker / each["file"], "pt").get_tensor(each["key"]) for each in stored]
    return [torch.load(path, weights_only=True) for path in worker.glob(f"dump_tensor_data/{name}.*.pt")]
