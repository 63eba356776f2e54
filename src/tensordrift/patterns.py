"""Patterns over names: `*` is any text, and `{word}` captures text with no dot or slash in it."""

import re
from collections.abc import Iterable, Mapping
from functools import cache

_CAPTURE = re.compile(r"\{([A-Za-z_]\w*)\}")
_TOKEN = re.compile(r"(\*+|\{[A-Za-z_]\w*\})")


@cache
def whole_name(pattern: str) -> re.Pattern[str]:
    """To be used with `fullmatch`."""
    return re.compile(_expression(pattern), re.DOTALL)


@cache
def whole_parts(pattern: str) -> re.Pattern[str]:
    """Finds the pattern anywhere between dots or slashes, so that `layer1` is never found in `layer10`."""
    return re.compile(rf"(?<![^./]){_expression(pattern)}(?![^./])", re.DOTALL)


def matches(pattern: str, name: str) -> bool:
    return whole_name(pattern).fullmatch(name) is not None


def matches_any(patterns: Iterable[str], name: str) -> bool:
    """In any letter case."""
    return any(matches(pattern.lower(), name.lower()) for pattern in patterns)


def captures(pattern: str) -> set[str]:
    return set(_CAPTURE.findall(pattern))


def is_literal(pattern: str) -> bool:
    return not _TOKEN.search(pattern)


def stars(pattern: str) -> int:
    return sum(token.startswith("*") for token in _TOKEN.findall(pattern))


def fill(template: str, found: Mapping[str, str]) -> str:
    """A pattern with what another one matched put in. The k-th `*` takes the text of the other's k-th."""
    numbers = iter(range(len(template)))
    return _TOKEN.sub(lambda token: found[f"_{next(numbers)}_" if token[0][0] == "*" else token[0][1:-1]], template)


def _expression(pattern: str) -> str:
    parts, seen, numbers = [], set(), iter(range(len(pattern)))
    for index, token in enumerate(_TOKEN.split(pattern)):
        if index % 2 == 0:
            parts.append(re.escape(token))
        elif token.startswith("*"):
            parts.append(f"(?P<_{next(numbers)}_>.*?)")
        else:
            parts.append(f"(?P={token[1:-1]})" if token in seen else f"(?P<{token[1:-1]}>[^./]+)")
            seen.add(token)
    return "".join(parts)
