"""Layer numbers that the two sides count differently, as in `{n+1}` or `{6n+2}`."""

import re
from collections.abc import Mapping

from tensordrift import patterns

_COUNTED = re.compile(r"\{([1-9]\d{0,8})?([A-Za-z][A-Za-z0-9_]*)([+-]\d{1,9})?\}")
_NUMBER = re.compile(r"[0-9]{1,18}")
_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")


def plain(pattern: str) -> str:
    """Return the pattern with `{n}` for `{6n+2}`."""
    return _COUNTED.sub(r"{\2}", pattern)


def is_literal(pattern: str) -> bool:
    return patterns.is_literal(plain(pattern))


def spelled(stride: int, offset: int) -> str:
    return f"{{{stride if stride > 1 else ''}n{f'{offset:+}' if offset else ''}}}"


def solved(pattern: str, found: Mapping[str, str]) -> dict[str, str] | None:
    """Return what each word stands for, from the text that the plain pattern captured; None if no number does."""
    words = dict(found)
    for stride, word, offset in (each for each in _COUNTED.findall(pattern) if each[0] or each[2]):
        if not _NUMBER.fullmatch(found[word]):
            return None
        number, rest = divmod(int(found[word]) - int(offset or 0), int(stride or 1))
        if rest or number < 0:
            return None
        words[word] = str(number)
    return words


def filled(pattern: str, words: Mapping[str, str]) -> str:
    """Return the name that the pattern gives for these words."""

    def counted(token: re.Match[str]) -> str:
        stride, word, offset = token.groups()
        if not ((stride or offset) and _NUMBER.fullmatch(words[word])):
            return token[0]
        return str(int(stride or 1) * int(words[word]) + int(offset or 0))

    return patterns.fill(_COUNTED.sub(counted, pattern), words)


def without_zeros(name: str) -> str:
    """Return `layer_3` for `layer_003`."""
    return _ZEROS.sub("", name)
