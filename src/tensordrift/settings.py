"""The settings of a run: `conf/defaults.yaml`, overlaid with the user's file."""

import os
from collections.abc import Mapping
from importlib.resources import files
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field

from tensordrift.files import StrPath
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Side
from tensordrift.yaml_files import Strict, read_yaml, validate

Config = StrPath | Mapping[str, Any] | None


def _known_dtype(name: str) -> str:
    dtype = dtypes.canonical(name)
    if dtype not in dtypes.NAMES:
        raise ValueError(f"unknown dtype {name!r}. Use one of: {', '.join(dtypes.NAMES)}")
    return dtype


DType = Annotated[str, AfterValidator(_known_dtype)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]


class RawFiles(Strict):
    """What the files that match a pattern hold, where they do not say so themselves."""

    match: str = "*"
    side: Side | None = None
    dtype: DType
    shape: tuple[Annotated[int, Field(ge=-1)], ...] | None = None
    byte_order: Literal["little", "big"] = "little"


class Resources(Strict):
    workers: Annotated[int, Field(ge=0)] | None
    memory_mb: Positive | None
    timeout_seconds: Positive
    retry_delays_seconds: tuple[Annotated[float, Field(ge=0)], ...]


class Rules(Strict):
    max_unpaired: Share
    margin: Positive


class CheckpointRules(Strict):
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(Strict):
    resources: Resources
    raw_files: tuple[RawFiles, ...]
    rules: Rules
    checkpoint: CheckpointRules


def load_settings(config: Config = None, base: Mapping[str, Any] | None = None) -> Settings:
    """The defaults, then `base`, then `config`: a YAML file, or a mapping of the same shape."""
    defaults = yaml.safe_load(files("tensordrift.conf").joinpath("defaults.yaml").read_text("utf-8"))
    origin, given = (config, read_yaml(config)) if isinstance(config, str | os.PathLike) else ("settings", config)
    return validate(Settings, _overlay(_overlay(defaults, base), given), origin)


def _overlay(below: Any, above: Any) -> Any:
    if isinstance(below, Mapping) and isinstance(above, Mapping):
        return {**below, **{key: _overlay(below.get(key), value) for key, value in above.items()}}
    # A section whose lines are all commented out reads as None.
    return below if above is None and isinstance(below, Mapping | list) else above
