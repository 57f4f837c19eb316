"""Elementwise functions. Their operands broadcast, row by row."""

from collections.abc import Callable

from ocannlc.lang.tensor import Operand, Tensor, pointwise


def _unary(function: str) -> Callable[[Operand], Tensor]:
    def apply(x: Operand) -> Tensor:
        return pointwise(function, x)

    apply.__name__ = apply.__qualname__ = function
    apply.__doc__ = f"`{function}` of each cell."
    return apply


abs = _unary("abs")
ceil = _unary("ceil")
cos = _unary("cos")
erf = _unary("erf")
exp = _unary("exp")
floor = _unary("floor")
log = _unary("log")
round = _unary("round")
sigmoid = _unary("sigmoid")
sin = _unary("sin")
sqrt = _unary("sqrt")
tanh = _unary("tanh")


def maximum(first: Operand, second: Operand) -> Tensor:
    """NaN if either is."""
    return pointwise("max", first, second)


def minimum(first: Operand, second: Operand) -> Tensor:
    """NaN if either is."""
    return pointwise("min", first, second)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Tensor:
    return pointwise("where", condition, chosen, otherwise)


def relu(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def rsqrt(x: Operand) -> Tensor:
    return 1 / sqrt(x)


def clip(x: Operand, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)
