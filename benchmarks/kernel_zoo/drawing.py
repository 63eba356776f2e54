"""Draw a fault: watch a run, choose a site and a kind, and compute the wrong result. No verdict has a say."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from .calls import Call, gradient_slot
from .catalogue import Run
from .faults import KINDS, SMALLEST, Kind, noise, sized
from .planting import Fault, Planter
from .running import dump
from .sites import Site

# How often a family is drawn if the model has it. Few runs record APIs, so those favour what no module shows.
MODULE_WEIGHTS = {"product": 11, "convolution": 7, "norm": 3, "activation": 2.5, "embedding": 1.2, "pooling": 1}
API_WEIGHTS = {"product": 4, "convolution": 5, "norm": 2, "activation": 2, "embedding": 1}
API_WEIGHTS |= {"softmax": 6, "elementwise": 3, "reduction": 5, "pooling": 12, "attention": 7}
BACKWARD_FAMILIES = "product", "convolution", "norm", "activation"
BACKWARD_SHARE = 0.26  # of the faults in those families, which makes a fifth of all
LARGE = 60.0, 200.0  # times own, for the first of two faults
TRIES = 12  # sites, before another kind is drawn


def draw(run: Run, seed: str, first: Fault | None = None) -> Fault:
    """Return a fault for the run. Given `first`, return a second one downstream of it. Call it in a forked process."""
    random = Random(seed)
    calls = _watch(run, [first] if first else [])
    depths = {call.name: round(at / (len(calls) - 1), 3) for at, call in enumerate(calls)}
    sums = {call.name: call.result.double().sum().item() for call in calls}
    large = run.two_faults and first is None
    if large:
        calls = calls[: len(calls) // 2]
    elif first:
        calls = [call for call in calls if call.name != first.call and sums[call.name] != first.sums.get(call.name)]

    for kind, make, site in _candidates(run, calls, random, large=large):
        if not site.healthy.any() or (wrong := make(site, random)) is None:
            continue
        wrong = torch.empty_like(site.healthy).copy_(wrong)
        if wrong.isfinite().all() and site.times_own(wrong) >= SMALLEST:
            entry = _entry(kind, site, wrong) | {"depth": depths[site.call.name]}
            return Fault(site.call.name, site.gradient_of, site.healthy, wrong, entry, sums)
    raise RuntimeError(f"{run.name} has no site for a fault.")


def _watch(run: Run, planted: list[Fault]) -> list[Call]:
    """Return the run's calls on activations, in order. The dumper runs too: msprobe's hooks regroup some sums."""
    calls, planter = [], Planter(planted)

    def note(call: Call) -> Any:
        operands = {name: _snapshot(value) for name, value in call.operands.items()}
        result = planter(call)
        # Leave out what is no activation, what is tiny, and scores that hold a mask's huge numbers.
        if isinstance(result, Tensor) and result.requires_grad and result.numel() >= 64 and result.abs().max() < 1e4:
            sources = [name for name in ("input", "weight") if getattr(call.operands.get(name), "requires_grad", False)]
            recorded = [it for it in sources if not call.is_api or gradient_slot(result, call.operands[it]) is not None]
            calls.append(replace(call, operands=operands, result=result.detach().clone(), recorded_gradients=recorded))
            result.register_hook(partial(setattr, calls[-1], "gradient"))
        return result

    with tempfile.TemporaryDirectory() as scratch:
        dump(run, Path(scratch), note)
    return calls


def _snapshot(value: Any) -> Any:
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def _candidates(run: Run, calls: list[Call], random: Random, *, large: bool) -> Iterator[tuple[str, Kind, Site]]:
    """Yield a few sites for one draw of family, phase and kind, then for another draw."""
    weights = API_WEIGHTS if run.records_apis else MODULE_WEIGHTS
    families = sorted({call.family for call in calls})
    for _ in range(20):
        [family] = random.choices(families, [weights[each] for each in families])
        backward = family in BACKWARD_FAMILIES and not run.two_faults and random.random() < BACKWARD_SHARE
        kinds = [name for name, (_, only, both) in KINDS.items() if family in (only or [family]) and both >= backward]
        [kind] = random.choices(kinds, [_kind_weight(each) for each in kinds])
        kind, make = ("random_error", partial(sized, noise, between=LARGE)) if large else (kind, KINDS[kind][0])
        sites = [
            Site(run, call, source)
            for call in calls
            if call.family == family and (call.gradient is not None or not backward)
            for source in (call.recorded_gradients if backward else [None])
        ]
        yield from ((kind, make, site) for site in random.sample(sites, min(TRIES, len(sites))))


def _kind_weight(kind: str) -> int:
    """Favour the kinds that few families can have, so that each kind is about as common in the zoo."""
    families = KINDS[kind][1]
    return 2 if families is None else 10 if len(families) == 1 else 3


def _entry(kind: str, site: Site, wrong: Tensor) -> dict[str, Any]:
    return {
        "kind": kind,
        "step": 0,
        "rank": 0,
        "op": site.accepted_ops[0],
        "accept": site.accepted_ops,
        "family": site.call.family,
        "phase": "backward" if site.gradient_of else "forward",
        "gradient_of": site.gradient_of,
        "dtype": str(wrong.dtype).removeprefix("torch."),
        "times_own": round(site.times_own(wrong), 2),
        "own_rel_l2": site.own / site.exact.norm().item(),
    }
