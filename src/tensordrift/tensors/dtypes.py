"""Element types. A dtype is passed around as its NumPy name, such as "bfloat16"."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_EXTENDED = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
_NUMPY: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _PLAIN.split()},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED.split()},
}
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "long": "int64",
    "bool_": "bool",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e5m2": "float8_e5m2",
}
NAMES = tuple(_NUMPY)
HIFLOAT8 = "hifloat8"  # NumPy has no such type: its views read as float32
FLOAT4 = "float4_e2m1fn"  # two to a byte: its views read as float32
_finfo: Any = ml_dtypes.finfo
MASK = -9e3  # additive masks and padding lie below this, in any dtype


@cache
def canonical(name: str) -> str:
    """Our name for a framework's: `torch.bfloat16`, `BFloat16` and `bf16` are all "bfloat16"."""
    bare = name.strip().rpartition(".")[2].lower()
    return _ALIASES.get(bare, bare)


def to_numpy(dtype: str) -> np.dtype[Any]:
    return _NUMPY["float32" if dtype in (HIFLOAT8, FLOAT4) else dtype]


@cache
def itemsize(dtype: str) -> int:
    """Bytes an element. A dtype that only a dump's metadata names counts as 4, for planning."""
    return _NUMPY[dtype].itemsize if dtype in _NUMPY else 1 if dtype in (HIFLOAT8, FLOAT4) else 4


@cache
def round_off(dtype: str | None) -> float:
    """The largest relative error of rounding to this dtype: 2^-8 for bfloat16, and 0 for integers."""
    if dtype == HIFLOAT8:
        return 2.0**-4  # near 1, where it is finest
    if dtype == FLOAT4:
        return 2.0**-2
    if dtype not in _NUMPY or not ("float" in dtype or "complex" in dtype):
        return 0.0
    return float(_finfo(_NUMPY[dtype]).eps) / 2


@cache
def lowest(dtype: str | None) -> float:
    """The lowest finite number of a real float dtype, which attention masks hold; NaN for any other dtype."""
    if dtype not in _NUMPY or "float" not in dtype:
        return float("nan")
    number = float(_finfo(_NUMPY[dtype]).min)
    return number if number < 0 else float("nan")


def is_quantised(dtype: str | None) -> bool:
    """Return whether a checkpoint's key has a type of codes with scales, such as "q4_k", and no type of elements."""
    return dtype is not None and dtype not in _NUMPY and not round_off(dtype)


def is_discrete(dtype: str | None) -> bool:
    return dtype is not None and ("int" in dtype or dtype == "bool")


@cache
def limits(dtype: str) -> dict[str, float]:
    """The constants of a float dtype that code asks for by name."""
    if dtype == HIFLOAT8:
        return {"max": 2.0**15, "eps": 2.0**-3, "tiny": 2.0**-15}
    if dtype == FLOAT4:
        return {"max": 6.0, "eps": 0.5, "tiny": 1.0}
    return {name: float(getattr(_finfo(_NUMPY[dtype]), name)) for name in ("max", "eps", "tiny")}
