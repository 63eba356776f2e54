"""Reading one rank's result of `msprobe compare` back into ops and tensors."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

from tensordrift.errors import UnreadableError
from tensordrift.formats.msprobe import result_columns as columns
from tensordrift.formats.msprobe.names import parse_name
from tensordrift.formats.msprobe.ops import communication, without_buffers
from tensordrift.formats.msprobe.result_columns import ABSENT, Mode
from tensordrift.formats.records import Checksum, Op, Statistics, Tensor, Trace
from tensordrift.formats.sheets import Sheet, plain, read_sheets
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.views import is_shape
from tensordrift.vocabulary import Phase, Role

Row = dict[str, str]  # by heading

_OF_CALL = re.compile(
    r"(.*?\.(?:\d+\.(?:forward|backward)|(?:forward|backward)\.\d+))\.((input|kwargs|parameters|output)(?:\..*)?)", re.S
)
_OF_GRADIENTS = re.compile(r"(.*?\.parameters_grad(?:\.\d+(?=\.))?)\.(.*)", re.S)
_OF_SAVED = re.compile(r"(.*?\.\d+\.debug)\.?(.*)", re.S)
_ROLES = {"input": Role.INPUT, "kwargs": Role.INPUT, "parameters": Role.PARAMETER, "output": Role.OUTPUT}
_NO_VALUE = ("", ABSENT, "None", "<class 'NoneType'>")
_SEQUENCES = ("slice", "torch.Size")  # their value is in the column of the shape
_KNOWN = (*columns.OF_SIDES, *columns.STATISTICS, columns.GRADIENTS_AGREE, *columns.VERDICTS)
_HEADINGS = {plain(name): name for names in (_KNOWN, *columns.METRICS.values()) for name in names}
_MARKS = {"Cosine": Mode.TENSOR, "Max diff": Mode.STATISTICS, "NPU MD5": Mode.MD5}
_NEEDED = {
    Mode.TENSOR: (*columns.STATISTICS, "MaxAbsErr"),
    Mode.STATISTICS: columns.STATISTICS,
    Mode.MD5: columns.METRICS[Mode.MD5],
}
_JUDGED_BY = ("Cosine", "EucDist", "MaxAbsErr")
_SPOILED = re.compile(r"[#0-9]")  # what a spreadsheet may leave of a number; msprobe's own words have neither
_OF_SIDE = {
    side: [f"{side} {what}" for what in ("Name", "Dtype", "Tensor Shape", "min", "max", "mean", "l2norm")]
    for side in columns.SIDES
}


@dataclass(frozen=True)
class Results(Trace):
    """Its ops are the target's. The other fields have an item for each of their tensors."""

    mode: Mode = Mode.TENSOR
    goldens: Sequence[Tensor | None] = field(default_factory=list)
    rows: Sequence[Row] = field(default_factory=list)


def read_results(paths: Sequence[str]) -> Results:
    parts = [_rows(path, sheet) for path in paths for sheet in read_sheets(path, columns.NAME)]
    mode, calls = parts[0][0], dict[str, list[tuple[Tensor, Tensor | None, Row]]]()
    for row in (row for _, rows in parts for row in rows):
        op, slot, role = _place(row[columns.NAME])
        golden = None if row[columns.GOLDEN_NAME] in ("", ABSENT) else _tensor(row, "Bench", slot, role)
        calls.setdefault(op, []).append((_tensor(row, "NPU", slot, role), golden, row))
    if not calls:
        raise UnreadableError(f"{paths[0]}: the table is empty. Compare that rank again.")
    ops = _with_parents([_op(name, [target for target, _, _ in held]) for name, held in calls.items()])
    _, goldens, rows = zip(*(item for held in calls.values() for item in held), strict=True)
    return Results(ops, not ops[0].name.endswith(".debug"), mode=mode, goldens=goldens, rows=rows)


def number(cell: str | None) -> float | None:
    if cell is None or cell in _NO_VALUE:
        return None
    try:
        return float(cell)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.lower())


def _rows(path: str, sheet: Sheet) -> tuple[Mode, list[Row]]:
    places = {_HEADINGS[text]: at for at, text in enumerate(map(plain, sheet.header)) if text in _HEADINGS}
    mode = next((mode for mark, mode in _MARKS.items() if mark in places), None)
    needed = [*columns.OF_SIDES[:6], *(_NEEDED[mode] if mode else ())]
    if mode is None or (lacking := [name for name in needed if name not in places]):
        what = " or ".join(_MARKS) if mode is None else ", ".join(lacking)
        raise UnreadableError(f"{path}: not a whole result of msprobe: it has no column {what}")
    # A note or a total that someone added has no name, or no partner and no dtype.
    name, *others = (places[heading] for heading in columns.OF_SIDES[:3])
    rows = [row for row in sheet.rows if any(row[name : name + 1]) and any(row[at] for at in others if at < len(row))]
    if short := next((row for row in rows if len(row) <= max(places[name] for name in needed)), None):
        raise UnreadableError(f"{path}: the row that begins {short[0]!r:.120} is cut short. Copy the file again.")
    return mode, [{name: row[at] if at < len(row) else "" for name, at in places.items()} for row in rows]


def _place(name: str) -> tuple[str, str, Role]:
    """The op, slot and role that a row's name stands for."""
    if found := _OF_CALL.fullmatch(name):
        return found[1], found[2].replace("kwargs", "input", 1), _ROLES[found[3]]
    if found := _OF_GRADIENTS.fullmatch(name):
        return found[1], found[2], Role.GRADIENT
    found = _OF_SAVED.fullmatch(name)
    return (found[1], found[2], Role.OUTPUT) if found else (name, "", Role.OUTPUT)


def _tensor(row: Row, side: str, slot: str, role: Role) -> Tensor:
    name, kind, shown_shape, *statistics = map(row.get, _OF_SIDE[side])
    assert name is not None
    if kind is None or kind in _NO_VALUE:
        return Tensor(name, slot, role)
    dtype, shape, digest = dtypes.canonical(kind), _shape(shown_shape), row.get(f"{side.upper()} MD5")
    if kind.startswith("<class") or kind in _SEQUENCES or (dtype not in dtypes.NAMES and not shape):
        value = (shown_shape if kind in _SEQUENCES else statistics[1] or digest) or ""
        is_set_up = slot in ("input.dtype", "input.device") or value.startswith(("torch.", "mindspore."))
        kind = kind.removeprefix("<class '").removesuffix("'>")
        return Tensor(name, slot, role, kind, scalar=value, skip="a dtype, device or layout" if is_set_up else None)
    if shape is None:
        return Tensor(name, slot, role, dtype, damage=f"the shape of {name} is damaged: {shown_shape!r:.80}")
    if digest is not None:
        checksum = None if digest in _NO_VALUE else Checksum(digest, f"crc32 of {dtype}")
        return Tensor(name, slot, role, dtype, shape, checksum=checksum)
    low, high, mean, norm = map(number, statistics)
    extremes = (cell for cell in statistics[:2] if cell not in _NO_VALUE)
    others = (cell for cell in (*statistics[2:], *map(row.get, _JUDGED_BY)) if cell and _SPOILED.search(cell))
    if spoiled := next((cell for cell in chain(extremes, others) if number(cell) is None), None):
        damage = f"the row of {name} has {spoiled!r:.80} for a number. Use msprobe's own file, or plain numbers."
        return Tensor(name, slot, role, dtype, shape, damage=damage)
    tensor = Tensor(name, slot, role, dtype, shape, None, Statistics(low, high, mean, norm and abs(norm)))
    # An 8-bit float has no statistics, but may have metrics.
    return tensor._replace(statistics=None) if high is None and number(row.get("MaxAbsErr")) is None else tensor


@lru_cache(maxsize=4096)
def _shape(cell: str | None) -> Shape | None:
    found = re.fullmatch(r"[\[(]((?:\s*\d{1,15}\s*(?:,|(?=[\])])))*)[\])]", cell or "")
    shape = tuple(map(int, re.findall(r"\d+", found[1]))) if found else None
    return shape if is_shape(shape) else None


def _op(name: str, tensors: list[Tensor]) -> Op:
    parsed = parse_name(name)
    forward = parsed.forward if parsed.phase is Phase.BACKWARD else None
    kept, exchange = without_buffers(parsed, tensors), communication(parsed, tensors)
    return Op(name, parsed.signature, kept, parsed.type, parsed.phase, forward=forward, communication=exchange)


def _with_parents(ops: Sequence[Op]) -> list[Op]:
    """Results do not say what encloses what. A module ends after all that it holds, so look at those that end later."""
    latest: dict[tuple[Phase | None, str], str] = {}  # modules by their path; "" is the very next
    found = []
    for op in reversed(ops):
        is_module = op.signature.startswith("Module.") and ".parameters_grad" not in op.name
        path = op.signature.split(".")[1:-2] if is_module else []
        outer = (".".join(path[:depth]) for depth in range(len(path) - 1, 0, -1)) if is_module else [""]
        parent = next((latest[op.phase, key] for key in outer if (op.phase, key) in latest), None)
        found.append(op._replace(parent=parent))
        if is_module:
            latest[op.phase, ".".join(path)] = latest[op.phase, ""] = op.name
    return found[::-1]


def relative_error(row: Row, golden: Statistics) -> float | None:
    """‖d‖ / ‖g‖ of a row of the tensor mode. Releases without EucDist give enough for an estimate."""
    distance, largest, norm = number(row.get("EucDist")), number(row.get("MaxAbsErr")), golden.norm
    if largest is None or norm is None or not math.isfinite(norm):
        return None
    if distance is None:
        cosine, own = number(row["Cosine"]), number(row["NPU l2norm"])
        # Rounding may take the cosine a little above 1. The largest error is a true lower bound.
        squared = (own - norm) * (own - norm) + 2 * own * norm * (1 - cosine) if cosine is not None and own else 0.0
        distance = max(largest, math.sqrt(squared) if 0 < squared < math.inf else 0.0)
    return math.inf if math.isnan(distance) or (distance and not norm) else distance and distance / norm
