"""Pairing with no rules, where a side is a device's dump: ops pair by name, and tensors by their place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensordrift import patterns
from tensordrift.errors import InputError
from tensordrift.formats.ascend.names import file_key
from tensordrift.formats.ascend.reading import placed_in
from tensordrift.formats.records import Op, Trace
from tensordrift.pairing.fusion import quantisation
from tensordrift.pairing.fusion.table import REASONS, TABLE, Exclusion, unchosen, whereabouts
from tensordrift.pairing.traces import OpPair, Paired, Pairing, TensorPair
from tensordrift.vocabulary import Role


class Unruled:
    """A Pairing. It adds to `by_name` what a graph's dumps need: the table, the choice of ops, and care for codes."""

    def __init__(self, by_name: Pairing, chosen: Sequence[str] = ()) -> None:
        self._by_name, self._chosen = by_name, chosen

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        paired = self._by_name(target, golden)
        for choice in self._chosen:
            if not any(_chooses(choice, pair) for pair in paired.ops):
                raise InputError(f"--op {choice!r} matches no op's name. Ids and ranges need --fusion-rules.")
        ops = [self._checked(pair) for pair in paired.ops]
        table = [row | {"seq": seq} for seq, row in enumerate(_records(ops, target, golden))]
        notes = list(paired.notes)
        if len({quantisation.is_marked(op.name for op in side.ops) for side in (target, golden)}) > 1:
            notes.append("Only one side seems to be quantised. Give --fusion-rules and --quant-rules to pair its ops.")
        return replace(paired, ops=ops, notes=notes, tables={**paired.tables, TABLE: table})

    def _checked(self, pair: OpPair) -> OpPair:
        if self._chosen and not any(_chooses(choice, pair) for choice in self._chosen):
            return pair._replace(tensors=[(unchosen(ours), unchosen(theirs)) for ours, theirs in pair.tensors])
        if pair.target is None or pair.golden is None:
            return pair
        # Where values are rounded to codes, a tiny error flips some by a whole step.
        rounds = any(tensor.dtype == "int8" and tensor.role is Role.OUTPUT for tensor in pair.target.tensors)
        op = pair.target._replace(round_off=quantisation.ROUND_OFF) if rounds else pair.target
        return pair._replace(target=op, tensors=[_without_codes(op, pair.golden, both) for both in pair.tensors])


def _chooses(choice: str, pair: OpPair) -> bool:
    names = [op.name for op in (pair.target, pair.golden) if op]
    return any(patterns.matches(choice, name) or file_key(choice) == name for name in names)


def _records(pairs: Sequence[OpPair], target: Trace, golden: Trace) -> Iterator[dict[str, Any]]:
    for group, pair in enumerate(pairs):
        op = next(op for op in (pair.target, pair.golden) if op)
        originals, lack = [pair.golden.name] if pair.golden else [], None if pair.target else Exclusion.NO_DUMP
        for ours, theirs in pair.tensors:
            tensor = next(tensor for tensor in (ours, theirs) if tensor)
            yield {
                **{"op_group": group, "op": op.name, "op_type": op.type, "originals": originals, "name": tensor.name},
                "origin": theirs and theirs.name,
                "exclusion": Exclusion.UNCHOSEN if tensor.skip == REASONS[Exclusion.UNCHOSEN] else lack,
                **whereabouts(ours, ours and placed_in(target).get(ours.name)),
                **whereabouts(theirs, theirs and placed_in(golden).get(theirs.name), "golden_"),
            }


def _without_codes(our_op: Op, their_op: Op, pair: TensorPair) -> TensorPair:
    ours, theirs = pair
    if ours and theirs:
        for codes, op, real in ((ours, their_op, theirs), (theirs, our_op, ours)):
            if codes.dtype == "int8" and quantisation.holds_real_values(op.name, real):
                return ours._replace(skip="quantised codes on one side, and real values on the other"), theirs
    return pair
