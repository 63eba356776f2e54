"""`assert_close`: two models on the same inputs, for a test."""

import glob
import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tensordrift.capturing import capture
from tensordrift.capturing.naming import class_name, module_name, module_paths
from tensordrift.pipeline.compare import compare
from tensordrift.pipeline.request import Request
from tensordrift.reports import text
from tensordrift.reports.progress import no_progress
from tensordrift.vocabulary import Verdict

_IN_PROCESS = {"resources": {"workers": 0, "retry_delays_seconds": []}}


def assert_close(target_model: nn.Module, golden_model: nn.Module, /, *inputs: Any, **keyword_inputs: Any) -> None:
    """Raise AssertionError with the summary, unless the target's forward pass agrees with the golden's.

    Each model gets a copy of the inputs, on its own device and with floats in its own dtype, and the same random
    numbers. Modules pair by their paths. No file is left.
    """
    __tracebackhide__ = True
    if not (isinstance(target_model, nn.Module) and isinstance(golden_model, nn.Module)):
        raise TypeError("assert_close takes two torch.nn.Module, and then their inputs. Wrap a function in a module.")
    ours, theirs = (
        {path: each for each, path in module_paths(model).items()} for model in (target_model, golden_model)
    )
    shared = _shared_paths(ours, theirs)
    with tempfile.TemporaryDirectory(prefix="tensordrift-") as name:
        folder = Path(name)
        for side, model, own in ("golden", golden_model, theirs), ("target", target_model, ours):
            left_out = [glob.escape(path) for path in own.keys() - shared]
            _run(model, folder / side, left_out, inputs, keyword_inputs)
        mapping = None
        if renames := _renames(ours, theirs, shared):
            (mapping := folder / "mapping.yaml").write_text(json.dumps({"rename": renames}))
        request = Request.of(
            folder / "target", folder / "golden", mapping=mapping, store=folder / "store", config=_IN_PROCESS
        )
        summary = compare(request, no_progress)
    if summary.verdict is not Verdict.PASS:
        facts = [*text.findings(summary), *text.run_facts(summary), *(("Note", note) for note in summary.notes)]
        lines = [
            f"{summary.verdict.upper()}: {text.headline(summary)}",
            *(f"{label:<12} {value}" for label, value in facts),
        ]
        raise AssertionError("\n".join(lines))


def _renames(ours: Mapping[str, nn.Module], theirs: Mapping[str, nn.Module], shared: set[str]) -> list[dict[str, str]]:
    names = ([module_name(own[path], path) + ".forward" for own in (ours, theirs)] for path in sorted(shared))
    return [{"target": own, "golden": other} for own, other in names if own != other]


def _shared_paths(ours: Mapping[str, nn.Module], theirs: Mapping[str, nn.Module]) -> set[str]:
    """Return the paths that stand for the same part of both models."""
    children: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for side, paths in enumerate((ours, theirs)):
        for path in filter(None, paths):
            children[path.rpartition(".")[0]][side].add(path)
    shared = {""}
    for path in filter(None, ours):  # parents come first
        parent, _, last = path.rpartition(".")
        own, others = children[parent]
        # Among other siblings, a number may have shifted, and another class may do a neighbour's work too.
        is_same = path in others and not last.isdecimal() and class_name(ours[path]) == class_name(theirs[path])
        if parent in shared and (own == others or is_same):
            shared.add(path)
    return shared


def _run(
    model: nn.Module, folder: Path, left_out: list[str], inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    weights = [each for each in model.parameters() if each.is_floating_point() and each.element_size() > 1]
    largest = max(weights, key=torch.Tensor.numel, default=None)

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        dtype = largest.dtype if largest is not None and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(tensor.device if largest is None else largest.device, dtype, copy=True)

    inputs, keywords = tree_map_only(torch.Tensor, copied, (inputs, keywords))
    devices = [largest.device] if largest is not None and largest.device.type not in ("cpu", "meta") else []
    same_random_numbers = torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")
    with same_random_numbers, capture(model, folder, exclude=left_out):
        model(*inputs, **keywords)
