"""Patterns over names: `*` is any text, and `{word}` captures text with no dot or slash in it."""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from tensordrift.errors import InputError

MAX_LENGTH = 4096
MAX_CHOICES = 3  # wildcards that may end in several places: each multiplies the time that a name takes

_WORD = r"[A-Za-z][A-Za-z0-9_]*"
_CAPTURE = re.compile(rf"\{{({_WORD})\}}")
_TOKEN = re.compile(rf"(\*+|\{{{_WORD}\}})")
_OPEN_ENDED = re.compile(rf"\{{{_WORD}\}}(?=[^./*{{]*[*{{])")  # another wildcard follows, with no dot or slash between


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
    """A `*` commits to the first place where what follows it fits, unless that could lose a match."""
    first, *pieces = re.split(r"\*+", pattern)
    seen: set[str] = set()
    expression, choices = _piece(first, seen), len(_OPEN_ENDED.findall(pattern))
    for number, piece in enumerate(pieces):
        more = f"(?P<_{number}_>.*?){_piece(piece, seen)}"
        if later := "*".join(["", *pieces[number + 1 :]]):
            ends_surely = not captures(piece) or re.search("[./]", _CAPTURE.split(piece)[-1])
            if ends_surely and not captures(piece) & captures(later):
                more = f"(?>{more})"
            else:
                choices += 1
        expression += more
    if len(pattern) > MAX_LENGTH:
        raise InputError(f"The pattern {pattern!r:.200} has over {MAX_LENGTH:,} characters. Shorten it with a *.")
    if choices > MAX_CHOICES:
        raise InputError(
            f"The pattern {pattern!r:.200} could match a name in too many ways: {MAX_CHOICES} wildcards may have "
            "no sure end. Let a dot or a slash follow each {word}."
        )
    return expression


def _piece(piece: str, seen: set[str]) -> str:
    """Of a pattern's text between two stars."""
    parts = _CAPTURE.split(piece)
    for index, part in enumerate(parts):
        if index % 2:
            parts[index] = f"(?P={part})" if part in seen else f"(?P<{part}>[^./]+)"
            seen.add(part)
        else:
            parts[index] = re.escape(part)
    return "".join(parts)
