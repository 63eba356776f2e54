"""Overflow records: what a device writes when a unit overflows, and the op that each points to."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.formats.ascend import tlv
from tensordrift.formats.ascend.container import Payload, read_container
from tensordrift.formats.ascend.names import DumpFile, Kind

_OLD_SIZE = 2048
_TASK = "model_id stream_id task_id task_type"
# A unit of the old form: where its task begins, and where the fields that end in its status do.
_OLD_UNITS = {
    "DHA Atomic Add": (0, 512, "status"),
    "L2 Atomic Add": (128, 768, "status"),
    "AI Core": (256, 1024, "kernel_code block_idx status"),
}
_CORE = "thread_id pc_start para_base core_id block_id status"
_NEW_UNITS = (
    ("AIC", _CORE),
    ("AIV", _CORE),
    ("AICPU", "cpu_id thread_id status"),
    ("SDMA", "thread_id src_addr dst_addr channel_id status"),
)
_ADDRESSES = ("pc_start", "para_base", "kernel_code", "src_addr", "dst_addr")


class Overflow(NamedTuple):
    record: DumpFile
    unit: str
    task: int
    stream: int
    status: Any
    dump: DumpFile | None  # of the op that overflowed

    def __str__(self) -> str:
        op = f"{self.dump.type} {self.dump.op}" if self.dump else "an op that has no dump"
        return f"{self.unit} overflowed in {op} (task {self.task}, stream {self.stream}, status {self.status})"


def decode(payload: Payload) -> dict[str, Any]:
    """A record's fields, as msaccucmp names them."""
    content = payload.region.read(0, min(payload.region.size, _OLD_SIZE)).tobytes()
    try:
        return _new_form(content) if content.startswith(tlv.MAGIC) else _old_form(content)
    except (struct.error, IndexError) as error:
        raise UnreadableError(f"{payload.region.path}: the overflow record is cut short or damaged") from error


def read_overflows(record: DumpFile, files: Sequence[DumpFile]) -> list[Overflow]:
    """The units that a record's file says overflowed, each tied to the dump of that task nearest in time."""
    found = []
    for fields in map(decode, read_container(record.path).outputs):
        units = {new["acc_type"]: new["data"]} if (new := fields.get("acc_list")) else fields
        for unit, data in units.items():
            if data["status"] and (not isinstance(data["status"], list) or any(data["status"])):
                task, stream = data["task_id"], data["stream_id"]
                dumps = [f for f in files if f.kind is Kind.DEVICE and f.task == task and f.stream in (None, stream)]
                dump = min(dumps, key=lambda file: abs(file.time - record.time), default=None)
                found.append(Overflow(record, unit, task, stream, data["status"], dump))
    return found


def _old_form(content: bytes) -> dict[str, Any]:
    return {
        unit: _words(content, task, f"{_TASK} pc_start para_base") | _words(content, status, names)
        for unit, (task, status, names) in _OLD_UNITS.items()
    }


def _new_form(content: bytes) -> dict[str, Any]:
    magic, version, valid, kind, reserved, length = struct.unpack_from("<6I", content)
    unit, names = _NEW_UNITS[kind]
    data = _words(content, 24, f"{_TASK} context_id {names}")
    if version == 1 and names == _CORE:
        data["status"] = list(struct.unpack_from("<4Q", content, 24 + 8 * (len(data) - 1)))
    listed = {"valid": valid, "acc_type": unit, "rsv": reserved, "data_len": length, "data": data}
    return {"magic": hex(magic), "version": version, "acc_list": listed}


def _words(content: bytes, start: int, names: str) -> dict[str, Any]:
    values = zip(names.split(), struct.unpack_from(f"<{len(names.split())}Q", content, start), strict=True)
    return {name: hex(value) if name in _ADDRESSES else value for name, value in values}
