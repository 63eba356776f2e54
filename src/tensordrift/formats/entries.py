"""What a file of tensors holds, before a dump gives it a place."""

from typing import NamedTuple

from tensordrift.formats.records import Op, Tensor
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Role


class Entry(NamedTuple):
    key: str  # empty for the only tensor of a file that names none
    view: View | None = None
    scalar: bool | int | float | str | None = None
    skip: str | None = None
    damage: str | None = None
    round_off: float | None = None  # of the digits that were printed, if coarser than its dtype's
    is_flat: bool = False  # its file does not give its shape, or only the length of a row

    def as_tensor(self, name: str, slot: str, role: Role) -> Tensor:
        if self.view:
            return Tensor(name, slot, role, self.view.dtype, self.view.shape, self.view)
        if self.scalar is not None:
            return Tensor(name, slot, role, type(self.scalar).__name__, scalar=str(self.scalar))
        return Tensor(name, slot, role, skip=self.skip, damage=self.damage)


def damaged_op(name: str, cause: str) -> Op:
    """A row for damage that belongs to no one tensor."""
    return Op(name, cause, [Tensor(name, "", Role.OUTPUT, damage=cause)])
