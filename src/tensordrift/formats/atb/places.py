"""Where a tensor is in a round: its op's folders, and its file."""

import re
from typing import NamedTuple

from tensordrift.formats.records import Tensor
from tensordrift.vocabulary import Role

OP_FOLDER = re.compile(r"([0-9]{1,9})_([A-Za-z].*)")
TENSOR_FILE = re.compile(r"(in|out)tensor([0-9]{1,9})\.bin")
SIDES = {Role.INPUT: "before", Role.OUTPUT: "after"}


class Place(NamedTuple):
    op: tuple[str, ...]  # such as ("2_Decoder_layer", "0_Attention")
    role: Role
    number: int

    @property
    def name(self) -> str:
        """Its file's path, less the suffix."""
        return "/".join((*self.op, SIDES[self.role], f"{self.role.removesuffix('put')}tensor{self.number}"))

    @property
    def pointer(self) -> str:
        """How another file refers to it."""
        return "_".join((*map(str, ids(self.op)), f"{self.name.rpartition('/')[2]}.bin"))

    def tensor(self) -> Tensor:
        return Tensor(self.name, f"{self.role}.{self.number}", self.role)


def ids(op: tuple[str, ...]) -> tuple[int, ...]:
    return tuple([int(folder.partition("_")[0]) for folder in op])
