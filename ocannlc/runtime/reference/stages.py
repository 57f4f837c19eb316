"""The meaning of the affine and scheduled stages."""

from collections.abc import Mapping
from math import prod

import numpy as np

from ocannlc.formats import affine
from ocannlc.formats.affine import Stage
from ocannlc.formats.host import require_memory
from ocannlc.formats.records import Ref
from ocannlc.formats.weights import Array
from ocannlc.runtime.reference.arithmetic import apply, held_as, open_grid, positions, read, reduced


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
                value = grid[f"p{number}"] = np.asarray(values[operand].clip(0, extent - 1))
            case affine.Apply(dtype, function, operands):
                value = apply(function, [values[operand] for operand in operands], dtype)
            case affine.Reduce(_, _, operands, _, _, int(into)):
                terms, where, *loops = np.broadcast_arrays(values[operands[0]], values[into], *list(grid.values())[1:])
                value = np.zeros(stage.shape, terms.dtype)
                np.add.at(value, (where, *loops[: rank - 1]), terms)
            case affine.Reduce(_, reduction, operands):
                value = reduced(reduction, [values[operand] for operand in operands], extents, range(rank))
        values.append(np.asarray(value))
    return np.broadcast_to(values[-1].reshape(values[-1].shape[:rank]), stage.shape)
