"""Reading mapping files: our own, and msprobe's data, cell, API and layer mappings. The content tells which it is."""

import os
import re
from collections.abc import Iterable
from typing import Any

from tensordrift import patterns
from tensordrift.errors import InputError
from tensordrift.pairing.mapping.entries import MappingFile, Source, TensorRule
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.mapping.renaming import ApiEntry, ByApi, ByCell, ByLayer, ByPatterns
from tensordrift.yaml_files import read_yaml, validate

_ROW_NAME = re.compile(
    r"\.(forward|backward)(\.\d+)?\.(input|output|kwargs|parameters)\b|\.parameters_grad\.|\.debug\b"
)


def load_mapping(paths: Iterable[str]) -> NameMapping:
    mapping = NameMapping()
    for path in paths:
        document = read_yaml(path)
        if isinstance(document, list):
            mapping.renamings.append(_apis(document, path))
        elif not isinstance(document, dict) or not document:
            raise InputError(f"{path}: not a mapping. Expected some of: {', '.join(MappingFile.model_fields)}.")
        elif _is_ours(document):
            _add_ours(mapping, validate(MappingFile, document, path), os.path.dirname(path))
        elif {type(value) for value in document.values()} - {type(None)} == {dict}:  # a class may list no children
            mapping.renamings.append(ByLayer({str(key): _texts(value or {}, path) for key, value in document.items()}))
        else:
            _add_names(mapping, _texts(document, path), path)
    return mapping


def _is_ours(document: dict[Any, Any]) -> bool:
    return any(
        str(key).lower() in MappingFile.model_fields or isinstance(value, list) for key, value in document.items()
    )


def _add_ours(mapping: NameMapping, rules: MappingFile, folder: str) -> None:
    mapping.renamings += [ByPatterns(rules.rename)] if rules.rename else []
    mapping.tensors += rules.tensors
    mapping.by_name &= rules.by_name
    for entry in rules.ignore:
        if isinstance(entry, str):
            mapping.ignore.append(entry)
        else:
            mapping.ignore_target += entry.target
            mapping.ignore_golden += entry.golden
    for rule in rules.padding:
        mask = os.path.join(folder, rule.mask) if rule.mask.endswith(".npy") else rule.mask
        mapping.padding.append(rule.model_copy(update={"mask": mask}))


def _add_names(mapping: NameMapping, names: dict[str, str], path: str) -> None:
    """Whole row names make a data mapping, and anything else a cell mapping."""
    rows = {target: golden for target, golden in names.items() if _ROW_NAME.search(target)}
    for target, golden in rows.items():
        if not patterns.is_literal(golden):
            mapping.tensors.append(validate(TensorRule, {"target": target, "golden": golden}, path))
            continue
        sides = {"target": Source.model_construct(name=(target,)), "golden": Source.model_construct(name=(golden,))}
        mapping.tensors.append(TensorRule.model_construct(None, **sides))
    if cells := {target: golden for target, golden in names.items() if target not in rows}:
        mapping.renamings.append(ByCell(cells))


def _apis(document: list[Any], path: str) -> ByApi:
    entries = [validate(ApiEntry, entry, f"{path}, entry {number}") for number, entry in enumerate(document, 1)]
    try:
        for entry in entries:
            entry.positions("args"), entry.positions("outputs")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return ByApi(entries)


def _texts(document: dict[Any, Any], path: str) -> dict[str, str]:
    for key, value in document.items():
        if type(key) not in (str, int):  # 1.10 would become 1.1, and `on` True
            raise InputError(f"{path}: a name was read as the {type(key).__name__} {key!r}. Put it in quotes.")
        if type(value) not in (str, int):
            raise InputError(f"{path}: {key}: expected the golden's name for it, but found {value!r:.80}")
    return {str(key): str(value) for key, value in document.items()}
