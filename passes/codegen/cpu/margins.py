"""Writes the zeros around a result, and in its padding. Each task writes those beside its own tile."""

from collections.abc import Sequence
from itertools import product
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.formats.ir.indexing.symbolic import is_free, surely
from ocannlc.passes.codegen.common.body import LANE
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.cpu.body import CpuBody


@frozen
class _Side:
    """One side of a box of cells."""

    start: Index
    length: int
    # If only some tasks have it: 1 for those, and 0 for the others.
    turns: Value | None = None


def _sides(body: CpuBody, dimension: int) -> list[_Side]:
    """The task's own cells along a dimension, and then the margins that they may touch."""
    out, job, size = body.out, body.job, body.stage.shape[dimension]
    before, after = job.result.layout.margins[dimension]
    start = body.origins[job.bound.index(dimension)] if dimension in job.bound else ZERO
    length = job.task_extents()[RESULT.axis(dimension)]
    if dimension in job.result.tiled:
        # Its readers stay within the tile.
        return [_Side(ZERO, length)]
    sides, (low, high) = [_Side(start, length)], start.bounds()
    for first, count, touching in ((-before, before, 0), (size, after, size - length)):
        if count and not (surely(touching + 1, low) or surely(high + 1, touching)):
            turns = None if low == high == touching else out.index(start).equals(touching).convert(DType.I64)
            sides.append(_Side(ZERO + first, count, turns))
    return sides


def _clear(body: CpuBody, box: Sequence[_Side], at: dict[int, Index]) -> None:
    out, slot = body.out, body.job.result
    dimension = slot.layout.order[len(at)]
    side = box[dimension]
    for _ in out.loop(1, most=side.turns):
        if len(at) + 1 < len(box):
            for step in out.loop(side.length):
                _clear(body, box, at | {dimension: side.start + step})
            continue
        for vector in out.vectors(side.length, out.lanes):
            cell = at | {dimension: side.start + vector.start + axis(LANE, vector.length)}
            address = slot.layout.address([cell[number] for number in sorted(cell)], slot.stored_shape)
            body.result.store(address, out.constant(slot.dtype, 0), vector.length, vector.tail)


def clear_margins(body: CpuBody) -> None:
    if body.job.result.layout.margins:
        _, *boxes = product(*(_sides(body, dimension) for dimension in range(len(body.stage.shape))))
        for box in boxes:
            _clear(body, box, {})


def clear_padding(body: CpuBody) -> None:
    """Readers load a short vector whole. What an earlier tensor left after it might be subnormal, which is slow."""
    out, slot, extents = body.out, body.job.result, body.job.task_extents()
    columns = prod(body.stage.shape[dimension] for dimension in body.padded)
    if body.ends_in_padding or is_free(columns) or not body.padded or not set(body.padded).isdisjoint(body.job.bound):
        return

    def clear(at: list[Index]) -> None:
        if len(at) == len(slot.shape):
            first = slot.layout.address(at, slot.stored_shape) + 1
            body.result.store(first + axis(LANE, count), out.constant(slot.dtype, 0), count)
        elif len(at) in body.padded:
            clear([*at, ZERO + slot.shape[len(at)] - 1])
        else:
            is_whole = len(at) in slot.tiled or len(at) not in body.job.bound
            start = ZERO if is_whole else body.origins[body.job.bound.index(len(at))]
            for step in out.loop(extents[RESULT.axis(len(at))]):
                clear([*at, start + step])

    unit = slot.layout.width or slot.layout.multiple
    if (count := min(-columns % unit, -columns % out.lanes)) and slot.dtype.is_float and not slot.layout.margins:
        clear([])
