"""Reductions over whole axes."""

import math
from collections.abc import Callable, Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.registry import operator


def _reduce(
    apply: Callable[[Value, Sequence[int], bool], Value],
    x: Value,
    given: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """A reduction's axes are an attribute in older opsets, and an input in newer ones."""
    chosen = x.axes(axes if given is None else given.integers())
    return apply(x, chosen or range(0 if noop_with_empty_axes else x.rank), bool(keepdims))


def _floating(x: Value) -> Value:
    return x if x.dtype.is_float else x.cast(DType.F64)


def _integer_mean(x: Value, axes: Sequence[int], keep: bool) -> Value:
    """The mean, truncated toward zero. Quotients and remainders are summed apart, as the plain sum may overflow."""
    wide = x.cast(DType.I64 if x.dtype.is_signed else DType.U64)
    count = x.builder.scalar(product(tuple(x.shape[axis] for axis in axes)), wide.dtype)
    remainders = wide.apply("rem", count).reduce("sum", axes, keep)
    whole, rest = (wide / count).reduce("sum", axes, keep) + remainders / count, remainders.apply("rem", count)
    too_high, too_low = (whole > 0).apply("and", rest < 0), (whole < 0).apply("and", rest > 0)
    return (whole - too_high.cast(wide.dtype) + too_low.cast(wide.dtype)).cast(x.dtype)


def root_of_total(total: Value, p: int = 2) -> Value:
    """The last step of a norm. At 0 the root's slope is infinite, and the norm's gradient is 0."""
    total = total.apply("eq", 0).where(0, total)
    return total.apply("sqrt") if p == 2 else total.apply("pow", 1 / p)


def log_of_total(shifted: Value, axes: Sequence[int]) -> Value:
    """log(sum(exp(shifted))), whose peak is 0. The peak's own 1 is left out of the sum, so a tiny rest survives."""
    peaks = shifted.apply("eq", 0).cast(shifted.dtype)
    return ((shifted.apply("exp") - peaks).reduce("sum", axes) + (peaks.reduce("sum", axes) - 1)).apply("log1p")


def log_sum_exp(x: Value, axes: Sequence[int], keep: bool) -> Value:
    terms = _floating(x)
    peak = terms.reduce("max", axes).apply("detach")
    total = (peak.apply("abs") < math.inf).where(peak + log_of_total(terms - peak, axes), peak).cast(x.dtype)
    return total.reshape([size for axis, size in enumerate(total.shape) if keep or axis not in axes])


def _l2_norm(x: Value, axes: Sequence[int], keep: bool) -> Value:
    terms = _floating(x)
    return root_of_total((terms * terms).reduce("sum", axes, keep)).cast(x.dtype)


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int], bool], Value]] = {
    "ReduceSum": lambda x, axes, keep: x.reduce("sum", axes, keep),
    "ReduceMax": lambda x, axes, keep: x.reduce("max", axes, keep),
    "ReduceMin": lambda x, axes, keep: x.reduce("min", axes, keep),
    "ReduceProd": lambda x, axes, keep: x.reduce("prod", axes, keep),
    "ReduceMean": lambda x, axes, keep: x.mean(axes, keep) if x.dtype.is_float else _integer_mean(x, axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: (x * x).reduce("sum", axes, keep),
    "ReduceL1": lambda x, axes, keep: x.apply("abs").reduce("sum", axes, keep),
    "ReduceL2": _l2_norm,
    "ReduceLogSum": lambda x, axes, keep: _floating(x).reduce("sum", axes, keep).apply("log").cast(x.dtype),
    "ReduceLogSumExp": log_sum_exp,
}
for _name, _apply in _REDUCTIONS.items():
    operator(_name, _apply)(_reduce)


def _extreme_position(x: Value, axis: int, reduction: Reduction, keep: bool = True, last: bool = False) -> Value:
    # A NaN is the extreme wherever it occurs, as in NumPy.
    attains = x.apply("eq", x.reduce(reduction, [axis])).apply("or", x.apply("ne", x))
    positions = x.builder.iota(x.shape[axis]).along(axis, x.rank)
    if last:
        return attains.where(positions, 0).reduce("max", [axis], keep)
    return attains.where(positions, DType.I64.highest).reduce("min", [axis], keep)


@operator("ArgMax", "max")
@operator("ArgMin", "min")
def arg_extreme(extreme: Reduction, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if x.shape[x.axis(axis)] == 0:
        raise ShapeError(f"the axis {axis} is empty, so no position holds its {extreme}")
    return _extreme_position(x, x.axis(axis), extreme, bool(keepdims), bool(select_last_index))


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    positions = x.builder.iota(x.shape[axis := x.axis(axis)]).along(axis, x.rank)
    return positions.apply("eq", _extreme_position(x, axis, "max")).cast(x.dtype)


@operator("Hardmax")
def flat_hardmax(x: Value, *, axis: int = 1) -> Value:
    axis = x.axis(axis)
    return hardmax(x.reshape([*x.shape[:axis], product(x.shape[axis:])])).reshape(x.shape)
