"""Long lists of keys, made short: grouped by pattern, folded where that is true, and capped."""

import re
from collections import defaultdict
from collections.abc import Sequence

from tensordrift.formats.folders import natural
from tensordrift.reports.console import counted

_MOST_KEYS, _MOST_GROUPS, _OF_GROUP = 50, 50, 3
_NUMBERED_SEGMENT = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_DIGITS = re.compile("([0-9]+)")


def grouped(keys: Sequence[str]) -> list[str]:
    """A few keys are listed. Of many, each pattern gets its count and its first keys, the largest group first."""
    if len(keys) <= _MOST_KEYS:
        return sorted(keys, key=natural)
    groups = defaultdict(list)
    for key in keys:
        groups[_NUMBERED_SEGMENT.sub("*", key)].append(key)
    ranked = sorted(groups.items(), key=lambda group: (-len(group[1]), min(group[1])))
    lines = []
    for pattern, members in ranked[:_MOST_GROUPS]:
        first = sorted(members, key=_short_first)[:_OF_GROUP]
        if len(members) <= _OF_GROUP:
            lines += first
        else:
            lines += [f"{pattern}  ({len(members):,} keys)", *indented(capped(first, len(members)))]
    if rest := ranked[_MOST_GROUPS:]:
        lines.append(f"and {sum(len(members) for _, members in rest):,} more, in {counted(len(rest), 'group')}")
    return lines


def folded(keys: Sequence[str]) -> str | None:
    """Such as `experts.{0..255}.w`, but only if that spells exactly these keys in this order."""
    parts = [_DIGITS.split(key) for key in keys]
    if len({len(each) for each in parts}) > 1:
        return None
    varying = [at for at, texts in enumerate(zip(*parts, strict=True)) if len(set(texts)) > 1]
    if len(varying) != 1 or varying[0] % 2 == 0 or len(parts[0][varying[0]]) > 18:
        return None
    [at], model = varying, parts[0]
    first, last = int(model[at]), int(model[at]) + len(keys) - 1
    if [each[at] for each in parts] != list(map(str, range(first, last + 1))):
        return None
    return "".join([*model[:at], f"{{{first}..{last}}}", *model[at + 1 :]])


def capped(shown: Sequence[str], total: int) -> list[str]:
    return [*shown, f"and {total - len(shown):,} more"] if total > len(shown) else list(shown)


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _short_first(key: str) -> tuple[int, str]:
    """Among the keys of one pattern this puts the lowest numbers first, and is far quicker than `natural`."""
    return len(key), key
