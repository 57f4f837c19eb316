"""Finds indices with a pattern: evenly spaced constants, and tuples that form a grid. Neither needs a scatter."""

from collections.abc import Sequence
from itertools import product
from operator import mul

from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axes, flatten, named, strides, unflatten, weighted_sum
from ocannlc.formats.ir.sizes import Calc, Loop, Size
from ocannlc.passes.frontend.building.builder import Value, broadcast_at, loops

_MOST_STEPS = 32


class _Irregular(Exception):
    """The cells are not an index expression, or not one that can be seen."""


def _static(sizes: Sequence[Size]) -> list[int]:
    found = [size for size in sizes if type(size) is int]
    if len(found) < len(sizes):
        raise _Irregular
    return found


def _fitted(cells: Sequence[int], shape: Sequence[int]) -> Index:
    steps = [cells[stride] - cells[0] if size > 1 else 0 for stride, size in zip(strides(shape), shape, strict=True)]
    if list(cells) != [cells[0] + sum(map(mul, steps, point)) for point in product(*map(range, shape))]:
        raise _Irregular
    return weighted_sum(zip(axes(RESULT, shape), steps, strict=True), cells[0])


def _subscript(size: Size, cell: Sequence[Index]) -> Index:
    match size:
        case int():
            return ZERO + size
        case Loop(name):
            return named(RESULT, cell)[AxisName(name)]
        case Calc("add", (first, second)):
            return _subscript(first, cell) + _subscript(second, cell)
        case Calc("mul", (int(factor), other)):
            return _subscript(other, cell) * factor
    raise _Irregular


def _cells(value: Value, steps: int) -> Index:
    """The value's cells in terms of its axes `i0`... It follows one chain of operations, for at most `steps` steps."""
    shape, values = _static(value.shape), value.builder.values
    if not steps or 0 in shape:
        raise _Irregular
    cell = axes(RESULT, shape)
    match value.tensor.node.operation:
        case graph.Literal(cells):
            return _fitted(_static(cells), shape)
        case graph.Iota() if value.dtype is DType.I64:
            return cell[0]
        case graph.Reshape(source) if source in values:
            position = flatten(cell, shape)
            return _read(values[source], unflatten(position, _static(values[source].shape)), steps)
        case graph.Contract(_, (read,), (), _, None):
            return _read(values[read.tensor], [_subscript(size, cell) for size in read.subscripts], steps)
        case graph.Pointwise("add" | "sub" | "mul" as function, (first, second)) if value.dtype is DType.I64:
            match values[second].tensor.node.operation:
                case graph.Literal((int(number),)) if values[first].shape == value.shape:
                    index = _cells(values[first], steps - 1)
                    return index * number if function == "mul" else index + (number if function == "add" else -number)
    raise _Irregular


def _read(value: Value, at: Sequence[Index], steps: int) -> Index:
    if not all(map(Index.is_within, at, _static(value.shape))):
        raise _Irregular
    return _cells(value, steps - 1).substitute(named(RESULT, at))


def spacing(indices: Value, extent: Size) -> tuple[int, list[int]] | None:
    """The first position and the step along each axis, if all lie within the extent."""
    try:
        index, (size,) = _cells(indices, _MOST_STEPS), _static([extent])
    except _Irregular:
        return None
    index += size if index.offset < 0 else 0
    if not (indices.dtype.is_integer and index.is_linear() and index.is_within(size)):
        return None
    return index.offset, [index.stride(f"i{axis}") or 0 for axis in range(indices.rank)]


def _varying_axes(value: Value) -> set[int]:
    """The axes along which its cells may differ. Only broadcasts and new last axes are seen through."""
    values = value.builder.values
    match value.tensor.node.operation:
        case graph.Reshape(source) if source in values and value.shape == (*values[source].shape, 1):
            return _varying_axes(values[source])
        case graph.Contract(_, (read,), (), _, None) if (added := value.rank - values[read.tensor].rank) >= 0:
            sizes = values[read.tensor].shape
            keeps_numbers = all(
                a in (1, b) or not isinstance(a, int) for a, b in zip(sizes, value.shape[added:], strict=True)
            )
            if keeps_numbers and list(read.subscripts) == broadcast_at(loops("i", value.rank), sizes):
                return {added + axis for axis in _varying_axes(values[read.tensor])}
    return {axis for axis, size in enumerate(value.shape) if size != 1}


def grid_lines(tuples: Value) -> list[Value] | None:
    """If each entry of the tuples varies only along its own axis, as in PyTorch's `x[:, 2:n] = y`: those vectors."""
    operation, count = tuples.tensor.node.operation, tuples.rank - 1
    if not (isinstance(operation, graph.Concat) and operation.axis == len(operation.operands) == count):
        return None
    entries = [tuples.builder.values[name] for name in operation.operands]
    if any(entry.shape[-1] != 1 or _varying_axes(entry) - {axis} for axis, entry in enumerate(entries)):
        return None
    return [
        entry.view([tuples.shape[axis]], [Loop("i0") if n == axis else 0 for n in range(tuples.rank)])
        for axis, entry in enumerate(entries)
    ]
