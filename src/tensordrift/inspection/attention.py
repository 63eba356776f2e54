"""A pair's error by head and by token. The shapes around a tensor tell which of its axes those are."""

from collections import Counter
from collections.abc import Sequence

from tensordrift.diagnosis.rows import Row
from tensordrift.inspection.profile import AxisErrors, ErrorProfile
from tensordrift.ops import lookup
from tensordrift.ops.spec import Trait
from tensordrift.vocabulary import Role


def by_head_and_token(found: ErrorProfile, row: Row, around: Sequence[Row]) -> dict[str, AxisErrors]:
    """Return the errors under "head" and "token", where it has them. `around` are the rows of the same module."""
    shape = row["shape"] or []
    if row["role"] not in (Role.INPUT, Role.OUTPUT) or not 2 <= len(shape) <= 4:
        return {}
    names = row["op_type"], (row["parent"] or "").rpartition(".forward")[0].rpartition(".")[2]
    attends = row["head_width"] or any(lookup.is_a(name, Trait.ATTENDS) for name in names)
    shapes = [each["shape"] for each in around if each["shape"] and each["role"] != Role.PARAMETER]
    if len(shape) == 4:
        # The heads follow the tokens while the first axes are still those of the module's input.
        follow = any(each == [*shape[:2], shape[2] * shape[3]] for each in shapes)
        is_split = any(each == [shape[0], shape[2], shape[1] * shape[3]] for each in shapes)
        axes = {"head": 2, "token": 1} if follow and not is_split else {"head": 1, "token": 2}
        return {word: found.axes[axis] for word, axis in axes.items() if attends and axis in found.axes}
    groups = {}
    width = row["head_width"] or _commonest_width(shapes, shape)
    if attends and width and shape[-1] % width == 0 and shape[-1] > width and len(shape) - 1 in found.axes:
        groups["head"] = AxisErrors(*(sums.reshape(-1, width).sum(1) for sums in found.axes[len(shape) - 1]))
    if (attends or len(shape) == 3) and len(shape) - 2 in found.axes:
        groups["token"] = found.axes[len(shape) - 2]
    return groups


def _commonest_width(shapes: Sequence[list[int]], own: list[int]) -> int | None:
    """Return the last axis of the tensors that hold as many elements, with their heads apart."""
    split = (each for each in shapes if len(each) == 4 and own[-1] in (each[1] * each[3], each[2] * each[3]))
    return next((width for width, _ in Counter(each[3] for each in split).most_common(1)), None)
