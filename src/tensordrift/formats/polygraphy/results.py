"""Finding Polygraphy's results, and choosing a runner. Its iterations are steps, and each output is an op."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tensordrift import storage
from tensordrift.errors import InputError, UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats.entries import Entry
from tensordrift.formats.polygraphy.arrays import view_of
from tensordrift.formats.polygraphy.skimming import skim
from tensordrift.formats.records import Dump, Op, Part, Trace
from tensordrift.settings import Settings
from tensordrift.vocabulary import Role, Side

_ITERATION = re.compile(r"([0-9]{10})\.json")
_OF_RESULTS = r'\{\s*"(?:lst"|polygraphy_class"\s*:\s*"RunResults"|__polygraphy_encoded_RunResults")'
_OF_INPUTS = r'\[\s*\{\s*"[^"]*"\s*:\s*\{\s*"(?:array|tensor)"'
_BEGINNING = re.compile(rf"\s*(?:{_OF_RESULTS}|{_OF_INPUTS})")
_ONLY_BEGUN = re.compile(r'[\s{\[]*("l?s?t?)?')
_HEAD = 4096


class _Runner(NamedTuple):
    name: str
    iterations: Sequence[Mapping[str, Any]]  # each has arrays by name


def find(path: str, side: Side, settings: Settings) -> Dump | None:
    """Unlike other finders it reads, as only the file tells its steps. It passes over the arrays."""
    is_folder = storage.is_folder(path)
    if is_folder:
        paths = []
        with suppress(PermissionError):  # the next finder reports it
            paths = [f"{path}/{name}" for name in sorted(filter(_ITERATION.fullmatch, storage.names(path)))]
    else:
        paths = [path]
    if not any(map(_is_polygraphy, paths)):
        return None
    notes: list[str] = []
    position = settings.polygraphy.target_runner if side is Side.TARGET else settings.polygraphy.golden_runner
    parts = [part for file in paths for part in _parts(file, side, position, notes)]
    one_step = not is_folder and len(parts) == 1 and _ITERATION.fullmatch(os.path.basename(path)) is not None
    return Dump(path, "polygraphy", parts, one_step, notes=notes[:1])


def _is_polygraphy(path: str) -> bool:
    try:
        with open_binary(path) as file:
            head = file.read(_HEAD)
    except UnreadableError:
        return False
    text = head.decode(json.detect_encoding(head), "replace")
    return bool(_BEGINNING.match(text) or (path.lower().endswith(".json") and _ONLY_BEGUN.fullmatch(text)))


def _parts(path: str, side: Side, position: int, notes: list[str]) -> list[Part]:
    numbered = _ITERATION.fullmatch(os.path.basename(path))
    first = int(numbered[1]) if numbered else 0
    try:
        runner = _chosen(_runners(skim(path), path), path, side, position, notes)
        if not runner.iterations:
            raise UnreadableError(f"{path}: the runner {runner.name} ran no iteration")
    except UnreadableError as error:
        return [Part(path, first, None, partial(_refuse, str(error)))]
    steps = enumerate(runner.iterations, first)
    return [Part(path, step, None, partial(_read, path, outputs)) for step, outputs in steps]


def _runners(document: Any, path: str) -> list[_Runner]:
    try:
        if isinstance(document, list):
            return [_Runner("of input data", [{**feed} for feed in document])]
        return [_Runner(str(name), [{**each["outputs"]} for each in results]) for name, results in document["lst"]]
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableError(f"{path}: not Polygraphy's results, or damaged ones ({error!r:.120})") from error


def _chosen(runners: Sequence[_Runner], path: str, side: Side, position: int, notes: list[str]) -> _Runner:
    if not runners:
        raise UnreadableError(f"{path}: it holds the results of no runner")
    if len(runners) == 1:
        return runners[0]
    listed = ", ".join(f"{number}: {runner.name}" for number, runner in enumerate(runners))
    setting = f"polygraphy.{side}_runner"
    if not -len(runners) <= position < len(runners):
        raise InputError(f"{setting} is {position}, but {path} has only these runners: {listed}.")
    notes.append(f"The {side} is runner {position % len(runners)} of {path} ({listed}). {setting} chooses another.")
    return runners[position]


def _read(path: str, outputs: Mapping[str, Any]) -> Trace:
    ops = []
    for name, value in outputs.items():
        try:
            entry = Entry(name, view_of(value, path))
        except UnreadableError as error:
            entry = Entry(name, damage=str(error))
        ops.append(Op(name, name, [entry.as_tensor(name, "", Role.OUTPUT)]))
    return Trace(ops, ordered=True)


def _refuse(cause: str) -> Trace:
    raise UnreadableError(cause)
