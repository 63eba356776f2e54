"""A product that is cut across its sum, as a row-parallel layer is, and that adds up the parts of several ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensordrift.ops.computations import Contraction, Labelled
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.measuring import Bound, bind, unless_unfit
from tensordrift.tensors.transforms import concatenate


def summed(own: Bound, golden: Bound, job: OpJob, rank: int | None) -> Iterator[Bound]:
    """Yield the rank's result as the sum, and as the mean, over each group that could hold all the golden's terms."""
    ranks, (count, left_over) = list(job.calls), divmod(golden.terms, own.terms)
    if left_over or count < 2 or len(ranks) % count or len(own.parts) > 1 or not isinstance(own.parts[0], Contraction):
        return
    at, work = ranks.index(rank), own.parts[0]
    for apart in (step for step in range(1, len(ranks) // count + 1) if len(ranks) // count % step == 0):
        first = at - at // apart % count * apart
        members = [bind(own.formula, job.calls[each]) for each in ranks[first : first + count * apart : apart]]
        parts = [part for each in members if each for part in each.parts if isinstance(part, Contraction)]
        with unless_unfit():
            axis = work.groups[3][0]
            left, right = (_joined(side, axis) for side in ([p.left for p in parts], [p.right for p in parts]))
            sizes = {**work.sizes, axis: left.view.shape[left.axes.index(axis)]}
            if len(parts) == count and all(part.sizes == work.sizes for part in parts):
                for alpha in work.alpha, work.alpha / count:
                    whole = replace(work, left=left, right=right, sizes=sizes, alpha=alpha, partials=count)
                    yield replace(own, parts=[whole])


def _joined(parts: Sequence[Labelled], axis: str) -> Labelled:
    return parts[0]._replace(view=concatenate([part.view for part in parts], parts[0].axes.index(axis)))
