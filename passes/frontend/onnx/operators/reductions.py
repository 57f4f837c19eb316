"""Reductions over whole axes."""

from collections.abc import Callable, Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.reductions import (
    arg_extreme,
    extreme_position,
    floating,
    log_sum_exp,
    root_of_total,
)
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


def _integer_mean(x: Value, axes: Sequence[int], keep: bool) -> Value:
    """The mean, truncated toward zero. Quotients and remainders are summed apart, as the plain sum may overflow."""
    wide = x.cast(DType.I64 if x.dtype.is_signed else DType.U64)
    count = x.builder.scalar(product(tuple(x.shape[axis] for axis in axes)), wide.dtype)
    remainders = wide.apply("rem", count).reduce("sum", axes, keep)
    whole, rest = (wide / count).reduce("sum", axes, keep) + remainders / count, remainders.apply("rem", count)
    too_high, too_low = (whole > 0).apply("and", rest < 0), (whole < 0).apply("and", rest > 0)
    return (whole - too_high.cast(wide.dtype) + too_low.cast(wide.dtype)).cast(x.dtype)


def _l2_norm(x: Value, axes: Sequence[int], keep: bool) -> Value:
    terms = floating(x)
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
    "ReduceLogSum": lambda x, axes, keep: floating(x).reduce("sum", axes, keep).apply("log").cast(x.dtype),
    "ReduceLogSumExp": log_sum_exp,
}
for _name, _apply in _REDUCTIONS.items():
    operator(_name, _apply)(_reduce)
operator("ArgMax", "max")(arg_extreme)
operator("ArgMin", "min")(arg_extreme)


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    positions = x.builder.iota(x.shape[axis := x.axis(axis)]).along(axis, x.rank)
    return positions.apply("eq", extreme_position(x, axis, "max")).cast(x.dtype)


@operator("Hardmax")
def flat_hardmax(x: Value, *, axis: int = 1) -> Value:
    axis = x.axis(axis)
    return hardmax(x.reshape([*x.shape[:axis], product(x.shape[axis:])])).reshape(x.shape)
