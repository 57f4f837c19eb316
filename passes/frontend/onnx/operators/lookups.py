"""Gathers and scatters: operators that read or write at positions which other tensors hold."""

from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.lang.tensor import lies_within
from ocannlc.passes.frontend.onnx.bodies import row_of
from ocannlc.passes.frontend.onnx.builder import Value, broadcast_at, broadcast_shapes, loops
from ocannlc.passes.frontend.onnx.operators.spacing import grid_lines, spacing
from ocannlc.passes.frontend.onnx.registry import operator, require_choice

_SCATTER_REDUCTIONS: dict[str, Reduction] = {"none": "last", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("Gather")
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


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, index = x.axis(axis), loops("i", indices.rank)
    if x.rank != indices.rank:
        raise ShapeError("its data and its indices have different ranks")
    return x.builder.gather(indices.shape, x, [*index[:axis], Loop("p0"), *index[axis + 1 :]], indices.at(*index))


def _checked(indices: Value, size: Size) -> Value:
    """The indices, counted from the start. Looking them up fails the call if any is out of range."""
    return gather(indices.builder.iota(size), indices)


def _flat_positions(indices: Value, sizes: Sequence[Size]) -> tuple[Value, int]:
    """The row-major position in `sizes` of each index tuple along the last axis, and the tuples' length."""
    length, builder = indices.shape[indices.axis(-1)], indices.builder
    if not isinstance(length, int):
        raise UnsupportedError("the length of its index tuples is a named size")
    if length > len(sizes):
        raise ShapeError(f"its index tuples have {length} entries, for {len(sizes)} axes")
    parts = [indices.view(indices.shape[:-1], [*loops("i", indices.rank - 1), n]) for n in range(length)]
    if length == 1:
        return parts[0], length
    flat = builder.scalar(0, DType.I64).expand(indices.shape[:-1])
    for part, size in zip(parts, sizes, strict=False):
        flat = flat * builder.scalar(size, DType.I64) + _checked(part, size)
    return flat, length


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank + 1, indices.rank):
        raise ShapeError(f"batch_dims={batch_dims} is more than its operands have")
    flat, length = _flat_positions(indices, x.shape[batch_dims:])
    batch, rest = x.shape[:batch_dims], x.shape[batch_dims + length :]
    table = x.reshape([*batch, product(x.shape[batch_dims:][:length]), *rest])
    shape = [*broadcast_shapes(batch, flat.shape[:batch_dims]), *flat.shape[batch_dims:], *rest]
    index = loops("i", len(shape))
    at = [*broadcast_at(index[:batch_dims], batch), Loop("p0"), *index[flat.rank :]]
    return x.builder.gather(shape, table, at, flat.at(*broadcast_at(index[: flat.rank], flat.shape)))


def _assigned_slice(x: Value, axis: int, first: int, step: int, updates: Value) -> Value:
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


def _slice_of(positions: Value, axis: int, extent: Size) -> tuple[int, int] | None:
    """The first and the step of positions that vary along this axis alone, and do not repeat."""
    first, steps = spacing(positions, extent) or (0, [])
    if not steps or any(steps[:axis] + steps[axis + 1 :]) or not (steps[axis] or positions.shape[axis] == 1):
        return None
    return first, steps[axis] or 1


def _scatter_rows(table: Value, positions: Value, updates: Value, reduction: str) -> Value:
    """Scatters into the first axis of the table. The updates' leading axes are those of the positions."""
    require_choice("reduction", reduction, *_SCATTER_REDUCTIONS, "mean")
    updates = updates.of_shape([*positions.shape, *table.shape[1:]])
    if reduction == "mean":
        return _scatter_mean(table, positions, updates)
    if reduction == "none" and positions.rank == 1 and (rows := _slice_of(positions, 0, table.shape[0])):
        return _assigned_slice(table, 0, *rows, updates)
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
    counts = _scatter_rows(one.expand(table.shape[:1]), positions, one.expand(positions.shape), "add")
    return _scatter_rows(table, positions, updates, "add") / counts.cast(table.dtype).along(0, table.rank)


def _assigned_grid(x: Value, lines: Sequence[Value], updates: Value) -> Value:
    """Each cell looks up its own update. So a mask that is built like this need never be stored."""
    builder, is_assigned = x.builder, x.builder.scalar(True, DType.BOOL)
    updates = updates.of_shape([*(line.shape[0] for line in lines), *x.shape[len(lines) :]])
    # A lookup needs a cell to read, even if it is not used.
    updates = updates.view([calc("max", size, 1) for size in updates.shape], loops("i", x.rank))
    for axis, line in enumerate(lines):
        nowhere = builder.scalar(-1, DType.I64).expand([x.shape[axis]])
        sources = _scatter_rows(nowhere, line, builder.iota(line.shape[0]), "max")
        updates = gather(updates, sources.apply("max", 0), axis=axis)
        is_assigned = is_assigned.apply("and", (sources > -1).along(axis, x.rank))
    return is_assigned.where(updates.view(x.shape, loops("i", x.rank)), x)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if reduction == "none" and 1 < len(lines := grid_lines(indices) or []) <= x.rank:
        return _assigned_grid(x, lines, updates)
    flat, length = _flat_positions(indices, x.shape)
    table = x.reshape([product(x.shape[:length]), *x.shape[length:]])
    return _scatter_rows(table, flat, updates, reduction).reshape(x.shape)


@operator("ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    axis, flat = x.axis(axis), x.builder.scalar(0, DType.I64)
    is_whole = indices.of_rank(x.rank).shape == (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    if reduction == "none" and is_whole and (cells := _slice_of(indices, axis, x.shape[axis])):
        return _assigned_slice(x, axis, *cells, updates.of_shape(indices.shape))
    for n, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if n == axis:
            position = _checked(indices, size)
        else:
            position = x.builder.iota(calc("same", count, calc("min", count, size))).along(n, x.rank)
        flat = flat * x.builder.scalar(size, DType.I64) + position
    return _scatter_rows(x.reshape([product(x.shape)]), flat, updates, reduction).reshape(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    require_choice("mode", mode, "linear", "circular")
    if not (axis := cache.axis(axis)):
        raise ShapeError("its sequence axis cannot be the batch's")
    (batch, length, *rest), rows = cache.moved(axis, 1).shape, update.of_rank(cache.rank).moved(axis, 1)
    size, positions = cache.builder.scalar(length, DType.I64), cache.builder.iota(rows.shape[1])
    positions = positions if starts is None else positions + starts.of_rank(1).along(0, 2)
    positions = _checked(positions.apply("rem", size) if mode == "circular" else positions, length)
    table = cache.moved(axis, 1).reshape([batch * length, *rest])
    written = _scatter_rows(table, cache.builder.iota(batch).along(0, 2) * size + positions, rows, "none")
    return written.reshape([batch, length, *rest]).moved(1, axis)


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis, depth = indices.axis(axis, extra=1), depth.reshape(()).cast(DType.I64)
    chosen = indices.cast(DType.I64).reshape([*indices.shape[:axis], 1, *indices.shape[axis:]])
    classes = indices.builder.iota(depth.sizes()[0]).along(axis, chosen.rank)
    hot = classes.apply("eq", (chosen < 0).where(chosen + indices.builder.frozen(depth), chosen))
    return hot.where(values.reshape([2]).row(1), values.reshape([2]).row(0))


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    batch_axis, time_axis = x.axes([batch_axis, time_axis])
    time = x.builder.iota(x.shape[time_axis]).along(time_axis, x.rank)
    ends = lengths.reshape([x.shape[batch_axis]]).cast(DType.I64).along(batch_axis, x.rank)
    return gather_elements(x, (time < ends).where(ends - time - 1, time).expand(x.shape), axis=time_axis)
