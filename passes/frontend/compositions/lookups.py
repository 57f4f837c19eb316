"""Gathers and scatters: operators that read or write at positions which other tensors hold."""

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.lang.tensor import lies_within
from ocannlc.passes.frontend.building.bodies import row_of
from ocannlc.passes.frontend.building.builder import Value, loops, require_choice
from ocannlc.passes.frontend.compositions.spacing import spacing

_SCATTER_REDUCTIONS: dict[str, Reduction] = {"none": "last", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    if x.builder.bodies and indices is x.builder.bodies[-1] and not lies_within(x.tensor, indices.tensor):
        # The gradient of a trip's row is a row. That of a gather would be the whole table, in each trip.
        return row_of(x.moved(axis, 0), indices)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    index, end = loops("i", len(shape)), axis + indices.rank
    if even := spacing(indices, x.shape[axis]):
        first, steps = even
        subscript = sum((step * i for step, i in zip(steps, index[axis:end], strict=True) if step), first)
        return x.view(shape, [*index[:axis], subscript, *index[end:]])
    return x.builder.gather(shape, x, [*index[:axis], Loop("p0"), *index[end:]], indices.at(*index[axis:end]))


def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, index = x.axis(axis), loops("i", indices.rank)
    if x.rank != indices.rank:
        raise ShapeError("its data and its indices have different ranks")
    return x.builder.gather(indices.shape, x, [*index[:axis], Loop("p0"), *index[axis + 1 :]], indices.at(*index))


def checked_indices(indices: Value, size: Size) -> Value:
    """The indices, counted from the start. Looking them up fails the call if any is out of range."""
    return gather(indices.builder.iota(size), indices)


def assigned_slice(x: Value, axis: int, first: int, step: int, updates: Value) -> Value:
    """`x` with the updates in place of the cells `first`, `first + step`... of an axis."""
    builder, point, extent = x.builder, loops("k", x.rank), x.shape[axis]
    cell = [*point[:axis], first + step * point[axis], *point[axis + 1 :]]
    placed = builder.spread(x.shape, cell, [updates.at(*point)], updates.shape)
    offset = (builder.iota(extent) - first) * (1 if step > 0 else -1)
    span = builder.scalar(updates.shape[axis] * abs(step), DType.I64)
    chosen = (offset > -1).apply("and", offset < span)
    if abs(step) > 1:
        chosen = chosen.apply("and", offset.apply("rem", abs(step)).apply("eq", 0))
    return chosen.along(axis, x.rank).where(placed, x)


def slice_of(positions: Value, axis: int, extent: Size) -> tuple[int, int] | None:
    """The first and the step of positions that vary along this axis alone, and do not repeat."""
    first, steps = spacing(positions, extent) or (0, [])
    if not steps or any(steps[:axis] + steps[axis + 1 :]) or not (steps[axis] or positions.shape[axis] == 1):
        return None
    return first, steps[axis] or 1


def scatter_rows(table: Value, positions: Value, updates: Value, reduction: str) -> Value:
    """Scatters into the first axis of the table. The updates' leading axes are those of the positions."""
    require_choice("reduction", reduction, *_SCATTER_REDUCTIONS, "mean")
    updates = updates.of_shape([*positions.shape, *table.shape[1:]])
    if reduction == "mean":
        return _scatter_mean(table, positions, updates)
    if reduction == "none" and positions.rank == 1 and (rows := slice_of(positions, 0, table.shape[0])):
        return assigned_slice(table, 0, *rows, updates)
    point = loops("k", positions.rank)
    values = updates.at(*point, *loops("i", table.rank)[1:])
    kind = _SCATTER_REDUCTIONS[reduction]
    if table.dtype is DType.BOOL and reduction in ("add", "mul"):
        kind = "max" if reduction == "add" else "min"
    scatter = graph.Scatter(table.shape, table.tensor.ref, values, positions.at(*point), positions.shape, kind)
    return table.builder.add(scatter, table.dtype, table.shape)


def _scatter_mean(table: Value, positions: Value, updates: Value) -> Value:
    if not table.dtype.is_float:
        raise UnsupportedError(f"reduction=mean of {table.dtype} is not supported")
    one = table.builder.scalar(1, DType.I64)
    counts = scatter_rows(one.expand(table.shape[:1]), positions, one.expand(positions.shape), "add")
    return scatter_rows(table, positions, updates, "add") / counts.cast(table.dtype).along(0, table.rank)


def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    axis, flat = x.axis(axis), x.builder.scalar(0, DType.I64)
    is_whole = indices.of_rank(x.rank).shape == (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    if reduction == "none" and is_whole and (cells := slice_of(indices, axis, x.shape[axis])):
        return assigned_slice(x, axis, *cells, updates.of_shape(indices.shape))
    for n, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if n == axis:
            position = checked_indices(indices, size)
        else:
            position = x.builder.iota(calc("same", count, calc("min", count, size))).along(n, x.rank)
        flat = flat * x.builder.scalar(size, DType.I64) + position
    return scatter_rows(x.reshape([product(x.shape)]), flat, updates, reduction).reshape(x.shape)
