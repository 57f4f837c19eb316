"""Forms that have an operator's value, and PyTorch's gradient at a kink or a tie."""

import math
from collections.abc import Sequence

from ocannlc.passes.frontend.building.builder import Value


def bounded(x: Value, function: str, bound: Value | None, *, passes_at_bound: bool) -> Value:
    """`max` or `min`, except that a tie gives `x` the whole gradient or none, and never half."""
    if bound is None:
        return x
    low, high = (bound, x) if function == "max" else (x, bound)
    return (low <= high if passes_at_bound else low < high).where(x, x.apply("detach").apply(function, bound))


def shared_extreme(x: Value, result: Value, axes: Sequence[int]) -> Value:
    """The result of a maximum or a minimum over these axes. Cells that tie share the gradient, as in `amax`."""
    extreme = result.apply("detach").reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    ties = x.apply("eq", extreme).apply("and", extreme.apply("abs") < math.inf)
    count = ties.cast(x.dtype).reduce("sum", axes).apply("max", 1)
    return (extreme + ties.where(x - extreme, 0).reduce("sum", axes) / count).reshape(result.shape)


def with_slopes(result: Value, *slopes: tuple[Value, Value]) -> Value:
    """The result, with its slope given for each operand, where its own steps would give a wrong one or NaN."""

    def linear(own: Value) -> Value:
        changes = ((x.apply("abs") < math.inf).where(x - x.apply("detach"), 0) * s.apply("detach") for x, s in slopes)
        return sum(changes, own.apply("detach"))

    return result.for_grad(linear)
