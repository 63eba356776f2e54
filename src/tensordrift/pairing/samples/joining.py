"""A lane's passes as one: each module has one op, whose tensors are lazy gathers over all of its calls."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensordrift.formats.records import Op, Tensor
from tensordrift.ops import lookup
from tensordrift.pairing.samples.layouts import Layout, Layouts, Order
from tensordrift.pairing.samples.passes import Pass
from tensordrift.pairing.samples.tokens import Places
from tensordrift.tensors.gathered import gather
from tensordrift.tensors.transforms import permute
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Role

NO_ROWS = "it has no row for each token, like a mask, a cache or a mean loss"
_OTHER_POSITIONS = "it depends on the positions, which the two sides count differently"
_PER_CALL = "a plain value that may depend on the batch"
_OF_BATCH = re.compile(r"(?i)mask|cache|past_key|seq_?lens|labels|(^|[._])(positions?|position_ids|pos)$")
_OF_POSITIONS = re.compile(
    r"(?i)(^|[._])(position_embeddings|position_bias|cos|sin|freqs?|freqs_cis|rotary\w*|rope)($|[._])"
)


@dataclass(eq=False)
class Series:
    """One tensor of one module, in each pass that has it."""

    lead: Tensor
    tensors: list[Tensor | None]
    is_of_positions: bool
    layouts: list[Layout] = field(default_factory=list)


@dataclass
class Joint:
    """One op, over all passes."""

    lead: Op
    series: dict[str, Series] = field(default_factory=dict)  # by slot


def joints(passes: Sequence[Pass], layouts: Layouts) -> list[Joint]:
    """Return the ops of all passes. Calls of a module belong together if they come at the same turn in their passes."""
    found: dict[tuple[str, int], Joint] = {}
    shape: list[str] = []
    plan: list[Joint] = []
    for at, one in enumerate(passes):
        if (signatures := [op.signature for op in one.ops]) != shape:
            shape, plan = signatures, list(_joints_of(one.ops, found))
        for op, joint in zip(one.ops, plan, strict=True):
            for tensor in op.tensors:
                if (series := joint.series.get(tensor.slot)) is None:
                    by_position = lookup.is_a(op.type, "rotary") or bool(_OF_POSITIONS.search(tensor.slot or op.name))
                    series = joint.series[tensor.slot] = Series(tensor, [None] * len(passes), by_position)
                series.tensors[at] = tensor
    for series in (series for joint in found.values() for series in joint.series.values()):
        lead = series.lead
        if lead.view and lead.role is not Role.PARAMETER and not _OF_BATCH.search(lead.slot or lead.name):
            series.layouts = layouts.of(tuple([each and each.view and each.shape for each in series.tensors]))
    return list(found.values())


def _joints_of(ops: Sequence[Op], found: dict[tuple[str, int], Joint]) -> Iterator[Joint]:
    turns, keys = Counter[str](), []
    for op in ops:
        keys.append((op.signature, turns[op.signature]))
        turns[op.signature] += 1
    # An op that first runs in a later pass takes the names that its neighbours have from an earlier one.
    names: dict[str | None, str] = {
        op.name: found[key].lead.name for op, key in zip(ops, keys, strict=True) if key in found
    }
    for op, key in zip(ops, keys, strict=True):
        if key not in found:
            parent, forward = names.get(op.parent, op.parent), names.get(op.forward, op.forward)
            found[key] = Joint(op._replace(parent=parent, forward=forward))
        yield found[key]


def skeleton(found: Sequence[Joint]) -> list[Op]:
    """Return the ops with their first tensors, which is enough to find their partners."""
    return [joint.lead._replace(tensors=[each.lead for each in joint.series.values()], producers=()) for joint in found]


class Joiner:
    """Makes the joined tensors of one lane."""

    def __init__(self, passes: Sequence[Pass], layouts: Layouts, places: Places, same_positions: bool) -> None:
        self._passes, self._layouts, self._places, self._same_positions = passes, layouts, places, same_positions
        self._picked: dict[tuple[int, bytes | None], tuple[Array, Array, list[int], object]] = {}

    def layouts(self, series: Series) -> list[Layout]:
        if self._same_positions:
            return series.layouts
        return [] if series.is_of_positions else [each for each in series.layouts if Order.SHARED not in each.orders]

    def rows(self, layout: Layout) -> Array:
        return self._layouts.rows(layout.orders, layout.kept)

    def joined(self, series: Series, layout: Layout | None, chosen: Array | None) -> Tensor:
        """Return the tensor with a row for each of the `chosen` tokens, or for all; or one that says why not."""
        lead, present = series.lead._replace(identity=None), [each for each in series.tensors if each]
        if damage := next((each.damage for each in present if each.damage), None):
            return lead._replace(view=None, damage=damage)
        if lead.skip or lead.is_none:
            return lead
        if lead.role is Role.PARAMETER:
            is_of_batch = _OF_BATCH.search(lead.slot) or lead.slot.endswith("num_batches_tracked")
            return lead._replace(skip=NO_ROWS) if is_of_batch else lead
        if lead.scalar is not None:
            is_setting = (
                lead.dtype == "float" and lead.role is Role.INPUT and len({each.scalar for each in present}) == 1
            )
            return lead if is_setting else lead._replace(skip=_PER_CALL)
        if layout is None or (chosen is not None and not len(chosen)) or len({each.dtype for each in present}) > 1:
            return lead._replace(skip=_OTHER_POSITIONS if series.layouts and not self.layouts(series) else NO_ROWS)
        view = self._gathered(series, layout, chosen)
        return lead._replace(
            view=view, shape=view.shape, statistics=None, checksum=None, cuts=None, equals_output=False
        )

    def _gathered(self, series: Series, layout: Layout, chosen: Array | None) -> View:
        rows = self.rows(layout)
        key = id(rows), None if chosen is None else chosen.tobytes()
        if key not in self._picked:  # most tensors share these arrays, which are then pickled once
            passes, own = (each if chosen is None else each[chosen] for each in (self._places.passes, rows))
            distinct, part = np.unique(passes, return_inverse=True)
            self._picked[key] = part, own, distinct.tolist(), rows
        part, row, used, _ = self._picked[key]
        views: list[View] = [series.tensors[at].view for at in used]  # type: ignore[union-attr, misc]
        if Order.HEADS_FIRST in layout.orders:
            orders = (layout.orders[at] for at in used)
            views = [
                permute(view, (0, 2, 1, 3)) if order is Order.HEADS_FIRST else view
                for view, order in zip(views, orders, strict=True)
            ]
        # It keeps its number of axes, which a mapping's steps and a shard file count.
        axes = len(series.lead.shape or ()) - len(layout.features)
        lead = (len(row), 1) if Order.TOKENS_FIRST in layout.orders else (1, len(row))
        return gather(views, part, row, lead if axes > 1 else (len(row),), layout.features)


def choose(ours: Sequence[Layout], theirs: Sequence[Layout]) -> tuple[Layout | None, Layout | None]:
    """Return a layout for each of two partners. One may be a shard of the other, and have fewer features."""
    pairs = [(own, other) for own in ours for other in theirs]
    for fits in (
        lambda own, other: own.features == other.features,
        lambda own, other: math.prod(own.features) == math.prod(other.features),
        lambda own, other: (
            len(own.features) == len(other.features) and Order.SHARED not in (*own.orders, *other.orders)
        ),
    ):
        if found := next((pair for pair in pairs if fits(*pair)), None):  # type: ignore[no-untyped-call]
            return found
    return None, None


def by_name(found: Sequence[Joint]) -> Mapping[str, Series]:
    return {series.lead.name: series for joint in found for series in joint.series.values()}
