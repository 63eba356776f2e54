"""Split: pack small tensors into batches, and spread big ones over several."""

from collections.abc import Sequence

from tensordrift.pipeline.run import Run
from tensordrift.runtime.batches import Batch, make_batches
from tensordrift.runtime.plans import Plan


def split(run: Run, plans: Sequence[Plan]) -> list[Batch]:
    """Return the batches. The KL divergence and plug-ins need all of a tensor in one worker, so then none is cut."""
    return make_batches(plans, run.budget, may_cut=not (run.request.kl or run.request.plugins))
