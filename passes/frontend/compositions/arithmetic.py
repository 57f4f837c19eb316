"""Powers, quotients and shifts, at the edges where the primitives alone would be wrong."""

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value, require_choice

# A larger power of 2 fits no integer type.
_EXPONENT_BITS = 6
_SMALL_EXPONENTS = range(1 << _EXPONENT_BITS)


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


def power(base: Value, exponent: Value) -> Value:
    exponent = base.builder.frozen(exponent)
    return base.apply("pow", exponent.cast(base.dtype)) if base.dtype.is_float else _integer_power(base, exponent)


def divided(function: str, a: Value, b: Value) -> Value:
    """An integer divisor of zero fails the call. In arithmetic on sizes, `shapes` reports it."""
    result = a.apply(function, b)
    if b.dtype.is_float or result.cells is not None:
        return result
    return result.requiring(b.apply("ne", 0), f"{a.builder.site.origin.place} divides an integer by zero")


def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = divided("rem", a, b)
    if fmod or not a.dtype.is_signed:
        return rest
    wrong_sign = rest.apply("ne", 0).apply("and", (rest < 0).apply("xor", b < 0))
    rest = wrong_sign.where(rest + b, rest)
    if not a.dtype.is_float:
        return rest
    # A zero takes the divisor's sign too. The gradient does not care for that, and must still pass.
    return rest.apply("eq", 0).where((b < 0).where(a.builder.scalar(-0.0, a.dtype), 0.0), rest).for_grad(lambda _: rest)


def sign(x: Value) -> Value:
    return (x > 0).where(1, (x < 0).where(-1, x) if x.dtype.is_signed else x)


def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    require_choice("direction", direction, "LEFT", "RIGHT")
    if direction == "LEFT":
        return x.apply("shl", amount)
    # `shr` brings in zeros, so a negative number is inverted before and after.
    sign = -(x < 0).cast(x.dtype)
    return x.apply("xor", sign).apply("shr", amount).apply("xor", sign)
