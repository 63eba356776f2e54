"""Modules whose recorded settings differ. Rounding may hide the effect in this dump, and not in another."""

from collections.abc import Iterator, Sequence

from tensordrift.pairing.traces import OpPair


def differing_attributes(pairs: Sequence[OpPair]) -> Iterator[str]:
    """Yield a note on the first such module. Whole numbers are left out: they are sizes, which shards change."""
    for target, golden, _ in pairs:
        if target and golden and target.attributes and golden.attributes:
            for name, ours in target.attributes.items():
                theirs = golden.attributes.get(name, ours)
                if isinstance(ours, float | str) and name != "class" and repr(ours) != repr(theirs) and ours != theirs:
                    yield f"{target.name} has {name} = {ours!r}, and its golden {theirs!r}."
                    return
