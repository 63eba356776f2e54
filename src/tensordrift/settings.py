"""The settings of a run: `conf/defaults.yaml`, overlaid with the user's file."""

import os
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, Field, model_validator

from tensordrift.files import StrPath
from tensordrift.paths import absolute
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Side
from tensordrift.yaml_files import OneOrMore, Strict, read_yaml, validate

Config = StrPath | Mapping[str, Any] | None


def _known_dtype(name: str) -> str:
    dtype = dtypes.canonical(name)
    if dtype not in dtypes.NAMES:
        raise ValueError(f"unknown dtype {name!r}. Use one of: {', '.join(dtypes.NAMES)}")
    return dtype


def _known_precision(name: str) -> str:
    precision = "tfloat32" if name.lower() in ("tfloat32", "tf32") else dtypes.canonical(name)
    if precision != "tfloat32" and not dtypes.round_off(precision):
        raise ValueError(f"unknown precision {name!r}. Use a float dtype, such as bfloat16, or tfloat32")
    return precision


DType = Annotated[str, AfterValidator(_known_dtype)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]


class RawFiles(Strict):
    """What the files that match a pattern hold, where they do not say so themselves."""

    match: str = "*"
    side: Side | None = None
    dtype: DType
    shape: tuple[Annotated[int, Field(ge=-1)], ...] | None = None
    byte_order: Literal["little", "big"] = "little"


class Polygraphy(Strict):
    target_runner: int
    golden_runner: int


class Resources(Strict):
    workers: Annotated[int, Field(ge=0)] | None
    memory_mb: Positive | None
    timeout_seconds: Positive
    retry_delays_seconds: tuple[NotNegative, ...]
    dask: Annotated[str, Field(min_length=1)] | None


class Override(Strict):
    """Fixed limits for the tensors whose name matches. They take the place of every check."""

    match: str
    rel_l2: NotNegative | None = None
    cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    atol: NotNegative | None = None
    rtol: NotNegative | None = None
    exact: bool = False
    softmax_kl: NotNegative | None = None
    top_agreement: Share | None = None
    logprob_gap: NotNegative | None = None
    importance_ratio: NotNegative | None = None  # how far it may lie from 1

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not self.exact and all(limit is None for name, limit in self if name not in ("match", "exact")):
            raise ValueError(
                "give at least one of rel_l2, cosine, atol, rtol and exact; or for logits, such as softmax_kl"
            )
        return self


class Margins(Strict):
    gain: Positive
    bound: Positive
    noise_run: Positive
    local: Positive


class OpTypes(Strict):
    choosing: tuple[str, ...]
    attending: tuple[str, ...]


class Rules(Strict):
    max_unpaired: Share
    precision: Annotated[str, AfterValidator(_known_precision)] | None
    overrides: tuple[Override, ...]
    margins: Margins
    ops: OpTypes
    grids: tuple[str, ...]


class CheckpointRules(Strict):
    tolerance: NotNegative
    allow_narrowing: bool


class Quantisation(Strict):
    """What the codes of the tensors that match a pattern stand for: (code - offset) * scale."""

    match: str
    scale: Positive
    offset: float = 0


class Settings(Strict):
    recompute: bool
    by_samples: bool
    logits: Annotated[tuple[str, ...], OneOrMore]
    quantisation: tuple[Quantisation, ...]
    plugin_arguments: dict[str, dict[str, str | float]]
    resources: Resources
    raw_files: tuple[RawFiles, ...]
    polygraphy: Polygraphy
    rules: Rules
    checkpoint: CheckpointRules


def load_settings(config: Config = None, base: Mapping[str, Any] | None = None) -> Settings:
    """Return the defaults, then `base`, then `config`: a YAML file, or a mapping of the same shape."""
    origin, given = (
        (config, read_yaml(absolute(config))) if isinstance(config, str | os.PathLike) else ("settings", config)
    )
    return validate(Settings, _overlay(_overlay(_defaults(), base), given), origin)


def with_flags(config: Config, dask: str | None = None, recompute: bool | None = None) -> Config:
    """Return `config`, with --dask and --recompute laid over it where they were given."""
    flags = {} if dask is None else {"resources": {"dask": dask}}
    if not (given := flags | ({} if recompute is None else {"recompute": recompute})):
        return config
    return load_settings(given, load_settings(config).model_dump(mode="json")).model_dump()


@cache
def _defaults() -> Any:
    return yaml.safe_load(files("tensordrift.conf").joinpath("defaults.yaml").read_text("utf-8"))


def _overlay(below: Any, above: Any) -> Any:
    if isinstance(below, Mapping) and isinstance(above, Mapping):
        return {**below, **{key: _overlay(below.get(key), value) for key, value in above.items()}}
    # A section whose lines are all commented out reads as None.
    return below if above is None and isinstance(below, Mapping | list) else above
