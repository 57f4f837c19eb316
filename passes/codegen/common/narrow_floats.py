"""Conversions between f32 and the narrow floats, which code holds as their bits. They round to nearest even."""

from functools import partial

from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.passes.codegen.common.values import Value, where

_F32_INFINITY, _F16_INFINITY = 0x7F800000, 0x7C00


def widened(x: Value) -> Value:
    if x.dtype is DType.F16 and x.writer.converts_f16:
        return x.convert(DType.F32)
    return x.writer.subroutine(f"from_{x.dtype}", _from_byte if x.dtype.size == 1 else _from_half, x, DType.F32)


def narrowed(x: Value, dtype: DType) -> Value:
    if (dtype is DType.F16 and x.writer.converts_f16) or (dtype is DType.BF16 and x.writer.rounds_to_bf16):
        return x.convert(dtype)
    bits = x.writer.subroutine(f"to_{dtype}", partial(_encoded, dtype), x, DType.U32)
    return bits.convert(BY_NAME[f"u{8 * dtype.size}"]).reinterpret(dtype)


def rounded_to_odd(x: Value) -> Value:
    """An f64 as an f32 that remembers whether it was exact, so that rounding it again gives the nearest f16."""
    near = x.convert(DType.F32)
    bits, back = near.reinterpret(DType.U32), near.convert(DType.F64)
    odd = (bits - (abs(back) > abs(x)).convert(DType.U32)) | 1
    return where(back.less_or_greater(x), odd, bits).reinterpret(DType.F32)


def _from_byte(x: Value) -> Value:
    """An e5m2 is the upper byte of an f16. An e4m3's subnormals line up with f16's if it is made 256 times smaller."""
    if x.dtype is DType.E5M2:
        return widened((x.reinterpret(DType.U8).convert(DType.U16) << 8).reinterpret(DType.F16))
    bits = x.reinterpret(DType.I8).convert(DType.U16) << 7
    # The exponent's top bit is now a copy of the sign. Only NaN, all ones, carries into it, and so ends with it set.
    bits ^= (bits + 0x80) & 0x4000
    return widened(bits.reinterpret(DType.F16)) * 256.0


def _from_half(x: Value) -> Value:
    bits = x.reinterpret(DType.U16).convert(DType.U32)
    if x.dtype is DType.BF16:
        return (bits << 16).reinterpret(DType.F32)
    size = bits & 0x7FFF
    # The two fractions differ by 13 bits, and the two exponent biases by 112.
    moved = size << 13
    finite = (moved.reinterpret(DType.F32) * 2.0**112).reinterpret(DType.U32)
    unsigned = where(size < _F16_INFINITY, finite, moved | _F32_INFINITY)
    return (unsigned | (bits & 0x8000) << 16).reinterpret(DType.F32)


def _rounded_shift(bits: Value, count: int) -> Value:
    is_odd = (bits >> count) & 1
    return (bits + ((1 << count - 1) - 1) + is_odd) >> count


def _encoded(dtype: DType, x: Value) -> Value:
    """The bits of the narrow float that is nearest to an f32, in a word."""
    bits, is_nan, encoding = x.reinterpret(DType.U32), x.unordered(x), dtype.encoding
    if dtype is DType.BF16:
        return where(is_nan, encoding.nan, _rounded_shift(bits, 16))
    size = bits & 0x7FFFFFFF
    rebias, dropped = 127 - encoding.bias << 23, 23 - encoding.fraction_bits
    normal = _rounded_shift(size - rebias, dropped).min(encoding.overflow)
    # The addition leaves a subnormal's bits, rounded, at the bottom of the fraction.
    lifted = (size.reinterpret(DType.F32) + encoding.size_of(1) * 2.0**23).reinterpret(DType.U32)
    unsigned = where(size < rebias + (1 << 23), lifted & 0x7FFF, normal)
    sign = (bits >> 31) << (8 * dtype.size - 1)
    return where(is_nan, encoding.nan, unsigned) | sign
