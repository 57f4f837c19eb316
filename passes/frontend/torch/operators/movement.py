"""Operators that make, view, cut and join tensors."""

from collections.abc import Sequence

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.sizes import Loop, Size, calc, product
from ocannlc.passes.frontend.building.builder import Value, broadcast_at, loops
from ocannlc.passes.frontend.compositions.adjoints import pulled_back
from ocannlc.passes.frontend.compositions.lookups import scatter_rows
from ocannlc.passes.frontend.compositions.movement import cut, pad_with_own_cells, pieces
from ocannlc.passes.frontend.torch.registry import Call, Operand, example_of, operator, with_an_axis
from ocannlc.passes.frontend.torch.tensors import element_type, is_dense, memory_order
from ocannlc.passes.frontend.torch.views import base_of

operator("alias clone lift_fresh lift_fresh_copy prims.convert_element_type", moves=True)(lambda call, x, *_: x)
operator("detach", moves=True)(lambda call, x: x.apply("detach"))
operator("view.default _unsafe_view", moves=True)(lambda call, x, shape: x.reshape(call.shape))
operator("squeeze unsqueeze", moves=True)(lambda call, x, *axes: x.reshape(call.shape))
operator("permute", moves=True)(lambda call, x, order: x.transpose(x.axes(order)))
operator("_local_scalar_dense.default")(
    lambda call, x: call.builder.as_size(x.reshape(()).cast(x.dtype if x.dtype.is_float else DType.I64))
)

operator("scalar_tensor")(lambda call, value: call.filled(value))
operator("full.default full_like fill.Scalar fill.Tensor")(lambda call, _, value: call.filled(value))
operator("empty.memory_format empty_like empty_strided empty_permuted")(lambda call, *_: call.filled(0))


@operator("_to_copy", moves=True)
def _converted(call: Call, x: Value) -> Value:
    """A float that is out of an integer's range wraps, as on x86."""
    dtype = element_type(call.example.dtype)
    return x.cast(DType.I64) if x.dtype.is_float and dtype.is_integer and dtype.size < 4 else x


@operator("view.dtype", moves=True)
def _reinterpreted(call: Call, x: Value, _: object) -> Value:
    dtype = element_type(call.example.dtype)
    if dtype.size != x.dtype.size:
        raise UnsupportedError("types of different sizes are not supported")
    if x.dtype is dtype or not (x.dtype.is_float or dtype.is_float):
        return x
    return call.builder.add(graph.Pointwise("bitcast", (x.tensor.ref,)), dtype, x.shape)


@operator("expand", moves=True)
def _expanded(call: Call, x: Value, *_: object) -> Value:
    return x.view(call.shape, broadcast_at(loops("i", len(call.shape)), x.shape))


operator("copy.default", moves=True)(lambda call, _, x, non_blocking: _expanded(call, x))


@operator("prims.broadcast_in_dim", moves=True)
def _broadcast(call: Call, x: Value, _: object, axes: Sequence[int]) -> Value:
    return x.view(call.shape, broadcast_at([Loop(f"i{axis}") for axis in axes], x.shape))


@operator("arange.start_step")
def _steps(call: Call, start: Operand, _: object, step: Operand) -> Value:
    is_whole = not any(isinstance(number, float) for number in (start, step))
    dtype = DType.I64 if is_whole and not call.dtype.is_float else DType.F64
    numbers = call.builder.iota(call.shape[0], dtype)
    numbers = numbers if step == 1 else numbers * call.operand(step, dtype)
    return numbers if start == 0 else numbers + call.operand(start, dtype)


@operator("prims.iota")
def _iota(call: Call, length: Size, *, start: Operand, step: Operand) -> Value:
    return _steps(call, start, None, step)


def _memory_of(call: Call, node: Node) -> Value:
    """The tensor that owns a node's memory, with its axes in the order in which they lie there."""
    example = example_of(base := base_of(node))
    cells = example.untyped_storage().nbytes() // example.element_size()
    is_whole = is_dense(example) and statically_known_true(example.numel() == cells)
    if not is_whole or example.dtype != call.example.dtype or base not in call.values:
        raise UnsupportedError("it may reach memory outside its operand")
    memory: Value = call.values[base].transpose(memory_order(example))
    return memory


def _at_strides(memory: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    terms = (index * stride for index, stride in zip(loops("i", len(shape)), strides, strict=True) if stride != 0)
    return memory.reshape([product(memory.shape)]).view(shape, [sum(terms, offset)])


@operator("as_strided", moves=True)
def _strided(call: Call, _: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Value:
    return _at_strides(_memory_of(call, call.node), shape, strides, call.symbols.size(call.example.storage_offset()))


@operator("as_strided_scatter", moves=True)
def _strided_assigned(
    call: Call, _: Value, part: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Value:
    memory, example = _memory_of(call, call.node.args[0]), example_of(call.node.args[0])
    cells, own_offset = product(memory.shape), call.symbols.size(example.storage_offset())
    places = _at_strides(call.builder.iota(cells), shape, strides, own_offset if offset is None else offset)
    written = scatter_rows(memory.reshape([cells]), places, part, "none")
    return _at_strides(written, call.shape, list(map(call.symbols.size, example.stride())), own_offset)


def _first(start: Size | None, size: Size) -> Size:
    """Where a slice starts. One past the end needs no care, since the slice is then empty."""
    if start is None or (isinstance(start, int) and start >= 0):
        return start or 0
    return calc("where", calc("lt", start, 0), calc("max", start + size, 0), start)


def _step(step: Size) -> int:
    if not isinstance(step, int):
        raise UnsupportedError("a step that is not fixed is not supported")
    return step


@operator("slice.Tensor", moves=True)
def _slice(call: Call, x: Value, axis: int, start: Size | None, _: object, step: Size) -> Value:
    axis = x.axis(axis)
    return cut(x, {axis: (_first(start, x.shape[axis]), call.shape[axis], _step(step))})


@operator("select.int", moves=True)
def _select(call: Call, x: Value, axis: int, position: Size) -> Value:
    size, index = x.shape[axis := x.axis(axis)], loops("i", x.rank - 1)
    is_inside = call.builder.scalar(calc("and", calc("le", -size, position), calc("lt", position, size)), DType.BOOL)
    row = x.view(call.shape, [*index[:axis], _first(position, size), *index[axis:]])
    return row.requiring(is_inside, f"the index of {call.builder.site.origin.place} is out of range")


@operator("split_with_sizes", moves=True)
def _split(call: Call, x: Value, sizes: Sequence[Size], axis: int) -> list[Value]:
    return pieces(x, x.axis(axis), sizes)


def _placed(part: Value, axis: int, first: Size, step: int, size: Size) -> Value:
    """Zeros, with the part's cells at `first`, `first + step`... of an axis of this size."""
    if step == 1:
        return cut(part, {axis: (-first, size, 1)})
    point, shape = loops("k", part.rank), [*part.shape[:axis], size, *part.shape[axis + 1 :]]
    cell = [*point[:axis], first + step * point[axis], *point[axis + 1 :]]
    return part.builder.spread(shape, cell, [part.at(*point)], part.shape)


@operator("slice_scatter", moves=True)
def _slice_assigned(call: Call, x: Value, part: Value, axis: int, start: Size | None, _: object, step: Size) -> Value:
    axis = x.axis(axis)
    size, first = x.shape[axis], _first(start, x.shape[axis])
    offset = call.builder.iota(size) - call.operand(first, DType.I64)
    is_assigned = (offset > -1).apply("and", offset < call.operand(part.shape[axis] * _step(step), DType.I64))
    is_assigned = (
        is_assigned if step == 1 else is_assigned.apply("and", offset.apply("rem", _step(step)).apply("eq", 0))
    )
    return is_assigned.along(axis, x.rank).where(_placed(part.cast(x.dtype), axis, first, _step(step), size), x)


@operator("select_scatter", moves=True)
def _row_assigned(call: Call, x: Value, row: Value, axis: int, position: Size) -> Value:
    size = x.shape[axis := x.axis(axis)]
    is_assigned = call.builder.iota(size).apply("eq", call.operand(_first(position, size), DType.I64))
    return is_assigned.along(axis, x.rank).where(
        row.cast(x.dtype).reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]]), x
    )


@operator("diagonal.default", moves=True)
def _diagonal(call: Call, x: Value, offset: int, rows: int, columns: int) -> Value:
    *others, along = loops("i", x.rank - 1)
    on_diagonal, rest = {x.axis(rows): along + max(-offset, 0), x.axis(columns): along + max(offset, 0)}, iter(others)
    return x.view(call.shape, [on_diagonal[axis] if axis in on_diagonal else next(rest) for axis in range(x.rank)])


@operator("diagonal_scatter", moves=True)
def _diagonal_assigned(call: Call, x: Value, line: Value, offset: int, rows: int, columns: int) -> Value:
    (rows, columns), index = x.axes([rows, columns]), loops("i", x.rank)
    others = [i for axis, i in enumerate(index) if axis not in (rows, columns)]
    row, column = (call.builder.iota(x.shape[axis]).along(axis, x.rank) for axis in (rows, columns))
    placed = line.cast(x.dtype).view(x.shape, [*others, index[rows] - max(-offset, 0)])
    return (column - row).apply("eq", offset).where(placed, x)


@operator("unfold", moves=True)
def _unfolded(call: Call, x: Value, axis: int, _: Size, step: Size) -> Value:
    if not x.rank:
        return x.reshape([1])
    *index, tap = loops("i", x.rank + 1)
    index[x.axis(axis)] = index[x.axis(axis)] * step + tap
    return x.view(call.shape, index)


@operator("cat.default", moves=True)
def _joined(call: Call, parts: Sequence[Value], axis: int) -> Value:
    """An empty vector may be joined to anything."""
    dtype = element_type(call.example.dtype)
    kept = [part.cast(dtype) for part in parts if 0 not in part.shape]
    return call.builder.concat(kept, kept[0].axis(axis))


@operator("flip prims.rev", moves=True)
def _flipped(call: Call, x: Value, axes: Sequence[int]) -> Value:
    x = with_an_axis(x)
    return cut(x, {axis: (x.shape[axis] - 1, x.shape[axis], -1) for axis in x.axes(axes)})


@operator("repeat", moves=True)
def _repeated(call: Call, x: Value, _: object) -> Value:
    index = loops("i", len(call.shape))[len(call.shape) - x.rank :]
    return x.view(call.shape, [i % calc("max", size, 1) for i, size in zip(index, x.shape, strict=True)])


def _margins(x: Value, pads: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """PyTorch lists them from the last axis back."""
    return [(x.rank - 1 - n, pads[2 * n], pads[2 * n + 1]) for n in range(len(pads) // 2)]


@operator("constant_pad_nd")
def _padded(call: Call, x: Value, pads: Sequence[Size], value: Operand) -> Value:
    cuts = {axis: (-before, call.shape[axis], 1) for axis, before, _ in _margins(x, pads)}
    if value == 0:
        return cut(x, cuts)
    return cut(call.builder.scalar(True, DType.BOOL).view(x.shape, ()), cuts).where(cut(x, cuts), call.operand(value))


def _padded_with_own_cells(mode: str, call: Call, x: Value, pads: Sequence[Size]) -> Value:
    """A negative pad crops last, so what it removes may still be repeated at the other end."""
    for axis, before, after in _margins(x, pads):
        size, added = x.shape[axis] + before + after, (calc("max", before, 0), calc("max", after, 0))
        x = x if added == (0, 0) else pad_with_own_cells(x, axis, *added, mode)
        x = x if added == (before, after) else cut(x, {axis: (added[0] - before, size, 1)})
    return x


def _padding_backward(mode: str, call: Call, gradient: Value, x: Value, pads: Sequence[Size]) -> Value:
    return pulled_back(lambda own: _padded_with_own_cells(mode, call, own, pads), gradient, x)[0]


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _rank in (1, 2, 3):
        operator(f"{_name}_pad{_rank}d", _mode)(_padded_with_own_cells)
        operator(f"{_name}_pad{_rank}d_backward", _mode)(_padding_backward)
