"""The f32 functions that are worked out in vectors of f64. Unlike a C library's, they are the same on every system.

Each takes f32 values widened, and is exact enough only for a result that is rounded to f32.
"""

import math
from collections.abc import Callable

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.elementary import polynomial
from ocannlc.passes.codegen.common.values import Value, fma, primitive, where

# 1 / pi in base 2^28. An f32 times one digit is exact in f64, and the largest f32 needs all of them.
_INVERSE_PI = (0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F)
_DIGIT_BITS = 28
# Adding this leaves a whole number in the low bits of an f64.
_ROUNDER = 1.5 * 2**52
_FRACTION_BITS = 52

# Taylor series: sin(pi t) / t in powers of t^2, log2((1 + s) / (1 - s)) / s in powers of s^2, and 2^r.
_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]
_LOG2 = [2 / math.log(2) / (2 * n + 1) for n in range(7)]
_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(10)]


def _rounded(x: Value) -> Value:
    return primitive("round", x)


def _is_odd(whole: Value) -> Value:
    half = whole * 0.5
    return _rounded(half).less_or_greater(half)


def _shifted_sine(x: Value, phase: float) -> Value:
    """sin(x + pi * phase). Whole turns are dropped from each digit's product, so no angle is too large."""
    angle, half_turns = x.constant(phase), x.constant(0)
    for place, digit in enumerate(_INVERSE_PI, 1):
        turns = x * math.ldexp(digit, -_DIGIT_BITS * place - 1)
        angle = fma(turns - _rounded(turns), 2.0, angle)
        whole = _rounded(angle)
        angle, half_turns = angle - whole, half_turns + whole
    sine = angle * polynomial(angle * angle, _SINE)
    return where(_is_odd(half_turns), sine * -1.0, sine)


def _log2(size: Value) -> Value:
    bits, root_of_half = size.reinterpret(DType.I64), 0x3FE6A09E667F3BCD
    exponent = (bits - root_of_half) >> _FRACTION_BITS
    mantissa = (bits - (exponent << _FRACTION_BITS)).reinterpret(DType.F64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    whole = exponent.convert(DType.I32).convert(DType.F64)
    result = fma(s, polynomial(s * s, _LOG2), whole)
    result = where(size.equals(0.0), -math.inf, result)
    return where(size < math.inf, result, size)


def _exp2(x: Value) -> Value:
    """A result beyond the range of f32 is only sure to stay beyond it."""
    x = where(x > 160.0, 160.0, where(x < -160.0, -160.0, x))
    rounded = x + _ROUNDER
    power = ((rounded.reinterpret(DType.I64) + 1023) << _FRACTION_BITS).reinterpret(DType.F64)
    return polynomial(x - (rounded - _ROUNDER), _EXP2) * power


def _power(x: Value, y: Value) -> Value:
    """It has the special cases of C's `pow`."""
    size = abs(x)
    is_one = (size.equals(1.0) & y.ordered(y)) | (x.equals(1.0) | y.equals(0.0))
    result = where(is_one, 1.0, _exp2(y * _log2(size)))
    is_whole = _rounded(y).equals(y)
    result = where(is_whole & _is_odd(y), result.copysign(x), result)
    return where(is_whole, result, where((x < 0.0) & (x > -math.inf), math.nan, result))


IN_F64: dict[str, Callable[..., Value]] = {
    "sin": lambda x: where(x.equals(0.0), x, _shifted_sine(x, 0.0)),
    "cos": lambda x: _shifted_sine(x, 0.5),
    "pow": _power,
}
