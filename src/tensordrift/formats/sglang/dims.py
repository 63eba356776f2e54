"""The `dims` of a dumped value, such as `b s[cp:zigzag,sp] h # tp:replicated`, as cuts.

The functions raise ValueError where the text is not understood, or does not fit the tensor.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.placements import Cut, Partial, Shard

AXES = ("tp", "cp", "ep", "sp", "dp", "etp", "edp", "attn_tp", "attn_cp", "attn_dp", "moe_ep", "moe_tp", "moe_dp")

_WORD = re.compile(r"(1|[A-Za-z_]\w*|\(\w+(?:\*\w+)+\))(?:\[([^\[\]]+)\])?")
_QUALIFIERS = {"partial", "zigzag", "natural", "sharded"}
_TOKENS, _BATCH = "t", "b"
_LONGEST = 1000
MOST_RANKS = 1 << 16


class _Modifier(NamedTuple):
    dim: int
    axis: str
    qualifiers: frozenset[str]


class _Dims(NamedTuple):
    names: tuple[str, ...]
    modifiers: tuple[_Modifier, ...]  # the first cuts the whole


def cuts_of(dims: str, shape: Shape, meta: Mapping[str, Any], lengths: Sequence[int] = ()) -> tuple[Cut, ...]:
    """`lengths` are those of the whole sequences that are packed along `t`, where they are known."""
    names, modifiers = _parse(dims)
    if len(names) != len(shape):
        raise ValueError(f"it names {len(names)} axes, and the shape is {list(shape)}")
    places = _places(meta)
    active = [modifier for modifier in modifiers if modifier.axis in places]
    if math.prod(places[modifier.axis][0] for modifier in active) > MOST_RANKS:
        raise ValueError(f"it is spread over more than {MOST_RANKS:,} ranks")
    cuts = []
    for dim, axis, qualifiers in active:
        size, coordinate = places[axis]
        if "partial" in qualifiers:
            cuts.append(Cut(axis, Partial(), size, coordinate))
            continue
        zigzag, sections = "zigzag" in qualifiers, tuple[int, ...]()
        if zigzag and names[dim] == _TOKENS and shape[dim] and len(lengths) > 1:
            cutting = [m.axis for m in active if m.dim == dim and "partial" not in m.qualifiers]
            sections = _sections(lengths, shape[dim] * math.prod(places[a][0] for a in cutting[cutting.index(axis) :]))
        cuts.append(Cut(axis, Shard(dim, sections=sections, zigzag=zigzag), size, coordinate))
    return tuple(cuts)


@lru_cache(maxsize=256)  # a dump has many files of few annotations
def _parse(dims: str) -> _Dims:
    if len(dims) > _LONGEST:
        raise ValueError(f"it has over {_LONGEST} characters")
    shape, _, remarks = dims.partition("#")
    names, modifiers = list[str](), list[_Modifier]()
    for dim, word in enumerate(re.sub(r"\s*([,:+*])\s*", r"\1", shape).split()):
        if not (found := _WORD.fullmatch(word)):
            raise ValueError(f"{word!r} is not an axis such as h, h[tp] or (a*b)[tp]")
        names.append(found[1])
        modifiers += [_modifier(dim, text) for text in found[2].split(",")] if found[2] else []
    data_axis, replicated = _remarks(remarks)
    axes = [*(modifier.axis for modifier in modifiers), *replicated]
    if len(set(axes)) < len(axes):
        raise ValueError("it places the tensor twice along one axis of ranks")
    # Data-parallel ranks hold different requests, or none. Laid end to end, they are the whole batch.
    batch = next((names.index(name) for name in (_BATCH, _TOKENS) if name in names), None)
    if batch is not None and data_axis not in axes:
        modifiers.insert(0, _Modifier(batch, data_axis, frozenset()))
    return _Dims(tuple(names), tuple(modifiers))


def _modifier(dim: int, text: str) -> _Modifier:
    axis, _, rest = text.partition(":")
    qualifiers = frozenset(filter(None, rest.split("+")))
    if unknown := qualifiers - _QUALIFIERS:
        raise ValueError(f"{min(unknown)!r} is none of {', '.join(sorted(_QUALIFIERS))}")
    return _Modifier(dim, _known(axis), qualifiers)


def _remarks(text: str) -> tuple[str, list[str]]:
    """The axis that counts as data parallel, and those along which ranks hold copies."""
    data_axis, replicated = "dp", []
    for word in text.split():
        if word.startswith("dp:="):
            data_axis = _known(word.removeprefix("dp:="))
        elif word.endswith(":replicated"):
            replicated.append(word.removesuffix(":replicated"))
        else:
            raise ValueError(f"{word!r} is neither dp:=AXIS nor AXIS:replicated")
    return data_axis, replicated


def _known(axis: str) -> str:
    if axis not in AXES:
        raise ValueError(f"{axis!r} is none of {', '.join(AXES)}")
    return axis


def _places(meta: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The size of each axis that has several ranks, and this rank's coordinate on it."""
    places = {}
    for info in meta, meta.get("megatron_parallel_info"), meta.get("sglang_parallel_info"):
        if isinstance(info, dict) and not any(str(key).endswith("_error") for key in info):
            for axis in AXES:
                size, coordinate = info.get(f"{axis}_size"), info.get(f"{axis}_rank")
                if type(size) is int and type(coordinate) is int and size > 1:
                    places[axis] = size, coordinate
    if any(size > MOST_RANKS for size, _ in places.values()):
        raise ValueError(f"a parallel group has more than {MOST_RANKS:,} ranks")
    if any(not 0 <= coordinate < size for size, coordinate in places.values()):
        raise ValueError("the rank's place in its parallel groups is damaged")
    return places


def _sections(lengths: Sequence[int], tokens: int) -> tuple[int, ...]:
    if sum(lengths) != tokens:
        raise ValueError(f"the ranks hold {tokens:,} tokens, and the sequences dumped beside it have {sum(lengths):,}")
    unit = math.gcd(*lengths)
    return tuple(length // unit for length in lengths)
