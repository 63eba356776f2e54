"""Expanding the macros of statements, until every name is a plain one."""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import product, starmap

from tensordrift.pairing.aoa.statements import NOTHING, Flaw, Name, Statement

MOST_NAMES = 2_000_000

_OFFSET, _LAYER, _EXPERT = "$LAYER_ID_OFFSET", "$LAYER_ID", "$EXPERT_ID"
_PLACEHOLDER = re.compile(r"(\$LAYER_ID_OFFSET|\$LAYER_ID|\$EXPERT_ID)")


class _Keys:
    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys

    def matching(self, pieces: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
        """The keys that are these texts with a number between each two, and their numbers."""
        pattern, at = re.compile("([0-9]{1,18})".join(map(re.escape, pieces))), bisect_left(self._sorted, pieces[0])
        for key in self._sorted[at : bisect_left(self._sorted, pieces[0] + ":", at)]:  # ":" comes after "9"
            if key.endswith(pieces[-1]) and (found := pattern.fullmatch(key)):
                yield key, list(map(int, found.groups()))

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._keys)


class Expansion:
    """Statements of plain names, in the order in which they run. In reverse they are turned around as well."""

    def __init__(self, sources: Collection[str], destinations: Collection[str], reverse: bool) -> None:
        self._sources, self._destinations, self._reverse = _Keys(sources), _Keys(destinations), reverse
        self._names = 0
        self.notes: list[str] = []

    def of(self, statements: Sequence[Statement]) -> list[Statement]:
        turned = [statement.backwards() for statement in statements] if self._reverse else statements
        expanded: list[Statement] = []
        for statement in turned:
            has_lists = any(name.numbers or "*" in name.text for name in (*statement.left, *statement.right))
            expanded += map(self._listed, self._repeated(statement)) if has_lists else self._repeated(statement)
        return expanded[::-1] if self._reverse else expanded

    def _repeated(self, statement: Statement) -> Iterator[Statement]:
        """Once for every combination of the numbers that the probe finds in the sources."""
        names = (*statement.left, *statement.right)
        holders = [name for name in names if _PLACEHOLDER.search(name.text)]
        if not holders:
            yield statement
            return
        probe = next((name for name in holders if _OFFSET in name.text), holders[0])
        numbers = self._numbers(probe, statement)
        self._count(math.prod(map(len, numbers.values())) * len(names), statement)
        shift = 1 if self._reverse else -1
        if min(numbers.get(_OFFSET, ()), default=1) + shift < 0:
            raise statement.line.error(Flaw.MACRO, f"{_OFFSET} is 0 in a key, and so would be -1 on the right.")
        shifted = numbers | {_OFFSET: [n + shift for n in numbers[_OFFSET]]} if _OFFSET in numbers else numbers
        for left, right in zip(_filled(statement.left, numbers), _filled(statement.right, shifted), strict=True):
            yield Statement(left, right, statement.options, statement.line)

    def _numbers(self, probe: Name, statement: Statement) -> dict[str, list[int]]:
        pieces = _PLACEHOLDER.split(probe.text)
        placeholders = [placeholder for placeholder in (_OFFSET, _EXPERT, _LAYER) if placeholder in pieces[1::2]]
        for name in (*statement.left, *statement.right):
            if set(_PLACEHOLDER.findall(name.text)) != set(placeholders):
                cause = f"every name must hold {' and '.join(placeholders)} and no other, as {probe.text} does"
                raise statement.line.error(Flaw.MACRO, f"{cause}; {name.text} does not.")
        seen: dict[str, set[int]] = {placeholder: set() for placeholder in placeholders}
        blind = probe.transposed and _OFFSET in placeholders  # as in Paddle, where the file is meant to run
        for _, numbers in () if blind else self._sources.matching(pieces[::2]):
            for placeholder, number in zip(pieces[1::2], numbers, strict=True):
                seen[placeholder].add(number)
        if not seen[placeholders[0]]:
            why = f"{_OFFSET} finds no name that has ^T" if blind else f"no key of the target fits {probe.text}"
            self.notes.append(f"{statement.line.place} matches nothing: {why}.")
        return {placeholder: sorted(numbers) for placeholder, numbers in seen.items()}

    def _listed(self, statement: Statement) -> Statement:
        """With each range and each `*` as the list that it stands for."""
        left = tuple(each for name in statement.left for each in self._list(name, "target", statement))
        right = tuple(each for name in statement.right for each in self._list(name, "golden", statement))
        if len(left) + len(right) > 2 and NOTHING in (left[0].text, right[0].text):
            raise statement.line.error(Flaw.ATTRIBUTE, "_ goes with one name, and * gives several. Write a line each.")
        return statement._replace(left=left, right=right)

    def _list(self, name: Name, side: str, statement: Statement) -> Iterator[Name]:
        if name.numbers:
            self._count(len(name.numbers), statement)
            for number in name.numbers:
                yield from self._list(Name(f"{name.text}_{number}"), side, statement)
        elif "*" in name.text:
            if name.text.count("*") > 1 or name.transposed:
                raise statement.line.error(Flaw.MACRO, f"{name.text}: a name may hold one *, and then no ^T.")
            keys = self._sources if side == "target" else self._destinations
            found = sorted((numbers, key) for key, numbers in keys.matching(name.text.split("*")))
            if not found:
                raise statement.line.error(Flaw.MACRO, f"no key of the {side} fits {name.text}; * stands for digits.")
            self._count(len(found), statement)
            yield from (Name(key) for _, key in found)
        else:
            yield name

    def _count(self, names: int, statement: Statement) -> None:
        self._names += names
        if self._names > MOST_NAMES:
            raise statement.line.error(Flaw.MACRO, f"the file expands to over {MOST_NAMES:,} names. Narrow the macro.")


def _filled(names: Sequence[Name], numbers: dict[str, list[int]]) -> Iterator[tuple[Name, ...]]:
    """The names, for each combination of the placeholders' numbers."""

    def variants(name: Name) -> list[Name]:
        template = _PLACEHOLDER.sub(lambda found: f"{{{list(numbers).index(found[0])}}}", name.text)
        texts = starmap(template.format, product(*numbers.values()))
        return [Name(text, name.transposed, name.numbers) for text in texts]

    return zip(*map(variants, names), strict=True)
