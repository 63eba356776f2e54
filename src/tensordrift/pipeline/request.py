"""What the user asked for, checked, with absolute paths."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.pairing.shards.declarations import is_word
from tensordrift.settings import Config, Settings, load_settings
from tensordrift.store import folders

if TYPE_CHECKING:
    import pyarrow as pa


def _option(check: Callable[[Any], Any], default: Any = None, *, is_path: bool = False) -> Any:
    return field(default=default, metadata={"check": check, "is_path": is_path})


def _path(what: str, *wanted: str) -> Any:
    return _option(lambda given: existing(given, what, *wanted), is_path=True)


def _paths(what: str, wanted: str) -> Any:
    return _option(lambda given: tuple(existing(path, what, wanted) for path in _several(given)), (), is_path=True)


def _several(given: Any) -> Iterable[Any]:
    return [given] if isinstance(given, str | int | os.PathLike) else given


def _shards(given: StrPath) -> str:
    return str(given) if is_word(given) else existing(given, "file of --shards", "a YAML file, auto or megatron")


@dataclass(frozen=True)
class Request:
    """A new option is a line here, and a parameter of the command and of the flow."""

    target: str
    golden: str
    store: Path
    settings: Settings
    name: str | None
    labels: dict[str, str]
    kind: str = "compare"
    steps: tuple[int, ...] = _option(lambda given: tuple(_several(given)), ())
    ranks: tuple[int, ...] = _option(lambda given: tuple(_several(given)), ())
    mapping: tuple[str, ...] = _paths("mapping", "a YAML file")
    noise_run: str | None = _path("noise run")
    shards: str | None = _option(_shards, is_path=True)  # or "auto", or a preset
    fusion_rules: str | None = _path("file of fusion rules", "a JSON file, or a folder of them")
    quant_rules: str | None = _path("file of quantisation rules", "a JSON file, or a folder of them")
    unfused_rules: str | None = _path("file of unfused rules", "a JSON file, or a folder of them")
    ops: tuple[str, ...] = _option(lambda given: tuple(map(str, _several(given))), ())
    pairs_only: bool = _option(bool, False)
    max_elements: int | None = _option(int)  # msaccucmp's -max
    kl: bool = _option(bool, False)
    plugins: tuple[str, ...] = _paths("plug-in", "a Python script")
    save_converted: str | None = _option(lambda given: os.path.abspath(os.path.expanduser(given)), is_path=True)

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
        **options: Any,
    ) -> Self:
        """An option that is None keeps its default."""
        if unknown := options.keys() - _OPTIONS.keys():
            raise TypeError(f"{min(unknown)!r} is not an option of a comparison. They are: {', '.join(_OPTIONS)}")
        request = cls(
            target=existing(target, "target"),
            golden=existing(golden, "golden"),
            store=folders.locate(store),
            settings=load_settings(config),
            name=name,
            labels={str(key): str(value) for key, value in (labels or {}).items()},
            **{key: _OPTIONS[key]["check"](value) for key, value in options.items() if value is not None},
        )
        request._check_together()
        return request

    @classmethod
    def of_flow(cls, **given: Any) -> Self:
        paths = ["target", "golden", "store", "config", *(key for key in _OPTIONS if _OPTIONS[key]["is_path"])]
        require_absolute(**{key: given.get(key) for key in paths if not (key == "shards" and is_word(given.get(key)))})
        return cls.of(**given)

    @property
    def has_rules(self) -> bool:
        return bool(self.fusion_rules or self.quant_rules)

    @property
    def elements(self) -> int | None:
        """How many of each tensor are read, if not all."""
        return 0 if self.pairs_only else self.max_elements

    def arguments(self) -> dict[str, Any]:
        """What, with the two paths and the settings, says what was compared. `of` takes these as keywords."""
        values = {key: getattr(self, key) for key in _OPTIONS}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    def amend(self, tables: dict[str, "pa.Table"], notes: list[str], problems: list[str]) -> None:
        """Add to the merged tables before they are judged. Only a night, which has a history, does."""

    def _check_together(self) -> None:
        if self.unfused_rules and (self.quant_rules or not self.fusion_rules):
            raise InputError("--unfused-rules goes with --fusion-rules, and not with --quant-rules.")
        if self.has_rules and (self.mapping or self.shards):
            raise InputError("Rule files say how a graph's ops pair. Leave out --mapping and --shards.")
        if self.max_elements is not None and self.max_elements < 1:
            raise InputError("The number of elements to compare must be 1 or more.")


_OPTIONS = {option.name: option.metadata for option in fields(Request) if option.metadata}


def existing(path: StrPath, what: str, wanted: str = "a dump's folder, a step, a rank or one file") -> str:
    absolute = os.path.abspath(os.path.expanduser(path))
    if not os.fspath(path):
        raise InputError(f"The path of the {what} is empty. Give {wanted}.")
    if not os.path.exists(absolute):
        raise InputError(f"The {what} {absolute} does not exist. Give {wanted}.")
    return absolute


def require_absolute(**paths: object) -> None:
    """For a flow's parameters: a Prefect worker runs it in a temporary folder, and then deletes that folder."""
    for name, given in paths.items():
        for path in given if isinstance(given, list) else [given]:
            if isinstance(path, str) and not os.path.isabs(os.path.expanduser(path)):
                raise InputError(f"The flow's {name} is {path!r}. Give an absolute path.")
