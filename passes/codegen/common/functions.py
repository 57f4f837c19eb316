"""The IR's scalar functions, defined once for every target. None is undefined for any operand.

A new function is a row of `_OF_ANY_TYPE`, written with the operators of `Value`, `where`, `fma` and `apply`.
"""

import operator
from collections.abc import Callable
from functools import partial

from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.functions import COMPARISONS
from ocannlc.passes.codegen.common import elementary, narrow_floats
from ocannlc.passes.codegen.common.values import Value, primitive, where

Definitions = dict[str, Callable[..., Value]]


def _divide(function: str, dividend: Value, divisor: Value) -> Value:
    """Dividing by zero gives zero, and the least integer over -1 wraps."""
    by_zero = divisor.equals(0)
    by_minus_one = divisor.equals(-1) if divisor.dtype.is_signed else by_zero.constant(False)
    result = primitive(function, dividend, where(by_zero | by_minus_one, 1, divisor))
    return result if function == "rem" else where(by_zero, 0, where(by_minus_one, -dividend, result))


def _shift(function: str, x: Value, count: Value) -> Value:
    """A count that is negative, or the whole width or more, shifts every bit out."""
    width = 8 * x.dtype.size
    unsigned = count.reinterpret(BY_NAME[f"u{width}"])
    if function == "shr" and x.dtype.is_signed:
        return x >> unsigned.min(width - 1).reinterpret(x.dtype)
    shifted = primitive(function, x, count)
    return where(unsigned < width, shifted, 0)


def _part(bits: int, word: Value, number: Value) -> Value:
    width = 8 * word.dtype.size
    below = (number & width // bits - 1) * bits
    if word.dtype.is_signed:
        return word << (width - bits) - below >> width - bits
    return word >> below & (1 << bits) - 1


_OF_ANY_TYPE: Definitions = {
    "neg": operator.neg,
    "abs": operator.abs,
    "relu": lambda x: where(x <= 0, 0, x),
    "second": lambda first, second: second,
    "sigmoid": lambda x: 1 / (apply("exp", -x) + 1),
}

_OF_INTEGERS: Definitions = {
    "not": lambda x: x ^ -1,
    **{name: partial(_divide, name) for name in ("div", "rem")},
    **{name: partial(_shift, name) for name in ("shl", "shr")},
    "nibble": partial(_part, 4),
    "byte": partial(_part, 8),
    "nibbles": lambda word, number: word >> (number & 1) * 4 & int("0F" * word.dtype.size, 16),
}

# Polynomials of one operand, which give the same bits on every target. In f64 most of these are the C library's.
_OF_F32: Definitions = {
    "exp": elementary.exp,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "sigmoid": elementary.sigmoid,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
}

# What each target supplies, for the types that no table above covers. A CPU calls the C library once for each lane.
_INSTRUCTIONS = ("add", "sub", "mul", "div", "max", "min", "and", "or", "xor", "sqrt", "floor", "ceil", "round")
_IN_C_LIBRARY = ("exp", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "rem")
_PRIMITIVES = frozenset({*_INSTRUCTIONS, *_IN_C_LIBRARY, *COMPARISONS, "where"})


def apply(function: str, *operands: Value) -> Value:
    """Any function but a cast."""
    x, dtype = operands[0], operands[-1].dtype
    if function in _OF_F32 and dtype is DType.F32:
        return x.writer.subroutine(f"{function}_f32", _OF_F32[function], x, dtype)
    if function in _OF_INTEGERS and not dtype.is_float:
        return _OF_INTEGERS[function](*operands)
    if function in _OF_ANY_TYPE:
        return _OF_ANY_TYPE[function](*operands)
    assert function in _PRIMITIVES, f"{function} of {dtype} has no code: add it to _OF_ANY_TYPE in {__file__}"
    return primitive(function, *operands)


def cast(x: Value, dtype: DType) -> Value:
    """A narrow float converts by way of f32."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_narrow:
        return cast(narrow_floats.widened(x), dtype)
    if (x.dtype, dtype) == (DType.F64, DType.F16):
        return narrow_floats.narrowed(narrow_floats.rounded_to_odd(x), dtype)
    return narrow_floats.narrowed(cast(x, DType.F32), dtype) if dtype.is_narrow else x.convert(dtype)
