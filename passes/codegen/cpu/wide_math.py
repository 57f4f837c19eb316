"""The f32 functions that are worked out in vectors of f64. Unlike a C library's, they are the same on every system.

Each takes f32 values widened, and is exact enough only for a result that is rounded to f32.
"""

import math
from collections.abc import Callable

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, constant
from ocannlc.passes.codegen.cpu.vector_math import polynomial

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


def _is_odd(e: Emitter, whole: Value) -> Value:
    half = e.binary("fmul", whole, 0.5)
    return e.binary("fcmp one", e.intrinsic("roundeven", half), half)


def _shifted_sine(e: Emitter, x: Value, phase: float) -> Value:
    """sin(x + pi * phase). Whole turns are dropped from each digit's product, so no angle is too large."""
    angle, half_turns = constant(DType.F64, phase), constant(DType.F64, 0)
    for place, digit in enumerate(_INVERSE_PI, 1):
        turns = e.binary("fmul", x, math.ldexp(digit, -_DIGIT_BITS * place - 1))
        angle = e.multiply_add(e.binary("fsub", turns, e.intrinsic("roundeven", turns)), 2.0, angle)
        whole = e.intrinsic("roundeven", angle)
        angle, half_turns = e.binary("fsub", angle, whole), e.binary("fadd", half_turns, whole)
    sine = e.binary("fmul", angle, polynomial(e, e.binary("fmul", angle, angle), _SINE))
    return e.select(_is_odd(e, half_turns), e.binary("fmul", sine, -1.0), sine)


def sin(e: Emitter, x: Value) -> Value:
    return e.select(e.binary("fcmp oeq", x, 0.0), x, _shifted_sine(e, x, 0.0))


def cos(e: Emitter, x: Value) -> Value:
    return _shifted_sine(e, x, 0.5)


def _log2(e: Emitter, size: Value) -> Value:
    bits, root_of_half = e.convert("bitcast", size, DType.I64), 0x3FE6A09E667F3BCD
    exponent = e.binary("ashr", e.binary("sub", bits, root_of_half), _FRACTION_BITS)
    mantissa = e.convert("bitcast", e.binary("sub", bits, e.binary("shl", exponent, _FRACTION_BITS)), DType.F64)
    s = e.binary("fdiv", e.binary("fsub", mantissa, 1.0), e.binary("fadd", mantissa, 1.0))
    whole = e.convert("sitofp", e.convert("trunc", exponent, DType.I32), DType.F64)
    result = e.multiply_add(s, polynomial(e, e.binary("fmul", s, s), _LOG2), whole)
    result = e.select(e.binary("fcmp oeq", size, 0.0), -math.inf, result)
    return e.select(e.binary("fcmp olt", size, math.inf), result, size)


def _exp2(e: Emitter, x: Value) -> Value:
    """Beyond the range of f32, it only stays beyond it."""
    x = e.select(e.binary("fcmp ogt", x, 160.0), 160.0, e.select(e.binary("fcmp olt", x, -160.0), -160.0, x))
    rounded = e.binary("fadd", x, _ROUNDER)
    biased = e.binary("add", e.convert("bitcast", rounded, DType.I64), 1023)
    power = e.convert("bitcast", e.binary("shl", biased, _FRACTION_BITS), DType.F64)
    return e.binary("fmul", polynomial(e, e.binary("fsub", x, e.binary("fsub", rounded, _ROUNDER)), _EXP2), power)


def power(e: Emitter, x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    size = e.intrinsic("fabs", x)
    unit = e.binary("and", e.binary("fcmp oeq", size, 1.0), e.binary("fcmp ord", y, y))
    is_one = e.binary("or", unit, e.binary("or", e.binary("fcmp oeq", x, 1.0), e.binary("fcmp oeq", y, 0.0)))
    result = e.select(is_one, 1.0, _exp2(e, e.binary("fmul", y, _log2(e, size))))
    is_whole = e.binary("fcmp oeq", e.intrinsic("roundeven", y), y)
    result = e.select(e.binary("and", is_whole, _is_odd(e, y)), e.intrinsic("copysign", result, x), result)
    negative = e.binary("and", e.binary("fcmp olt", x, 0.0), e.binary("fcmp ogt", x, -math.inf))
    return e.select(is_whole, result, e.select(negative, math.nan, result))


IN_F64: dict[str, Callable[..., Value]] = {"sin": sin, "cos": cos, "pow": power}
