"""Views that turn codes into the numbers that they stand for."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape
from tensordrift.tensors.transforms import Derived, reshape
from tensordrift.tensors.views import Array, View

# A HiFloat8's prefix, after its sign, and the widths of the exponent and mantissa that follow it.
_HIFLOAT8 = (("11", 4, 1), ("10", 3, 2), ("01", 2, 3), ("001", 1, 3), ("0001", 0, 3))
_HIFLOAT8_SPECIAL = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}
# The types of four bits: the dtype of their views, and the value of each code.
NIBBLES = {
    dtypes.FLOAT4: (dtypes.FLOAT4, [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]),
    "int4": ("int8", [*range(8), *range(-8, 0)]),
    "uint4": ("uint8", [*range(16)]),
}


@dataclass(frozen=True)
class _HiFloat8(Derived):
    def read(self, box: Box) -> Array:
        return np.asarray(_hifloat8_table().take(self.source.read(box)))


@dataclass(frozen=True)
class _Bits(Derived):
    def read(self, box: Box) -> Array:
        [wanted] = box
        bits = np.unpackbits(self.source.read((slice(wanted.start // 8, -(-wanted.stop // 8)),)))
        return bits[wanted.start % 8 :][: wanted.stop - wanted.start]


@dataclass(frozen=True)
class _Nibbles(Derived):
    kind: str

    def read(self, box: Box) -> Array:
        [wanted] = box
        packed = self.source.read((slice(wanted.start // 2, -(-wanted.stop // 2)),))
        codes = np.stack([packed & 0xF, packed >> 4], -1).ravel()[wanted.start % 2 :][: wanted.stop - wanted.start]
        values: Array = np.array(NIBBLES[self.kind][1], dtypes.to_numpy(self.dtype)).take(codes)
        return values


@dataclass(frozen=True)
class _Dequantised(Derived):
    scale: float
    offset: float

    def read(self, box: Box) -> Array:
        return np.asarray((self.source.read(box).astype(np.float32) - self.offset) * self.scale)


def hifloat8(codes: View) -> View:
    return _HiFloat8(dtypes.HIFLOAT8, codes.shape, codes)


def bits(packed: View, shape: Shape) -> View:
    """Each bit of a row of bytes, the high one first, as a uint8."""
    return reshape(_Bits("uint8", (math.prod(shape),), packed), shape)


def nibbles(packed: View, kind: str, shape: Shape) -> View:
    """Return the values of a type in NIBBLES, of which each byte holds two, the low half first."""
    return reshape(_Nibbles(NIBBLES[kind][0], (math.prod(shape),), reshape(packed, (-1,)), kind), shape)


def dequantise(codes: View, scale: float, offset: float) -> View:
    """(code - offset) · scale."""
    return _Dequantised("float32", codes.shape, codes, scale, offset)


@cache
def _hifloat8_table() -> Array:
    signed = [sign * _hifloat8_size(f"{code:07b}") for sign in (1, -1) for code in range(128)]
    return np.array([_HIFLOAT8_SPECIAL.get(code, value) for code, value in enumerate(signed)], np.float32)


def _hifloat8_size(digits: str) -> float:
    for prefix, width, precision in _HIFLOAT8:
        if digits.startswith(prefix):
            exponent = digits[len(prefix) :][:width]
            power = int(f"1{exponent[1:]}", 2) * (-1 if exponent[0] == "1" else 1) if width else 0
            return math.ldexp(1 + int(digits[-precision:], 2) / (1 << precision), power)
    return math.ldexp(1, int(digits, 2) - 23)
