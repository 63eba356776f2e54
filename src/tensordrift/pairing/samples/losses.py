"""A loss that each pass computes over its own samples, as one number of the whole batch."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from tensordrift.formats.records import Tensor
from tensordrift.pairing.samples.joining import Series
from tensordrift.pairing.samples.sides import Run
from tensordrift.tensors.taken import Held
from tensordrift.tensors.views import Array
from tensordrift.vocabulary import Role


def is_loss(series: Series) -> bool:
    """Return whether it is an output of one real number in every pass."""
    is_number = (each and each.view and each.view.shape == () and "float" in each.view.dtype for each in series.tensors)
    return series.lead.role is Role.OUTPUT and not series.lead.skip and all(is_number)


def whole_losses(series: Sequence[Series], runs: Sequence[Run]) -> list[Tensor]:
    """Return the target's loss and the golden's: of the usual ways to add up the parts, those that agree best."""
    parts = [np.array([float(t.view.read_all()) for t in each.tensors if t and t.view]) for each in series]
    with np.errstate(all="ignore"):
        ways = [list(_ways(own, run)) for own, run in zip(parts, runs, strict=True)]
        # With no labels to tell a part's weight, a mean may lie anywhere between the parts.
        for own, run, found, others in zip(parts, runs, ways, ways[::-1], strict=True):
            if _labels(run) is None:
                found += np.clip(others, own.min(), own.max()).tolist()
    best = min(product(*ways), key=lambda pair: np.nan_to_num(abs(pair[0] - pair[1]), nan=np.inf))
    return [
        each.lead._replace(view=Held(str(each.lead.dtype), (), np.array(value)), statistics=None, checksum=None)
        for each, value in zip(series, best, strict=True)
    ]


def _ways(parts: Array, run: Run) -> Iterator[float]:
    """Yield the parts' sum, as where each was divided by the whole batch's size; and their means, by each weight."""
    yield from (float(parts.sum()), float(parts.sum()) / run.replicas, float(parts.mean()))
    weights = [[feed.rows for feed in run.feeds]]
    if labels := _labels(run):
        weights += [[int(np.sum(each[..., start:] >= 0)) for each in labels] for start in (0, 1)]
    yield from (float(np.average(parts, weights=each)) for each in weights if any(each))


def _labels(run: Run) -> list[Array] | None:
    given = [one.inputs.get("labels") or one.inputs.get("targets") for one in run.lanes[0].passes]
    found = [each.view.read_all() for each in given if each and each.view and each.shape and "int" in each.view.dtype]
    return found if len(found) == len(given) else None
