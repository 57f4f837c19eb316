"""Reductions over whole axes."""

import math
from collections.abc import Callable, Sequence

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import product
from ocannlc.passes.frontend.onnx.builder import Value
from ocannlc.passes.frontend.onnx.operators import integers
from ocannlc.passes.frontend.onnx.registry import operator


def _reducer(name: str, apply: Callable[[Value, Sequence[int], bool], Value]) -> None:
    """Registers a reduction, whose axes are an attribute in older opsets and an input in newer ones."""

    @operator(name)
    def convert(
        x: Value,
        given: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = x.axes(axes if given is None else given.integers())
        return apply(x, chosen or range(0 if noop_with_empty_axes else x.rank), bool(keepdims))


def _plain(reduction: Reduction) -> Callable[[Value, Sequence[int], bool], Value]:
    return lambda x, axes, keep: x.reduce(reduction, axes, keep)


def _sum_in_floats(
    term: Callable[[Value], Value], finish: Callable[[Value], Value]
) -> Callable[[Value, Sequence[int], bool], Value]:
    def apply(x: Value, axes: Sequence[int], keep: bool) -> Value:
        terms = term(x if x.dtype.is_float else x.cast(DType.F64))
        return finish(terms.reduce("sum", axes, keep)).cast(x.dtype)

    return apply


def root_of_total(total: Value, p: int = 2) -> Value:
    """The last step of a norm. At 0 the root's slope is infinite, and the norm's gradient is 0."""
    total = total.apply("eq", 0).where(0, total)
    return total.apply("sqrt") if p == 2 else total.apply("pow", 1 / p)


def log_of_total(shifted: Value, axes: Sequence[int]) -> Value:
    """log(sum(exp(shifted))), whose peak is 0. The peak's own 1 is left out of the sum, so a tiny rest survives."""
    peaks = shifted.apply("eq", 0).cast(shifted.dtype)
    return ((shifted.apply("exp") - peaks).reduce("sum", axes) + (peaks.reduce("sum", axes) - 1)).apply("log1p")


def log_sum_exp(x: Value, axes: Sequence[int], keep: bool) -> Value:
    terms = x if x.dtype.is_float else x.cast(DType.F64)
    peak = terms.reduce("max", axes).apply("detach")
    total = (peak.apply("abs") < math.inf).where(peak + log_of_total(terms - peak, axes), peak).cast(x.dtype)
    return total.reshape([size for axis, size in enumerate(total.shape) if keep or axis not in axes])


_reducer("ReduceLogSumExp", log_sum_exp)
_reducer("ReduceSum", _plain("sum"))
_reducer("ReduceMax", _plain("max"))
_reducer("ReduceMin", _plain("min"))
_reducer("ReduceProd", _plain("prod"))
_reducer("ReduceMean", lambda x, axes, keep: (Value.mean if x.dtype.is_float else integers.mean)(x, axes, keep))
_reducer("ReduceL1", lambda x, axes, keep: x.apply("abs").reduce("sum", axes, keep))
_reducer("ReduceL2", _sum_in_floats(lambda x: x * x, root_of_total))
_reducer("ReduceSumSquare", lambda x, axes, keep: (x * x).reduce("sum", axes, keep))
_reducer("ReduceLogSum", _sum_in_floats(lambda x: x, lambda total: total.apply("log")))


def _extreme_position(x: Value, axis: int, reduction: Reduction, keep: bool = True, last: bool = False) -> Value:
    # A NaN is the extreme wherever it occurs, as in NumPy.
    attains = x.apply("eq", x.reduce(reduction, [axis])).apply("or", x.apply("ne", x))
    positions = x.builder.iota(x.shape[axis]).along(axis, x.rank)
    if last:
        return attains.where(positions, 0).reduce("max", [axis], keep)
    return attains.where(positions, DType.I64.highest).reduce("min", [axis], keep)


def _arg_extreme(name: str, reduction: Reduction) -> None:
    @operator(name)
    def convert(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        if x.shape[x.axis(axis)] == 0:
            raise ShapeError(f"the axis {axis} is empty, so no position holds its {reduction}")
        return _extreme_position(x, x.axis(axis), reduction, bool(keepdims), bool(select_last_index))


_arg_extreme("ArgMax", "max")
_arg_extreme("ArgMin", "min")


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    positions = x.builder.iota(x.shape[axis := x.axis(axis)]).along(axis, x.rank)
    return positions.apply("eq", _extreme_position(x, axis, "max")).cast(x.dtype)


@operator("Hardmax")
def flat_hardmax(x: Value, *, axis: int = 1) -> Value:
    axis = x.axis(axis)
    return hardmax(x.reshape([*x.shape[:axis], product(x.shape[axis:])])).reshape(x.shape)
