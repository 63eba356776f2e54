"""How kernels are compiled, and the few machine operations that Numba has no words for."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


OPTIONS = {"error_model": "numpy"}  # dividing by zero gives Inf or NaN, and raises nothing


def compiled(function: Function) -> Function:
    return cast("Function", numba.njit(**OPTIONS)(function))


def vectorised(function: Function) -> Function:
    """Sums may be reordered, which lets them vectorise. NaN and Inf keep their meaning."""
    return cast("Function", numba.njit(fastmath={"reassoc", "contract"}, **OPTIONS)(function))


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    if len(signature.args) == 1:
        return intrinsic(lambda _context, _value: (signature, generate))
    return intrinsic(lambda _context, _left, _right: (signature, generate))


def _word(number: int) -> Any:
    return ir.Constant(_INT, number)


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _INT), _word(16)), _FLOAT)


def _from_float16(builder: Any, bits: Any) -> Any:
    """By the CPU's instruction, or else by arithmetic, with no subnormal on the way, which is slow."""
    if "+f16c" in os.environ.get("NUMBA_CPU_FEATURES", ""):
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _FLOAT)
    word = builder.sext(bits, _INT)
    moved = builder.and_(builder.shl(word, _word(13)), _word(0x0FFFE000))
    normal = builder.bitcast(builder.add(moved, _word(112 << 23)), _FLOAT)
    subnormal = builder.fsub(builder.fadd(normal, normal), ir.Constant(_FLOAT, 2.0**-14))
    size = builder.select(builder.icmp_signed("<", moved, _word(1 << 23)), subnormal, normal)
    nonfinite = builder.bitcast(builder.or_(moved, _word(0xFF << 23)), _FLOAT)
    size = builder.select(builder.icmp_signed(">=", moved, _word(31 << 23)), nonfinite, size)
    return builder.bitcast(builder.or_(builder.bitcast(size, _INT), builder.and_(word, _word(-(1 << 31)))), _FLOAT)


_INT, _LONG, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_i32, _f32 = types.int32, types.float32

from_bfloat16 = _operation(_f32(types.uint16), _from_bfloat16)
from_float16 = _operation(_f32(types.uint16), _from_float16)
# Extremes are taken on a float's bits: a float maximum vectorises only if NaN is ruled out.
bits = _operation(_i32(_f32), lambda b, value: b.bitcast(value, _INT))
from_bits = _operation(_f32(_i32), lambda b, word: b.bitcast(word, _FLOAT))
unsigned_max = _operation(_i32(_i32, _i32), lambda b, x, y: b.select(b.icmp_unsigned(">", x, y), x, y))
# Numba widens int32 arithmetic to 64 bits, which would halve the lanes of a vector.
count = _operation(_i32(_i32, types.boolean), lambda b, so_far, flag: b.add(so_far, b.zext(flag, _INT)))
# Masking a float64's fraction leaves the power of two at or below it.
power_of_two = _operation(
    types.float64(types.float64),
    lambda b, value: b.bitcast(b.and_(b.bitcast(value, _LONG), ir.Constant(_LONG, 0x7FF << 52)), ir.DoubleType()),
)
