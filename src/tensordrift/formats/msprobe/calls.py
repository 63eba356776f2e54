"""Where each op was called from: stack.json gives the line of code, construct.json the enclosing module."""

import re
from collections.abc import Iterator
from typing import Any

from tensordrift import storage
from tensordrift.errors import UnreadableError
from tensordrift.files import read_json

_FRAME = re.compile(r"File (?P<file>.*?), line (?P<line>\d+), in .*?, \n\s*(?P<code>.*)", re.DOTALL)
_FRAMEWORK = re.compile(r"[/\\](torch|torch_npu|mindspore|msprobe)[/\\]")


def read_sources(folder: str, notes: list[str]) -> dict[str, str]:
    """For each forward op, `file:line: code` of the innermost frame that is the model's own."""
    sources: dict[str, str] = {}
    for ops, frames in _stacks(_optional(f"{folder}/stack.json", notes)):
        if source := _users_line(frames):
            sources.update((op, source) for op in ops if type(op) is str)
    return sources


def read_stacks(folder: str) -> dict[str, list[Any]]:
    """For each forward op, all of its frames."""
    stacks = _stacks(_optional(f"{folder}/stack.json", []))
    return {op: frames for ops, frames in stacks for op in ops if type(op) is str}


def read_parents(folder: str, notes: list[str]) -> dict[str, str]:
    parents = _optional(f"{folder}/construct.json", notes)
    # Under Megatron a value is [parent, micro step].
    named = ((op, value[0] if type(value) is list and value else value) for op, value in parents.items())
    return {op: parent for op, parent in named if type(parent) is str}


def _optional(path: str, notes: list[str]) -> dict[str, Any]:
    """No value rests on these files, so a damaged one costs only a note."""
    try:
        document = read_json(path) if storage.exists(path) else {}
    except UnreadableError as error:
        notes.append(f"Left out: {error}")
        return {}
    return document if isinstance(document, dict) else {}


def _stacks(document: dict[str, Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    for key, value in document.items():
        match value:
            case [list(ops), list(frames)]:  # from release 8, ops that share a stack are grouped
                yield ops, frames
            case list(frames):
                yield [key], frames


def _users_line(frames: list[Any]) -> str | None:
    for frame in frames:
        found = _FRAME.match(frame) if type(frame) is str else None
        # A line that only passes *args on is a decorator's.
        if found and not _FRAMEWORK.search(found["file"]) and "*args" not in found["code"]:
            return f"{found['file']}:{found['line']}: {found['code'].strip()}"
    return None
