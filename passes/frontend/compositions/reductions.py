"""Reductions over whole axes."""

import math
from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.passes.frontend.building.builder import Value


def floating(x: Value) -> Value:
    return x if x.dtype.is_float else x.cast(DType.F64)


def root_of_total(total: Value, p: float = 2) -> Value:
    """The last step of a norm. At 0 the root's slope is infinite, and the norm's gradient is 0."""
    total = total.apply("eq", 0).where(0, total)
    return total.apply("sqrt") if p == 2 else total.apply("pow", 1 / p)


def log_of_total(shifted: Value, axes: Sequence[int]) -> Value:
    """log(sum(exp(shifted))), whose peak is 0. The peak's own 1 is left out of the sum, so a tiny rest survives."""
    peaks = shifted.apply("eq", 0).cast(shifted.dtype)
    return ((shifted.apply("exp") - peaks).reduce("sum", axes) + (peaks.reduce("sum", axes) - 1)).apply("log1p")


def log_sum_exp(x: Value, axes: Sequence[int], keep: bool) -> Value:
    terms = floating(x)
    peak = terms.reduce("max", axes).apply("detach")
    total = (peak.apply("abs") < math.inf).where(peak + log_of_total(terms - peak, axes), peak).cast(x.dtype)
    return total.reshape([size for axis, size in enumerate(total.shape) if keep or axis not in axes])


def extreme_position(x: Value, axis: int, reduction: Reduction, keep: bool = True, last: bool = False) -> Value:
    # A NaN is the extreme wherever it occurs, as in NumPy.
    attains = x.apply("eq", x.reduce(reduction, [axis])).apply("or", x.apply("ne", x))
    positions = x.builder.iota(x.shape[axis]).along(axis, x.rank)
    if last:
        return attains.where(positions, 0).reduce("max", [axis], keep)
    return attains.where(positions, DType.I64.highest).reduce("min", [axis], keep)


def arg_extreme(extreme: Reduction, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if x.shape[x.axis(axis)] == 0:
        raise ShapeError(f"the axis {axis} is empty, so no position holds its {extreme}")
    return extreme_position(x, x.axis(axis), extreme, bool(keepdims), bool(select_last_index))
