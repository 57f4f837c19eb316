"""Elementwise functions. Their operands broadcast, row by row."""

from collections.abc import Callable

from ocannlc.lang.tensor import Operand, Tensor, pointwise, promote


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
relu = _unary("relu")
round = _unary("round")
sigmoid = _unary("sigmoid")
sin = _unary("sin")
sqrt = _unary("sqrt")
tanh = _unary("tanh")


def maximum(first: Operand, second: Operand) -> Tensor:
    """The greater of two cells, or NaN if either is."""
    return pointwise("max", first, second)


def minimum(first: Operand, second: Operand) -> Tensor:
    """The lesser of two cells, or NaN if either is."""
    return pointwise("min", first, second)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Tensor:
    return pointwise("where", condition, chosen, otherwise)


def detach(x: Operand) -> Tensor:
    """`x`, but no gradient flows through it."""
    return pointwise("detach", x)


def unless_evaluating(usual: Operand, evaluating: Operand) -> Tensor:
    """`usual`, except in a training step's held-out evaluation."""
    return pointwise("unless_evaluating", usual, evaluating)


def unless_training(usual: Operand, training: Operand) -> Tensor:
    """`usual`, except where an optimizer's step trains. That step's held-out evaluation gives `usual` too."""
    return pointwise("unless_training", usual, training)


def rsqrt(x: Operand) -> Tensor:
    return 1 / sqrt(x)


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """A bound of None is no bound. At a bound, `x` gets the whole gradient, as in PyTorch's `clamp`."""
    x, *bounds = promote(x, *(bound for bound in (low, high) if bound is not None))
    plain = whole = x
    if low is not None:
        plain, whole = maximum(plain, bounds[0]), where(bounds[0] <= whole, whole, maximum(whole, bounds[0]))
    if high is not None:
        plain, whole = minimum(plain, bounds[-1]), where(whole <= bounds[-1], whole, minimum(whole, bounds[-1]))
    return pointwise("unless_differentiating", plain, whole)
