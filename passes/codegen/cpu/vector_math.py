"""f32 functions as vector polynomials. LLVM's own would become one library call for each lane.

The coefficients are minimax fits, rounded to f32 one at a time. Tests hold the errors in ulps.
"""

import math
from collections.abc import Callable, Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.cpu.emitter import Emitter, Value, constant

_LN2 = math.log(2)
# Few enough bits that its product with any exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = _LN2 - LN2_HIGH
# Adding this leaves a whole number in the low bits of a float.
ROUNDER = 1.5 * 2**23
BIAS = 127

# (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2
EXP = (0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743)
# (log(1 + f) - f) / f^2, for 1 + f between the roots of 1/2 and of 2
LOG = (
    -0.49999988,
    0.33333325,
    -0.25001606,
    0.20002005,
    -0.16608536,
    0.14180955,
    -0.13246809,
    0.12911437,
    -0.076206125,
)
# (tanh(x) / x - 1) / x^2 in powers of x^2, for |x| <= 0.625
TANH = (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203)
# log(1 - erf(x)) / x + 1, for x up to 4
ERF = (
    -0.12837917,
    -0.63661957,
    -0.102776326,
    0.019148182,
    0.00016814788,
    -0.0016736316,
    0.0006359133,
    -0.000118377924,
    9.327023e-06,
)


def polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(x.dtype, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = e.multiply_add(total, x, coefficient)
    return total


def _at_most(e: Emitter, x: Value, limit: float) -> Value:
    """A NaN stays."""
    return e.select(e.binary("fcmp ogt", x, limit), limit, x)


def _in_powers_of_two(e: Emitter, x: Value, bias: int) -> tuple[Value, Value]:
    """The whole number nearest to `x / ln(2)`; and a word whose low bits are that plus the bias."""
    rounded = e.multiply_add(x, 1 / _LN2, ROUNDER + bias)
    return e.binary("fsub", rounded, ROUNDER + bias), e.convert("bitcast", rounded, DType.I32)


def _mantissa(e: Emitter, x: Value, n: Value) -> Value:
    return polynomial(e, e.multiply_add(n, -LN2_LOW, e.multiply_add(n, -LN2_HIGH, x)), (1.0, 1.0, *EXP))


def _power(e: Emitter, exponent: Value) -> Value:
    return e.convert("bitcast", e.binary("shl", exponent, 23), DType.F32)


def _one_plus_exp(e: Emitter, x: Value) -> Value:
    """For x from -87 to 89. It overflows a little early."""
    n, exponent = _in_powers_of_two(e, x, BIAS)
    return e.multiply_add(_mantissa(e, x, n), _power(e, exponent), 1.0)


def exp(e: Emitter, x: Value) -> Value:
    # Masked scores must not reach zero by underflowing, which costs a microcode assist.
    vanishes = e.binary("fcmp olt", x, -104.0)
    x = e.select(vanishes, 0.0, _at_most(e, x, 89.0))
    n, exponents = _in_powers_of_two(e, x, 2 * BIAS)
    result = _mantissa(e, x, n)
    if x.lanes == 16 and "avx512f" in e.cpu.features:
        whole, current_rounding = constant(DType.I16, -1), constant(DType.I32, 4)
        operands = [result, n, result, whole, current_rounding]
        return e.select(vanishes, 0.0, e.call("llvm.x86.avx512.mask.scalef.ps.512", operands, DType.F32, 16))
    # In two halves, because 2^n alone need not be a normal float. The bits are the same as above.
    half = e.binary("lshr", exponents, 1)
    for part in (half, e.binary("sub", exponents, half)):
        result = e.binary("fmul", result, _power(e, part))
    return e.select(vanishes, 0.0, result)


def sigmoid(e: Emitter, x: Value) -> Value:
    negated = _at_most(e, e.emit(f"fneg {x}", x.dtype, x.lanes), 89.0)
    return e.binary("fdiv", 1.0, _one_plus_exp(e, e.select(e.binary("fcmp olt", negated, -20.0), -20.0, negated)))


def log(e: Emitter, x: Value) -> Value:
    subnormal = e.binary("fcmp olt", x, 2.0**-126)
    bits = e.convert("bitcast", e.select(subnormal, e.binary("fmul", x, 2.0**23), x), DType.I32)
    root_of_half = 0x3F3504F3
    exponent = e.binary("ashr", e.binary("sub", bits, root_of_half), 23)
    mantissa = e.convert("bitcast", e.binary("sub", bits, e.binary("shl", exponent, 23)), DType.F32)
    n = e.convert("sitofp", e.select(subnormal, e.binary("sub", exponent, 23), exponent), DType.F32)
    f = e.binary("fsub", mantissa, 1.0)
    small = e.multiply_add(e.binary("fmul", f, f), polynomial(e, f, LOG), e.binary("fmul", n, LN2_LOW))
    result = e.multiply_add(n, LN2_HIGH, e.binary("fadd", small, f))
    result = e.select(e.binary("fcmp oeq", x, math.inf), math.inf, result)
    result = e.select(e.binary("fcmp oeq", x, 0.0), -math.inf, result)
    return e.select(e.binary("fcmp ult", x, 0.0), math.nan, result)


def log1p(e: Emitter, x: Value) -> Value:
    """The logarithm of the rounded sum, plus what the rounding lost."""
    rounded = e.binary("fadd", x, 1.0)
    lost = e.binary("fdiv", e.binary("fsub", x, e.binary("fsub", rounded, 1.0)), rounded)
    return e.binary("fadd", log(e, rounded), e.select(e.binary("fcmp ord", lost, lost), lost, 0.0))


def tanh(e: Emitter, x: Value) -> Value:
    size = _at_most(e, e.intrinsic("fabs", x), 10.0)
    square = e.binary("fmul", size, size)
    near = e.multiply_add(e.binary("fmul", size, square), polynomial(e, square, TANH), size)
    far = e.binary("fsub", 1.0, e.binary("fdiv", 2.0, _one_plus_exp(e, e.binary("fadd", size, size))))
    return e.intrinsic("copysign", e.select(e.binary("fcmp olt", size, 0.625), near, far), x)


def erf(e: Emitter, x: Value) -> Value:
    """As `1 - exp(z)`, with the 1 taken from the power of two. That is exact near zero, so one formula serves."""
    size = _at_most(e, e.intrinsic("fabs", x), 4.0)
    z = e.multiply_add(size, polynomial(e, size, ERF), e.emit(f"fneg {size}", x.dtype, x.lanes))
    n, exponent = _in_powers_of_two(e, z, BIAS)
    r, power = e.multiply_add(n, -_LN2, z), _power(e, exponent)
    excess = e.multiply_add(e.binary("fmul", r, r), polynomial(e, r, EXP), r)
    total = e.multiply_add(e.emit(f"fneg {power}", x.dtype, x.lanes), excess, e.binary("fsub", 1.0, power))
    return e.intrinsic("copysign", total, x)


POLYNOMIALS: dict[str, Callable[[Emitter, Value], Value]] = {
    f.__name__: f for f in (exp, sigmoid, log, log1p, tanh, erf)
}
