"""Elementary functions. They keep their relative accuracy near zero, and do not overflow early."""

import math
from collections.abc import Callable

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.frontend.building.builder import Value

# Past this, 1 is lost beside a square, even in f64.
_LARGE = 2.0**28
_TAN_PI_8 = math.sqrt(2) - 1


def _odd(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Extends a function of arguments that are not negative."""

    def extended(x: Value) -> Value:
        result = function((x < 0).where(-x, x))
        return x.apply("abs").apply("lt", 1 / _LARGE).where(x, (x < 0).where(-result, result))

    return extended


def expm1(x: Value) -> Value:
    near = x.apply("abs") < 0.5
    half = (near.where(x, 0) * 0.5).apply("tanh")
    return (x.apply("abs") < 1 / _LARGE**2).where(x, near.where(half * 2 / (-half + 1), x.apply("exp") - 1))


def _exponential_halves(x: Value) -> tuple[Value, Value]:
    """exp(x) / 2 and exp(-x) / 2, through exp(x / 2), which overflows later."""
    root = (x * 0.5).apply("exp")
    return root * 0.5 * root, 0.5 / root / root


@_odd
def sinh(x: Value) -> Value:
    (rising, falling), small = _exponential_halves(x), expm1((x < 1).where(x, 0))
    return (x < 1).where((small + small / (small + 1)) * 0.5, rising - falling)


@_odd
def asinh(x: Value) -> Value:
    square = x * x
    moderate = (x + square / ((square + 1).apply("sqrt") + 1)).apply("log1p")
    return (x > _LARGE).where(x.apply("max", 1).apply("log") + math.log(2), moderate)


def acosh(x: Value) -> Value:
    moderate = (x - 1 + (x - 1).apply("sqrt") * (x + 1).apply("sqrt")).apply("log1p")
    return (x > _LARGE).where(x.apply("log") + math.log(2), moderate)


@_odd
def atanh(x: Value) -> Value:
    return (x * 2 / (-x + 1)).apply("log1p") * 0.5


@_odd
def atan(x: Value) -> Value:
    """Taylor's series around the nearest of 0, 1 and infinity."""
    low, high = x <= _TAN_PI_8, x > 1 / _TAN_PI_8
    offset = high.where(-1, low.where(x, x - 1)) / high.where(x, low.where(1, x + 1))
    square, series = offset * offset, x.builder.scalar(0, x.dtype)
    for power in range(41 if x.dtype is DType.F64 else 19, 1, -2):
        series = (series + (-1) ** (power // 2) / power) * square
    centre = (high.cast(x.dtype) + low.apply("not").cast(x.dtype)) * (math.pi / 4)
    return centre + (offset + offset * series)


def asin(x: Value) -> Value:
    return atan(x / ((-x + 1) * (x + 1)).apply("sqrt"))


def acos(x: Value) -> Value:
    return atan(((-x + 1) / (x + 1)).apply("sqrt")) * 2


def tan(x: Value) -> Value:
    return x.apply("sin") / x.apply("cos")


def cosh(x: Value) -> Value:
    return Value.__add__(*_exponential_halves(x.apply("abs")))
