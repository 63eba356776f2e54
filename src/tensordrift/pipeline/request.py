"""What the user asked for, checked, with absolute paths."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.settings import Config, Settings, load_settings
from tensordrift.store import folders


@dataclass(frozen=True)
class Request:
    target: str
    golden: str
    store: Path
    steps: tuple[int, ...]
    ranks: tuple[int, ...]
    settings: Settings
    name: str | None
    labels: dict[str, str]
    kind: str = "compare"
    mapping: tuple[str, ...] = ()
    noise_run: str | None = None

    @classmethod
    def of(
        cls,
        target: StrPath,
        golden: StrPath,
        *,
        store: StrPath | None = None,
        steps: Iterable[int] | None = None,
        ranks: Iterable[int] | None = None,
        mapping: StrPath | Iterable[StrPath] | None = None,
        noise_run: StrPath | None = None,
        config: Config = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> "Request":
        mappings = [mapping] if isinstance(mapping, str | os.PathLike) else mapping or []
        return cls(
            target=existing(target, "target"),
            golden=existing(golden, "golden"),
            store=folders.locate(store),
            steps=tuple(steps or ()),
            ranks=tuple(ranks or ()),
            settings=load_settings(config),
            name=name,
            labels={str(key): str(value) for key, value in (labels or {}).items()},
            mapping=tuple(existing(path, "mapping", "a YAML file") for path in mappings),
            noise_run=None if noise_run is None else existing(noise_run, "noise run"),
        )

    def arguments(self) -> dict[str, Any]:
        """What, with the two paths and the settings, says what was compared. `of` takes these as keywords."""
        return {
            "steps": list(self.steps),
            "ranks": list(self.ranks),
            "mapping": list(self.mapping),
            "noise_run": self.noise_run,
        }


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
