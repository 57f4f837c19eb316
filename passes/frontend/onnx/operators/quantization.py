"""Quantization: integers to and from floats, and their products."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.onnx.builder import Value, loops
from ocannlc.passes.frontend.onnx.operators.layers import matmul
from ocannlc.passes.frontend.onnx.operators.movement import ceiling_quotient
from ocannlc.passes.frontend.onnx.operators.windows import Sliding, conv
from ocannlc.passes.frontend.onnx.registry import operator
from ocannlc.passes.frontend.onnx.tensors import element_type


def _aligned(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, which holds for the whole tensor, for each position along an axis, or for a block."""
    if block_size > 0:
        axis, index, shape = x.axis(axis), loops("i", x.rank), list(x.shape)
        index[axis], shape[axis] = index[axis] // block_size, ceiling_quotient(shape[axis], block_size)
        return parameter.of_shape(shape).view(x.shape, index)
    if parameter.shape in ((), (1,)):
        return parameter.reshape(())
    return parameter.reshape([x.shape[x.axis(axis)]]).along(x.axis(axis), x.rank)


def _rounded(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """The cast saturates."""
    whole = steps.apply("round")
    return (whole if zero is None else whole + zero.cast(whole.dtype)).cast(dtype)


def _centred(x: Value, zero: Value | None) -> Value:
    return x.cast(DType.I32) if zero is None else x.cast(DType.I32) - zero.cast(DType.I32)


@operator("QuantizeLinear", ignoring=["saturate"])
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else DType.U8 if zero is None else zero.dtype
    division = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else DType.F64
    top, bottom = (value.cast(division).cast(division.widened) for value in (x, _aligned(scale, x, axis, block_size)))
    steps = (top / bottom).cast(division).cast(division.widened)
    return _rounded(steps, zero and _aligned(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    steps = _centred(x, zero and _aligned(zero, x, axis, block_size)).cast(DType.F32)
    result = steps * _aligned(scale, x, axis, block_size).cast(DType.F32)
    return result.cast(element_type(output_dtype) if output_dtype else scale.dtype)


def _per_row(parameter: Value) -> Value:
    return parameter.along(0, 2) if parameter.rank == 1 and parameter.shape != (1,) else parameter


@operator("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_centred(a, a_zero and _per_row(a_zero)), _centred(b, b_zero))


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
