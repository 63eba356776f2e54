"""Reading the folder of one round into a trace."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.formats import folders
from tensordrift.formats.atb import statistics
from tensordrift.formats.atb.places import OP_FOLDER, SIDES, TENSOR_FILE, Place, ids
from tensordrift.formats.atb.tensor_files import read_file, view_of
from tensordrift.formats.entries import damaged_op
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.vocabulary import Role

_MOST_POINTERS = 64
_KERNEL_DTYPE = re.compile(r"(?:BF|Bf|FP|Fp|F)(?:16|32)(?=.*Kernel$)")


def read_round(folder: str, within: tuple[str, ...] = ()) -> Trace:
    """`within` names the op to keep to."""
    files, damage = _Files(folder), list[str]()
    rows = _rows(f"{folder}/{statistics.NAME}", damage)
    held: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for place in storage.ahead(
        sorted(files.places | rows.keys()), lambda each: storage.head(f"{folder}/{each.name}.bin")
    ):
        if place.op[: len(within)] == within:
            row = rows.get(place)
            by_file = place in files.places or (row and row.has_file and (files.places or not row.tensor.statistics))
            held[place.op].append(row.tensor if row and not by_file else files.tensor(place))
    if not held and not damage:
        raise UnreadableError(f"{folder}: it holds no tensor. The run ended early, or its filters match nothing.")
    ops = [_op(op, held[op]) for op in sorted(held, key=lambda op: (*ids(op), math.inf))]  # an op ends after its parts
    # Statistics that were cut between two rows lack the last rows of the last layer, whichever op those are of.
    written = [place.name for place in sorted(rows, key=lambda place: ids(place.op)[0])]
    return Trace([*ops, *(damaged_op(statistics.NAME, cause) for cause in damage[:1])], ordered=True, written=written)


def read_lone(folder: str, place: Place) -> Trace:
    tensor = _Files(folder).tensor(place)._replace(slot="", role=Role.OUTPUT)
    return Trace([Op(place.name, place.name, [tensor])], ordered=False, lone=True)


def place_of(path: str) -> Place | None:
    """That of a path inside a round."""
    *op, side, name = path.split("/") if path.count("/") > 1 else ("", "", "")
    if not (found := TENSOR_FILE.fullmatch(name)) or not all(map(OP_FOLDER.fullmatch, op)):
        return None
    role = Role(f"{found[1]}put")
    return Place(tuple(op), role, int(found[2])) if side == SIDES[role] else None


def _rows(path: str, damage: list[str]) -> Mapping[Place, statistics.Row]:
    try:
        return statistics.read_statistics(path, damage) if storage.exists(path) else {}
    except UnreadableError as error:
        damage.append(str(error))
        return {}


def _op(op: tuple[str, ...], tensors: list[Tensor]) -> Op:
    """An extra op shifts the ids of those after it, and a kernel's name may tell its dtype: neither is identity."""
    names = [folder.partition("_")[2] for folder in op]
    signature = _KERNEL_DTYPE.sub("", "/".join((op[0], *names[1:])))
    return Op("/".join(op), signature, tensors, names[-1], parent="/".join(op[:-1]) or None)


class _Files:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        paths = (inner.prefix + name for inner in folders.walk(folder) for name in inner.files)
        self.places = set(filter(None, map(place_of, paths)))
        self._by_pointer = {place.pointer: place for place in self.places}

    def tensor(self, place: Place) -> Tensor:
        """A file that points to another has the other's bytes, in its own shape."""
        path = f"{self._folder}/{place.name}.bin"
        try:
            own = holder = read_file(path)
            for _ in range(_MOST_POINTERS):
                if holder.pointer is None:
                    if holder.is_blank:
                        return place.tensor()
                    view = view_of(own._replace(content=holder.content))
                    return place.tensor()._replace(dtype=view.dtype, shape=view.shape, view=view)
                if TENSOR_FILE.fullmatch(holder.pointer) or holder.pointer == place.pointer:
                    return place.tensor()._replace(skip="no data: the dump's filter_level leaves it out")
                if (other := self._by_pointer.get(holder.pointer)) is None:
                    raise UnreadableError(f"{path}: it points to {holder.pointer!r:.80}, and that file is missing")
                holder = read_file(f"{self._folder}/{other.name}.bin")
            raise UnreadableError(f"{path}: it points to files that point to each other")
        except UnreadableError as error:
            return place.tensor()._replace(damage=str(error))
