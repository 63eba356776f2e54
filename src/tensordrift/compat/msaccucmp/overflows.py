"""msaccucmp's `overflow`: the earliest overflow records, each with the tensors of its op."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensordrift.errors import InputError, UnreadableError
from tensordrift.formats import folders
from tensordrift.formats.ascend.names import DumpFile, Kind, Listing, list_files
from tensordrift.formats.ascend.overflow import read_overflows
from tensordrift.formats.ascend.reading import read_device
from tensordrift.metrics import kernel


class Overflows(NamedTuple):
    lines: list[str]  # of the report
    files: list[str]  # the records, and the dumps of their ops
    overflowed: bool
    damaged: bool


def earliest_overflows(path: str, count: int) -> Overflows:
    listed = (
        [list_files(folder.path, folder.files).files for folder in folders.walk(path)] if Path(path).is_dir() else []
    )
    if not any(listed):
        raise InputError(f"{path} is not a folder of Ascend dumps. Give the folder that the overflow dump went to.")
    records = sorted(
        ((file, files) for files in listed for file in files if file.kind is Kind.OVERFLOW),
        key=lambda both: both[0].time,
    )
    lines, chosen, overflowed, damaged = [f"Overflow records: {len(records):,}"], [], False, False
    for number, (record, files) in enumerate(records[:count], 1):
        lines.append(f"[{number}] {record.path}")
        chosen.append(record.path)
        try:
            found = read_overflows(record, files)
            overflowed |= bool(found)
            lines += [f"    {overflow}" for overflow in found] or ["    no unit reports an overflow"]
            for dump in dict.fromkeys(overflow.dump for overflow in found if overflow.dump):
                lines += _tensor_lines(dump)
                chosen.append(dump.path)
        except UnreadableError as error:
            lines.append(f"    {error}")
            damaged = True
    return Overflows(lines, list(dict.fromkeys(chosen)), overflowed, damaged)


def _tensor_lines(dump: DumpFile) -> Iterator[str]:
    [op] = read_device("", Listing([dump._replace(slice=None)], [], [])).ops
    for tensor in op.tensors:
        if tensor.view is None:
            yield f"    {tensor.name}: {tensor.damage}"
            continue
        [found] = kernel.measure_alone(tensor.view)
        spread = ", ".join(f"{name} {found[f'target_{name}']:.6g}" for name in ("min", "max", "mean") if found["n"])
        counts = f"{found['target_nan']:,} NaN, {found['target_inf']:,} Inf"
        yield f"    {tensor.name}: {tensor.dtype} {list(tensor.view.shape)}, {counts}{'; ' * bool(spread)}{spread}"
