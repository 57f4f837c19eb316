"""Quantization: integers to and from floats, and their products."""

from collections.abc import Sequence

import numpy as np

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.tensors.weights import values_of
from ocannlc.lang.tensor import make
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.layers import matmul
from ocannlc.passes.frontend.compositions.movement import ceiling_quotient
from ocannlc.passes.frontend.compositions.windows import Sliding, conv
from ocannlc.passes.frontend.onnx.operators.casts import converted
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.short_integers import marked, range_of
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, element_type

_EXTREMES: tuple[Reduction, ...] = ("min", "max")


def _aligned(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, which holds for the whole tensor, for each position along an axis, or for a block."""
    if block_size > 0:
        axis, index, shape = x.axis(axis), loops("i", x.rank), list(x.shape)
        index[axis], shape[axis] = index[axis] // block_size, ceiling_quotient(shape[axis], block_size)
        return parameter.of_shape(shape).view(x.shape, index)
    if parameter.shape in ((), (1,)):
        return parameter.reshape(())
    return parameter.reshape([x.shape[x.axis(axis)]]).along(x.axis(axis), x.rank)


def _simplified(zero: Value | None) -> Value | None:
    """A zero point that is the same in all its cells, as one number. Then a product can see that it is 0."""
    if zero is None or not zero.dtype.is_integer or not zero.rank:
        return zero
    if zero.cells is not None:
        cells = set(zero.cells.flat)
    elif isinstance(param := zero.tensor.node.operation, graph.Param):
        shape = tuple(size for size in zero.shape if isinstance(size, int))
        weight = Weight(param.name, zero.tensor.ref, zero.dtype, shape, "", param.data, trainable=False)
        cells = set(np.unique(values_of(weight)).tolist())
    else:
        return zero
    if len(cells) == 1:
        return zero.builder.scalar(cells.pop(), zero.dtype).expand(zero.shape)
    # Known cells would be widened now, and a product must still see that they are bytes.
    copy = make(graph.Reshape(zero.tensor.ref, zero.shape), zero.dtype, (zero.tensor,), zero.builder.site)
    return zero.builder.adopt(copy, zero.shape)


def _rounded(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """The cast saturates."""
    whole = steps.apply("round")
    return (whole if zero is None else whole + zero.cast(whole.dtype)).cast(dtype)


def _centred(x: Value, zero: Value | None) -> Value:
    wide = DType.F32 if x.dtype.is_float else DType.I32
    return x.cast(wide) if zero is None else x.cast(wide) - zero.cast(wide)


@operator("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else DType.U8 if zero is None else zero.dtype
    bits = SHORT_INTEGERS.get(output_dtype) or (x.builder.bits.get(zero) if zero else None)
    division = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else DType.F64
    top, bottom = (value.cast(division).cast(division.widened) for value in (x, _aligned(scale, x, axis, block_size)))
    steps, zero = (top / bottom).cast(division).cast(division.widened), zero and _aligned(zero, x, axis, block_size)
    if dtype.is_float:
        return converted(steps if zero is None else steps + zero.cast(steps.dtype), dtype, None, saturate=saturate)
    codes = _rounded(steps, zero, dtype)
    return marked(codes.clamped(*range_of(dtype, bits)), bits) if bits else codes


def dynamic_parameters(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The scale and the zero point with which u8 covers 0 and the range along these axes."""
    least, most = (x.reduce(extreme, axes).apply(extreme, 0) for extreme in _EXTREMES)
    # ONNX would divide zero by zero, where ONNX Runtime takes a scale of 1.
    scale = most.apply("eq", least).where(1, (most - least) / 255)
    return scale, _rounded(0 - least / scale, None, DType.U8)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    scale, zero = (each.reshape(()) for each in dynamic_parameters(x, range(x.rank)))
    return [quantize(x, scale, zero), scale, zero]


@operator("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    zero = _simplified(zero)
    steps = _centred(x, zero and _aligned(zero, x, axis, block_size)).cast(DType.F32)
    result = steps * _aligned(scale, x, axis, block_size).cast(DType.F32)
    return result.cast(element_type(output_dtype) if output_dtype else scale.dtype)


def _per_row(parameter: Value) -> Value:
    return parameter.along(0, 2) if parameter.rank == 1 and parameter.shape != (1,) else parameter


@operator("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_centred(a, a_zero and _per_row(a_zero)), _centred(b, _simplified(b_zero)))


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    total = integer_matmul(a, b, a_zero, b_zero).cast(DType.F64)
    factor = (_per_row(a_scale) * b_scale / _per_row(scale)).cast(DType.F64)
    return _rounded(total * factor, _per_row(zero), zero.dtype).reshape(total.shape)


@operator("ConvInteger")
def integer_conv(
    x: Value, weights: Value, x_zero: Value | None = None, weights_zero: Value | None = None, *, sliding: Sliding
) -> Value:
    x = _centred(x, x_zero and x_zero.reshape(()))
    weights_zero = _simplified(weights_zero)
    weights = _centred(weights, weights_zero and _aligned(weights_zero, weights, 0))
    return conv(x, weights, sliding=sliding)


@operator("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    sliding: Sliding,
) -> Value:
    total = integer_conv(x, weights, x_zero, weights_zero, sliding=sliding)
    total = total if bias is None else total + _aligned(bias, total, 1)
    factor = x_scale.reshape(()) * _aligned(weights_scale, total, 1) / scale.reshape(())
    return _rounded(total.cast(DType.F64) * factor.cast(DType.F64), zero.reshape(()), zero.dtype)
