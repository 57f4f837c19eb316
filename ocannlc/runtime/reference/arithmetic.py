"""The meaning of scalar functions, reductions and reads. Floats of every type are held as float64."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import MARKERS, Reduction
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import Axis, Index, Quotient
from ocannlc.formats.targets.host import require_memory
from ocannlc.formats.tensors.arrays import is_float
from ocannlc.formats.tensors.weights import Array

Grid = Mapping[str, Array]
"""Each axis's values, along a dimension of its own."""

ACCUMULATORS: dict[Reduction, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def held_as(dtype: DType) -> np.dtype[Any]:
    return np.dtype("float64" if dtype.is_float else dtype.numpy)


def widened(array: Array) -> Array:
    return array.astype(np.float64) if is_float(array) else array


def _truncating_division(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.where(b == 0, np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _cast(value: Array, dtype: DType) -> Array:
    if value.dtype.kind != "f" or not dtype.is_integer:
        return widened(value.astype(dtype.numpy))
    low, high = (np.array(bound, dtype.numpy) for bound in (dtype.lowest, dtype.highest))
    inside = np.where(np.isnan(value), 0, value).astype(dtype.numpy)
    return np.where(value <= dtype.lowest, low, np.where(value >= dtype.highest, high, inside))


def _part(bits: int, word: Array, number: Array) -> Array:
    width = 8 * word.dtype.itemsize
    above = (width - bits - number.astype(np.int64) % (width // bits) * bits).astype(word.dtype)
    return np.asarray(word << above >> word.dtype.type(width - bits))


def _nibbles(word: Array, number: Array) -> Array:
    return np.asarray(word >> (number & 1) * 4 & word.dtype.type(int("0F" * word.dtype.itemsize, 16)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "sin", "cos", "sqrt", "floor", "ceil", "abs")},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "log1p": np.log1p,
    "round": np.rint,
    "neg": np.negative,
    "relu": lambda x: np.where(x <= 0, np.zeros_like(x), x),
    **dict.fromkeys(MARKERS, lambda first, *others: first),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _truncating_division,
    "rem": np.fmod,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "nibble": partial(_part, 4),
    "byte": partial(_part, 8),
    "nibbles": _nibbles,
    "where": np.where,
    "second": lambda first, second: second,
}


def makes_whole(function: str, dtype: DType) -> bool:
    """Such a function sees its operand in that operand's own type, and not in float64.

    In f32, `log(2) / log(16) * 8` is 2. With the same constants in float64 it is just under, and would become 1.
    """
    return function in ("floor", "ceil", "round") or (function == "cast" and dtype.is_integer)


def apply(function: str, operands: Sequence[Array], dtype: DType) -> Array:
    require_memory(8 * math.prod(np.broadcast_shapes(*map(np.shape, operands))), "the reference evaluator")
    if function == "bitcast":
        (value,) = operands
        return widened((value.astype(f"f{dtype.size}") if value.dtype.kind == "f" else value).view(dtype.numpy))
    return _cast(operands[0], dtype) if function == "cast" else np.asarray(_FUNCTIONS[function](*operands))


def open_grid(extents: Mapping[AxisName, int]) -> dict[str, Array]:
    for extent in extents.values():
        require_memory(8 * extent, "the reference evaluator")
    return dict(zip(extents, np.ix_(*map(np.arange, extents.values())), strict=True))


def positions(index: Index, grid: Grid) -> Array:
    total = np.full((1,) * max((values.ndim for values in grid.values()), default=0), index.offset)
    for atom, scale in index.terms:
        if isinstance(atom, Axis):
            values = grid[atom.name]
        else:
            inner = positions(atom.of, grid)
            values = inner // atom.by if isinstance(atom, Quotient) else inner % atom.by
        total = total + scale * values
    return total


def read(tensor: Array, index: Sequence[Index], grid: Grid) -> tuple[Array, Array]:
    """The cells over the grid, zero outside the tensor, and where they are inside it."""
    at = [positions(part, grid) for part in index]
    inside = positions(Index(), grid) == 0
    require_memory(8 * math.prod(np.broadcast_shapes(*map(np.shape, at))), "the reference evaluator")
    for where, size in zip(at, tensor.shape, strict=True):
        if not (valid := (where >= 0) & (where < size)).all():
            inside = inside & valid
    zero = np.zeros(inside.shape, tensor.dtype)
    if not tensor.size:
        return zero, np.asarray(inside)
    cells = tensor[tuple(where.clip(0, size - 1) for where, size in zip(at, tensor.shape, strict=True))]
    cells = np.asarray(cells) if at else np.reshape(cells, inside.shape)
    return cells if inside.all() else np.where(inside, cells, zero), np.asarray(inside)


def scattered(reduction: Reduction, base: Array, rows: Array, values: Array, loops: Sequence[Array]) -> Array:
    """The base's axes after its first are the leading loops."""
    values, rows, *loops = (array.ravel() for array in np.broadcast_arrays(values, rows, *loops))
    result, cells = base.copy(), (rows, *loops[: base.ndim - 1])
    if not values.size:
        return result
    if reduction == "last":
        np.maximum.at(latest := np.full(base.shape, -1), cells, np.arange(values.size))
        return np.where(latest < 0, result, values[latest])
    ACCUMULATORS[reduction].at(result, cells, values)
    return result


def _is_exact_in_f64(factors: Sequence[Array], terms: int) -> bool:
    largest = (max(int(factor.max(initial=0)), -int(factor.min(initial=0))) for factor in factors)
    return factors[0].dtype.kind in "iu" and terms * math.prod(largest) < 1 << 53


def reduced(reduction: Reduction, factors: Sequence[Array], extents: Sequence[int], kept: Sequence[int]) -> Array:
    """One operand, or the product of two, reduced to the dimensions `kept`. The others get size 1."""
    dropped = tuple(axis for axis in range(len(extents)) if axis not in kept)
    if len(factors) == 2 and _is_exact_in_f64(factors, math.prod(extents[axis] for axis in dropped)):
        # Only floats are multiplied by BLAS.
        total = reduced(reduction, [factor.astype(np.float64) for factor in factors], extents, kept)
        return total.astype(np.int64).astype(factors[0].dtype)
    if len(factors) == 2:
        labels = [[axis for axis, size in enumerate(factor.shape) if size != 1] for factor in factors]
        result = [axis for axis in kept if axis in labels[0] + labels[1]]
        require_memory(8 * math.prod(extents[axis] for axis in result), "the reference evaluator")
        total = np.einsum(factors[0].squeeze(), labels[0], factors[1].squeeze(), labels[1], result, optimize=True)
        repeats = math.prod(extents[axis] for axis in dropped if axis not in labels[0] + labels[1])
        shape = [extent if axis in result else 1 for axis, extent in enumerate(extents)]
        return np.asarray(np.reshape(total, shape) * np.array(repeats).astype(factors[0].dtype))
    (terms,) = factors
    full = [
        extent if axis in dropped else size
        for axis, (extent, size) in enumerate(zip(extents, terms.shape, strict=True))
    ]
    return np.asarray(ACCUMULATORS[reduction].reduce(np.broadcast_to(terms, full), dropped, terms.dtype, keepdims=True))


def sorted_positions(cells: Array, count: int, descending: bool) -> Array:
    """Along the last axis. Equal cells keep their order, and NaN is larger than any number."""
    if not descending:
        return np.argsort(cells, axis=-1, kind="stable")[..., :count]
    backwards = np.argsort(cells[..., ::-1], axis=-1, kind="stable")[..., ::-1]
    return np.asarray(cells.shape[-1] - 1 - backwards[..., :count])
