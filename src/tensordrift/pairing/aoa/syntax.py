"""Reading an AOA file: a statement a line. Blank lines and `#` comments are ours; Paddle has neither."""

import re
from typing import Any

from tensordrift.errors import InputError
from tensordrift.files import read_text
from tensordrift.pairing.aoa.statements import NOTHING, Flaw, Line, Name, Options, Statement

FUSED = ("fused_qkv", "fused_qkv_old", "fused_ffn")
_CASTS = ("float16", "bfloat16", "float32")
_NUMBERS = ("axis", "num_heads", "num_key_value_groups")
_TEXTS = ("permute", "dtype", "src_dtype", "dst_dtype")

_WORD, _INT = r"[^\W\d][\w.*$]*", r"[0-9]{1,18}"
_TOKEN = re.compile(rf"""\s*(?:(#.*)|({_WORD}|[0-9]+|"[^"]*"|'[^']*'|->|\^T|[,=:\[\]])|(\S))""")
# An item's tokens are joined by single spaces.
_NAME = re.compile(rf"({_WORD})(?: (\^T)| \[ ({_INT}) : ({_INT}) \])?")
_OPTION = re.compile(rf"""({_WORD}) = (?:({_INT})|"([^"]*)"|'([^']*)')""")
_PERMUTATION = re.compile(rf"\s*\[\s*(?:{_INT}\s*(?:,\s*{_INT}\s*)*(?:,\s*)?)?\]\s*")


def load(path: str) -> list[Statement]:
    lines = (Line(path, number, text.strip()) for number, text in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1))
    statements = [_statement(tokens, line) for line in lines if (tokens := _tokens(line))]
    if not statements:
        raise InputError(f"The AOA file {path} holds no statements. Write one a line, such as `a^T -> b`.")
    return statements


def _tokens(line: Line) -> list[str]:
    tokens = []
    for found in _TOKEN.finditer(line.text):
        if found[3]:
            hint = " Numbers have no sign, and a name cannot hold one." if found[3] == "-" else ""
            raise line.error(Flaw.SYNTAX, f"the character {found[3]!r} in column {found.end()} is unknown.{hint}")
        if found[2]:
            tokens.append(found[2])
    return tokens


def _statement(tokens: list[str], line: Line) -> Statement:
    if tokens.count("->") != 1:
        hint = " Leave out the quotes around it." if tokens[0][0] in "\"'" else ""
        raise line.error(Flaw.SYNTAX, f"a statement needs exactly one ->, between its names.{hint}")
    arrow = tokens.index("->")
    left, rest = _items(tokens[:arrow]), _items(tokens[arrow + 1 :])
    count = next((at for at, item in enumerate(rest) if " =" in item or item in FUSED), len(rest))
    sides = tuple(_name(item, line) for item in left), tuple(_name(item, line) for item in rest[:count] or [""])
    if any(name.transposed for name in sides[1]):
        raise line.error(Flaw.SYNTAX, "^T may stand on the left only.")
    statement = Statement(*sides, _options(rest[count:], line), line)
    if any(name.text == NOTHING for side in sides for name in side):
        _check_add_or_remove(statement)
    return statement


def _items(tokens: list[str]) -> list[str]:
    items: list[list[str]] = [[]]
    for token in tokens:
        if token == ",":
            items.append([])
        else:
            items[-1].append(token)
    return [" ".join(item) for item in items]


def _name(item: str, line: Line) -> Name:
    if not item:
        raise line.error(Flaw.SYNTAX, "a name is absent. Write _ for none, as in `old -> _`.")
    found = _NAME.fullmatch(item)
    if not found or found[1] in (*FUSED, *_NUMBERS, *_TEXTS):
        forms = "name, name^T or name[start:stop]; a name begins with a letter or _, and is no option's word"
        raise line.error(Flaw.SYNTAX, f"`{item}` is not a name. Write {forms}.")
    numbers = range(int(found[3]), int(found[4])) if found[3] else None
    if numbers is not None and not numbers:
        raise line.error(Flaw.SYNTAX, f"the range of {found[1]} is empty. Its stop must be above its start.")
    return Name(found[1], bool(found[2]), numbers)


def _options(items: list[str], line: Line) -> Options:
    given: dict[str, Any] = {}
    for item in items:
        word, value = ("fused", item) if item in FUSED else _option(item, line)
        if word in given:
            raise line.error(Flaw.ATTRIBUTE, f"`{item}` follows another option of its kind. Keep one.")
        given[word] = value
    if cause := _misfit(given):
        raise line.error(Flaw.ATTRIBUTE, cause)
    return Options(**{"dtype" if word == "dst_dtype" else word: value for word, value in given.items()})


def _option(item: str, line: Line) -> tuple[str, Any]:
    found = _OPTION.fullmatch(item)
    if not found:
        raise line.error(Flaw.SYNTAX, f'`{item}` is not an option. Write word=1 or word="text", after all names.')
    word, number, text = found[1], found[2], found[3] or found[4] or ""
    if word not in (*_NUMBERS, *_TEXTS):
        raise line.error(Flaw.ATTRIBUTE, f"{word} is unknown. The options are {', '.join(_NUMBERS + _TEXTS + FUSED)}.")
    if word in _NUMBERS:
        if number is None:
            raise line.error(Flaw.ATTRIBUTE, f"{word} takes a number, without quotes.")
        return word, int(number)
    if word == "permute":
        if not _PERMUTATION.fullmatch(text):
            raise line.error(Flaw.ATTRIBUTE, 'permute takes a list of axes in quotes, such as "[1, 0]".')
        axes = tuple(map(int, re.findall(_INT, text)))
        if sorted(axes) != list(range(len(axes))):
            raise line.error(Flaw.SHAPE, f"{list(axes)} is not an order of the axes 0 to {len(axes) - 1}.")
        return word, axes
    if text not in _CASTS:
        raise line.error(Flaw.ATTRIBUTE, f"{word} cannot be {number or text!r}. Use one of: {', '.join(_CASTS)}.")
    return word, text


def _misfit(given: dict[str, Any]) -> str | None:
    """Why these options cannot stand together, whatever the names."""
    operations = [word for word in given if word in (*_TEXTS, "fused")]
    if operations not in ([], ["permute"], ["dtype"], ["src_dtype", "dst_dtype"], ["fused"]):
        return "a statement does one thing: permute=, dtype=, src_dtype= and then dst_dtype=, or a fused layout."
    heads, groups = given.get("num_heads"), given.get("num_key_value_groups")
    if not given.get("fused", "").startswith("fused_qkv"):
        return None if heads is groups is None else "the numbers of heads go with fused_qkv or fused_qkv_old only."
    if not (heads and groups):
        return f"{given['fused']} needs num_heads= and num_key_value_groups=, both above 0."
    return f"num_key_value_groups={groups} does not divide num_heads={heads}." if heads % groups else None


def _check_add_or_remove(statement: Statement) -> None:
    names = (*statement.left, *statement.right)
    plain = len(names) == 2 and all(name == Name(name.text) for name in names) and statement.options == Options()
    if not plain or statement.left == statement.right:
        raise statement.line.error(Flaw.ATTRIBUTE, "_ goes with one plain name and no options: `a -> _` or `_ -> a`.")
