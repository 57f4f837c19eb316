"""Arithmetic, logic and bits."""

import math
from functools import reduce

from onnx import TensorProto

from ocannlc.formats.errors import InputError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.registry import operator, require_choice
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, element_type

_DIRECT = {
    **{name: name.lower() for name in ("Abs", "Neg", "Exp", "Log", "Log1p", "Sqrt", "Tanh", "Erf", "Sigmoid", "Sin")},
    **{name: name.lower() for name in ("Cos", "Floor", "Ceil", "Round", "Relu", "Add", "Sub", "Mul", "Where")},
    **{f"{kind}{name}": name.lower() for kind in ("", "Bitwise") for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
# A larger power of 2 fits no integer type.
_EXPONENT_BITS = 6
_SMALL_EXPONENTS = range(1 << _EXPONENT_BITS)

for _name, _function in _DIRECT.items():
    operator(_name, _function)(lambda function, first, *others: first.apply(function, *others))
for _name, _function in {"Max": "max", "Min": "min", "Sum": "add"}.items():
    operator(_name, _function)(lambda function, *operands: reduce(lambda a, b: a.apply(function, b), operands))

operator("Greater")(lambda a, b: b < a)
operator("GreaterOrEqual")(lambda a, b: b <= a)
operator("Reciprocal")(lambda x: 1 / x)
operator("IsNaN")(lambda x: x.apply("ne", x))
operator("Mean")(lambda *operands: reduce(Value.__add__, operands) / len(operands))


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    if to in SHORT_INTEGERS or x in x.builder.bits:
        raise UnsupportedError("the bits of integers that are shorter than a byte are not supported")
    if (dtype := element_type(to)).size != x.dtype.size:
        raise InputError(f"{x.dtype} and {dtype} have different numbers of bits")
    if dtype is x.dtype or not (dtype.is_float or x.dtype.is_float):
        return x.cast(dtype)
    if x.dtype is DType.BF16:
        # Its bits are the upper half of an f32's.
        x = bit_cast(x.cast(DType.F32), to=TensorProto.UINT32).apply("shr", 16).cast(DType.U16)
    return x.builder.add(graph.Pointwise("bitcast", (x.tensor.ref,)), dtype, x.shape)


def _constant_power(base: Value, exponent: int) -> Value:
    if exponent <= 1:
        return base if exponent else base.builder.scalar(1, base.dtype).expand(base.shape)
    even = _constant_power(base * base, exponent // 2)
    return even * base if exponent % 2 else even


def _integer_power(base: Value, exponent: Value) -> Value:
    """Powers are taken by repeated squaring, because f64 lacks the low digits of a large result."""
    known = exponent.sizes()[0] if exponent.cells is not None and exponent.cells.size == 1 else None
    if isinstance(known, int | float) and known in _SMALL_EXPONENTS:
        return _constant_power(base, int(known)).reshape([*[1] * (exponent.rank - base.rank), *base.shape])
    whole, square, exact = exponent.cast(DType.I64), base, base.builder.scalar(1, base.dtype)
    for bit in range(_EXPONENT_BITS):
        exact = exact * whole.apply("and", 1 << bit).apply("ne", 0).where(square, 1)
        square = square * square
    small = (whole > -1).apply("and", whole < len(_SMALL_EXPONENTS))
    is_whole = whole.cast(exponent.dtype).apply("eq", exponent)
    covered = is_whole.apply("and", small.apply("or", base.apply("abs").apply("eq", 1)))
    return covered.where(exact, base.cast(DType.F64).apply("pow", exponent.cast(DType.F64)).cast(base.dtype))


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    exponent = base.builder.frozen(exponent)
    return base.apply("pow", exponent.cast(base.dtype)) if base.dtype.is_float else _integer_power(base, exponent)


@operator("Div", "div")
def _divided(function: str, a: Value, b: Value) -> Value:
    """An integer divisor of zero fails the call. In arithmetic on sizes, `shapes` reports it."""
    result = a.apply(function, b)
    if b.dtype.is_float or result.cells is not None:
        return result
    return result.requiring(b.apply("ne", 0), f"{a.builder.site.origin.place} divides an integer by zero")


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = _divided("rem", a, b)
    if fmod or not a.dtype.is_signed:
        return rest
    wrong_sign = rest.apply("ne", 0).apply("and", (rest < 0).apply("xor", b < 0))
    rest = wrong_sign.where(rest + b, rest)
    if not a.dtype.is_float:
        return rest
    # A zero takes the divisor's sign too. The gradient does not care for that, and must still pass.
    return rest.apply("eq", 0).where((b < 0).where(a.builder.scalar(-0.0, a.dtype), 0.0), rest).for_grad(lambda _: rest)


@operator("Sign")
def sign(x: Value) -> Value:
    return (x > 0).where(1, (x < 0).where(-1, x) if x.dtype.is_signed else x)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return x.apply("eq", low).apply("or", x.apply("eq", high))


@operator("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


@operator("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    require_choice("direction", direction, "LEFT", "RIGHT")
    if direction == "LEFT":
        return x.apply("shl", amount)
    # `shr` brings in zeros, so a negative number is inverted before and after.
    sign = -(x < 0).cast(x.dtype)
    return x.apply("xor", sign).apply("shr", amount).apply("xor", sign)
