"""Powers and means of integers, which are exact wherever their type holds the result."""

from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.onnx.builder import Value

# A larger power of 2 fits no type.
_EXPONENT_BITS = 6
_SMALL_EXPONENTS = range(1 << _EXPONENT_BITS)


def _constant_power(base: Value, exponent: int) -> Value:
    if exponent <= 1:
        return base if exponent else base.builder.scalar(1, base.dtype).expand(base.shape)
    even = _constant_power(base * base, exponent // 2)
    return even * base if exponent % 2 else even


def power(base: Value, exponent: Value) -> Value:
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


def mean(x: Value, axes: Sequence[int], keep: bool) -> Value:
    """The mean, truncated toward zero. Quotients and remainders are summed apart, as the plain sum may overflow."""
    wide = x.cast(DType.I64 if x.dtype.is_signed else DType.U64)
    count = x.builder.scalar(product(tuple(x.shape[axis] for axis in axes)), wide.dtype)
    remainders = wide.apply("rem", count).reduce("sum", axes, keep)
    whole, rest = (wide / count).reduce("sum", axes, keep) + remainders / count, remainders.apply("rem", count)
    too_high, too_low = (whole > 0).apply("and", rest < 0), (whole < 0).apply("and", rest > 0)
    return (whole - too_high.cast(wide.dtype) + too_low.cast(wide.dtype)).cast(x.dtype)
