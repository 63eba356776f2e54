"""Size a fault against the noise at its op, and say which ops count as finding it. No dump or verdict has a say."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from .architectures import load
from .faults import OTHER_TOKENS
from .forking import forked
from .running import observe
from .runs import Run

SMALLEST = 3.0  # times the noise


def measure(run: Run) -> tuple[Run, dict[str, Any]]:
    """The run with its fault's size settled, and the fault's entry in pairs.json."""
    golden, _ = _observe(replace(run.golden, fault=run.fault), faulty=False)
    healthy, _ = _observe(run, faulty=False)
    noise = _rel_l2(healthy, golden)
    if run.fault.times_noise:
        run = _sized(run, healthy, noise * math.sqrt(run.fault.times_noise**2 - 1))
    faulty, api_number = _observe(run, faulty=True)
    error = _rel_l2(faulty, golden)
    if error <= SMALLEST * noise:
        raise RuntimeError(f"the fault gives an error of {error:.3g}, too close to the noise of {noise:.3g}")
    accept = _accepted_ops(run, api_number)
    place = {"kind": run.fault.defect.kind, "step": run.fault.step, "rank": 0, "op": accept[0] if accept else None}
    return run, {**place, "accept": accept, "rel_l2": error, "rel_l2_without_fault": noise}


def _observe(run: Run, *, faulty: bool) -> tuple[Tensor, int | None]:
    return forked(lambda: observe(run, faulty=faulty))


def _rel_l2(target: Tensor, golden: Tensor) -> float:
    if not target.isfinite().all():
        return math.inf
    return ((target.double() - golden.double()).norm() / golden.double().norm()).item()


def _sized(run: Run, healthy: Tensor, wanted: float) -> Run:
    """The error that a sized fault adds is proportional to its size, so one trial is enough."""
    trial = replace(run, fault=replace(run.fault, size=0.1))
    added = _rel_l2(_observe(trial, faulty=True)[0], healthy)
    return replace(run, fault=replace(run.fault, size=0.1 * wanted / added))


def _accepted_ops(run: Run, api_number: int | None) -> list[str]:
    """The faulty op, then any other op that is a right answer."""
    fault = run.fault
    if fault.defect is OTHER_TOKENS:
        return []
    module_op = _module_op(run, fault.path, fault.defect.record)
    if run.records_apis:
        if api_number is None:
            raise RuntimeError(f"{fault.path} never called {fault.api}")
        api_op = f"{fault.api}.{api_number}.forward"
        # At mix, a wrong weight is recorded twice: as the API's argument and as the module's parameter.
        return [api_op, module_op] if run.level == "mix" and fault.defect.in_weights else [api_op]
    return [module_op, _module_op(run, f"{fault.path}.{fault.seen_at}", "forward")] if fault.seen_at else [module_op]


def _module_op(run: Run, path: str, record: str) -> str:
    return f"Module.{path}.{type(load(run.architecture).model.get_submodule(path)).__name__}.{record}.0"
