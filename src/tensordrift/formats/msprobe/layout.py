"""Finding an msprobe dump, and reading the JSON files of one rank into a trace."""

import os
from collections.abc import Sequence
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.files import read_json
from tensordrift.formats.manifests import find_manifests
from tensordrift.formats.msprobe.calls import read_parents, read_sources
from tensordrift.formats.msprobe.exchanges import exchanges
from tensordrift.formats.msprobe.names import OpName, parse_name
from tensordrift.formats.msprobe.ops import (
    communication,
    with_gradients_counted_afresh,
    with_overwritten,
    without_buffers,
)
from tensordrift.formats.msprobe.values import DATA_FOLDER, Leaves
from tensordrift.formats.records import Dump, Op, Tensor, Trace, limit_ops
from tensordrift.settings import Settings
from tensordrift.vocabulary import Phase, Role, Side

_SECTIONS = (
    ("input_args", "input", Role.INPUT),
    ("input", "input", Role.INPUT),
    ("input_kwargs", "input", Role.INPUT),
    ("parameters", "parameters", Role.PARAMETER),
    ("output", "output", Role.OUTPUT),
)


def find(path: str, _side: Side, _settings: Settings) -> Dump | None:
    return find_manifests(path, "msprobe", ["dump.json", "debug.json"], _read, DATA_FOLDER)


def _read(paths: Sequence[str]) -> Trace:
    traces = [_read_file(path) for path in paths]
    ops, notes = [op for trace in traces for op in trace.ops], [note for trace in traces for note in trace.notes]
    return Trace(ops, all(trace.ordered for trace in traces), notes=notes)


def _read_file(path: str) -> Trace:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("data"), dict):
        raise UnreadableError(f'{path}: not an msprobe dump: it has no "data" object')
    _refuse_other_tasks(path, document.get("task"), document["data"])
    if not document["data"]:
        raise UnreadableError(f"{path}: it records no ops. The run ended early, or the dump's filters match nothing.")
    limit_ops(len(document["data"]))
    folder = os.path.dirname(path)
    leaves = Leaves(folder, document)
    try:
        if document.get("level") == "debug":
            saved = [_saved_value(name, value, leaves) for name, value in document["data"].items()]
            return Trace(saved, ordered=False, notes=leaves.notes())
        notes: list[str] = []
        ops = ops_of(document["data"], leaves, read_parents(folder, notes), read_sources(folder, notes))
    except RecursionError as error:
        raise UnreadableError(f"{path}: a value is nested too deeply") from error
    return Trace(ops, ordered=True, notes=[*notes, *leaves.notes()])


def ops_of(records: dict[str, Any], leaves: Leaves, parents: dict[str, str], sources: dict[str, str]) -> list[Op]:
    """Return the ops of the records, which it takes out: each is freed while it is still in the CPU's cache."""
    ops = [op for name in list(records) for op in _ops(name, records.pop(name), leaves, parents, sources)]
    return with_gradients_counted_afresh(ops)


def _refuse_other_tasks(path: str, task: object, records: dict[str, Any]) -> None:
    """Raise if the dump is of a task that records nothing to compare."""
    remedy = 'Dump again with the task "statistics" or "tensor".'
    if task == "nan_check":
        flagged = (name for name, record in records.items() if isinstance(record, dict) and record.get("is_nan"))
        flags = f"The first op that it flags is {first}" if (first := next(flagged, None)) else "It flags no op"
        raise UnreadableError(f'{path}: the task "nan_check" records no values or statistics. {flags}. {remedy}')
    if task == "structure":
        raise UnreadableError(f'{path}: the task "structure" records no values or statistics. {remedy}')
    if task == "overflow_check" and not records:
        raise UnreadableError(f'{path}: the task "overflow_check" records only overflows, and found none. {remedy}')


def _ops(name: str, record: Any, leaves: Leaves, parents: dict[str, str], sources: dict[str, str]) -> list[Op]:
    """Return the op of a record, or one for each transfer in it."""
    parsed = parse_name(name)
    tensors: list[Tensor] = []
    if not isinstance(record, dict):
        tensors.append(Tensor(name, "", Role.OUTPUT, damage=f"{leaves.folder}: the record of {name} is damaged"))
    elif parsed.holds_gradients:
        for parameter, held in record.items():
            if isinstance(held, list):
                leaves.collect(held[0] if len(held) == 1 else held, name, parameter, Role.GRADIENT, tensors)
    else:
        for key, slot, role in _SECTIONS:
            if (held := record.get(key)) is not None:
                leaves.collect(held, name, slot, role, tensors)
    op = op_of(name, parsed, without_buffers(parsed, with_overwritten(parsed, tensors)), parents, sources)
    return exchanges(op, parsed, record) if op.communication and isinstance(record, dict) else [op]


def op_of(name: str, parsed: OpName, tensors: Sequence[Tensor], parents: dict[str, str], sources: dict[str, str]) -> Op:
    return Op(
        name,
        parsed.signature,
        tensors,
        parsed.type,
        parsed.phase,
        parents.get(name) or parents.get(parsed.forward),
        sources.get(parsed.forward),
        parsed.forward if parsed.phase is Phase.BACKWARD else None,
        communication(parsed, tensors),
    )


def _saved_value(name: str, value: Any, leaves: Leaves) -> Op:
    """An entry of debug.json: `<name>.<n>.debug`, or `<name>_grad.<n>.debug` for its gradient."""
    tensors: list[Tensor] = []
    leaves.collect(value, name, "", Role.OUTPUT, tensors)
    gradient = name.rsplit(".", 2)[0].endswith("_grad")
    return Op(name, name, tensors, phase=Phase.BACKWARD if gradient else Phase.FORWARD)
