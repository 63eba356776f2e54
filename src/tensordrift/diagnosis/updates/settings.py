"""Where the settings of two optimizers differ, for one weight."""

import json
import math
from contextlib import suppress
from functools import lru_cache
from typing import Any

# Others, such as `foreach` and `initial_lr`, need not change the update. If one does, the update shows it.
_COMPARED = "lr weight_decay beta1 beta2 eps momentum dampening nesterov amsgrad maximize alpha rho step"
_SAME = 1e-6  # a schedule may be computed in float32


@lru_cache(maxsize=1024)
def difference(target: str | None, golden: str | None) -> str | None:
    """Return, in words, how the settings differ in what changes an update; or None."""
    ours, theirs = _parsed(target), _parsed(golden)
    if ("idle" in ours) != ("idle" in theirs):
        if "idle" in ours:
            return f"this weight never moved: {ours['idle']}"
        return f"this weight was updated, and the golden's was not: there, {theirs['idle']}"
    names = [
        *_COMPARED.split(),
        *["decoupled_weight_decay"] * bool(ours.get("weight_decay") and theirs.get("weight_decay")),
    ]
    shared = [name for name in names if all(isinstance(each.get(name), int | float) for each in (ours, theirs))]
    found = [
        _words(name, ours[name], theirs[name])
        for name in shared
        if not math.isclose(ours[name], theirs[name], rel_tol=_SAME)
    ]
    return "; ".join(found) or None


def _words(name: str, ours: float, theirs: float) -> str:
    own, other = (str(each) if isinstance(each, bool) else f"{each:.7g}" for each in (ours, theirs))
    if name == "weight_decay" and not ours:
        return f"no weight decay, where the golden's is {other}"
    if name == "step":
        return (
            f"this is the optimizer's step {own}, and the golden's step {other}: look for lost state or a missed step"
        )
    if name == "decoupled_weight_decay":
        ways = "added to the gradient, as in Adam", "decoupled, as in AdamW"
        return f"weight decay is {ways[bool(ours)]}, where the golden's is {ways[bool(theirs)]}"
    return f"{'the learning rate' if name == 'lr' else name} is {own}, where the golden's is {other}"


def _parsed(text: str | None) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return {**json.loads(text or "")}
    return {}
