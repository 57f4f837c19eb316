"""Conversions between f32 and the narrow floats, which code holds as their bits. They round to nearest even."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value

_F32_INFINITY, _F16_INFINITY = 0x7F800000, 0x7C00


def _half(value: Value) -> str:
    return "half" if value.lanes == 1 else f"<{value.lanes} x half>"


def _converts_f16(e: Emitter) -> bool:
    return not {"f16c", "neon"}.isdisjoint(e.cpu.features)


def _rounded_shift(e: Emitter, bits: Value, count: int) -> Value:
    odd = e.binary("and", e.binary("lshr", bits, count), 1)
    return e.binary("lshr", e.binary("add", e.binary("add", bits, (1 << count - 1) - 1), odd), count)


def _widened_byte(e: Emitter, value: Value) -> Value:
    """Through f16, whose upper byte e5m2 is, and whose subnormals line up with e4m3's if that is 256 times smaller."""
    if value.dtype is DType.E5M2:
        return widened(e, e.convert("bitcast", e.binary("shl", e.convert("zext", value, DType.U16), 8), DType.F16))
    bits = e.binary("shl", e.convert("sext", value, DType.U16), 7)
    # The exponent's top bit is now a copy of the sign. Only NaN, all ones, carries into it, and so ends with it set.
    bits = e.binary("xor", bits, e.binary("and", e.binary("add", bits, 0x80), 0x4000))
    return e.binary("fmul", widened(e, e.convert("bitcast", bits, DType.F16)), 256.0)


def widened(e: Emitter, value: Value) -> Value:
    if value.dtype.size == 1:
        return _widened_byte(e, value)
    if value.dtype is DType.F16 and _converts_f16(e):
        half = e.emit(f"bitcast {value} to {_half(value)}", value.dtype, value.lanes)
        wide = Value("", DType.F32, value.lanes)
        return e.emit(f"fpext {_half(value)} {half.text} to {wide.type}", DType.F32, value.lanes)
    bits = e.convert("zext", value, DType.U32)
    if value.dtype is DType.BF16:
        return e.convert("bitcast", e.binary("shl", bits, 16), DType.F32)
    size = e.binary("and", bits, 0x7FFF)
    # The two fractions differ by 13 bits, and the two exponent biases by 112.
    moved = e.binary("shl", size, 13)
    finite = e.convert("bitcast", e.binary("fmul", e.convert("bitcast", moved, DType.F32), 2.0**112), DType.U32)
    unsigned = e.select(e.binary("icmp ult", size, _F16_INFINITY), finite, e.binary("or", moved, _F32_INFINITY))
    return e.convert("bitcast", e.binary("or", unsigned, e.binary("shl", e.binary("and", bits, 0x8000), 16)), DType.F32)


def narrowed(e: Emitter, value: Value, dtype: DType) -> Value:
    if dtype is DType.F16 and _converts_f16(e):
        half = e.emit(f"fptrunc {value} to {_half(value)}", dtype, value.lanes)
        return e.emit(f"bitcast {_half(value)} {half.text} to {half.type}", dtype, value.lanes)
    bits, is_nan = e.convert("bitcast", value, DType.U32), e.binary("fcmp uno", value, value)
    encoding = dtype.encoding
    if dtype is DType.BF16:
        return e.convert("trunc", e.select(is_nan, encoding.nan, _rounded_shift(e, bits, 16)), dtype)
    size = e.binary("and", bits, 0x7FFFFFFF)
    rebias, dropped = 127 - encoding.bias << 23, 23 - encoding.fraction_bits
    normal = e.intrinsic("umin", _rounded_shift(e, e.binary("sub", size, rebias), dropped), encoding.overflow)
    # Adding this leaves a subnormal's bits, rounded, at the bottom of the fraction.
    lift = encoding.size_of(1) * 2.0**23
    lifted = e.convert("bitcast", e.binary("fadd", e.convert("bitcast", size, DType.F32), lift), DType.U32)
    unsigned = e.select(e.binary("icmp ult", size, rebias + (1 << 23)), e.binary("and", lifted, 0x7FFF), normal)
    sign = e.binary("shl", e.binary("lshr", bits, 31), 8 * dtype.size - 1)
    return e.convert("trunc", e.binary("or", e.select(is_nan, encoding.nan, unsigned), sign), dtype)


def rounded_to_odd(e: Emitter, value: Value) -> Value:
    """An f64 as an f32 that remembers whether it was exact, so that rounding it again gives the nearest f16."""
    near = e.convert("fptrunc", value, DType.F32)
    bits, back = e.convert("bitcast", near, DType.U32), e.convert("fpext", near, DType.F64)
    overshot = e.binary("fcmp ogt", e.intrinsic("fabs", back), e.intrinsic("fabs", value))
    odd = e.binary("or", e.binary("sub", bits, e.convert("zext", overshot, DType.U32)), 1)
    return e.convert("bitcast", e.select(e.binary("fcmp one", back, value), odd, bits), DType.F32)
