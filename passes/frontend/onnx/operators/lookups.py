"""Gathers and scatters."""

from collections.abc import Sequence

from ocannlc.formats.errors import ShapeError, UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.building.builder import Value, broadcast_at, broadcast_shapes, loops, require_choice
from ocannlc.passes.frontend.compositions.lookups import (
    checked_indices,
    gather,
    gather_elements,
    scatter_elements,
    scatter_rows,
)
from ocannlc.passes.frontend.compositions.spacing import grid_lines
from ocannlc.passes.frontend.onnx.registry import operator

operator("Gather")(gather)
operator("GatherElements")(gather_elements)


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
        flat = flat * builder.scalar(size, DType.I64) + checked_indices(part, size)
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


def _assigned_grid(x: Value, lines: Sequence[Value], updates: Value) -> Value:
    """Each cell looks up its own update. So a mask that is built like this need never be stored."""
    builder, is_assigned = x.builder, x.builder.scalar(True, DType.BOOL)
    updates = updates.of_shape([*(line.shape[0] for line in lines), *x.shape[len(lines) :]])
    # A lookup needs a cell to read, even if it is not used.
    updates = updates.view([calc("max", size, 1) for size in updates.shape], loops("i", x.rank))
    for axis, line in enumerate(lines):
        nowhere = builder.scalar(-1, DType.I64).expand([x.shape[axis]])
        sources = scatter_rows(nowhere, line, builder.iota(line.shape[0]), "max")
        updates = gather(updates, sources.apply("max", 0), axis=axis)
        is_assigned = is_assigned.apply("and", (sources > -1).along(axis, x.rank))
    return is_assigned.where(updates.view(x.shape, loops("i", x.rank)), x)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if reduction == "none" and 1 < len(lines := grid_lines(indices) or []) <= x.rank:
        return _assigned_grid(x, lines, updates)
    flat, length = _flat_positions(indices, x.shape)
    table = x.reshape([product(x.shape[:length]), *x.shape[length:]])
    return scatter_rows(table, flat, updates, reduction).reshape(x.shape)


operator("ScatterElements")(scatter_elements)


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
    positions = checked_indices(positions.apply("rem", size) if mode == "circular" else positions, length)
    table = cache.moved(axis, 1).reshape([batch * length, *rest])
    written = scatter_rows(table, cache.builder.iota(batch).along(0, 2) * size + positions, rows, "none")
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
