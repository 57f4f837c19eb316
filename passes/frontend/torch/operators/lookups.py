"""Operators that read or write at positions which other tensors hold."""

from collections.abc import Sequence

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.sizes import Loop, Size, product
from ocannlc.passes.frontend.building.builder import Value, loops
from ocannlc.passes.frontend.compositions.lookups import checked_indices, gather, scatter_elements, scatter_rows
from ocannlc.passes.frontend.compositions.movement import cut
from ocannlc.passes.frontend.compositions.ordering import SUMS
from ocannlc.passes.frontend.compositions.selecting import non_zero, true_positions
from ocannlc.passes.frontend.torch.registry import Call, Operand, operator, with_an_axis
from ocannlc.passes.frontend.torch.tensors import inverse

_MASKS = (DType.BOOL, DType.U8)


def _rows(table: Value, indices: Value, axis: int) -> Value:
    """Only `x[indices]` counts negative indices from the end. Everywhere else they fail the call."""
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    index, end = loops("i", len(shape)), axis + indices.rank
    at = [*index[:axis], Loop("p0"), *index[end:]]
    return table.builder.gather(shape, table, at, indices.at(*index[axis:end]), wrap=False)


def _checked(indices: Value, size: Size) -> Value:
    return _rows(indices.builder.iota(size), indices, 0)


@operator("embedding", moves=True)
def _embedding(call: Call, table: Value, indices: Value, padding: Size, by_frequency: bool, _: bool) -> Value:
    rows = _rows(table, indices, 0)
    if by_frequency:
        rows = rows.with_caveat("gradient", "an embedding with scale_grad_by_freq is not supported")
    if padding == -1:
        return rows
    is_padding = indices.apply("eq", call.operand(padding, indices.dtype)).along(0, rows.rank)
    return rows.for_grad(lambda x: is_padding.where(x.apply("detach"), x))


@operator("index_select.default", moves=True)
def _selected(call: Call, x: Value, axis: int, indices: Value) -> Value:
    x = with_an_axis(x)
    return _rows(x, with_an_axis(indices), x.axis(axis))


@operator("gather.default", moves=True)
def _gathered(call: Call, x: Value, axis: int, indices: Value) -> Value:
    x, indices = with_an_axis(x), with_an_axis(indices)
    index = loops("i", x.rank)
    at = [Loop("p0") if n == x.axis(axis) else i for n, i in enumerate(index)]
    return call.builder.gather(indices.shape, x, at, indices.at(*index), wrap=False)


operator("nonzero.default")(lambda call, x: non_zero(x).transpose([1, 0]))


def _flat(x: Value, like: Value) -> Value:
    x = x.expand(like.shape)
    return x.reshape([product(x.shape)])


@operator("masked_select", moves=True)
def _masked(call: Call, x: Value, mask: Value) -> Value:
    return gather(_flat(x, mask), true_positions(_flat(mask, x)))


@operator("masked_scatter.default", moves=True)
def _filled_in_order(call: Call, x: Value, mask: Value, source: Value) -> Value:
    x, source = x.expand(mask.shape), _flat(source, source)
    taken = SUMS.along(_flat(mask, x).cast(DType.I64), 0).reshape(x.shape)
    # The zero in front is for the cells before the first true one.
    return mask.where(_rows(cut(source, {0: (-1, source.shape[0] + 1, 1)}), taken, 0), x)


@operator("masked_scatter_backward")
def _taken_in_order(call: Call, gradient: Value, mask: Value, shape: Sequence[Size]) -> Value:
    count, is_taken = product(tuple(shape)), _flat(mask, gradient)
    places = is_taken.where(SUMS.along(is_taken.cast(DType.I64), 0), 0)
    taken = scatter_rows(call.filled(0, [count + 1]), places, _flat(gradient, mask), "none")
    return cut(taken, {0: (1, count, 1)}).reshape(shape)


def _by_axis(indices: Sequence[Value | None]) -> dict[int, Value]:
    """The positions along each axis that has any. A mask stands for those of its true cells."""
    found: list[Value | None] = []
    for given in indices:
        if given and given.dtype in _MASKS:
            found += (non_zero(given).row(axis) for axis in range(given.rank))
        else:
            found.append(given and given.cast(DType.I64))
    return {axis: positions for axis, positions in enumerate(found) if positions}


class _Indexing:
    """NumPy's advanced indexing, as a lookup along one axis: the indexed axes are moved together, and flattened."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        by_axis = _by_axis(indices)
        axes, others = list(by_axis), [axis for axis in range(x.rank) if axis not in by_axis]
        # Where the indices' own axes lie in the result.
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        self.ordered = x if self.order == sorted(self.order) else x.transpose(self.order)
        shape, cells = self.ordered.shape, product(tuple(x.shape[axis] for axis in axes))
        self.table = self.ordered.reshape([*shape[: self.axis], cells, *shape[self.axis + len(axes) :]])
        self.positions = by_axis[axes[0]]
        if len(axes) > 1:
            self.positions = checked_indices(self.positions, x.shape[axes[0]])
        for axis in axes[1:]:
            self.positions *= x.builder.scalar(x.shape[axis], DType.I64)
            self.positions += checked_indices(by_axis[axis], x.shape[axis])


@operator("index.Tensor _unsafe_index", moves=True)
def _indexed(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    indexing = _Indexing(x, indices)
    return gather(indexing.table, indexing.positions, axis=indexing.axis)


@operator("index_put.default _unsafe_index_put")
def _assigned(call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    values = call.operand(values)
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype in _MASKS and all(n == 1 for n in values.shape):
        value = values.reshape(())
        return mask.cast(DType.BOOL).along(0, x.rank).where(x + value if accumulate else value, x)
    indexing = _Indexing(with_an_axis(x), indices)
    table, positions, axis = indexing.table, indexing.positions, indexing.axis
    shape = [*table.shape[:axis], *positions.shape, *table.shape[axis + 1 :]]
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    own = range(axis, axis + positions.rank)
    values = values.transpose([*own, *(n for n in range(len(shape)) if n not in own)]) if axis else values
    written = scatter_rows(table.moved(axis, 0), positions, values, "add" if accumulate else "none").moved(0, axis)
    written = written.reshape(indexing.ordered.shape)
    return written if indexing.ordered is x else written.transpose(inverse(indexing.order))


def _scattered(call: Call, x: Value, axis: int, indices: Value, source: Operand, reduction: str) -> Value:
    x, indices, values = with_an_axis(x), with_an_axis(indices), call.operand(source)
    if 0 in indices.shape:
        return x
    axis, index = x.axis(axis), loops("i", x.rank)
    values, indices = values.view(indices.shape, index[: values.rank]), _checked(indices, x.shape[axis])
    sizes = zip(x.shape, indices.shape, strict=True)
    if reduction in ("none", "add") and all(own == (1 if n == axis else size) for n, (size, own) in enumerate(sizes)):
        # With one index in each line, as in the gradient of a loss, a comparison fuses where a scatter would not.
        is_chosen = call.builder.iota(x.shape[axis]).along(axis, x.rank).apply("eq", indices)
        return is_chosen.where(values if reduction == "none" else x + values, x)
    return scatter_elements(x, indices, values, axis=axis, reduction=reduction)


operator("scatter_add.default")(
    lambda call, x, axis, indices, source: _scattered(call, x, axis, indices, source, "add")
)


@operator("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(call: Call, x: Value, axis: int, indices: Value, source: Operand, *, reduce: str = "none") -> Value:
    return _scattered(call, x, axis, indices, source, "mul" if reduce == "multiply" else reduce)


@operator("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: Value, axis: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    kind = "sum" if reduce == "mean" else reduce.removeprefix("a")
    reduction = {"sum": "add", "prod": "mul"}.get(kind, kind)
    counts = _scattered(call, call.filled(0), axis, indices, 1, "add")
    start = x if include_self else (counts > 0).where(neutral(kind, x.dtype), x)  # type: ignore[arg-type]
    result = _scattered(call, start, axis, indices, source, reduction)
    if reduce != "mean":
        return result
    if not x.dtype.is_float:
        raise UnsupportedError(f"a mean of {x.dtype} is not supported")
    return result / (counts + int(include_self)).apply("max", 1)


@operator("histc.default")
def _histogram(call: Call, x: Value, bins: Size, low: Operand, high: Operand) -> Value:
    if low == high:
        raise UnsupportedError("a range that comes from the data is not supported")
    x, low, high = call.operand(_flat(x, x)), call.operand(low), call.operand(high)
    last, is_inside = call.operand(bins - 1, DType.I64), (low <= x).apply("and", x <= high)
    places = ((x - low) * call.operand(bins) / (high - low)).cast(DType.I64).clamped(0, last)
    return scatter_rows(call.filled(0), places, is_inside.cast(call.dtype), "add")


@operator("index_reduce.default")
def _index_reduce(
    call: Call, x: Value, axis: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    source = with_an_axis(source)
    spread = with_an_axis(indices).view(source.shape, [Loop(f"i{source.axis(axis)}")])
    return _scatter_reduce(call, x, axis, spread, source, reduce, include_self=include_self)
