"""Reductions, running totals and sorts."""

import math
from collections.abc import Sequence

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Size, product
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.compositions.kinks import shared_extreme
from ocannlc.passes.frontend.compositions.lookups import gather, gather_elements
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.compositions.ordering import LOG_SUMS, PRODUCTS, SUMS, Total, sorted_positions
from ocannlc.passes.frontend.compositions.reductions import extreme_position, log_sum_exp, root_of_total
from ocannlc.passes.frontend.torch.registry import Call, Operand, operator, with_an_axis

Axes = Sequence[int] | int | None


def _chosen(x: Value, axes: Axes) -> list[int]:
    """No axes are all of them."""
    given = [axes] if isinstance(axes, int) else axes
    return x.axes(given) if given and x.rank else list(range(x.rank))


@operator("sum.default sum.dim_IntList prims.sum", "sum")
@operator("prod.default prod.dim_int prims.prod", "prod")
def _total(reduction: Reduction, call: Call, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return x.cast(DType.I64 if call.dtype is DType.BOOL else call.dtype).reduce(reduction, _chosen(x, axes), keep)


@operator("any.default any.dim any.dims", "max")
@operator("all.default all.dim all.dims", "min")
def _logical(reduction: Reduction, call: Call, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return x.cast(DType.BOOL).reduce(reduction, [] if axes == [] else _chosen(x, axes), keep)


@operator("mean.default mean.dim")
def _mean(call: Call, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return call.operand(x).mean(_chosen(x, axes), keep)


@operator("amax max.default", "max")
@operator("amin min.default", "min")
def _extreme(reduction: Reduction, call: Call, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    result = x.reduce(reduction, chosen := _chosen(x, axes), keep)
    return result.for_grad(lambda own: shared_extreme(x, own, chosen)) if x.dtype.is_float else result


@operator("argmax", "max")
@operator("argmin", "min")
def _position(reduction: Reduction, call: Call, x: Value, axis: int | None, keep: bool) -> Value:
    x = x.reshape([product(x.shape)]) if axis is None else with_an_axis(x)
    return extreme_position(x, x.axis(axis or 0), reduction, keep)


@operator("max.dim", "max")
@operator("min.dim", "min")
def _extreme_and_position(reduction: Reduction, call: Call, x: Value, axis: int, keep: bool) -> list[Value]:
    return [x.reduce(reduction, _chosen(x, axis), keep), _position(reduction, call, x, axis, keep)]


@operator("var_mean.correction")
def _moments(call: Call, x: Value, axes: Axes, *, correction: Operand | None, keepdim: bool) -> list[Value]:
    """It takes two passes, so that a large mean does not cancel."""
    chosen = _chosen(x, axes)
    centred = x - (mean := x.mean(chosen))
    count = call.operand(product(tuple(x.shape[axis] for axis in chosen)))
    freedom = (count - call.operand(1 if correction is None else correction)).apply("max", 0)
    return [(centred * centred).reduce("sum", chosen, keepdim) / freedom, mean]


@operator("var.correction")
def _variance(call: Call, x: Value, axes: Axes, *, correction: Operand | None, keepdim: bool) -> Value:
    return _moments(call, x, axes, correction=correction, keepdim=keepdim)[0]


@operator("std.correction")
def _deviation(call: Call, x: Value, axes: Axes, *, correction: Operand | None, keepdim: bool) -> Value:
    return root_of_total(_variance(call, x, axes, correction=correction, keepdim=keepdim))


operator("prims.var")(lambda call, x, axes, correction: _variance(call, x, axes, correction=correction, keepdim=False))
operator("logsumexp.default")(lambda call, x, axes, keep: log_sum_exp(call.operand(x), _chosen(x, axes), keep))


@operator("linalg_vector_norm")
def _norm(call: Call, x: Value, order: Size, axes: Axes, keep: bool) -> Value:
    if not isinstance(order, int | float):
        raise UnsupportedError("an order that is not fixed is not supported")
    x, chosen = call.operand(x), _chosen(x, axes)
    if math.isinf(order):
        return _extreme("max" if order > 0 else "min", call, x.apply("abs"), axes, keep)
    if order in (0, 1):
        return (x.apply("abs") if order else x.apply("ne", 0).cast(x.dtype)).reduce("sum", chosen, keep)
    return root_of_total(
        (x * x if order == 2 else x.apply("abs").apply("pow", order)).reduce("sum", chosen, keep), order
    )


@operator("cumsum.default", SUMS)
@operator("cumprod.default", PRODUCTS)
@operator("logcumsumexp.default", LOG_SUMS)
def _running(total: Total, call: Call, x: Value, axis: int) -> Value:
    return total.along(with_an_axis(call.operand(x)), axis)


@operator("topk")
def _first_cells(call: Call, x: Value, count: Size, axis: int, descending: bool, _: bool = True) -> list[Value]:
    x = with_an_axis(x)
    axis, last = x.axis(axis), x.rank - 1
    positions = sorted_positions(x.moved(axis, last), count, descending).moved(last, axis)
    return [gather_elements(x, positions, axis=axis), positions]


@operator("sort.stable")
def _sorted(call: Call, x: Value, *, dim: int, descending: bool) -> list[Value]:
    return _first_cells(call, x, with_an_axis(x).shape[dim], dim, descending)


operator("sort.default")(lambda call, x, axis, descending: _sorted(call, x, dim=axis, descending=descending))


@operator("kthvalue.default")
def _kth(call: Call, x: Value, k: Size, axis: int, _: bool) -> list[Value]:
    x = with_an_axis(x)
    return [cut(part, {x.axis(axis): (k - 1, 1, 1)}) for part in _first_cells(call, x, k, axis, False)]


@operator("searchsorted.Tensor searchsorted.Scalar")
def _insertion_points(
    call: Call, edges: Value, values: Operand, *, right: bool, side: str | None, sorter: Value | None
) -> Value:
    """A binary search of a fixed number of steps. NaN lies above every edge."""
    if not isinstance(count := edges.shape[-1], int):
        raise UnsupportedError("a number of edges that is not fixed is not supported")
    is_real = edges.dtype.is_float or (
        values.dtype.is_float if isinstance(values, Value) else isinstance(values, float)
    )
    edges = gather_elements(edges, sorter, axis=-1) if sorter else edges
    edges, values = (call.operand(x, DType.F64 if is_real else DType.I64) for x in (edges, values))
    below = call.builder.scalar(0, DType.I64).view(values.shape, ())
    for bit in reversed(range(count.bit_length())):
        tried = (below + (1 << bit)).apply("min", count)
        edge = gather(edges, tried - 1) if edges.rank == 1 else gather_elements(edges, tried - 1, axis=-1)
        below = (values < edge if right or side == "right" else values <= edge).where(below, tried)
    return below


@operator("bucketize")
def _buckets(call: Call, values: Operand, edges: Value, *, right: bool) -> Value:
    return _insertion_points(call, edges, values, right=right, side=None, sorter=None)
