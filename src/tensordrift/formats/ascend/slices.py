"""FFTS+ cuts an op into slices, and dumps each to a file of its own. Here their tensors are joined again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.formats.ascend.container import Container
from tensordrift.tensors.boxes import Shape, whole
from tensordrift.tensors.layouts import Laid, unpack
from tensordrift.tensors.transforms import concatenate, crop
from tensordrift.vocabulary import Role


class Slices:
    """The files of one op, in the order of their slices."""

    def __init__(self, containers: Sequence[Container]) -> None:
        self._containers, self._path = containers, containers[0].path
        self._plan = _plan(containers[0])
        if not self._plan and len(containers) > 1:
            raise UnreadableError(f"{self._path}: its op has {len(containers)} slices, but no record of how it was cut")
        if (expected := self._plan.get("slice_instance_num", 1)) != len(containers) and self.is_cut:
            raise UnreadableError(
                f"{self._path}: its op was cut into {expected!r:.20} slices, and the folder has {len(containers)}. "
                "Dump or copy it again."
            )

    @property
    def is_cut(self) -> bool:
        return any(self.axis(Role.OUTPUT, index) is not None for index in range(len(self._containers[0].outputs)))

    def axis(self, role: Role, index: int) -> int | None:
        """The stored axis along which a tensor was cut."""
        with suppress(LookupError, TypeError):
            return next((axis for axis, cuts in enumerate(self._plan[f"{role}CutList"][index]) if cuts != 1), None)
        return None

    def joined(self, role: Role, index: int) -> Laid:
        try:
            return self._join(role, index)
        except (LookupError, TypeError, ValueError) as error:
            raise UnreadableError(f"{self._path}: the slices of {role} {index} do not fit ({error!s:.120})") from error

    def _join(self, role: Role, index: int) -> Laid:
        axis, automatic = self.axis(role, index), self._plan.get("threadMode") == 1
        pieces, covered = [], 0
        for thread, container in enumerate(self._containers):
            payload = (container.inputs if role is Role.INPUT else container.outputs)[index]
            if axis is None:
                return payload.laid()
            if not (automatic and (ranges := self._plan.get(f"{role}_tensor_slice"))):
                pieces.append(payload.laid())
                continue
            sides = [(side["lower"], side["higher"]) for side in ranges[thread][index]]
            piece, (lower, higher) = payload._replace(shape=tuple(b - a for a, b in sides)).laid(), sides[axis]
            if lower > covered:
                raise ValueError(f"none holds {covered}:{lower} of axis {axis}")
            box = list(whole(piece.view.shape))  # the inputs of a convolution overlap
            box[axis] = slice(min(covered, higher) - lower, higher - lower)
            pieces.append(piece._replace(view=crop(piece.view, tuple(box))))
            covered = max(covered, higher)
        assert axis is not None
        laid = pieces[0]._replace(view=concatenate([piece.view for piece in pieces], axis))
        return laid._replace(logical=_logical(laid, [piece.logical or () for piece in pieces]))


def _plan(container: Container) -> dict[str, Any]:
    """Any other attribute, such as a user's tag, is passed over."""
    for value in container.attributes:
        with suppress(ValueError, RecursionError):
            if isinstance(plan := json.loads(value), dict) and "outputCutList" in plan:
                return plan
    return {}


def _logical(joined: Laid, shapes: Sequence[Shape]) -> Shape | None:
    """Slices give the whole op's logical shape, or each its own; those then add up along one axis."""
    first = shapes[0]
    candidates = [first] if len(set(shapes)) == 1 else []
    candidates += [
        (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])
        for axis in range(len(first))
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1
    ]
    for shape in filter(None, candidates):
        with suppress(ValueError):
            if unpack(joined._replace(logical=shape)).view.shape == shape:
                return shape
    return None
