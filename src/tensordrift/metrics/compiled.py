"""How kernels are compiled, and the few machine operations that Numba has no words for."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def _compiler(**options: Any) -> Callable[[Function], Function]:
    def compile_lazily(function: Function) -> Function:
        try:
            return cast("Function", numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function))
        except RuntimeError:  # nowhere to write the cache: compile in every process
            return cast("Function", numba.njit(nogil=True, error_model="numpy", **options)(function))

    return compile_lazily


compiled = _compiler()
# Sums may be reordered, which lets them vectorise. NaN and Inf keep their meaning.
vectorised = _compiler(fastmath={"reassoc", "contract"})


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
    """By integer steps and one product, since not every CPU has an instruction for it.

    Inf and NaN come out as finite numbers from 65536 up, which no float16 reaches.
    """
    word = builder.sext(bits, _INT)
    moved = builder.and_(builder.shl(word, _word(13)), _word(-0x70002000))  # 0x8FFFE000: sign, exponent, fraction
    return builder.fmul(builder.bitcast(moved, _FLOAT), ir.Constant(_FLOAT, 2.0**112))


def _flip_negative(builder: Any, word: Any) -> Any:
    return builder.xor(word, builder.lshr(builder.ashr(word, _word(31)), _word(1)))


_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_i32, _f32 = types.int32, types.float32

from_bfloat16 = _operation(_f32(types.uint16), _from_bfloat16)
from_float16 = _operation(_f32(types.uint16), _from_float16)
# Maxima are taken on integers that sort as the floats do: a float maximum vectorises only if NaN is ruled out.
sort_key = _operation(_i32(_f32), lambda b, value: _flip_negative(b, b.bitcast(value, _INT)))
from_sort_key = _operation(_f32(_i32), lambda b, key: b.bitcast(_flip_negative(b, key), _FLOAT))
# The same for a float that is not negative, whose bits already sort.
bits = _operation(_i32(_f32), lambda b, value: b.bitcast(value, _INT))
# Numba widens int32 arithmetic to 64 bits, which would halve the lanes of a vector.
count = _operation(_i32(_i32, types.boolean), lambda b, so_far, flag: b.add(so_far, b.zext(flag, _INT)))
