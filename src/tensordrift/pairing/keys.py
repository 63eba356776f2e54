"""Pairing two checkpoints key by key. Each key is an op, whose type says how it was paired."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any

from tensordrift.errors import InputError
from tensordrift.formats.checkpoints.gguf_files import Gguf
from tensordrift.formats.checkpoints.keys import Checkpoint, Key, disguises
from tensordrift.formats.checkpoints.scaled import has_scales, with_scales_applied
from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.pairing.aoa.mapping import KeyMap, Mapped
from tensordrift.pairing.aoa.recipes import Portion, Recipe, outline
from tensordrift.pairing.aoa.statements import Statement
from tensordrift.pairing.key_checks import replica_checks, rounding_checks
from tensordrift.pairing.key_hints import mapping_hint
from tensordrift.pairing.key_learning import Learning, learnt_rows
from tensordrift.pairing.key_mapping import Row, mapped_rows, without_ignored
from tensordrift.pairing.key_values import Values, compare_values
from tensordrift.pairing.llama_cpp.converting import made_alike, unknown_architecture
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.traces import OpPair, Paired, TensorPair
from tensordrift.pairing.values.pairing import AutoMapping
from tensordrift.tensors import dtypes
from tensordrift.tensors.casts import reinterpret
from tensordrift.vocabulary import Role, Side

_DIGITS = re.compile("[0-9]+")
_UNKNOWN = (
    "What llama.cpp's converter must change in the architecture {} is not known here, so only its names were applied. "
    "Give the changes as a --mapping over llama.cpp's names; if there are none, one that holds `tensors: []`."
)


class KeyClass(StrEnum):
    IDENTITY = "identity"
    RENAME = "rename"  # only its numbers change
    TRANSFORM = "transform"  # permuted or cast as well
    STRUCTURAL = "structural"  # of several pieces, or of another name
    MISSING = "missing"
    UNEXPECTED = "unexpected"
    INITIALISED = "initialised"
    REMOVED = "removed"
    STATE = "state"  # an optimizer's, which the golden does not keep
    MAPPED = "mapped"  # by a mapping file
    PART = "part"  # of several that a mapping file joins into one row


@dataclass(frozen=True)
class KeyPairing:
    statements: Sequence[Statement] = ()
    reverse: bool = False
    keys_only: bool = False
    mapping: NameMapping | None = None

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        assert isinstance(target, Checkpoint)
        assert isinstance(golden, Checkpoint)
        if has_scales(target) != has_scales(golden) and not self.statements:
            target, golden = with_scales_applied(target), with_scales_applied(golden)
        ours, theirs, notes = made_alike(target, golden)
        problems = list[str]()
        if name := unknown_architecture(target, golden):
            (notes if self.mapping or self.statements else problems).append(_UNKNOWN.format(name))
        pair = self._by_mapping if self.mapping else self._by_statements
        paired = pair(ours.converted(), theirs.converted())
        ops = [_op(name, KeyClass.REMOVED, [(_skipped(name, *why), None)]) for name, why in ours.left_out.items()]
        ops += [_op(name, KeyClass.REMOVED, [(None, _skipped(name, *why))]) for name, why in theirs.left_out.items()]
        notes, problems = [*notes, *paired.notes], [*problems, *paired.problems]
        return replace(paired, ops=[*paired.ops, *ops], notes=notes, problems=problems)

    def _by_mapping(self, target: Checkpoint, golden: Checkpoint) -> Paired:
        assert self.mapping
        if not isinstance(self.mapping, AutoMapping):
            rows, notes, problems, learnt = Learning(*mapped_rows(self.mapping, target, golden), [], None)
        elif isinstance(target, Gguf) or isinstance(golden, Gguf):
            raise InputError(
                "A GGUF file has one right layout, and auto would accept others. Leave out --mapping auto."
            )
        else:
            rows, notes, problems, learnt = learnt_rows(self.mapping, target, golden)
        is_renamed = bool(self.mapping.renamings or self.mapping.tensors or learnt)
        values = self._values(*without_ignored(self.mapping, target, golden), is_mapped=is_renamed)
        ops = [*map(self._of_row, rows), *(self._of_value(name, *pair) for name, pair in values.pairs.items())]
        return Paired(ops, False, [*notes, *values.notes], problems, learnt=learnt)

    def _by_statements(self, target: Checkpoint, golden: Checkpoint) -> Paired:
        key_map = KeyMap(self.statements, self.reverse, target.keys, golden.keys)
        unused = dict(target.keys)
        ops = []
        pieces: list[Mapping[str, Any]] = []
        for name, key in golden.keys.items():
            mapped = key_map.value(name)
            # A source's replicas are checked with the first key that it feeds.
            sources = [unused.pop(source) for source in mapped.sources if source in unused] if mapped else []
            ops.append(self._of_golden(name, key, mapped, sources, key_map))
            if mapped and mapped.recipe and mapped.key.view:
                pieces += _piece_rows(name, mapped.recipe)
        used = [name for name in target.keys if name not in unused] if self.statements else []
        parameters = {key_map.parameter(name) for name in used} if unused else set()
        ops += [self._of_target(name, key, key_map, parameters) for name, key in unused.items()]
        values = self._values(target, golden, is_mapped=bool(self.statements))
        ops += [self._of_value(name, *pair) for name, pair in values.pairs.items()]
        tables = {"key_pieces": pieces} if pieces else {}
        is_mapped = self.statements or isinstance(target, Gguf) or isinstance(golden, Gguf)
        notes = key_map.notes if is_mapped else mapping_hint(target.keys, golden.keys)
        return Paired(ops, False, [*notes, *values.notes], list(_contradictions(used, key_map))[:3], tables)

    def _values(self, target: Checkpoint, golden: Checkpoint, *, is_mapped: bool) -> Values:
        return Values({}, []) if self.keys_only else compare_values(target, golden, is_mapped=is_mapped)

    def _of_row(self, row: Row) -> OpPair:
        ours, theirs = row
        present = [each for each in row if each]
        name, copies = present[0].name, self._replicas(present[0].name, *([each.key] if each else [] for each in row))
        if why := next((each.skip for each in present if each.skip), None):
            sides = ours and _skipped(name, ours.key, why), theirs and _skipped(theirs.name, theirs.key, why)
            is_ignored = any(each.is_ignored for each in present)
            return _op(name, KeyClass.REMOVED, [sides]) if is_ignored else _op(name, KeyClass.PART, [sides, *copies])
        if ours and theirs:
            return _op(name, KeyClass.MAPPED, [*self._compared(name, ours.key, theirs.name, theirs.key), *copies])
        alone = _tensor(name, present[0].key)
        if ours:
            return _op(name, KeyClass.UNEXPECTED, [(alone, None), *copies])
        return _op(name, KeyClass.MISSING, [(None, alone), *copies])

    def _of_value(self, name: str, target: Key | None, golden: Key) -> OpPair:
        if target is None:
            return _op(name, KeyClass.MISSING, [(None, _tensor(name, golden))])
        measured = target.shape == golden.shape
        return _op(name, KeyClass.IDENTITY, [(_tensor(name, target, measured), _tensor(name, golden, measured))])

    def _of_golden(self, name: str, key: Key, mapped: Mapped | None, sources: Sequence[Key], key_map: KeyMap) -> OpPair:
        if mapped is None:
            if line := key_map.added_by(name):
                return _op(name, KeyClass.INITIALISED, [(None, _skipped(name, key, f"initialised: {line.place}"))])
            return _op(name, KeyClass.MISSING, [(None, _tensor(name, key)), *self._replicas(name, [], [key])])
        tensors = self._compared(name, mapped.key, name, key)
        return _op(name, _classed(name, mapped.recipe), tensors + self._replicas(name, sources, [key]))

    def _compared(self, name: str, target: Key, golden_name: str, golden: Key) -> list[TensorPair]:
        if target.dtype != golden.dtype:
            target, golden = _typed(target, golden), _typed(golden, target)
        measured = not self.keys_only and target.shape == golden.shape
        tensors: list[TensorPair] = [(_tensor(name, target, measured), _tensor(golden_name, golden, measured))]
        is_cast = target.dtype != golden.dtype and not dtypes.is_quantised(target.dtype)
        if measured and target.view and golden.view and is_cast:
            tensors += rounding_checks(name, target.view, golden.view)
        return tensors

    def _of_target(self, name: str, key: Key, key_map: KeyMap, used: set[str]) -> OpPair:
        if line := key_map.removed_by(name):
            return _op(name, KeyClass.REMOVED, [(_skipped(name, key, f"removed: {line.place}"), None)])
        if key_map.parameter(name) in used:
            why = f"the golden does not keep this state of the parameter {key_map.parameter(name)}"
            return _op(name, KeyClass.STATE, [(_skipped(name, key, why), None)])
        return _op(name, KeyClass.UNEXPECTED, [(_tensor(name, key), None), *self._replicas(name, [key], [])])

    def _replicas(self, name: str, targets: Sequence[Key], goldens: Sequence[Key]) -> list[TensorPair]:
        if self.keys_only or not [key for key in (*targets, *goldens) if key.replicas]:
            return []
        sides = (Side.TARGET, targets), (Side.GOLDEN, goldens)
        return [check for side, keys in sides for key in keys for check in replica_checks(name, side, key)]


def blanked(name: str) -> str:
    """The key with * for each run of digits."""
    return _DIGITS.sub("*", name)


def _classed(name: str, recipe: Recipe | None) -> KeyClass:
    if recipe is None:
        return KeyClass.IDENTITY
    source, portion = recipe.pieces[0]
    if len(recipe.pieces) > 1 or (source != name and blanked(source) != blanked(name)):
        return KeyClass.STRUCTURAL
    return KeyClass.TRANSFORM if outline(portion).steps else KeyClass.IDENTITY if source == name else KeyClass.RENAME


def _op(name: str, how: KeyClass, tensors: Sequence[TensorPair]) -> OpPair:
    op = Op(name, name, (), how)
    return OpPair(op if tensors[0][0] else None, op if tensors[0][1] else None, tensors)


def _tensor(name: str, key: Key, measured: bool = False) -> Tensor:
    view = key.view if measured else None
    return Tensor(key.origin or name, "", Role.PARAMETER, key.dtype, key.shape, view, damage=key.damage)


def _skipped(name: str, key: Key, why: str) -> Tensor:
    return Tensor(key.origin or name, "", Role.PARAMETER, key.dtype, key.shape, skip=why)


def _typed(key: Key, partner: Key) -> Key:
    """Where a file cannot tell a narrow float from an integer, the partner says which it is."""
    if key.untyped and key.view and partner.dtype in dtypes.NAMES and disguises(key.dtype, partner.dtype):
        return key._replace(dtype=partner.dtype, view=reinterpret(key.view, partner.dtype))
    return key


def _piece_rows(name: str, recipe: Recipe) -> list[Mapping[str, Any]]:
    return [
        {**_columns(portion), "name": name, "position": position, "source": source}
        for position, (source, portion) in enumerate(recipe.pieces, 1)
    ]


@lru_cache(maxsize=4096)
def _columns(portion: Portion) -> dict[str, Any]:
    return outline(portion)._asdict()


def _contradictions(used: Sequence[str], key_map: KeyMap) -> Iterator[str]:
    for name in used:
        if line := key_map.removed_by(name):
            yield (
                f"{line.place} removes {name}, which also feeds a key of the golden. "
                "Paddle would leave that key unfilled. Delete the line, or declare that key with `_ -> key`."
            )
