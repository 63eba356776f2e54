"""Telling the user what mapping to write, when few keys pair by name. A hint is only ever shown."""

import json
from collections import Counter
from collections.abc import Collection
from itertools import product

_DEEPEST, _TRIED, _MOST_IGNORED = 3, 8, 6


def mapping_hint(target: Collection[str], golden: Collection[str]) -> list[str]:
    """Return a note, if most keys of either side have no partner."""
    paired = len({*target} & {*golden})
    if 2 * paired >= max(len(target), len(golden)):
        return []
    ours, theirs = _by_prefix(target), _by_prefix(golden)
    old, new = max(product(ours, theirs), key=lambda pair: len(ours[pair[0]] & theirs[pair[1]]))
    if old == new or 2 * len(ours[old] & theirs[new]) <= min(len(target), len(golden)):
        is_lost = 2 * paired > min(len(target), len(golden))  # the names agree, and one side has few keys
        return [] if is_lost else ["Few keys pair by name. Give --mapping a file, or auto to pair them by value."]
    rename = f"rename: {{target: {json.dumps(f'{old}*')}, golden: {json.dumps(f'{new}*')}}}"
    others = dict.fromkeys([*_beside(target, old), *_beside(golden, new)])
    ignore = f", and `ignore: {json.dumps([*others])}`" if 0 < len(others) <= _MOST_IGNORED else ""
    return [f"The names differ by a prefix. Give --mapping a YAML file with `{rename}`{ignore}."]


def _by_prefix(names: Collection[str]) -> dict[str, set[str]]:
    """Return the rest of the names under each of the commonest prefixes, the shortest first."""
    prefixes = Counter(prefix for name in names for prefix in _prefixes(name))
    chosen = sorted((prefix for prefix, _ in prefixes.most_common(_TRIED)), key=len)
    return {prefix: {name[len(prefix) :] for name in names if name.startswith(prefix)} for prefix in chosen}


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")[:-1][:_DEEPEST]
    return ["".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts) + 1)]


def _beside(names: Collection[str], prefix: str) -> list[str]:
    """Return a pattern for each key outside the prefix, which is the same for the keys of one group."""
    outside = (name for name in names if not name.startswith(prefix))
    return [next((f"{own}*" for own in _prefixes(name) if not prefix.startswith(own)), name) for name in outside]
