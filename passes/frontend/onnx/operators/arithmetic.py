"""Arithmetic, logic and bits."""

import math
from functools import reduce

from onnx import TensorProto

from ocannlc.formats.errors import InputError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.arithmetic import (
    bit_shift,
    divided,
    mod,
    power,
    sign,
)
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, element_type

_DIRECT = {
    **{name: name.lower() for name in ("Abs", "Neg", "Exp", "Log", "Log1p", "Sqrt", "Tanh", "Erf", "Sigmoid", "Sin")},
    **{name: name.lower() for name in ("Cos", "Floor", "Ceil", "Round", "Relu", "Add", "Sub", "Mul", "Where")},
    **{f"{kind}{name}": name.lower() for kind in ("", "Bitwise") for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}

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


operator("Pow")(power)
operator("Div", "div")(divided)
operator("Mod")(mod)
operator("Sign")(sign)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return x.apply("eq", low).apply("or", x.apply("eq", high))


@operator("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


operator("BitShift")(bit_shift)
