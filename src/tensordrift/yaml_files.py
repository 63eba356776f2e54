"""Users' YAML files, read into validated models, with errors that name the key and the remedy."""

import difflib
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from tensordrift.errors import InputError
from tensordrift.files import StrPath, read_text

MAX_BYTES = 64 << 20
MAX_VALUES = 2_000_000  # with aliases expanded; a mapping of 100,000 tensors has a tenth of this
MAX_DEPTH = 64
_CHARACTERS_A_VALUE = 256  # a long text counts as several
_ODD_SPACE = re.compile("(?:^-?|:)([\xa0\u3000])")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is several times as fast

Model = TypeVar("Model", bound=BaseModel)


# For a list in a user's file, which may be given as its one item, or left empty.
OneOrMore = BeforeValidator(
    lambda given: [] if given is None else given if isinstance(given, list | tuple) else [given]
)


class Strict(BaseModel):
    """A section of a user's file. An unknown key is an error that names the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, Mapping) else ():
            if key not in known:
                nearest = difflib.get_close_matches(str(key).lower(), known, n=1, cutoff=0)[0]
                raise ValueError(f"unknown key {key!r:.80}. Did you mean {nearest!r}? Known keys: {', '.join(known)}")
        return data


def read_yaml(path: StrPath) -> Any:
    """The one document in a YAML file; None if it is empty."""
    text = read_text(path, MAX_BYTES)
    try:
        _check_events(yaml.parse(text, _Loader), path)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        hint = _yaml_hint(error, "\n".join(text.splitlines()[max(number - 1, 0) : number + 1]))
        raise InputError(f"{path}, line {number + 1}: not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:  # as from `!!int x`
        raise InputError(f"{path}: not valid YAML: {error!s:.200}") from error


def validate(model: type[Model], data: Any, origin: StrPath) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "model_type":
            cause = "expected lines of 'key: value'"
        if first["type"] not in ("value_error", "missing"):
            cause += f", but found {reprlib.repr(first['input'])}"
        if first["type"] == "string_type" and not isinstance(first["input"], list | None):
            cause += ". Put it in quotes."
        raise InputError(": ".join(filter(None, [str(origin), place, cause]))) from error


def _yaml_hint(error: yaml.MarkedYAMLError, lines: str) -> str:
    """`lines` are that of the error and the one before, as a mistake may show only in the next."""
    if odd := re.search("^[^#\n]*?([\xa0\u3000：，])", lines, re.MULTILINE):
        return f" Replace the {unicodedata.name(odd[1]).lower()} here or in the line before with a plain one."
    if "```" in lines:
        return " Remove the ``` lines."
    if "\t" in lines:
        return " Indent with spaces, not tabs."
    if "alias" in f"{error.context} {error.problem}" or re.search(r"[-:,] +\{\w+\}", lines):
        return " Put a pattern that starts with * or { in quotes."
    if "escape" in f"{error.problem}" or "hexdecimal" in f"{error.problem}":
        return " Put text with a backslash in single quotes."
    if "another document" in f"{error.problem}":
        return " Remove the --- line."
    return ""


@dataclass
class _Open:
    """A list or mapping whose end is yet to come."""

    anchor: str | None
    values_before: int
    keys: set[str] | None  # None for a list
    children: int = 0


def _check_events(events: Iterable[yaml.Event], path: StrPath) -> None:
    """Before anything is built: refuse repeated keys, which YAML drops in silence, and growth without bound."""
    enclosing, sizes, values = [_Open(None, 0, None)], dict[str | None, int](), 0
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            ended = enclosing.pop()
            sizes[ended.anchor] = values - ended.values_before
        elif isinstance(event, yaml.NodeEvent):
            _add_child(enclosing[-1], event, path)
            if isinstance(event, yaml.CollectionStartEvent):
                enclosing.append(_Open(event.anchor, values, set() if type(event) is yaml.MappingStartEvent else None))
                sizes[event.anchor] = MAX_VALUES  # for an alias inside what it names
                values += 1
            else:
                if isinstance(event, yaml.ScalarEvent):
                    sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_A_VALUE
                values += sizes.get(event.anchor, 0)
        if values > MAX_VALUES or len(enclosing) > MAX_DEPTH + 1:
            raise InputError(
                f"{path}: it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, with its aliases expanded. "
                "Use patterns, or fewer aliases."
            )


def _add_child(parent: _Open, event: yaml.NodeEvent, path: StrPath) -> None:
    if isinstance(event, yaml.ScalarEvent):
        if not event.style and (odd := _ODD_SPACE.search(event.value)):  # it would be read as a part of the text
            raise _error(path, event, f"replace the {unicodedata.name(odd[1]).lower()} with a plain space.")
        if parent.keys is not None and parent.children % 2 == 0:
            if event.value in parent.keys:
                raise _error(path, event, f"{event.value!r} is given twice. Keep one.")
            parent.keys.add(event.value)
    parent.children += 1


def _error(path: StrPath, event: yaml.Event, cause: str) -> InputError:
    return InputError(f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}: {cause}")
