"""What loose files leave open until they have partners: their order, their shapes and digits, and unread files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod

from tensordrift.formats.loose import UNKNOWN
from tensordrift.formats.records import Tensor, Trace
from tensordrift.pairing.order import in_best_order
from tensordrift.pairing.traces import OpPair, Paired, TensorPair
from tensordrift.tensors.transforms import reshape
from tensordrift.vocabulary import Side

_OF_RUN = re.compile(r"(?<![a-z])(rank|gpu|device|shard|step|iter|iteration|epoch|batch|sample)[_-]?([0-9]{1,9})")
_WAY_OUT = (
    "Save them in a known format, declare raw bytes under raw_files in --config, or `ignore` them in a --mapping."
)


def settled(paired: Paired, target: Trace, golden: Trace) -> Paired:
    """Return the pairs with all that each side tells of the other."""
    paired = in_best_order(paired, target, golden)
    if target.flat or golden.flat:
        ops = [op._replace(tensors=[_shaped(pair, target, golden) for pair in op.tensors]) for op in paired.ops]
        paired = replace(paired, ops=ops)
    if printed := {tensor.name: op.round_off for op in golden.ops if op.round_off for tensor in op.tensors}:
        paired = replace(paired, ops=[_as_coarse(op, printed) for op in paired.ops])
    if lost := list(_lost_numbers(paired)):
        paired = replace(paired, problems=[*paired.problems, *lost])
    if target.unread or golden.unread:
        paired = replace(paired, problems=[*paired.problems, *_unread(paired, target, golden)])
    return paired


def _lost_numbers(paired: Paired) -> Iterator[str]:
    """Yield a problem if one side lacks all files of some rank, step or batch, as `acts_rank5.pt` would be."""
    loose = [op for op in paired.ops if not any(each and each.type for each in (op.target, op.golden))]
    pairs = [pair for op in loose for pair in op.tensors]
    if all(map(all, pairs)):
        return
    compared = {
        found for ours, theirs in pairs if ours and theirs for each in (ours, theirs) for found in _counts(each)
    }
    words = {word for word, _ in compared}
    for at, (side, other) in enumerate(((Side.TARGET, Side.GOLDEN), (Side.GOLDEN, Side.TARGET))):
        alone = (tensor for pair in pairs if (tensor := pair[at]) and not (pair[1 - at] or tensor.skip))
        lacked = ((each, found) for each in alone for found in _counts(each) - compared if found[0] in words)
        for tensor, (word, number) in islice(lacked, 1):
            yield (
                f"The {other} has nothing of {word} {number}, such as the {side}'s {tensor.name}. "
                "Dump or copy it again, or `ignore` it in a --mapping."
            )


def _counts(tensor: Tensor) -> set[tuple[str, int]]:
    return {(word, int(number)) for word, number in _OF_RUN.findall(tensor.name.lower())}


def _shaped(pair: TensorPair, target: Trace, golden: Trace) -> TensorPair:
    ours, theirs = pair
    if ours and theirs and ours.name in target.flat and (shaped := _like(ours, theirs)):
        return shaped, theirs
    if ours and theirs and theirs.name in golden.flat and (shaped := _like(theirs, ours)):
        return ours, shaped
    return pair


def _like(flat: Tensor, partner: Tensor) -> Tensor | None:
    """Return a tensor in its partner's shape, if its values fill that, and its rows are made of whole axes."""
    shape = partner.shape
    if not (flat.view and flat.shape and shape and prod(flat.shape) == prod(shape) == prod(flat.view.shape)):
        return None
    if flat.shape[-1] not in (prod(shape[axis:]) for axis in range(len(shape))):
        return None
    return flat._replace(shape=shape, view=reshape(flat.view, shape))


def _as_coarse(pair: OpPair, printed: dict[str, float]) -> OpPair:
    """Return the pair, whose op has the golden's round-off if that is the larger."""
    round_off = max((printed.get(golden.name, 0) for _, golden in pair.tensors if golden), default=0)
    if pair.target is None or round_off <= (pair.target.round_off or 0):
        return pair
    return pair._replace(target=pair.target._replace(round_off=round_off))


def _unread(paired: Paired, target: Trace, golden: Trace) -> list[str]:
    """Return a problem for unread files whose names the other side has too, or that outweigh the rest."""
    pairs = [pair for op in paired.ops for pair in op.tensors]
    for at, (side, trace) in enumerate(((Side.TARGET, target), (Side.GOLDEN, golden))):
        own = [(tensor, pair[1 - at]) for pair in pairs if (tensor := pair[at])]
        unread = [(tensor, partner) for tensor, partner in own if (tensor.skip or "").endswith(UNKNOWN)]
        read = sum(tensor.view.nbytes for tensor, _ in own if tensor.view)
        is_most = sum(trace.unread.get(tensor.name, 0) for tensor, _ in unread) > read
        if found := [tensor for tensor, partner in unread if partner or is_most]:
            why = "They outweigh the tensors that were read" if is_most else "The other side has them too"
            return [
                f"The {side} has files that may be tensors, {len(found):,} in all. {found[0].skip}. {why}. {_WAY_OUT}"
            ]
    return []
