"""Folds shape arithmetic: evaluates primitives on small tensors whose cells are size expressions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocannlc.formats.errors import ShapeError
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import ACCUMULATE, COMPARISONS, neutral
from ocannlc.formats.ir.refs import parts
from ocannlc.formats.ir.sizes import CALCULATIONS, Calc, Loop, Size, calc, evaluate

MAX_KNOWN_CELLS = 64
_MAX_EXPRESSION_PARTS = 400
# These always give a value of their type.
_EXACT = (*COMPARISONS, "and", "or", "xor", "max", "min", "where", "floor", "ceil", "rem")

Cells = NDArray[Any]


class _Unknown(Exception):
    """The value has to wait for run time."""


def as_cells(values: Sequence[Size], shape: Sequence[int]) -> Cells:
    cells = np.empty(len(values), object)
    cells[:] = values
    return cells.reshape(shape)


def in_type(size: Size, dtype: DType) -> Size:
    """The size, rounded or wrapped as a cell of this type is, now or once the sizes are known."""
    return size if isinstance(size, Calc) and size.function == str(dtype) else calc(str(dtype), size)


def _function(function: str, dtype: DType) -> Callable[..., Size]:
    if function == "cast":
        return lambda value: in_type(value, dtype)
    if function == "not":
        return lambda value: calc("xor", value, dtype.convert(-1))
    if function == "relu":
        return lambda value: calc("max", value, dtype.convert(0))
    if function not in CALCULATIONS:
        raise _Unknown

    def step(*values: Size) -> Size:
        result = calc(function, *values)
        return result if function in _EXACT or any(result is value for value in values) else in_type(result, dtype)

    return step


def _read(cells: Cells, read: graph.Read, loops: Mapping[str, int]) -> Size:
    def value_of(leaf: object) -> int:
        if not isinstance(leaf, Loop):
            raise _Unknown
        return loops[leaf.name]

    index = tuple(evaluate(subscript, value_of) for subscript in read.subscripts)
    if not all(0 <= position < size for position, size in zip(index, cells.shape, strict=True)):
        raise _Unknown
    cell: Size = cells[index]
    return cell


def _points(prefix: str, shape: Sequence[Any]) -> list[dict[str, int]]:
    if not all(isinstance(size, int) for size in shape) or prod(shape) > MAX_KNOWN_CELLS:
        raise _Unknown
    return [{f"{prefix}{axis}": at for axis, at in enumerate(point)} for point in np.ndindex(*shape)]


def _evaluate(operation: graph.Operation, dtype: DType, shape: Sequence[int], known: list[Cells]) -> list[Size]:
    match operation:
        case graph.Literal(cells):
            # A size is an i64 already.
            return [cell if dtype is DType.I64 else in_type(cell, dtype) for cell in cells]
        case graph.Iota():
            return list(range(shape[0]))
        case graph.Pointwise(function):
            return list(map(_function(function, dtype), *(np.broadcast_to(k, shape).flat for k in known)))
        case graph.Reshape() if known[0].size == prod(shape):
            return list(known[0].flat)
        case graph.Concat(axis=axis) if len({k.shape[:axis] + k.shape[axis + 1 :] for k in known}) == 1:
            return list(np.concatenate(known, axis).flat)
        case graph.Contract(_, (read,), over, reduction, None):
            terms = [[_read(known[0], read, i | k) for k in _points("k", over)] for i in _points("i", shape)]
            accumulate = _function(ACCUMULATE[reduction], dtype)
            return [reduce(accumulate, cell or [neutral(reduction, dtype)]) for cell in terms]
        case graph.Gather(_, table, indices, int(extent), wrap):
            found = []
            for point in _points("i", shape):
                if not isinstance(position := _read(known[1], indices, point), int):
                    raise _Unknown
                position += extent if wrap and position < 0 else 0
                found.append(_read(known[0], table, point | {"p0": position}))
            return found
    raise _Unknown


def fold(operation: graph.Operation, dtype: DType, shape: Sequence[int], known: list[Cells]) -> Cells | None:
    try:
        cells = _evaluate(operation, dtype, shape, known)
        cells = [dtype.convert(cell) if isinstance(cell, int | float) else cell for cell in cells]
    except (_Unknown, ShapeError):
        return None
    if any(next(islice(parts(cell), _MAX_EXPRESSION_PARTS, None), None) is not None for cell in cells):
        return None
    return as_cells(cells, shape)


def fold_partly(
    operation: graph.Concat | graph.Reshape | graph.Pointwise, dtype: DType, shape: Sequence[int], known: list[Cells]
) -> Cells:
    """For operands in which an unknown cell is None."""
    cells: list[Any] = [None] * prod(shape)
    if isinstance(operation, graph.Pointwise):
        for n, operands in enumerate(zip(*(np.broadcast_to(k, shape).flat for k in known), strict=True)):
            if None not in operands:
                folded = fold(operation, dtype, (), [as_cells([cell], ()) for cell in operands])
                cells[n] = None if folded is None else folded.item()
    else:
        with suppress(_Unknown):
            cells = _evaluate(operation, dtype, shape, known)
    return as_cells(cells, shape)
