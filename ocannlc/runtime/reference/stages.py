"""The meaning of the affine and scheduled stages."""

from collections.abc import Mapping
from math import prod

import numpy as np

from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.indexing.axes import LOOKUP
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.targets.host import require_memory
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.reference.arithmetic import (
    apply,
    held_as,
    makes_whole,
    open_grid,
    positions,
    read,
    reduced,
    scattered,
)


def _pair(low: Array, high: Array) -> Array:
    first, second = (half.astype(np.float32).view(np.uint32) for half in (low, high))
    return np.asarray(first >> 16 | second & 0xFFFF0000)


def _half_of(pairs: Array, half: int) -> Array:
    return np.asarray(pairs >> 16 * half << 16).view(np.float32).astype(np.float64)


def _sum_of_quads(stage: Stage, dot: affine.Dot, values: list[Array]) -> Array:
    extents, rank = list(stage.extents.values()), len(stage.shape)
    kept, total = range(rank + len(stage.group_axes)), np.zeros((), np.int64)
    for number in range(4):
        words = (values[operand] for operand in dot.operands)
        factors = [apply("byte", [word, np.array(number)], DType.I32).astype(np.float64) for word in words]
        total = total + reduced("sum", factors, extents, kept).astype(np.int64)
    if not dot.groups:
        return total.astype(np.int32)
    sums = (total + values[dot.groups.start]).astype(np.int32) * values[dot.groups.scale]
    return reduced("sum", [sums], [size if axis in kept else 1 for axis, size in enumerate(extents)], range(rank))


def evaluate_stage(stage: Stage, tensors: Mapping[Ref, Array]) -> Array:
    require_memory(8 * prod(stage.shape), "the reference evaluator")
    if not prod(stage.shape):
        return np.empty(stage.shape, held_as(stage.dtype))
    extents, rank = list(stage.extents.values()), len(stage.shape)
    grid = open_grid(stage.extents)
    values: list[Array] = []
    for number, step in enumerate(stage.body):
        match step:
            case affine.Const(dtype, constant):
                value = np.full((1,) * len(extents), constant, held_as(dtype))
            case affine.Load(_, tensor, index):
                value, _ = read(tensors[tensor], index, grid)
            case affine.IndexValue(index):
                value = positions(index, grid)
            case affine.Within(index, extent):
                value = (positions(index, grid) >= 0) & (positions(index, grid) < extent)
            case affine.Position(operand, extent):
                value = grid[LOOKUP.axis(number)] = np.asarray(values[operand].clip(0, extent - 1))
            case affine.Apply(_, "pair", (low, high)):
                value = _pair(values[low], values[high])
            case affine.Apply(dtype, "quad", operands):
                cells = np.stack(np.broadcast_arrays(*(values[operand] for operand in operands)), -1)
                value = np.ascontiguousarray(cells).view(dtype.numpy)[..., 0]
            case affine.Dot(quads=True) if prod(step.extents):
                value = _sum_of_quads(stage, step, values)
            case affine.Apply(dtype, function, (operand,)) if makes_whole(function, dtype):
                value = apply(function, [apply("cast", [values[operand]], stage.body[operand].dtype)], dtype)
            case affine.Apply(dtype, function, operands):
                value = apply(function, [values[operand] for operand in operands], dtype)
            case affine.Scatter(_, reduction, term, _, into, onto):
                base = np.broadcast_to(values[onto].reshape(values[onto].shape[:rank]), stage.shape)
                value = scattered(reduction, base, values[into], values[term], list(grid.values())[1 : len(extents)])
            case affine.Reduce(dtype, limit=limit) | affine.Dot(dtype, limit=limit):
                reduction, factors = step.reduction, [values[operand] for operand in step.operands]
                if limit:
                    holds, skipped = positions(limit.index, grid) < values[limit.bound], neutral(reduction, dtype)
                    factors = [np.where(holds, factor, np.array(skipped, factor.dtype)) for factor in factors]
                if not prod(step.extents):
                    value = np.full((1,) * len(extents), neutral(reduction, dtype), held_as(dtype))
                elif isinstance(step, affine.Dot) and step.pairs:
                    low_sum, high_sum = (
                        reduced(reduction, [_half_of(factor, half) for factor in factors], extents, range(rank))
                        for half in (0, 1)
                    )
                    value = low_sum + high_sum
                else:
                    value = reduced(reduction, factors, extents, range(rank))
        values.append(np.asarray(value))
    return np.broadcast_to(values[-1].reshape(values[-1].shape[:rank]), stage.shape)
