"""What the user asked for, checked, with absolute paths."""

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.pairing.shards.declarations import is_word
from tensordrift.paths import absolute, existing, existing_dump, is_url
from tensordrift.settings import Config, Settings, load_settings
from tensordrift.store import folders
from tensordrift.vocabulary import AUTO

_RULES = "a JSON file, or a folder of them"
_NOISE = "a dump of the golden's code in the target's precision"
_SHARDS = "a YAML file, auto or megatron"
_OF_ANY_RUN = ("target", "golden", "store", "settings", "name", "labels", "kind")
_NO_PATHS = ("name", "labels", "ops")  # among a flow's parameters that take text


@dataclass(frozen=True)
class Request:
    target: str
    golden: str
    store: Path
    settings: Settings
    name: str | None
    labels: dict[str, str]
    steps: tuple[int, ...]
    ranks: tuple[int, ...]
    mapping: tuple[str, ...]
    noise_run: str | None
    shards: str | None  # a path, "auto" or a preset
    fusion_rules: str | None
    quant_rules: str | None
    unfused_rules: str | None
    ops: tuple[str, ...]
    pairs_only: bool
    max_elements: int | None  # msaccucmp's -max
    kl: bool
    plugins: tuple[str, ...]
    save_converted: str | None
    kind: str = "compare"

    def __post_init__(self) -> None:
        if self.unfused_rules and (self.quant_rules or not self.fusion_rules):
            raise InputError("--unfused-rules goes with --fusion-rules, and not with --quant-rules.")
        if self.has_fusion_rules and (self.mapping or self.shards):
            raise InputError("Rule files say how a graph's ops pair. Leave out --mapping and --shards.")
        if self.max_elements is not None and self.max_elements < 1:
            raise InputError("The number of elements to compare must be 1 or more.")

    @classmethod
    def of(
        cls,
        target: StrPath,
        golden: StrPath,
        *,
        store: StrPath | None = None,
        config: Config = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        steps: int | Iterable[int] | None = None,
        ranks: int | Iterable[int] | None = None,
        mapping: StrPath | Iterable[StrPath] | None = None,
        noise_run: StrPath | None = None,
        shards: StrPath | None = None,
        fusion_rules: StrPath | None = None,
        quant_rules: StrPath | None = None,
        unfused_rules: StrPath | None = None,
        ops: str | int | Iterable[str | int] | None = None,
        pairs_only: bool = False,
        max_elements: int | None = None,
        kl: bool = False,
        plugins: StrPath | Iterable[StrPath] | None = None,
        save_converted: StrPath | None = None,
    ) -> Self:
        return cls(
            target=existing_dump(target, "target"),
            golden=existing_dump(golden, "golden"),
            store=folders.locate(store),
            settings=load_settings(config),
            name=None if name is None else str(name),
            labels={str(key): str(value) for key, value in (labels or {}).items()},
            steps=tuple(map(operator.index, _listed(steps))),
            ranks=tuple(map(operator.index, _listed(ranks))),
            mapping=tuple(map(_mapping, _listed(mapping))),
            noise_run=None if noise_run is None else existing_dump(noise_run, "noise run", _NOISE),
            shards=str(shards) if is_word(shards) else _if_given(shards, "file of --shards", _SHARDS),
            fusion_rules=_if_given(fusion_rules, "file of fusion rules", _RULES),
            quant_rules=_if_given(quant_rules, "file of quantisation rules", _RULES),
            unfused_rules=_if_given(unfused_rules, "file of unfused rules", _RULES),
            ops=tuple(map(str, _listed(ops))),
            pairs_only=bool(pairs_only),
            max_elements=max_elements,
            kl=bool(kl),
            plugins=tuple(existing(path, "plug-in", "a Python script") for path in _listed(plugins)),
            save_converted=None if save_converted is None else absolute(save_converted),
        )

    @classmethod
    def of_flow(cls, **given: Any) -> Self:
        words = (*_NO_PATHS, "shards") if is_word(given["shards"]) else _NO_PATHS
        require_absolute(**{key: value for key, value in given.items() if key not in words})
        return cls.of(**given)

    @property
    def dumps(self) -> list[str]:
        return [path for path in (self.target, self.golden, self.noise_run) if path]

    @property
    def has_fusion_rules(self) -> bool:
        return bool(self.fusion_rules or self.quant_rules)

    @property
    def elements(self) -> int | None:
        """The number of elements to read of each tensor, or None for all."""
        return 0 if self.pairs_only else self.max_elements

    def arguments(self) -> dict[str, Any]:
        """Return the keywords of `of` that say what was compared, beside the two paths and the settings."""
        values = {field.name: getattr(self, field.name) for field in fields(Request) if field.name not in _OF_ANY_RUN}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def _mapping(given: StrPath) -> str:
    """Return an absolute path of --mapping; or the word auto, unless a file has that name."""
    return AUTO if given == AUTO and not os.path.isfile(AUTO) else existing(given, "mapping", "a YAML file, or auto")


def require_absolute(**paths: object) -> None:
    """Raise if a flow was given a relative path. A Prefect worker runs it in a folder that it then deletes."""
    for name, given in paths.items():
        for path in given if isinstance(given, list) else [given]:
            if (
                isinstance(path, str)
                and (name, path) != ("mapping", AUTO)
                and not (is_url(path) or os.path.isabs(os.path.expanduser(path)))
            ):
                raise InputError(f"The flow's {name} is {path!r}. Give an absolute path.")


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _if_given(path: StrPath | None, what: str, wanted: str) -> str | None:
    return None if path is None else existing(path, what, wanted)
