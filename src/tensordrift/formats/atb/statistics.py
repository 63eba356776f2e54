"""A round's statistic.csv: a row for each tensor, with its statistics, the path of its file, or both."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.formats.atb.places import OP_FOLDER, Place
from tensordrift.formats.records import Statistics, Tensor
from tensordrift.formats.sheets import plain, read_sheets
from tensordrift.tensors import dtypes
from tensordrift.tensors.views import MAX_AXES, is_shape
from tensordrift.vocabulary import Role

NAME, HEADING = "statistic.csv", "Op Id"

_NUMBERS = ("min", "max", "mean", "norm")
_COLUMNS = ("op name", "op id", "input/output", "index", "dtype", "shape", *_NUMBERS, "tensor path")
_HEADINGS = {plain(column): column for column in _COLUMNS}
_ABSENT = ("", "N/A")


class Row(NamedTuple):
    tensor: Tensor
    has_file: bool


def read_statistics(path: str, damage: list[str]) -> dict[Place, Row]:
    """What is wrong with single rows goes into `damage`."""
    [sheet] = read_sheets(path, HEADING)
    header = [_HEADINGS.get(plain(cell), "") for cell in sheet.header]
    if absent := [column for column in _COLUMNS if column not in header]:
        raise UnreadableError(f"{path}: it is cut short or damaged: there is no column {absent[0]!r}")
    if not sheet.rows:
        raise UnreadableError(f"{path}: it lists no tensor. It is cut short, or the dump's filters match nothing.")
    rows: dict[Place, Row] = {}
    for number, cells in enumerate(sheet.rows, 1):
        try:
            place, row = _row(dict(zip(header, cells, strict=False)))
            if (first := rows.setdefault(place, row)) is not row and repr(first) != repr(row):  # NaN is no NaN
                raise ValueError(f"it gives {place.name} again, with other values")
        except KeyError:
            damage.append(f"{path}: row {number:,} is cut short. Dump or copy the file again.")
        except ValueError as error:
            damage.append(f"{path}: row {number:,} is damaged: {error!s:.120}")
    return rows


def _row(cells: Mapping[str, str]) -> tuple[Place, Row]:
    has_file = cells["tensor path"] not in _ABSENT
    ids, names = cells["op id"].split("_"), cells["op name"].split("/")
    op = tuple([f"{number}_{name}" for number, name in zip(ids, names, strict=False)])
    if len(ids) != len(names) or not all(map(OP_FOLDER.fullmatch, op)):
        raise ValueError(f"the id {cells['op id']!r} does not fit the name {cells['op name']!r}")
    if not (side := re.match("in|out", cells["input/output"].lower())):
        raise ValueError(f"{cells['input/output']!r} is neither input nor output")
    shape = () if cells["shape"] in _ABSENT else tuple([int(length) for length in cells["shape"].lower().split("x")])
    if not is_shape(shape):
        raise ValueError(f"{cells['shape']!r} is no shape of at most {MAX_AXES} axes and under 2^48 elements")
    numbers = [None if cells[column] in _ABSENT else float(cells[column]) for column in _NUMBERS]
    statistics = Statistics(*numbers) if any(number is not None for number in numbers) else None
    place = Place(op, Role(f"{side[0]}put"), int(cells["index"]))
    tensor = place.tensor()._replace(dtype=dtypes.canonical(cells["dtype"]), shape=shape, statistics=statistics)
    return place, Row(tensor, has_file)
