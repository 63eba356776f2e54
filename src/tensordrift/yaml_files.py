"""Users' YAML files, read into validated models, with errors that name the key and the remedy."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tensordrift.errors import InputError
from tensordrift.files import StrPath, read_text

MAX_NODES = 2_000_000  # with aliases expanded; a mapping of 100,000 tensors has a tenth of this
MAX_DEPTH = 64

Model = TypeVar("Model", bound=BaseModel)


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
                raise ValueError(f"unknown key {key!r}. Did you mean {nearest!r}? Known keys: {', '.join(known)}")
        return data


def read_yaml(path: StrPath) -> Any:
    """The one document in a YAML file; None if it is empty."""
    try:
        loader = yaml.SafeLoader(read_text(path))
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, path)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.{_yaml_hint(error)}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from error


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
            cause += f", but found {first['input']!r:.80}"
        raise InputError(": ".join(filter(None, [str(origin), place, cause]))) from error


def _yaml_hint(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in (error.problem or ""):
        return " Indent with spaces, not tabs."
    if "alias" in f"{error.context} {error.problem}":
        return " Put a pattern that starts with * in quotes."
    return ""


def _check_nodes(root: yaml.Node, path: StrPath) -> None:
    """Refuse repeated keys, which YAML drops in silence, and aliases that expand without bound."""
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node, path)
            children = [child for entry in node.value for child in entry]
        seen += len(children)
        if seen > MAX_NODES or depth > MAX_DEPTH:
            raise InputError(f"{path}: expands to over {MAX_NODES:,} values or {MAX_DEPTH} levels. Use fewer aliases.")
        pending.extend((child, depth + 1) for child in children)


def _refuse_repeated_keys(mapping: yaml.MappingNode, path: StrPath) -> None:
    keys = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in keys:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is given twice. Keep one.")
            keys.add(key.value)
