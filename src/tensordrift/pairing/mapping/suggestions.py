"""Suggesting renames for the ops that stay unpaired. A suggestion is only ever shown."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from tensordrift.formats.records import Op
from tensordrift.pairing.alignment import matching_runs
from tensordrift.pairing.traces import OpPair
from tensordrift.tensors.boxes import squeezed

_MOST_RULES = 6


def suggest(pairs: Sequence[OpPair], has_mapping: bool) -> list[str]:
    """Leftover ops that come in the same order, with the same shapes, are probably the same ops."""
    lonely = [pair for pair in pairs if not (pair.target and pair.golden) and _wants_partner(pair)]
    ours, theirs = [pair.target for pair in lonely if pair.target], [pair.golden for pair in lonely if pair.golden]
    votes = Counter(
        rename
        for start, other, size in matching_runs([_looks(op) for op in ours], [_looks(op) for op in theirs])
        for target, golden in zip(ours[start : start + size], theirs[other : other + size], strict=True)
        for rename in _differences(target.signature, golden.signature)
    )
    if not votes:
        return []
    rules = (f"{{target: {_quoted(old)}, golden: {_quoted(new)}}}" for (old, new), _ in votes.most_common(_MOST_RULES))
    advice = "add this to the mapping" if has_mapping else "give this as a --mapping"
    return [f"Some unpaired ops look alike. If they are the same, {advice}: rename: [{', '.join(rules)}]"]


def _wants_partner(pair: OpPair) -> bool:
    sides = [[tensor for tensor in both if tensor] for both in pair.tensors]
    return all(len(side) == 1 for side in sides) and any(
        side[0].shape is not None and not side[0].skip for side in sides
    )


def _looks(op: Op) -> Hashable:
    # Two APIs of different names are different calls, however alike their shapes.
    api = op.type if op.type and op.signature.startswith(op.type) else None
    return api, op.phase, *[squeezed(tensor.shape) for tensor in op.tensors if tensor.shape is not None]


def _differences(target: str, golden: str) -> Iterator[tuple[str, str]]:
    ours, theirs = re.split(r"(?<=[./])", target), re.split(r"(?<=[./])", golden)
    for kind, start, stop, other, other_stop in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        if kind == "insert":  # a rule needs some text to find: take the part after the gap, or else the one before
            ahead = stop < len(ours)
            start, stop, other, other_stop = start - (not ahead), stop + ahead, other - (not ahead), other_stop + ahead
        if kind != "equal":
            yield _generalised("".join(ours[start:stop]).rstrip("./"), "".join(theirs[other:other_stop]).rstrip("./"))


def _generalised(old: str, new: str) -> tuple[str, str]:
    """`block_3` for `layer3` becomes `block_{n}` for `layer{n}`."""
    numbers = re.findall(r"\d+", old)
    if len(numbers) == 1 and numbers == re.findall(r"\d+", new):
        return old.replace(numbers[0], "{n}"), new.replace(numbers[0], "{n}")
    return old, new


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
