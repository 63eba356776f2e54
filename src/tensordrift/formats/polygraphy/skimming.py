"""Parsing a Polygraphy file without its arrays, which are nearly all of it. They stay in the file as strings."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.files import RandomAccess, too_deep
from tensordrift.tensors.regions import FileRegion

_PAYLOADS = ("array", "tensor")  # the keys whose strings hold whole files

_OPENING = re.compile(rb'"(?:array|tensor)"\s{0,8}:\s{0,8}"')
_CHARACTERS = re.compile(rb'(?:[^"\\]+|\\.)*+', re.DOTALL)
_BLOCK = 1 << 16
_OVERLAP = 32  # more than an opening, so that none is missed between blocks


@dataclass(frozen=True)
class Text:
    """A JSON string, as it is spelled between its quotes."""

    spelling: FileRegion
    escaped: bool


def skim(path: str) -> Any:
    """The document, with a Text in place of each payload."""
    texts: list[Text] = []

    def restore(fields: dict[str, Any]) -> dict[str, Any]:
        for key in _PAYLOADS:
            if isinstance(found := fields.get(key), str):
                fields[key] = texts[int(found)]
        return fields

    with RandomAccess(path) as file:
        if not json.detect_encoding(file.read(0, 4)).startswith("utf-8"):
            raise UnreadableError(f"{path}: the text is not UTF-8, as Polygraphy writes it. Save the file as UTF-8.")
        skeleton = _skeleton(file, path, texts)
    try:
        return json.loads(skeleton, object_hook=restore)
    except RecursionError as error:
        raise too_deep(path) from error
    except (ValueError, IndexError) as error:
        closes = skeleton.count(b"}") >= skeleton.count(b"{") > 0 and skeleton.rstrip()[-1:] in b"}]"
        cause = f"damaged ({getattr(error, 'msg', error)!s:.80})" if closes else "cut short"
        raise UnreadableError(f"{path}: the JSON is {cause}. Save or copy the results again.") from error


def _skeleton(file: RandomAccess, path: str, texts: list[Text]) -> bytes:
    """The file with each payload's number in its place."""
    pieces, at = [], 0
    while block := file.read(at, _BLOCK):
        opening = _OPENING.search(block)
        kept = opening.end() if opening else len(block) - _OVERLAP * (len(block) == _BLOCK)
        pieces.append(block[:kept])
        at += kept
        if opening:
            end, escaped = _end_of_string(file, at)
            pieces.append(b"%d" % len(texts))
            texts.append(Text(FileRegion(path, at, end - at), escaped))
            at = end
    return b"".join(pieces)


def _end_of_string(file: RandomAccess, at: int) -> tuple[int, bool]:
    """Where its closing quote is, or else the end of the file; and whether it has escapes."""
    escaped = False
    while True:
        block = file.read(at, _BLOCK)
        length = len(block) if (quote := block.find(b'"')) < 0 else quote
        if block.find(b"\\", 0, length) >= 0 and (characters := _CHARACTERS.match(block)):
            length, escaped = characters.end(), True
        at += length
        if not length or block[length : length + 1] == b'"':
            return at, escaped
