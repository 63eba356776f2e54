"""Finding an op in the catalogue: by its exact name, and failing that by the whole words in its name."""

import re
from functools import lru_cache

from tensordrift import patterns
from tensordrift.ops.catalogue import CATALOGUE
from tensordrift.ops.spec import OpSpec, Trait

BUILTIN = "builtin"  # in a list of `rules.ops`, the ops that the catalogue knows

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_MOST_JOINED = 6  # words: "conv2dtranspose" is four
_BY_NAME = {name.lower(): spec for spec in CATALOGUE for name in spec.names.split()}
_BY_CLASS = {name: spec for spec in CATALOGUE for name in spec.classes.split()}
_FAMILIES = frozenset(spec.family for spec in CATALOGUE)


@lru_cache(maxsize=4096)
def specs(op_type: str | None) -> tuple[OpSpec, ...]:
    """Return the entry that has the type's exact name, or else all whose words it holds: a fused op has several."""
    if spec := named(op_type):
        return (spec,)
    # Letter case also splits ReLU and MatMul, so neighbouring words are tried together.
    words = [word.lower() for word in _WORD.findall(op_type or "")]
    ending_at = [
        {"".join(words[start:end]) for start in range(max(end - _MOST_JOINED, 0), end)} for end in range(len(words) + 1)
    ]
    anywhere, last = set().union(*ending_at), ending_at[-1]
    return tuple(spec for spec in CATALOGUE if anywhere & {*spec.words.split()} or last & {*spec.last_words.split()})


@lru_cache(maxsize=4096)
def named(op_type: str | None) -> OpSpec | None:
    """Return the entry that has the type's exact name, with or without its namespace and its outer underscores."""
    whole = (op_type or "").lower()
    bare = whole.rpartition(".")[2]
    return _BY_CLASS.get(op_type or "") or _BY_NAME.get(whole) or _BY_NAME.get(bare) or _BY_NAME.get(bare.strip("_"))


def is_a(op_type: str | None, *kinds: str | Trait) -> bool:
    """Return whether the op is of any of these families, or has any of these traits."""
    assert all(isinstance(kind, Trait) or kind in _FAMILIES for kind in kinds), f"no such family: {kinds}"
    return any(
        kind in spec.traits if isinstance(kind, Trait) else kind == spec.family
        for spec in specs(op_type)
        for kind in kinds
    )


def is_listed(op_type: str | None, trait: Trait, listed: tuple[str, ...]) -> bool:
    """Return whether a list of `rules.ops` gives the op the trait: by a pattern, or by BUILTIN and the catalogue."""
    own = [pattern for pattern in listed if pattern != BUILTIN]
    return (BUILTIN in listed and is_a(op_type, trait)) or patterns.matches_any(own, op_type or "")


def family_of(formula: str | None) -> str | None:
    """Return the family of a formula that multiplies matrices, from its name in `tensors.formula`."""
    last = (formula or "").rpartition(" ")[2]
    return {"linear": "product", "matmul": "product", "convolution": "convolution", "attention": "attention"}.get(last)


def is_api(op_type: str | None) -> bool:
    """Return whether the type is a function's, such as Torch.addmm, and not a module's class."""
    return "." in (op_type or "")
