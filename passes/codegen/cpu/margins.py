"""Writes the zeros around a result. Each task writes those beside its own tile."""

from collections.abc import Sequence
from itertools import product

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.index import ZERO, Index, axis
from ocannlc.passes.codegen.cpu.body import Evaluator
from ocannlc.passes.codegen.cpu.emitter import LANE, Value, constant
from ocannlc.passes.codegen.cpu.jobs import Job

Span = tuple[Index, int, Value | None]
"""A start and a length along one dimension, and whether this task has it, as 1 or 0, if only some do."""


def _spans(values: Evaluator, job: Job, dimension: int) -> list[Span]:
    """The task's own cells, and then the margins that they may touch."""
    e, slot, size = values.e, job.slots[-1][1], job.stage.shape[dimension]
    before, after = slot.layout.margins[dimension]
    start, length = ZERO, size
    if dimension in job.bound:
        number = job.bound.index(dimension)
        start, length = (
            values.origins[number],
            size % job.grid[number][1] if job.ragged[number] else job.grid[number][1],
        )
    if dimension in slot.tiled:
        # Its readers stay within the tile.
        return [(ZERO, length, None)]
    spans: list[Span] = [(start, length, None)]
    for first, count, touching in ((-before, before, 0), (size, after, size - length)):
        low, high = start.bounds()
        if count and low <= touching <= high:
            test = None if low == high else e.convert("zext", e.binary("icmp eq", e.index(start), touching), DType.I64)
            spans.append((ZERO + first, count, test))
    return spans


def _clear(values: Evaluator, job: Job, box: Sequence[Span], at: dict[int, Index]) -> list[Value]:
    e, slot = values.e, job.slots[-1][1]
    dimension = slot.layout.order[len(at)]
    start, length, test = box[dimension]

    def vector(place: Index, filled: int) -> list[Value]:
        cell = at | {dimension: place + axis(LANE, filled)}
        address = slot.layout.address([cell[number] for number in sorted(cell)], slot.stored_shape)
        values.result.store(e, address, constant(job.stage.dtype, 0), filled)
        return []

    def along(_: Index, carried: list[Value]) -> list[Value]:
        if len(at) + 1 < len(box):
            return e.loop(length, [], lambda step, _: _clear(values, job, box, at | {dimension: start + step}))
        whole, rest = divmod(length, e.lanes)
        e.loop(whole, [], lambda step, _: vector(start + step * e.lanes, e.lanes))
        return vector(start + whole * e.lanes, rest) if rest else carried

    return e.loop(1, [], along, test)


def clear_margins(values: Evaluator, job: Job) -> None:
    if job.slots[-1][1].layout.margins:
        _, *boxes = product(*(_spans(values, job, dimension) for dimension in range(len(job.stage.shape))))
        for box in boxes:
            _clear(values, job, box, {})
