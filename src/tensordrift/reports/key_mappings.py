"""What an AOA file did, with the keys that were treated alike shown once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import text
from tensordrift.pairing.keys import KeyClass, blanked
from tensordrift.reports.console import counted
from tensordrift.reports.key_lists import folded, indented
from tensordrift.tensors.assembled import spelled

_MOST_PATTERNS, _MOST_PIECES = 30, 5
_CLASSES = (KeyClass.RENAME, KeyClass.TRANSFORM, KeyClass.STRUCTURAL)


def mapping_lines(tensors: pa.Table, pieces: pa.Table) -> list[str]:
    """The count of each class, then the patterns of the transforms and of the structural ones, largest first."""
    classes = {
        name: how
        for name, how in zip(tensors["name"].to_pylist(), tensors["op_type"].to_pylist(), strict=True)
        if how in _CLASSES
    }
    counts = Counter(classes.values())
    lines = [", ".join(f"{counts[how]:,} {how}" for how in _CLASSES if counts[how])] if counts else []
    rows, patterns = _patterns(pieces, classes)
    number = 0
    for how in _CLASSES[1:]:
        ranked = sorted((keys for keys in patterns if classes[keys[0]] == how), key=lambda k: (-len(k), min(k)))
        for keys in ranked[:_MOST_PATTERNS]:
            number += 1
            lines += _pattern(number, how, keys, pieces[rows[min(keys)]].to_pylist())
        if rest := ranked[_MOST_PATTERNS:]:
            lines.append(f"and {sum(map(len, rest)):,} more {how}, in {counted(len(rest), 'pattern')}")
    return lines


def _patterns(pieces: pa.Table, classes: Mapping[str, str]) -> tuple[Mapping[str, slice], list[list[str]]]:
    """The rows of each key's pieces; and the keys that share their pattern, their sources' patterns and steps."""
    blank = [pc.replace_substring_regex(pieces[column], "[0-9]+", "*").to_pylist() for column in ("name", "source")]
    steps = pc.binary_join(pieces["steps"], text(";")).to_pylist()
    forms = list(zip(*blank, steps, strict=True))
    rows: dict[str, slice] = {}
    for row, name in enumerate(pieces["name"].to_pylist()):  # a key's rows follow each other
        rows[name] = slice(rows[name].start if name in rows else row, row + 1)
    patterns = defaultdict(list)
    for name, own in rows.items():
        if name in classes:
            patterns[classes[name], *forms[own]].append(name)
    return rows, list(patterns.values())


def _pattern(number: int, how: str, keys: Sequence[str], pieces: Sequence[Mapping[str, Any]]) -> list[str]:
    name = pieces[0]["name"]
    shape = [max(stops) for stops in zip(*(piece["stop"] for piece in pieces), strict=True)]
    steps = [f"permute {step}" if step.startswith("[") else f"cast to {step}" for step in pieces[0]["steps"]]
    facts = [how, counted(len(keys), "key"), f"shape {shape}", *["concat"] * (len(pieces) > 1), *steps]
    return [f"{number}. {blanked(name) if keys[1:] else name}  ({', '.join(facts)})", *indented(_sources(pieces))]


def _sources(pieces: Sequence[Mapping[str, Any]]) -> list[str]:
    if len(pieces) <= _MOST_PIECES:
        return [_piece(piece) for piece in pieces]
    if sources := folded([piece["source"] for piece in pieces]):
        return [f"{pieces[0]['name']} <- {sources}  ({len(pieces):,} pieces)"]
    return [_piece(pieces[0]), _piece(pieces[1]), f"... {len(pieces) - 3:,} more pieces ...", _piece(pieces[-1])]


def _piece(piece: Mapping[str, Any]) -> str:
    def box(prefix: str) -> str:
        return spelled(tuple(map(slice, piece[f"{prefix}start"], piece[f"{prefix}stop"])))

    return f"{piece['name']}{box('')} <- {piece['source']}{box('source_')}"
