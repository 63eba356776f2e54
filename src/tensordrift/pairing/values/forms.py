"""The forms in which a tensor may be another's partner. Each is one step of a mapping; a reshape needs none."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from tensordrift.pairing.mapping.entries import Step
from tensordrift.pairing.mapping.steps import apply_steps
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.taken import held
from tensordrift.tensors.views import Array

_MOST_AXES = 4  # that are tried in every order
_MOST_PARTS = 6  # of one size, as of an LSTM's gates or an adaptive norm's factors
_HEAD_WIDTHS = range(4, 513)
_LEAST_KEPT = 0.75  # of a padded axis


class Form(NamedTuple):
    kind: str = ""  # the step's name; none for the tensor as it is
    axis: int = 0
    numbers: tuple[int, ...] = ()  # an order of axes, the parts' sizes, a head's width, or a slice's start and stop
    groups: int = 1
    part: int = 0  # of a split; of a rotary step, 1 for the way back to halves

    @property
    def layout(self) -> "Form":
        """The same for all parts of one split."""
        return self._replace(part=0) if self.kind == "split" else self

    def steps(self) -> list[Any]:
        """Return the form as a mapping file has it."""
        if self.kind in ("", "sum"):
            return [self.kind] * bool(self.kind)
        if self.kind == "transpose":
            return ["transpose" if self.numbers == (1, 0) else {"transpose": list(self.numbers)}]
        fields: dict[str, Any]
        if self.kind == "split":
            fields = {"sizes": list(self.numbers), "part": self.part} | (
                {"groups": self.groups} if self.groups > 1 else {}
            )
        elif self.kind == "rotary":
            fields = {"head_width": self.numbers[0], "to": "halves" if self.part else "interleaved"}
        else:
            fields = dict(zip(("start", "stop"), self.numbers, strict=False))
        return [{self.kind: {"axis": self.axis, **fields}}]


PLAIN, SUM = Form(), Form("sum")


def forms_of(shape: Shape, counts: frozenset[int], is_weight: bool, is_target: bool) -> Iterator[Form]:
    """Yield the forms of a tensor. It is cut only into parts whose `counts` of elements the other side has."""
    total, axes = math.prod(shape), [axis for axis, size in enumerate(shape) if size > 1]
    if len(axes) <= _MOST_AXES:
        for order in list(permutations(axes))[1:]:
            moved = dict(zip(axes, order, strict=True))
            yield Form("transpose", numbers=tuple(moved.get(axis, axis) for axis in range(len(shape))))
    for axis in axes:
        size, is_last = shape[axis], axis == len(shape) - 1
        widths = {count * size // total for count in counts if count < total and count * size % total == 0}
        named, has_features = -1 if is_last else axis, is_last or (is_weight and axis == 0)
        for sizes in _splits(size, widths):
            unit = math.gcd(*sizes)
            for groups in [1, *_groups(unit, len(sizes))] if has_features else [1]:
                shares = tuple(each // unit for each in sizes)
                yield from (Form("split", named, shares, groups, part) for part in range(len(sizes)))
        if has_features and is_target:  # a padded vocabulary. A golden's words that the target lacks are no padding
            yield from (Form("slice", named, (0, width)) for width in sorted(widths) if width > _LEAST_KEPT * size)
        if has_features:
            heads = [width for width in _HEAD_WIDTHS[::2] if size % width == 0]
            yield from (Form("rotary", named, (width,), part=back) for width in heads for back in (0, 1))
        if axis == len(shape) - 2 and not is_weight and 1 in widths:  # the last token
            yield Form("slice", -2, (-1,))


def _splits(size: int, widths: set[int]) -> list[tuple[int, ...]]:
    """Return the sizes of the parts that may be fused: equal ones, any two, or Q with K and V."""
    found = {(size // parts,) * parts for parts in range(2, _MOST_PARTS + 1) if size % parts == 0}
    found |= {(width, size - width) for width in widths} | {(size - 2 * w, w, w) for w in widths if 3 * w <= size}
    return sorted(sizes for sizes in found if widths.issuperset(sizes))


def _groups(unit: int, parts: int) -> list[int]:
    """Return the numbers of heads that may each hold a piece of every part. Two parts may also alternate."""
    by_heads = [unit // width for width in _HEAD_WIDTHS if unit % width == 0 and width < unit]
    return by_heads if parts == 3 else [*by_heads, unit] if parts == 2 and unit > 1 else []


def go_together(ours: Form, theirs: Form) -> bool:
    """Return whether the two steps are needed both. The same one on each side changes nothing."""
    if ours.kind == theirs.kind == "split":
        return (ours.numbers, ours.part) == (theirs.numbers, theirs.part) and ours.groups != theirs.groups
    return ours.kind != theirs.kind or not ours.kind


@lru_cache(maxsize=1 << 14)
def count_of(form: Form, shape: Shape) -> int:
    """Return the number of elements that the form has; 0 if the shape does not allow it."""
    if form.kind in ("", "sum", "transpose"):
        return math.prod(shape) if len(form.numbers) in (0, len(shape)) else 0
    try:
        return math.prod(shape) // shape[form.axis] * len(_along(form, shape[form.axis]))
    except (ValueError, IndexError, ZeroDivisionError):
        return 0


def sources(form: Form, shape: Shape, positions: Array) -> Array:
    """Return where the form's elements at these row-major positions lie in the tensor itself."""
    if form.kind in ("", "sum"):
        return positions
    if form.kind == "transpose":
        coordinates = np.unravel_index(positions, [shape[axis] for axis in form.numbers])
        return np.asarray(np.ravel_multi_index([coordinates[at] for at in np.argsort(form.numbers)], shape))
    size, inner = shape[form.axis], math.prod(shape[form.axis :][1:])
    along = _along(form, size)
    outer, rest = np.divmod(positions, len(along) * inner)
    return np.asarray((outer * size + along[rest // inner]) * inner + rest % inner)


@lru_cache(maxsize=1024)
def _along(form: Form, size: int) -> Array:
    """Return the indices that the form takes of its axis."""
    steps = [Step.model_validate(step) for step in form._replace(axis=0).steps()]
    return np.array(apply_steps([held(np.arange(size, dtype=np.int32))], steps).read_all())
