"""Reading the files of one folder into a trace."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.formats import npy
from tensordrift.formats.ascend.container import read_container
from tensordrift.formats.ascend.names import MAPPING, DumpFile, Kind, Listing, file_key
from tensordrift.formats.ascend.overflow import read_overflows
from tensordrift.formats.ascend.slices import Slices
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.storage.records import Extent
from tensordrift.tensors.layouts import Laid, unpack
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Role

_MOST_NOTED = 3


class Placed(NamedTuple):
    """How and where a tensor lay on the device."""

    laid: Laid
    address: int
    sliced: bool = False


@dataclass(frozen=True)
class DeviceTrace(Trace):
    """Its tensors are unpacked as far as their headers allow. Rules, which know more, start again from `placed`."""

    placed: Mapping[str, Placed] = field(default_factory=dict)  # by the tensor's name
    overflows: Sequence[DumpFile] = ()


def placed_in(trace: Trace) -> Mapping[str, Placed]:
    return trace.placed if isinstance(trace, DeviceTrace) else {}


def tensor_at(op: str, role: Role, index: int) -> Tensor:
    return Tensor(f"{op}:{role}:{index}", f"{role}.{index}", role)


def holding(tensor: Tensor, view: View) -> Tensor:
    return tensor._replace(dtype=view.dtype, shape=view.shape, view=view)


def read_device(folder: str, listing: Listing, lone: bool = False) -> DeviceTrace:
    placed: dict[str, Placed] = {}
    by_op = _by_op(file for file in listing.files if file.kind is Kind.DEVICE)
    in_order = sorted(by_op, key=lambda files: max(file.time for file in files))
    ops = [_device_op(files, placed) for files in storage.ahead(in_order, _heads)]
    notes = _notes(folder, listing)
    if older := sum(len(files) - len(_newest(files, lambda file: file.slice)) for files in by_op):
        notes.append(f"{folder} holds {older:,} older dumps of the same ops. The newest of each was read.")
    records = sorted((file for file in listing.files if file.kind is Kind.OVERFLOW), key=lambda file: file.time)
    notes[:0] = [note for record in records[:_MOST_NOTED] for note in _overflow_notes(record, listing.files)]
    return DeviceTrace([*ops, *_unnamed(listing)], True, lone, notes, placed, records, gap=_gap(folder, listing))


def read_framework(folder: str, listing: Listing) -> Trace:
    """Timestamps say when the files were written, which need not be the order in which the ops ran."""
    ops = []
    for files in storage.ahead(sorted(_by_op(listing.files), key=lambda files: (files[0].time, files[0].op)), _heads):
        name = files[-1].op
        tensors = [_framework_tensor(name, file) for file in _newest(files, lambda f: f.output)]
        ops.append(Op(name, file_key(name), tensors))
    return Trace([*ops, *_unnamed(listing)], ordered=False, notes=_notes(folder, listing), gap=_gap(folder, listing))


def _by_op(files: Iterable[DumpFile]) -> list[list[DumpFile]]:
    """The files of each op, the oldest first."""
    found = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.time, file.path)):
        found[file_key(file.op)].append(file)
    return list(found.values())


def _heads(files: Iterable[DumpFile]) -> list[Extent]:
    return [extent for file in files for extent in storage.head(file.path)]


def _newest(files: Sequence[DumpFile], place: Callable[[DumpFile], Hashable]) -> list[DumpFile]:
    return sorted({place(file): file for file in files}.values(), key=lambda file: (file.slice or 0, file.output))


def _device_op(files: Sequence[DumpFile], placed: dict[str, Placed]) -> Op:
    last = files[-1]
    chosen = [last] if last.slice is None else _newest([f for f in files if f.slice is not None], lambda f: f.slice)
    try:
        containers = [read_container(file.path) for file in chosen]
        slices = None if last.slice is None else Slices(containers)
    except UnreadableError as error:
        return Op(
            last.op, file_key(last.op), [tensor_at(last.op, Role.OUTPUT, 0)._replace(damage=str(error))], last.type
        )
    if slices and not slices.is_cut:
        slices, containers = None, [containers[chosen.index(last)]]
    tensors = []
    for role, payloads in ((Role.INPUT, containers[0].inputs), (Role.OUTPUT, containers[0].outputs)):
        for index, payload in enumerate(payloads):
            tensor = tensor_at(last.op, role, index)
            try:
                laid = slices.joined(role, index) if slices else payload.laid()
            except UnreadableError as error:
                tensors.append(tensor._replace(damage=str(error)))
            else:
                placed[tensor.name] = Placed(laid, payload.address, slices is not None)
                tensors.append(holding(tensor, unpacked(laid)))
    return Op(last.op, file_key(last.op), tensors, last.type)


def unpacked(laid: Laid) -> View:
    with suppress(ValueError):
        return unpack(laid).view
    return laid.view


def _framework_tensor(op: str, file: DumpFile) -> Tensor:
    tensor = tensor_at(op, Role.OUTPUT, file.output)
    try:
        if file.path.lower().endswith(".npy"):
            return holding(tensor, npy.open_npy(file.path))
        if outputs := read_container(file.path).outputs:
            return holding(tensor, outputs[0].laid().view)
        return tensor._replace(damage=f"{file.path}: the header is damaged: it lists no output")
    except UnreadableError as error:
        return tensor._replace(damage=str(error))


def _unnamed(listing: Listing) -> list[Op]:
    reason = f"a shortened file name that {MAPPING} does not restore"
    return [Op(name, name, [Tensor(name, "", Role.OUTPUT, skip=reason)]) for name in listing.unnamed]


def _gap(folder: str, listing: Listing) -> str | None:
    return f"no row of {folder}/{MAPPING} names the file {min(listing.unnamed)}" if listing.unnamed else None


def _notes(folder: str, listing: Listing) -> list[str]:
    causes = (
        (listing.unnamed, f"no readable row of {MAPPING} restores their names"),
        (listing.others, "not named as dumps"),
    )
    return [
        f"{len(names):,} files in {folder} were passed over, such as {min(names)}: {cause}."
        for names, cause in causes
        if names
    ]


def _overflow_notes(record: DumpFile, files: Sequence[DumpFile]) -> list[str]:
    try:
        return [f"The device recorded that {overflow}." for overflow in read_overflows(record, files)]
    except UnreadableError as error:
        return [f"The device recorded an overflow, but {error}"]
